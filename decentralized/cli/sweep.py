"""`decentralized sweep`: variants, a grid of settings and seeds, and a table of what they gave."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli.flags import EngineName, ExperimentFile, ExperimentFlags, new_folder, with_flags
from decentralized.errors import InputError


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
    from decentralized.plots.table import write_table
    from decentralized.records.summary import EXIT_CODES
    from decentralized.records.sweep import SweepFolder
    from decentralized.runner.sweep import Sweep, parse_axes, parse_seeds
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
    statuses = set()
    for number, (trial, summary) in enumerate(asked.run(trials), start=1):
        print(f"[{number}/{len(trials)}] {trial.folder.path.name}: {summary['status']}", file=sys.stderr)
        statuses.add(summary["status"])
    folder = SweepFolder(out)
    print(f"{write_table(folder)}\nWrote {folder.table}")
    print(f"Draw it with: decentralized plot curves {shlex.quote(str(out))} -o figure.pdf")
    mixed = "interrupted" if "interrupted" in statuses else "degraded"
    raise typer.Exit(EXIT_CODES[statuses.pop() if len(statuses) == 1 else mixed])
