"""`decentralized sweep`: variants, a grid of settings and seeds, and a table of what they gave."""

import csv
import shlex
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from decentralized.atomic import output_file
from decentralized.cli.flags import EngineName, ExperimentFile, ExperimentFlags, new_folder, with_flags
from decentralized.errors import InputError

Summaries = dict[tuple[str, ...], list[dict[str, Any]]]  # by the variant and the grid's values


@with_flags(without=["seed"])
def sweep(
    flags: ExperimentFlags,
    file: ExperimentFile = None,
    variants: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.toml", help="Try each of its tables: a name, and the settings that it changes."
        ),
    ] = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="TABLE.KEY=A,B,...", help="Try each value. May be repeated.")
    ] = None,
    seeds: Annotated[
        str, typer.Option(metavar="A,B,...", help="Each variant and point of the grid is run with each.")
    ] = "0,1,2",
    engine: Annotated[EngineName, typer.Option(help="Where the nodes of each run live.")] = EngineName.local,
) -> None:
    """Run variants or a grid of settings with several seeds, and print means and spreads.

    Example: decentralized sweep --grid sharing.method=full,delta --grid train.lr=0.05,0.1 --seeds 0,1,2
    """
    from decentralized.records.summary import EXIT_CODES
    from decentralized.records.sweep import SweepFolder
    from decentralized.runner.sweep import Sweep, parse_axes, parse_seeds, show
    from decentralized.runner.variants import read_variants

    if flags.resume and flags.out is None:
        raise InputError("--resume needs the sweep's folder: pass it as --out DIR")
    out = flags.out or new_folder("sweep")
    if out.exists() and not flags.resume and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose another, or go on with --resume.")
    named = read_variants(variants) if variants else {}
    asked = Sweep(
        file, flags.overrides(), named, parse_axes(grid or []), parse_seeds(seeds), out, engine.value
    )
    trials = asked.plan()
    summaries: Summaries = defaultdict(list)
    for number, (trial, summary) in enumerate(asked.run(trials), start=1):
        print(f"[{number}/{len(trials)}] {trial.folder.path.name}: {summary['status']}", file=sys.stderr)
        summaries[tuple(map(show, trial.point.values()))].append(
            _without_start_up(summary, trial.folder.path)
        )
    _write_table(list(trials[0].point), summaries, SweepFolder(out).table)
    print(f"Draw it with: decentralized plot curves {shlex.quote(str(out))} -o figure.pdf")
    statuses = {summary["status"] for group in summaries.values() for summary in group}
    mixed = "interrupted" if "interrupted" in statuses else "degraded"
    raise typer.Exit(EXIT_CODES[statuses.pop() if len(statuses) == 1 else mixed])


def _without_start_up(summary: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Its seconds count from the first round, as on the curves."""
    from decentralized.records.read import read_run

    return summary | {"seconds": read_run(folder).seconds} if summary["status"] == "complete" else summary


def _write_table(keys: list[str], summaries: Summaries, path: Path) -> None:
    """Only complete runs count. A spread is the standard deviation over the seeds."""
    from decentralized.records.export import as_text

    names = dict.fromkeys(
        name
        for group in summaries.values()
        for summary in group
        for name, value in summary.items()
        if isinstance(value, int | float) and name not in ("format", "rounds", "startup_seconds")
    )
    printed = [[*keys, "runs", *names]]
    saved: list[list[Any]] = [
        [*keys, "runs", *(f"{name}_{kind}" for name in names for kind in ("mean", "std"))]
    ]
    for point, group in summaries.items():
        complete = [summary for summary in group if summary["status"] == "complete"]
        spreads = [_spread([s[name] for s in complete if s.get(name) is not None]) for name in names]
        cells = [
            "" if mean is None else f"{mean:.4g}" + ("" if std is None else f" ± {std:.2g}")
            for mean, std in spreads
        ]
        printed.append([*point, f"{len(complete)}/{len(group)}", *cells])
        saved.append([*point, len(complete), *(number for pair in spreads for number in pair)])
    with output_file(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows([as_text(c) if isinstance(c, str) else c for c in row] for row in saved)
    widths = [max(map(len, column)) for column in zip(*printed, strict=True)]
    for row in printed:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print(f"Wrote {path}")


def _spread(values: list[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None
