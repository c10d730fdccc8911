"""Reading run folders, finished or not."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from decentralized.errors import InputError, WireError
from decentralized.records.append import read_rounds
from decentralized.records.decentralizepy import read_decentralizepy
from decentralized.records.earlier import earlier_summary, has_content
from decentralized.records.folder import NodeFolder, RunFolder, read_versioned
from decentralized.records.metrics import read_rows
from decentralized.records.run import LoggedEvent, NodeHistory, Run, SharedHistory, number, parse_layers
from decentralized.records.shared import ACCUMULATED, COUNTS, INDICES, LAYERS, LAYOUT
from decentralized.records.sweep import SweepFolder
from decentralized.settings import flatten
from decentralized.textfile import read_toml


def read_runs(paths: Sequence[Path | str], read: Callable[[Path | str], Run] | None = None) -> list[Run]:
    """One distinctly named `Run` per run folder. A sweep gives its runs, and a run's machines are merged.

    `read` stands in for `read_run`, as a cache may.
    """
    groups: list[list[Run]] = []
    for run in (run for path in paths for run in _read_all(path, read or read_run)):
        group = next((group for group in groups if _belongs(run, group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return _name_apart([_merge(group) for group in groups])


def _read_all(path: Path | str, read: Callable[[Path | str], Run]) -> list[Run]:
    sweep = SweepFolder(path)
    if sweep.exists():
        runs = [read(folder) for folder in sweep.runs()]
    else:
        runs, sweep = [read(path)], SweepFolder(Path(path).resolve().parent)
    points = sweep.points()
    return [replace(run, point=points.get(run.name, {})) for run in runs]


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
    summary = folder.read_summary() if has_content(folder.summary) else earlier_summary(folder)
    entries = summary.get("nodes", [])
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and type(entry.get("id")) is int for entry in entries
    ):
        raise InputError(f"{folder.summary}: `nodes` should be a list of objects with an id")
    results = {entry["id"]: entry for entry in entries}
    nodes = {
        node: _read_node(folder.node(node), results.get(node, {}))
        for node in sorted({*results, *folder.node_ids()})
    }
    settings = flatten(read_toml(folder.experiment)) if folder.experiment.is_file() else {}
    file, names = _read_names(folder.names)
    if file and "graph.file" in settings:
        settings["graph.file"] = file  # in place of the folder's copy, which has one name in all runs
    status = str(summary.get("status", "unknown"))
    return Run(
        folder.path.resolve().name,
        folder.path,
        status,
        _on_one_clock(nodes),
        summary,
        settings,
        folder.graph if folder.graph.is_file() else None,
        names,
        simulated=folder.heartbeat.exists() if status == "running" else "real_seconds" in summary,
    )


def _read_names(path: Path) -> tuple[str, list[str]]:
    """Of the graph's file, and of its nodes."""
    content = read_versioned(path) if path.is_file() else {}
    if not isinstance(names := content.get("names", []), list):
        raise InputError(f"{path}: `names` should be a list")
    return str(content.get("file", "")), list(map(str, names))


def _on_one_clock(nodes: dict[int, NodeHistory]) -> dict[int, NodeHistory]:
    """A node that joined late ends its first round when the others end that round."""
    timed = [node for node in nodes.values() if {"bytes_sent", "time"} <= node.columns.keys()]
    firsts = [int(node.rounds[~np.isnan(node.columns["bytes_sent"])][0]) for node in timed]
    opening = min(firsts, default=0)
    founders = [node for node, first in zip(timed, firsts, strict=True) if first == opening]

    def elapsed(node: NodeHistory, round: int) -> float:
        return float(np.interp(round, node.rounds, node.columns["time"], right=np.nan)) - node.began

    for node, first in zip(timed, firsts, strict=True):
        if first > opening and (known := list(filter(math.isfinite, (elapsed(f, first) for f in founders)))):
            node.began += elapsed(node, first) - float(np.median(known))
    return nodes


def _read_node(folder: NodeFolder, result: dict[str, Any]) -> NodeHistory:
    values: dict[str, dict[int, float]] = defaultdict(dict)
    events = []
    weights: dict[int, float] = defaultdict(float)
    mixes, began = 0, math.nan
    for row in read_rows(folder.metrics):
        round = row.pop("round")
        if "event" in row:
            neighbour = row["neighbour"] if type(row.get("neighbour")) is int else None
            events.append(LoggedEvent(round, str(row["event"]), neighbour, str(row.get("detail") or "")))
            continue
        if math.isnan(began) and (phases := [row[key] for key in row if key.startswith("seconds_")]):
            began = number(row.get("time")) - sum(map(number, phases)) if "bytes_sent" in row else began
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
        folder=folder,
        began=began if math.isfinite(began) else 0.0,
    )


def read_shared(folder: NodeFolder) -> SharedHistory | None:
    """What `SharedLog` wrote. None if the node has logged nothing about sharing."""
    layout = folder.shared / LAYOUT
    if not layout.is_file():
        return None
    entries = read_versioned(layout).get("layers")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{layout}: `layers` should be a list of names and shapes")
    layers = parse_layers(layout, ((entry.get("name"), entry.get("shape")) for entry in entries))
    length = sum(layer.size for layer in layers)
    payloads = dict(sorted(dict(read_rounds(folder.shared / LAYERS)).items()))
    if any(len(payload) % 4 or len(payload) > 4 * len(layers) for payload in payloads.values()):
        raise InputError(f"{folder.shared / LAYERS}: does not match the {len(layers)} layers of {LAYOUT}")
    rows = (payload.ljust(4 * len(layers), b"\0") for payload in payloads.values())  # layers may be added
    return SharedHistory(
        layers,
        rounds=np.array(list(payloads), np.int64),
        sent=np.frombuffer(b"".join(rows), "<u4").reshape(len(payloads), len(layers)),
        counts=partial(_read_counts, folder.shared / COUNTS, length),
        indices=partial(_read_indices, folder.shared / INDICES, length),
        accumulated=partial(_read_accumulated, folder.shared / ACCUMULATED),
    )


def _read_counts(path: Path, length: int) -> tuple[np.ndarray, int] | None:
    if not path.is_file():
        return None
    try:
        with np.load(path, allow_pickle=False) as saved:
            counts, (rounds, dense_rounds) = saved["counts"], saved["rounds"].tolist()
    except (OSError, ValueError, TypeError, KeyError, EOFError, BadZipFile):
        raise InputError(f"{path}: damaged, or not a file of share counts") from None
    if counts.dtype.kind != "u" or counts.shape not in ((0,), (length,)):
        raise InputError(f"{path}: does not match the {length:,} parameters of {LAYOUT}")
    total = np.full(length, dense_rounds, np.uint32)
    if len(counts):
        total += counts
    return total, rounds


def _read_indices(path: Path, length: int) -> Iterator[tuple[int, np.ndarray | None]]:
    from decentralized.codecs.indices import decode_indices  # most plots need not wait for Numba

    for round, payload in read_rounds(path):
        try:
            yield round, decode_indices(payload[1:], length) if payload else None
        except WireError as error:
            raise InputError(f"{path}: round {round} is damaged: {error}") from None


def _read_accumulated(path: Path) -> Iterator[tuple[int, np.ndarray]]:
    for round, payload in read_rounds(path):
        yield round, np.frombuffer(payload, "<f4", len(payload) // 4)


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
        nodes=_on_one_clock(dict(sorted(pair for part in parts for pair in part.nodes.items()))),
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
