"""How each node of a run stands right now, from the few small files that are written as things happen."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from decentralized.errors import InputError
from decentralized.records.folder import RunFolder, read_versioned
from decentralized.records.run import NodeHistory, Run, number

SILENT_AFTER = 5.0  # seconds without a heartbeat
STALLED_AFTER = 10.0  # seconds in one round's own work, at least
FIRST_EVALUATION = 600.0  # the same, while nothing tells how long an evaluation takes

ALIVE = ("running", "stalled", "restarting")


class NodeState(NamedTuple):
    """One of `ALIVE`, a status that a node ends with, `silent` (killed or frozen), or `lost`."""

    state: str
    round: int | None = None
    date: float | None = None  # when it came to that, in seconds since 1970
    reason: str = ""


class Watch:
    """One that is asked again and again sees heartbeats arrive, so the nodes' clocks need not be right."""

    def __init__(self) -> None:
        self._heard: dict[Path, tuple[float, float]] = {}  # the date in a file, and ours when it was new

    def states(self, run: Run) -> dict[int, NodeState]:
        """Of the run's nodes, and of those on other machines that are lost."""
        if run.status != "running":
            missing = [node for node in _list(run.summary.get("missing")) if type(node) is int]
            ended = {node: _ended(history, history.result) for node, history in run.nodes.items()}
            return dict.fromkeys(missing, NodeState("lost")) | ended
        first_evaluated = _first_evaluated(run)
        own = {node: self._state(history, first_evaluated) for node, history in run.nodes.items()}
        told = {node: state for node, state in own.items() if state}
        witnesses = [run.nodes[node] for node, state in told.items() if state.state == "running"]
        date = number(_read(simulation := RunFolder(run.path).heartbeat).get("date"))
        is_killed = math.isfinite(date) and self._age(simulation, date) > SILENT_AFTER
        unknown = {
            node: NodeState("silent", history.last_round, date)
            if is_killed
            else NodeState("running", history.last_round)
            for node, history in run.nodes.items()
        }
        return unknown | _lost(witnesses) | told

    def _state(self, history: NodeHistory, first_evaluated: float) -> NodeState | None:
        """None if the folder does not tell: the node is simulated, or has not connected yet."""
        if not (folder := history.folder):
            return None
        if result := _read(folder.result):
            return _ended(history, result)
        beat = _read(folder.heartbeat)
        if not math.isfinite(date := number(beat.get("date"))):
            last = next(reversed(restarts(history)), None)
            return last if last and last.date and _last_logged(history) <= last.date else None
        round, busy = _round(beat.get("round")), number(beat.get("busy"))
        if self._age(folder.heartbeat, date) > SILENT_AFTER:  # its log may be newer than its last beat
            return NodeState("silent", max(round or 0, history.last_round), date)
        patience = FIRST_EVALUATION if round == first_evaluated else STALLED_AFTER
        if round and busy > max(patience, 3 * _longest_round(history)):
            return NodeState("stalled", round, date - busy)
        return NodeState("running", round)

    def _age(self, path: Path, date: float) -> float:
        now = time.time()
        if self._heard.setdefault(path, (date, min(date, now)))[0] != date:
            self._heard[path] = date, now
        return now - self._heard[path][1]


def restarts(history: NodeHistory) -> list[NodeState]:
    """The failures after which the launcher started the node again."""
    failures = _list(_read(history.folder.restarts).get("failures")) if history.folder else []
    return [_told("restarting", failure) for failure in failures if isinstance(failure, dict)]


def run_state(run: Run, states: Mapping[int, NodeState]) -> str:
    """The summary's status, unless that says `running` only because nobody was left to change it."""
    found = {state.state for state in states.values()}
    if run.status != "running" or "silent" not in found or found.intersection(ALIVE):
        return run.status
    return "degraded" if "complete" in found else "silent"


def _ended(history: NodeHistory, result: dict[str, Any]) -> NodeState:
    status = str(result.get("status", "complete"))  # decentralizepy tells none
    written = _read(history.folder.result) if history.folder and status == "failed" else {}
    return _told(status, {"rounds": history.last_round, **written, **result})


def _told(state: str, result: dict[str, Any]) -> NodeState:
    date = number(result.get("date"))
    reason = str(result.get("reason") or "")
    return NodeState(state, _round(result.get("rounds")), date if math.isfinite(date) else None, reason)


def _lost(witnesses: list[NodeHistory]) -> dict[int, NodeState]:
    """The nodes that every witness which knows of them has given up on."""
    reports = defaultdict(list)
    for witness in witnesses:
        for member in _list(_read(witness.folder.status).get("members")) if witness.folder else ():
            if isinstance(member, dict) and type(member.get("id")) is int and member.get("state"):
                reports[member["id"]].append(member)
    return {
        node: NodeState("lost", max(_round(member.get("round")) or 0 for member in members) or None)
        for node, members in reports.items()
        if all(member["state"] in ("lost", "absent") for member in members)
    }


def _first_evaluated(run: Run) -> float:
    """The round after which an experiment first evaluates. NaN for a script."""
    return min(number(run.settings.get("eval.every")), number(run.settings.get("rounds")))


def _longest_round(history: NodeHistory) -> float:
    times = history.columns.get("time", np.empty(0))
    times = np.concatenate([[history.began], times[np.isfinite(times)]])
    return float(np.diff(times).max(initial=0))


def _last_logged(history: NodeHistory) -> float:
    path = history.folder and history.folder.metrics
    return path.stat().st_mtime if path and path.is_file() else 0.0


def _read(path: Path) -> dict[str, Any]:
    """These files come and go while they are read."""
    try:
        return read_versioned(path)
    except InputError:
        return {}


def _round(value: Any) -> int | None:
    return value if type(value) is int else None


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
