"""`decentralized metrics`, and what all commands that read run folders share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from decentralized.atomic import output_file
from decentralized.cli import flags
from decentralized.errors import InputError, suggest

if TYPE_CHECKING:
    from decentralized.records.run import Run

RunFolders = Annotated[
    list[Path],
    typer.Argument(
        metavar="RUN_DIR...",
        help="Folders of runs or sweeps, or logs of decentralizepy. The machines of one run are merged.",
    ),
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="TEXT", help="Your name for a curve. Give one for each, in their order."),
]


def metrics(
    folders: RunFolders,
    output: Annotated[
        Path | None,
        flags.output(
            "PATH",
            "A file for csv, which is printed without one. A new folder for the other formats.",
        ),
    ] = None,
    format: Annotated[str, typer.Option(metavar="NAME", help="csv, tensorboard or decentralizepy.")] = "csv",
) -> None:
    """Export metrics as one tidy table, or for other tools.

    Example: decentralized metrics runs/full runs/topk -o metrics.csv
    """
    from decentralized.records.export import export_decentralizepy, export_tensorboard, write_table

    to_folder = {"tensorboard": export_tensorboard, "decentralizepy": export_decentralizepy}
    format = format.lower()
    if format != "csv" and format not in to_folder:
        raise InputError(f"--format: unknown format {format!r}. {suggest(format, ['csv', *to_folder])}")
    if output is None:
        if format != "csv":
            raise InputError(f"--format {format} writes a folder: name it with -o")
        write_table(read(folders), sys.stdout)
        return
    runs = read(folders)
    if format == "csv":
        with output_file(output) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
            write_table(runs, file)
    else:
        try:
            to_folder[format](runs, output)
        except OSError as error:
            raise InputError(f"{error.filename or output}: {error.strerror}") from None
    print(f"Wrote {output}")


def read(folders: list[Path]) -> "list[Run]":
    from decentralized.records.read import read_runs

    return read_runs(folders)
