"""A sweep's table: for each point in its folder, the mean and standard deviation over the seeds."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from decentralized.atomic import output_file
from decentralized.errors import InputError
from decentralized.plots.groups import as_text, group_runs
from decentralized.records import export
from decentralized.records.read import read_run
from decentralized.records.run import Run
from decentralized.records.sweep import Point, SweepFolder

_NO_RESULTS = ("format", "rounds", "startup_seconds")


class _Row(NamedTuple):
    point: Point
    results: list[dict[str, float]]  # of its complete runs
    asked: int  # how many runs it should have


def write_table(folder: SweepFolder) -> str:
    """Saves it as CSV, and returns it in columns for a terminal."""
    rows = list(_rows(folder))
    keys = dict.fromkeys(key for row in rows for key in row.point)
    names = dict.fromkeys(name for row in rows for results in row.results for name in results)
    printed = [[*keys, "runs", *names]]
    saved: list[list[Any]] = [
        [*keys, "runs", *(f"{name}_{kind}" for name in names for kind in ("mean", "std"))]
    ]
    for point, results, asked in rows:
        values = [as_text(point.get(key, "")) for key in keys]
        spreads = [_spread([own[name] for own in results if name in own]) for name in names]
        cells = [
            "" if mean is None else f"{mean:.4g}" + ("" if std is None else f" ± {std:.2g}")
            for mean, std in spreads
        ]
        printed.append([*values, f"{len(results)}/{asked}", *cells])
        saved.append([*values, len(results), *(number for pair in spreads for number in pair)])
    with output_file(folder.table) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [export.as_text(c) if isinstance(c, str) else c for c in row] for row in saved
        )
    widths = [max(map(len, column)) for column in zip(*printed, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in printed)


def _rows(folder: SweepFolder) -> Iterator[_Row]:
    """A point whose seeds were run with different settings gets a row for each, as it gets a curve."""
    points, alike = folder.points(), defaultdict(list)
    for name, point in points.items():
        alike[as_text(point)].append(name)
    for names in alike.values():
        runs, point = [], points[names[0]]
        for name in names:
            with suppress(InputError):  # it has not started
                runs.append(read_run(folder.path / name))
        complete = [run for run in runs if run.status == "complete"]
        if len(groups := group_runs(complete)) <= 1:
            yield _Row(point, list(map(_results, complete)), len(names))
            continue
        for group in groups:
            yield _Row(point | {"differs": group.label}, list(map(_results, group.runs)), len(group.runs))


def _results(run: Run) -> dict[str, float]:
    """The numbers of its summary. Its seconds count from the first round, as on the curves."""
    return {
        name: value
        for name, value in (run.summary | {"seconds": run.seconds}).items()
        if isinstance(value, int | float) and name not in _NO_RESULTS
    }


def _spread(values: list[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None
