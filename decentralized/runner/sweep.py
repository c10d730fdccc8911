"""One experiment over variants, a grid of settings, and seeds."""

import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from decentralized.errors import InputError
from decentralized.peer.overrides import parse_assignments
from decentralized.records.folder import RunFolder
from decentralized.records.sweep import VARIANT, SweepFolder
from decentralized.runner import local, ray_engine
from decentralized.runner.experiment import Experiment
from decentralized.runner.options import Options
from decentralized.runner.run_lock import require_same
from decentralized.runner.site import check_size
from decentralized.settings import flatten
from decentralized.usercode import traceback_of

MAX_RUNS = 10_000
_VALUE = re.compile(r"""(?:\[[^\]]*\]|"[^"]*"|'[^']*'|[^,])+""")  # a comma in brackets or quotes stays


class Trial(NamedTuple):
    point: dict[str, Any]  # the variant's name, and one value for each key of the grid
    experiment: Experiment
    folder: RunFolder


@dataclass(frozen=True)
class Sweep:
    """Each variant is run at each point of the grid, with each seed."""

    file: Path | None
    fixed: Mapping[str, Any]  # the settings of all runs, over those of the file
    variants: Mapping[str, Mapping[str, Any]]
    grid: Mapping[str, Sequence[Any]]
    seeds: Sequence[int]
    out: Path
    engine: str = "local"

    def plan(self) -> list[Trial]:
        """Every run, with its settings checked, so that a mistake shows before the first starts."""
        for name, settings in self.variants.items():
            for key in {*map(str.lower, settings)} & {*map(str.lower, self.grid)}:
                raise InputError(f"--grid {key}: the variant {name!r:.60} sets it too")
        axes = {VARIANT: list(self.variants), **self.grid} if self.variants else self.grid
        combinations = list(itertools.islice(itertools.product(*axes.values(), self.seeds), MAX_RUNS + 1))
        if len(combinations) > MAX_RUNS:
            raise InputError(f"the sweep has more than {MAX_RUNS:,} runs")
        trials = [self._trial(dict(zip(axes, values, strict=True)), seed) for *values, seed in combinations]
        return list({trial.folder.path: trial for trial in trials}.values())

    def run(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, dict[str, Any]]]:
        """Each with its summary. Finished runs are kept, others are resumed, and Ctrl-C ends the sweep."""
        if self.engine == "ray":
            with ExitStack() as stack:
                ray_engine.connect(stack)  # with no cluster, say so once
        launch = ray_engine.launch if self.engine == "ray" else local.launch
        SweepFolder(self.out).add_points({trial.folder.path.name: trial.point for trial in trials})
        for trial in trials:
            summary = _summary(trial.folder)
            wanted = 0 if trial.experiment.run.script else trial.experiment.run.rounds
            if summary.get("status") != "complete" or summary["rounds"] < wanted:
                try:
                    summary = launch(trial.experiment, self._options(trial.folder))
                except Exception as error:  # in this point's data or model; the other points still count
                    cause = f"error: {error}" if isinstance(error, InputError) else traceback_of(error)
                    print(cause, file=sys.stderr)
                    summary = {"status": "failed"}
            yield trial, summary
            if summary["status"] == "interrupted":
                return

    def _trial(self, point: dict[str, Any], seed: int) -> Trial:
        variant = self.variants[point[VARIANT]] if self.variants else {}
        settings = {**self.fixed, **variant, **{key: point[key] for key in self.grid}, "seed": seed}
        folder = RunFolder(self.out / _name({**point, "seed": seed}))
        try:
            experiment = Experiment.read(self.file, settings)
            if self.engine != "ray":
                check_size(experiment.run.graph.nodes, self._options(folder))
            tables, graph = experiment.resolved(), experiment.schedule.graph
        except InputError as error:
            raise InputError(f"variant {point[VARIANT]!r:.60}: {error}" if variant else str(error)) from None
        if folder.nodes.is_dir():
            try:
                require_same(folder, tables, graph)
                self._require_same_conditions(folder, tables)
            except InputError as error:
                raise InputError(f"{str(error).rstrip('.')}. To run it anew, delete that folder.") from None
        return Trial(point, experiment, folder)

    def _options(self, folder: RunFolder) -> Options:
        return Options(folder.path, resume=True, simulated=self.engine == "simulate")

    def _require_same_conditions(self, folder: RunFolder, tables: Mapping[str, Any]) -> None:
        """A single run may resume under others. In a sweep, its old results would pass for the new ones."""
        if (summary := _summary(folder)).get("status") != "complete":
            return
        if ("real_seconds" in summary) != (self.engine == "simulate"):
            was = "simulated" if "real_seconds" in summary else "not simulated"
            raise InputError(
                f"--resume: {folder.path} was {was}, so its times do not compare. Keep the --engine."
            )
        saved = Experiment.read(folder.experiment)
        before, now = flatten(saved.resolved()), flatten(tables)
        for key in now if saved.run.script else before | now:  # a script's folder has what it gave to `join`
            if key.startswith(("network.", "simulation.", "script.args")) and before.get(key) != now.get(key):
                raise InputError(
                    f"--resume: {folder.path} was run with {key} = {before.get(key)}, not {now.get(key)}"
                )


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
        if not (match := re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", piece)):
            raise InputError(f"--seeds {text}: should look like 0,1,2 or 0-4")
        if not (named := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"--seeds {text}: {piece.strip()} names no seed")
        seeds += named[: MAX_RUNS + 1]
    return seeds


def _summary(folder: RunFolder) -> dict[str, Any]:
    with suppress(InputError):
        return folder.read_summary()
    return {}


def _name(point: Mapping[str, Any]) -> str:
    """Readable where it can be, and distinct always."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in point.items()}
    exact = ",".join(f"{key}={text}" for key, text in texts.items())
    safe = re.sub(r"[^\w=,.+-]+", "_", exact)
    return (
        safe
        if safe == exact and len(safe) <= 120
        else f"{safe[:110]}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
    )
