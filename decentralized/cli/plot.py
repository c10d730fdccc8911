"""`decentralized plot`: pictures of runs."""

from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli import flags
from decentralized.cli.results import Labels, RunFolders, read

plot = typer.Typer(
    help="Draw pictures of runs.\n\nExample: decentralized plot curves runs/full runs/topk -o curves.png",
    no_args_is_help=True,
)

Picture = Annotated[Path, flags.output("FILE", "A .png, .svg or .pdf file.")]
OneNode = Annotated[int | None, typer.Option(metavar="ID", help="By default the lowest id.")]


@plot.command()
def curves(
    folders: RunFolders,
    output: Picture = Path("curves.png"),
    x: Annotated[str, typer.Option("--x", "-x", metavar="AXIS", help="rounds, bytes or time.")] = "rounds",
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Draw this, not accuracy, reward and loss. May be repeated."),
    ] = None,
    label: Labels = None,
    width: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="column, page or a length such as 8.5cm for a paper, or screen. "
            "By default column for .pdf and .svg, and else screen.",
        ),
    ] = None,
    log_y: Annotated[bool, typer.Option("--log-y", help="Draw the metrics on a log scale.")] = False,
    y_range: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Show only these values of the first metric."),
    ] = None,
) -> None:
    """Accuracy and loss, with the spread over seeds, or else over nodes.

    Example: decentralized plot curves runs/sweep --x bytes -o figure.pdf
    """
    from decentralized.plots.curves import plot_curves

    caption = plot_curves(
        read(folders),
        output,
        x=x.lower(),
        metrics=metric or (),
        names=label or (),
        width=width,
        log_y=log_y,
        y_range=y_range,
    )
    print(f"{caption}\nWrote {output}")


@plot.command()
def shared(
    folders: RunFolders,
    output: Picture = Path("shared.png"),
    node: OneNode = None,
) -> None:
    """How often a node shared each parameter and layer.

    Example: decentralized plot shared runs/topk --node 3 -o shared.png
    """
    from decentralized.plots.shared import plot_shared

    plot_shared(read(folders), output, node=node)
    print(f"Wrote {output}")


@plot.command()
def masks(folders: RunFolders, output: Picture = Path("masks.png")) -> None:
    """Sparse training: each layer's density, and how far neighbours' masks overlap.

    Example: decentralized plot masks runs/masked -o masks.png
    """
    from decentralized.plots.shared import plot_masks

    plot_masks(read(folders), output)
    print(f"Wrote {output}")


@plot.command()
def day(
    folders: RunFolders,
    output: Picture = Path("day.png"),
    node: OneNode = None,
    day: Annotated[int, typer.Option(metavar="N", help="Which of the held-out days, from 0.")] = 0,
) -> None:
    """A home's decisions over one day, against price and sun.

    Example: decentralized plot day runs/homes --node 3 --day 5 -o day.png
    """
    from decentralized.plots.day import plot_day

    plot_day(read(folders), output, node=node, day=day)
    print(f"Wrote {output}")
