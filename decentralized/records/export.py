"""Runs for other tools: a tidy table, TensorBoard, and the layout of decentralizepy."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from decentralized.errors import InputError
from decentralized.records.decentralizepy import METRICS
from decentralized.records.metrics import TensorBoardLog, require_tensorboard
from decentralized.records.run import NodeHistory, Run, SharedHistory


def write_table(runs: Sequence[Run], file: TextIO) -> None:
    """CSV with one line per run, node, round and metric."""
    table = csv.writer(file, lineterminator="\n")
    table.writerow(["run", "node", "round", "time", "metric", "value"])
    for run in runs:
        name, metrics = as_text(run.name), {metric: as_text(metric) for metric in run.metrics}
        for node, history in run.nodes.items():
            for row in _rows(history):
                round, time = row.pop("round"), row.pop("time", "")
                table.writerows([name, node, round, time, metrics[key], value] for key, value in row.items())


def export_tensorboard(runs: Sequence[Run], path: Path) -> None:
    """One TensorBoard run per node."""
    require_tensorboard()
    for run, folder in _folders(runs, path):
        for node, history in run.nodes.items():
            with closing(TensorBoardLog(folder / f"node{node}")) as log:
                for row in _rows(history):
                    log.write(row)


def export_decentralizepy(runs: Sequence[Run], path: Path) -> None:
    """The files of one machine of decentralizepy, with a node's id as its rank."""
    for run, folder in _folders(runs, path):
        for node, history in run.nodes.items():
            _dump(folder / f"{node}_results.json", _results(history))
            if (shared := history.shared()) is not None:
                _export_shared(shared, folder, node)


def _results(history: NodeHistory) -> dict[str, dict[int, float]]:
    results: dict[str, dict[int, float]] = {theirs: {} for theirs in METRICS}
    for row in _rows(history):
        if "bytes_sent" in row and "bytes_values" in row:
            row["bytes_metadata"] = row["bytes_sent"] - row["bytes_values"]
        for theirs, (ours, factor) in METRICS.items():
            if ours in row:
                results[theirs][row["round"]] = row[ours] * factor
    return results


def _export_shared(shared: SharedHistory, folder: Path, node: int) -> None:
    if (counts := shared.counts()) is not None:
        _dump(folder / f"{node}_shared_parameters.json", counts[0].tolist())
    layout = {"order": [layer.name for layer in shared.layers], "shapes": dict(shared.layers)}
    for round, indices in shared.indices():
        if indices is not None:  # decentralizepy has no file for a round that sent everything
            path = folder / "shared_params" / str(node) / f"{round}_shared_params.json"
            _dump(path, {**layout, str(round - 1): indices.tolist()})


def _rows(history: NodeHistory) -> Iterator[dict[str, Any]]:
    for at, round in enumerate(history.rounds.tolist()):
        row = {"round": round}
        for metric, column in history.columns.items():
            if not np.isnan(value := column.item(at)):
                row[metric] = int(value) if value.is_integer() and abs(value) < 2**53 else value
        yield row


def _folders(runs: Sequence[Run], path: Path) -> Iterator[tuple[Run, Path]]:
    """`path` itself for a single run, and else a folder in it for each."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Choose another, or remove it.")
    for run in runs:
        folder = path if len(runs) == 1 else path / re.sub(r"[^\w.+-]+", "_", run.name).lstrip(".")
        while len(runs) > 1 and folder.exists():
            folder = path / f"{folder.name}_"
        folder.mkdir(parents=True, exist_ok=True)
        yield run, folder


def _dump(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")


def as_text(cell: str) -> str:
    """`cell` such that a spreadsheet does not run it as a formula."""
    cell = "".join(letter if letter.isprintable() else " " for letter in cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
