"""Reading run folders, finished or not."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from decentralized.errors import InputError
from decentralized.records.decentralizepy import read_decentralizepy
from decentralized.records.folder import NodeFolder, RunFolder
from decentralized.records.metrics import read_rows
from decentralized.records.read_shared import read_shared
from decentralized.records.run import Event, NodeHistory, Run, number
from decentralized.settings import flatten
from decentralized.textfile import read_toml


def read_runs(paths: Sequence[Path | str]) -> list[Run]:
    """One distinctly named `Run` per folder, except that the machines of one run are merged."""
    groups: list[list[Run]] = []
    for run in map(read_run, paths):
        group = next((group for group in groups if _belongs(run, group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return _name_apart([_merge(group) for group in groups])


def read_run(path: Path | str) -> Run:
    """Read a run folder, or a log folder of decentralizepy."""
    folder = RunFolder(path)
    if not folder.path.is_dir():
        raise InputError(f"{path}: {'not a folder' if folder.path.exists() else 'no such folder'}")
    try:
        run = _read_ours(folder) if folder.summary.exists() else read_decentralizepy(folder.path)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}") from None
    if run is None:
        inside = sorted(folder.path.glob("*/summary.json"))
        hint = f" Did you mean {inside[0].parent}?" if inside else ""
        raise InputError(
            f"{path}: not a run folder: it has no summary.json, and no logs of decentralizepy.{hint}"
        )
    return run


def _read_ours(folder: RunFolder) -> Run:
    summary = folder.read_summary()
    entries = summary.get("nodes", [])
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and type(entry.get("id")) is int for entry in entries
    ):
        raise InputError(f"{folder.summary}: `nodes` should be a list of objects with an id")
    results = {entry["id"]: entry for entry in entries}
    return Run(
        folder.path.resolve().name,
        folder.path,
        str(summary.get("status", "unknown")),
        {
            node: _read_node(folder.node(node), results.get(node, {}))
            for node in sorted({*results, *folder.node_ids()})
        },
        summary,
        flatten(read_toml(folder.experiment)) if folder.experiment.is_file() else {},
        folder.graph if folder.graph.is_file() else None,
    )


def _read_node(folder: NodeFolder, result: dict[str, Any]) -> NodeHistory:
    values: dict[str, dict[int, float]] = defaultdict(dict)
    events = []
    weights: dict[int, float] = defaultdict(float)
    mixes = 0
    for row in read_rows(folder.metrics):
        round = row.pop("round")
        if "event" in row:
            neighbour = row["neighbour"] if type(row.get("neighbour")) is int else None
            events.append(Event(round, str(row["event"]), neighbour, str(row.get("detail") or "")))
            continue
        for metric, value in row.items():
            if math.isfinite(number(value)):
                values[metric][round] = value
        if isinstance(row.get("weights"), dict):
            mixes += 1
            for key, weight in row["weights"].items():
                if key.isdecimal() and math.isfinite(number(weight)):
                    weights[int(key)] += weight
    return replace(
        NodeHistory.from_values(values),
        events=events,
        weights={neighbour: total / mixes for neighbour, total in weights.items()},
        result=result,
        shared=partial(read_shared, folder),
    )


def _belongs(run: Run, group: list[Run]) -> bool:
    run_id = run.summary.get("run_id")
    return run_id is not None and all(
        part.summary.get("run_id") == run_id and not part.nodes.keys() & run.nodes.keys() for part in group
    )


def _merge(parts: list[Run]) -> Run:
    first, *others = parts
    if not others:
        return first
    statuses = {part.status for part in parts}
    if len(statuses) > 1:
        status = next((status for status in ("running", "interrupted") if status in statuses), "degraded")
    else:
        status = first.status
    names = list(dict.fromkeys(part.name for part in parts))
    seconds = [number(part.summary.get("seconds")) for part in parts]
    return replace(
        first,
        name=" + ".join(names) if len(names) <= 2 else f"{names[0]} + {len(names) - 1} more",
        status=status,
        nodes=dict(sorted((node, history) for part in parts for node, history in part.nodes.items())),
        # The other entries of a summary describe one machine only.
        summary={
            "run_id": first.summary["run_id"],
            "seconds": max(filter(math.isfinite, seconds), default=None),
        },
    )


def _name_apart(runs: list[Run]) -> list[Run]:
    """Tell runs of one name apart by their parent folders, and failing that by a number."""
    clashes = Counter(run.name for run in runs)
    taken: set[str] = set()
    for run in runs:
        stem = f"{run.path.resolve().parent.name}/{run.name}" if clashes[run.name] > 1 else run.name
        run.name, copy = stem, 1
        while run.name in taken:
            copy += 1
            run.name = f"{stem} ({copy})"
        taken.add(run.name)
    return runs
