"""`decentralized report`: one page about runs."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli import flags
from decentralized.cli.results import RunFolders, read
from decentralized.errors import InputError


def report(
    folders: RunFolders,
    output: Annotated[Path | None, flags.output("FILE.html", "By default report.html.")] = None,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow",
            help="Serve a page that keeps up with running experiments, to this machine only, until Ctrl-C. "
            "Then write the file, if -o names one.",
        ),
    ] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For --follow; 0 takes a free one.")] = 0,
) -> None:
    """Write one HTML file about runs, which works offline.

    Example: decentralized report runs/full runs/topk -o report.html
    """
    from decentralized.plots.report.page import ReportServer, write_report

    if output is not None and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output}: a report's name should end in .html")
    if follow:
        with ReportServer(folders, port) as server, suppress(KeyboardInterrupt):
            print(f"Following at {server.url} (Ctrl-C stops)", flush=True)
            server.serve_forever()
        if output is None:
            return
    output = output or Path("report.html")
    write_report(read(folders), output)
    print(f"Wrote {output}")
