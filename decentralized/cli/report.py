"""`decentralized report`: one page about runs."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli import flags
from decentralized.cli.results import Labels, RunFolders, read
from decentralized.errors import InputError


def report(
    folders: RunFolders,
    output: Annotated[Path | None, flags.output("FILE.html", "By default report.html.")] = None,
    label: Labels = None,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow",
            help="Serve a page that keeps up with running experiments, to this machine only, until Ctrl-C. "
            "Then write the file, if -o names one.",
        ),
    ] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For --follow; 0 takes a free one.")] = 0,
    wait: Annotated[
        int,
        typer.Option(min=0, metavar="SECONDS", help="For --follow: how long to wait for a run to appear."),
    ] = 120,
) -> None:
    """Write one HTML file about runs or a sweep, which works offline.

    Example: decentralized report runs/full runs/topk -o report.html
    """
    from decentralized.plots.report.page import write_report
    from decentralized.plots.report.server import Follower, ReportServer

    if output is not None and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output}: a report's name should end in .html")
    labels: Sequence[str] = label or ()
    if follow:
        _wait_for(folders, wait)
        follower = Follower(folders, labels)
        with ReportServer(follower, port) as server, suppress(KeyboardInterrupt):
            print(f"Following at {server.url} (Ctrl-C stops)", flush=True)
            server.serve_forever()
        if output is None:
            return
        follower.content()
        labels = follower.labels
    output = output or Path("report.html")
    write_report(read(folders), output, labels)
    print(f"Wrote {output}")


def _wait_for(folders: list[Path], seconds: int) -> None:
    """A run takes its folder only once it has loaded its data. A folder that never comes is refused later."""
    end = time.monotonic() + seconds
    for folder in folders:
        if seconds and _is_to_come(folder):
            print(f"Waiting up to {seconds} s for a run in {folder}", file=sys.stderr, flush=True)
        while _is_to_come(folder) and time.monotonic() < end:
            time.sleep(0.2)


def _is_to_come(folder: Path) -> bool:
    """Whether it is missing or empty, or a run or a sweep is just taking it."""
    from decentralized.records.folder import RunFolder
    from decentralized.records.sweep import SweepFolder

    run = RunFolder(folder)
    if folder.is_file() or run.summary.exists() or any(folder.glob("*/summary.json")):
        return False
    begun = run.nodes.exists() or run.private.exists() or SweepFolder(folder).exists()
    return begun or not any(folder.glob("[!.]*"))
