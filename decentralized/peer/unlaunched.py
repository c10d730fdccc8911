"""What `join` does for itself when `decentralized launch` has not: under srun, torchrun, or alone."""

import atexit
import hashlib
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import tomli_w

from decentralized.atomic import replacing
from decentralized.errors import InputError
from decentralized.peer.admission import Admission, Wish
from decentralized.peer.charter import Charter
from decentralized.peer.checkpoints import no_checkpoint
from decentralized.peer.config import NodeConfig, SocketHost
from decentralized.peer.flags import Flags
from decentralized.peer.invitation import to_take
from decentralized.peer.node import Node
from decentralized.peer.progress import ProgressTable
from decentralized.peer.rank import Place
from decentralized.peer.rendezvous import meet
from decentralized.protocol.settings import NetworkSettings
from decentralized.records.checkpoints import Checkpoints
from decentralized.records.earlier import ResumeError, has_result, retire_result
from decentralized.records.folder import NodeFolder, RunFolder
from decentralized.records.graph import save_graph
from decentralized.records.summary import read_result, summarize
from decentralized.topology import GraphSettings, OpenGraph, Schedule
from decentralized.transport.invites import Invite

KEYS_VARIABLE = "DECENTRALIZED_KEYS"
_held = ExitStack()  # a site's port and its folder's lock, for as long as the process lives


def checked_seed(seed: Any) -> int:
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"seed: should be a whole number from 0, not {seed!r:.60}")
    return int(seed)


def make_schedule(graph: Any, seed: int, nodes: int | None) -> Schedule:
    checked_seed(seed)
    if isinstance(graph, str | os.PathLike):
        graph = {GraphSettings.key_for(str(graph)): str(graph)}
    elif not isinstance(graph, Mapping | GraphSettings | None):
        raise InputError(f"graph: should be a name such as 'ring', a file or a table, not {graph!r:.60}")
    settings = GraphSettings.parse(dict(graph or {}) | ({} if nodes is None else {"nodes": nodes}), "graph")
    if nodes == 1:  # a script that names a graph can still be tried by itself
        settings = GraphSettings(nodes=1)
    return settings.make_schedule(settings.build(seed), seed)


class Start:
    """The node that this process is about to be. Nothing is written or dialled until `node` is called."""

    def __init__(self, flags: Flags, place: Place) -> None:
        self._flags, self._place, self._wish = flags, place, flags.wish(place)
        self._run = run = RunFolder(Path(flags.out).expanduser().absolute()) if flags.out else None
        self.tables: dict[str, Any] = {}  # an invite's, which win over the script's
        self.folder = run.node(place.node) if run and not self._wish else None  # if it is known yet
        if self._wish and run and Charter.file(run).exists():
            charter = Charter.load(run)
            self.folder = run.node(charter.nodes[0])
            self.tables = to_take(charter.invite.tables, has_file=False, is_script=True)
        elif self._wish and self._wish.join:
            self.tables = to_take(Invite.read(self._wish.join).tables, has_file=False, is_script=True)
        offered = self.tables.pop("seed", 0)
        self._seed = checked_seed(offered if flags.seed is None else flags.seed)
        self.schedule = OpenGraph() if self._wish else make_schedule(flags.graph, self._seed, place.nodes)

    def was_broken_off(self) -> bool:
        """Whether the node's folder has checkpoints, and no result yet."""
        folder = self.folder
        return bool(folder and not has_result(folder) and Checkpoints(folder.checkpoints).rounds())

    def node(self, network: NetworkSettings, resuming: bool | None) -> Node:
        """It finishes when the process ends. `resuming=None` resumes unless that would lose a result."""
        run, run_id = self._run, None
        if self._wish:
            config, run_id = self._enter(self._wish, network.time_to_start, resuming or None)
        else:
            config = self._meet(resuming)
        node = Node(config, self.tables)
        if run:
            write_summary(
                run, config.schedule, config.seed, config.host.now(), config.progress, run_id=run_id
            )
        if run or self._wish or self._place.processes > 1:
            atexit.register(_finish, node, run, run_id, os.getpid())
        return node

    def _meet(self, resuming: bool | None) -> NodeConfig:
        """The other nodes of a fixed graph."""
        (id, nodes, processes), flags, started_at = self._place, self._flags, time.time()
        keys = Path(named) if (named := flags.keys or os.environ.get(KEYS_VARIABLE)) else None
        schedule, progress, folder = self.schedule, ProgressTable([id]), None
        addresses, keyring = meet(id, schedule, keys, flags.insecure, processes) if nodes > 1 else ({}, None)
        if run := self._run:
            folder = _take_folder(run, id, resuming)
            save_graph(run, schedule.graph)
        host = SocketHost(id, schedule, self._seed, addresses, keyring, progress.ended, started_at)
        return NodeConfig(id, schedule, self._seed, folder, progress, host)

    def _enter(self, wish: Wish, seconds: float, resuming: bool | None) -> tuple[NodeConfig, str]:
        """An open network. Returns the run's id too."""
        run, started_at = self._run, time.time()
        if run and not self.folder and any(run.path.glob("*")):
            raise InputError(f"{run.path} is neither empty nor a site's run folder. Choose another `out`.")
        with ExitStack() as stack:
            admission, folder = Admission(wish, run, 1, seconds, stack), None
            if len(admission.nodes) > 1:
                raise InputError(f"{self._flags.out} has several nodes: use `decentralized launch --resume`")
            id, progress = admission.nodes[0], ProgressTable(admission.nodes)
            if run:
                folder = _take_folder(run, id, resuming)
                run.lock(stack)
            admission.settle({**self.tables, "seed": self._seed, "script": {"path": ""}})
            _held.enter_context(stack.pop_all())
        if run and admission.charter.invite_file:
            threading.Thread(target=_keep_fresh, args=[admission], daemon=True, name="invite").start()
        schedule = OpenGraph(id)
        host = SocketHost(id, schedule, self._seed, admission.addresses, None, progress.ended, started_at)
        config = NodeConfig(id, schedule, self._seed, folder, progress, host, admission.enrolment(id))
        return config, admission.charter.run_id


def _keep_fresh(admission: Admission) -> None:
    while True:
        time.sleep(1)
        admission.refresh()


def _finish(node: Node, run: RunFolder | None, run_id: str | None, pid: int) -> None:
    if os.getpid() == pid:  # not in a forked worker
        node.finish(getattr(sys, "last_value", None))
        if run:
            config, settings = node.config, node.recorder.result.get("settings")
            if isinstance(node.recorder.error, ResumeError) and config.folder:
                settings = None
                with suppress(OSError):
                    config.folder.finished.replace(config.folder.result)
            seconds = config.host.now()
            write_summary(
                run, config.schedule, config.seed, seconds, config.progress, settings, run_id=run_id
            )


def write_summary(
    run: RunFolder,
    schedule: Schedule,
    seed: int,
    seconds: float,
    progress: ProgressTable,
    settings: dict[str, Any] | None = None,
    *,
    ended: bool = False,
    run_id: str | None = None,
    real_seconds: float | None = None,
) -> None:
    """Of the nodes whose folders this machine sees. The last to end writes the one that stays.

    If all have `ended`, one with no result was killed. Only a simulation has `real_seconds`.
    """
    name = f"{run.path.name}/{seed}/{schedule.fingerprint}"
    known = {
        "run_id": run_id or hashlib.sha256(name.encode()).hexdigest()[:16],
        "seconds": seconds,
        "startup_seconds": max(row.started_after for row in progress.rows()) or None,
    } | ({} if real_seconds is None else {"real_seconds": real_seconds})
    written = None
    while written != (results := [read_result(run.node(node)) for node in run.node_ids()]):
        found = {result["id"]: result for result in results if result}
        killed = [
            {"id": n, "status": "failed", "reason": "killed"}
            for n in progress.nodes * ended
            if n not in found
        ]
        run.write_summary(
            summarize([*found.values(), *killed])
            | known
            | ({} if ended or all(results) else {"status": "running"})
        )
        written = results  # another node may have ended meanwhile, and been overwritten
    if settings is not None:
        with replacing(run.experiment) as temporary:
            graph = {"nodes": 1} if schedule.is_open else {"file": run.graph.name}
            tables = {"seed": seed, "graph": graph, **settings}
            temporary.write_text(tomli_w.dumps(tables), encoding="utf-8")


def _take_folder(run: RunFolder, node: int, resuming: bool | None) -> NodeFolder:
    folder = run.node(node)
    if resuming is None:
        if has_result(folder) and Checkpoints(folder.checkpoints).latest() is None:
            raise no_checkpoint(folder)
        resuming = True
    if (names := {path.name for path in run.path.glob("*")}) and run.nodes.name not in names:
        raise InputError(f"{run.path} is neither empty nor a run folder. Choose another `out`.")
    try:
        folder.path.mkdir(parents=True, exist_ok=resuming)
    except FileExistsError:
        raise InputError(f"{folder.path} exists. Choose another `out`, or pass `state` to go on.") from None
    except OSError as error:
        raise InputError(f"{folder.path}: cannot create it: {error.strerror}") from None
    retire_result(folder)
    return folder
