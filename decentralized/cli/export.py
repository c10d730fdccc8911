"""`decentralized export` and `evaluate`: a trained model, for use elsewhere and on other data."""

import json
from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli import flags
from decentralized.records.folder import RunFolder, plain

Node = Annotated[int | None, typer.Option(metavar="ID", help="By default the lowest that finished.")]
Average = Annotated[bool, typer.Option("--average", help="The plain mean of all nodes that finished.")]


def export(
    folder: Annotated[Path, typer.Argument(metavar="RUN_DIR")],
    output: Annotated[Path, flags.output("FILE", "A .pt, .pth or .safetensors file.")] = Path("model.pt"),
    node: Node = None,
    average: Average = False,
) -> None:
    """Write a run's model as a state dict, with all that it takes to predict from raw rows.

    Plain PyTorch loads it, and so does decentralized.load_model.

    Example: decentralized export runs/demo -o model.pt
    """
    from decentralized.records.model_file import require_model_name, run_model, write_model

    require_model_name(output)
    pieces, description, whose = run_model(RunFolder(folder), node, average)
    write_model(pieces, description, output)
    print(f"Wrote {output}, the model of {whose}")


def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL|RUN_DIR", help="A file, a run folder or a stored id.")
    ],
    data: Annotated[
        Path,
        typer.Option(metavar="FILE", parser=flags.at_home, help="Samples with labels: a file or a folder."),
    ],
    node: Node = None,
    average: Average = False,
    store: Annotated[Path, typer.Option(metavar="DIR", parser=flags.at_home, help="Where an id is.")] = Path(
        "models"
    ),
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Such as data.label=outcome or model.name=mine.py:model."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a trained model on a file of samples, read and encoded as its training data was.

    Example: decentralized evaluate runs/experiment --data test.csv
    """
    from decentralized.peer.overrides import override, parse_assignments
    from decentralized.tasks.saved import SavedModel

    saved = SavedModel.open(flags.at_home(model), node=node, average=average, store=store)
    scores = saved.evaluate(data, override(saved.tables, parse_assignments(assignments or [])))
    if as_json:
        print(json.dumps(plain(scores)))
        return
    print(f"{saved.name} on {data}")
    for name, value in scores.items():
        shown = (
            f"{value:,}" if name == "samples" else f"{value:.1%}" if name == "accuracy" else f"{value:.4g}"
        )
        print(f"{name:<{max(map(len, scores))}}  {shown}")
