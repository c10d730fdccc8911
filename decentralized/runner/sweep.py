"""One experiment over a grid of settings and seeds."""

import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from decentralized.errors import InputError
from decentralized.peer.overrides import parse_assignments
from decentralized.records.folder import RunFolder
from decentralized.runner.experiment import Experiment
from decentralized.runner.local import launch
from decentralized.runner.options import Options
from decentralized.runner.run_lock import require_same
from decentralized.runner.site import check_size
from decentralized.usercode import traceback_of

MAX_RUNS = 10_000
_VALUE = re.compile(r"""(?:\[[^\]]*\]|"[^"]*"|'[^']*'|[^,])+""")  # a comma in brackets or quotes stays


class Trial(NamedTuple):
    point: dict[str, Any]  # the grid's keys, with one value each
    experiment: Experiment
    folder: RunFolder


def parse_axes(axes: Iterable[str]) -> dict[str, list[Any]]:
    """From `table.key=a,b,c`, where a value may be a list: `model.hidden=[64],[64,64]`."""
    grid: dict[str, list[Any]] = {}
    for axis in axes:
        key, _, values = (piece.strip() for piece in axis.partition("="))
        if key in grid or key == "seed":
            raise InputError(f"--grid {axis}: {'use --seeds' if key == 'seed' else 'give each key once'}")
        texts = _VALUE.findall(values) or [""]
        grid[key] = [parse_assignments([f"{key}={text}"], "--grid")[key] for text in texts]
    return grid


def parse_seeds(text: str) -> list[int]:
    """From `0,1,2` or `0-4`."""
    seeds: list[int] = []
    for piece in text.split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,4}))?\s*", piece)):
            raise InputError(f"--seeds {text}: should look like 0,1,2 or 0-4")
        seeds += range(int(match[1]), int(match[2] or match[1]) + 1)
    if not seeds:
        raise InputError(f"--seeds {text}: names no seed")
    return seeds


def plan(
    file: Path | None,
    fixed: Mapping[str, Any],
    grid: Mapping[str, Sequence[Any]],
    seeds: Sequence[int],
    out: Path,
) -> list[Trial]:
    """Every run, with its settings checked, so that a mistake in the last shows before the first starts."""
    combinations = list(itertools.islice(itertools.product(*grid.values(), seeds), MAX_RUNS + 1))
    if len(combinations) > MAX_RUNS:
        raise InputError(f"the grid has more than {MAX_RUNS:,} runs")
    trials = {}
    for *values, seed in combinations:
        point = dict(zip(grid, values, strict=True))
        experiment = Experiment.read(file, {**fixed, **point, "seed": seed})
        folder = RunFolder(out / _name({**point, "seed": seed}))
        check_size(experiment.run.graph.nodes, Options(folder.path))
        tables = experiment.resolved()
        if folder.nodes.is_dir():
            require_same(folder, tables, experiment.schedule.graph)
        trials[folder.path] = Trial(point, experiment, folder)
    return list(trials.values())


def run_trials(trials: Sequence[Trial]) -> Iterator[tuple[Trial, dict[str, Any]]]:
    """Each with its summary. Finished runs are kept, others are resumed, and Ctrl-C ends the sweep."""
    for trial in trials:
        summary: dict[str, Any] = {}
        with suppress(InputError):
            summary = trial.folder.read_summary()
        wanted = 0 if trial.experiment.run.script else trial.experiment.run.rounds
        if summary.get("status") != "complete" or summary["rounds"] < wanted:
            try:
                summary = launch(trial.experiment, Options(trial.folder.path, resume=True))
            except Exception as error:  # in this point's data or model; the other points still count
                print(
                    f"error: {error}" if isinstance(error, InputError) else traceback_of(error),
                    file=sys.stderr,
                )
                summary = {"status": "failed"}
        yield trial, summary
        if summary["status"] == "interrupted":
            return


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _name(point: Mapping[str, Any]) -> str:
    """Readable where it can be, and distinct always."""
    exact = ",".join(f"{key}={show(value)}" for key, value in point.items())
    safe = re.sub(r"[^\w=,.+-]+", "_", exact)
    return (
        safe
        if safe == exact and len(safe) <= 120
        else f"{safe[:110]}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
    )
