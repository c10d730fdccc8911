"""`decentralized export`: a run's model, for use elsewhere."""

from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli import flags
from decentralized.errors import InputError
from decentralized.records.folder import RunFolder


def export(
    folder: Annotated[Path, typer.Argument(metavar="RUN_DIR")],
    output: Annotated[Path, flags.output("FILE", "A .pt, .pth or .safetensors file.")] = Path("model.pt"),
    node: Annotated[
        int | None, typer.Option(metavar="ID", help="By default the lowest that finished.")
    ] = None,
    average: Annotated[
        bool, typer.Option("--average", help="The plain mean of all nodes that finished.")
    ] = False,
) -> None:
    """Write a run's model as a state dict that plain PyTorch loads.

    Example: decentralized export runs/demo -o model.pt
    """
    from decentralized.records.export import export_state_dict

    run = RunFolder(folder)
    if output.suffix.lower() not in (".pt", ".pth", ".safetensors"):
        raise InputError(f"{output}: a model's name should end in .pt, .pth or .safetensors")
    if average and node is not None:
        raise InputError("give either --node or --average, not both")
    entries = run.read_summary().get("nodes", [])
    finished = [
        entry["id"] for entry in entries if entry.get("status") == "complete" and entry.get("model_sha256")
    ]
    if not finished or node not in (None, *finished):
        whose = "no node" if node is None else f"no node {node}"
        raise InputError(f"{folder}: has {whose} that finished and saved a model")
    chosen = finished if average else [finished[0] if node is None else node]
    export_state_dict([run.node(each).model for each in chosen], output)
    whose = f"the mean of {len(chosen)} nodes" if average else f"node {chosen[0]}"
    print(f"Wrote {output}, the model of {whose}")
