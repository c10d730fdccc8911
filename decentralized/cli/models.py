"""`decentralized models`: a store of models on disk, their means, and the check of how one was made."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from decentralized.cli import flags
from decentralized.errors import InputError
from decentralized.records.folder import RunFolder

if TYPE_CHECKING:
    from decentralized.records.store.blobs import Store

app = typer.Typer(
    help="Keep, average and verify models, offline. The start of an id is enough to name it.\n\n"
    "\b\nExample:\n  decentralized models average a.pth b.pth --weights 600,400 -o mean.safetensors",
    no_args_is_help=True,
)

_DEFAULT = Path("models")
StoreFolder = Annotated[
    Path,
    typer.Option(
        "--store",
        metavar="DIR",
        parser=flags.at_home,
        help="A store, or a run folder for those of all its nodes.",
    ),
]


@app.command()
def add(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="safetensors, or .pth state dicts.")],
    store: StoreFolder = _DEFAULT,
) -> None:
    """Copy models into the store, and print their ids.

    The same tensors get the same id, whatever file they come in.

    \b
    Example:
      decentralized models add a.safetensors b.pth
    """
    from decentralized.records.model_file import read_description, store_description
    from decentralized.records.store.files import open_store, read_model

    opened = open_store(store)
    for file in files:
        id = opened.put(read_model(file))
        store_description(opened, id, read_description(file))
        print(f"{id}  {file}")


@app.command("list")
def list_(store: StoreFolder = _DEFAULT) -> None:
    """Print the models and manifests in the store, and check each against its id.

    Exits with 1 if any is damaged.

    \b
    Example:
      decentralized models list --store runs/w1
    """
    from decentralized.records.store.blobs import MANIFEST, MODEL, BlobError
    from decentralized.records.store.files import describe, open_store

    opened, damaged = open_store(store), False
    found = [(id, kind) for kind in (MODEL, MANIFEST) for id in opened.ids(kind)]
    if not found:
        raise InputError(f"{store}: holds no models. Add some, or name another folder with --store.")
    for id, kind in found:
        try:
            print(f"{id}  {describe(opened, id, kind)}")
        except BlobError as error:
            print(f"{id}  {error}")
            damaged = True
    raise typer.Exit(damaged)


@app.command()
def average(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Ids or files.")],
    weights: Annotated[
        str | None, typer.Option(metavar="W,W,...", help="Such as sample counts. By default all are 1.")
    ] = None,
    genesis: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that they were trained from.")
    ] = None,
    out: Annotated[Path | None, flags.output("FILE", "Export it too.")] = None,
    store: StoreFolder = _DEFAULT,
) -> None:
    """Put the weighted mean of models into the store, with a manifest of how it was made.

    The store only links to a safetensors file. Add it too if it may change or move.

    \b
    Example:
      decentralized models average a.pth b.pth --weights 600,400 -o mean.safetensors
    """
    from decentralized.records.model_file import require_model_name, store_description
    from decentralized.records.store import manifest as manifests
    from decentralized.records.store.files import find_or_link, open_store

    numbers = [1] * len(models) if weights is None else _parse_weights(weights, len(models))
    if out:
        require_model_name(out)
    opened = open_store(store)
    origin = find_or_link(opened, genesis) if genesis else None
    ids = [find_or_link(opened, name) for name in models]
    inputs = [manifests.Input(id=id, weight=weight) for id, weight in sorted(zip(ids, numbers, strict=True))]
    try:
        mean = manifests.average(opened, inputs)
    except InputError as error:
        message = str(error)
        for id, name in zip(ids, models, strict=True):  # the user's own names, except within a path
            message = message.replace(f"{id} ", f"{name} ")
        raise InputError(message) from None
    store_description(opened, mean, _common_description(opened, dict(zip(models, ids, strict=True))))
    result = manifests.Input(id=mean, weight=manifests.total_weight(inputs), inputs=inputs)
    print(f"model     {mean}")
    print(f"manifest  {manifests.Manifest(format=1, genesis=origin, result=result).save(opened)}")
    if out:
        _export(opened, mean, out)


@app.command()
def verify(
    what: Annotated[
        str, typer.Argument(metavar="MANIFEST", help="Its id or file, its result's id, or a run folder.")
    ],
    store: StoreFolder = _DEFAULT,
) -> None:
    """Recompute a manifest's result from its inputs.

    Exits with 1 if that gives another model, or if an input is missing or damaged.

    \b
    Example:
      decentralized models verify runs/w1
    """
    from decentralized.records.store import manifest as manifests
    from decentralized.records.store.files import find_manifest, open_store

    claimed = None
    if (run := Path(what)).is_dir():
        claimed = _named_in_summary(run, "consolidated_id")
        store, what = run, _named_in_summary(run, "manifest_id")
    opened = open_store(store)
    if Path(what).is_file():
        opened.folders.append(Path(what).parent)
    manifest = find_manifest(opened, what)
    if problem := manifests.verify(opened, manifest, claimed):
        print(f"Not verified: {problem}")
        raise typer.Exit(1)
    count, result = len(list(manifest.result.given())), manifest.result
    print(f"Verified: {result.id} is the mean of {count} model{'s' * (count > 1)} of weight {result.weight}")
    for node, reason in (manifest.left_out or {}).items():
        print(f"  node {node} is left out: {reason}")


@app.command()
def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An id, or a run folder for its result.")],
    out: Annotated[Path, flags.output("FILE", ".safetensors, .pth or .pt.")],
    store: StoreFolder = _DEFAULT,
) -> None:
    """Write a stored model to a file, just as `decentralized export` does.

    \b
    Example:
      decentralized models export runs/w1 -o final.pth
    """
    from decentralized.records.model_file import require_model_name
    from decentralized.records.store.files import find_model, open_store

    require_model_name(out)
    if Path(model).is_dir():
        store, model = Path(model), _named_in_summary(Path(model), "consolidated_id")
    opened = open_store(store)
    _export(opened, find_model(opened, model), out)


def _export(store: "Store", id: str, out: Path) -> None:
    from decentralized.records.model_file import stored_description, write_model

    write_model(store.reader(id).pieces(), stored_description(store, id), out)
    print(f"Wrote {out}")


def _common_description(store: "Store", ids: dict[str, str]) -> dict[str, Any] | None:
    """`ids` are by the user's names. Models that encode their inputs differently have a mean with none."""
    from decentralized.records.model_file import read_description, stored_description

    found = {
        name: read_description(Path(name)) if Path(name).is_file() else stored_description(store, id)
        for name, id in ids.items()
    }
    described = [(name, description) for name, description in found.items() if description]
    for name, description in described[1:]:
        for key in ("columns", "classes", "categories", "flagged", "mean", "scale"):
            if (description.get(key) or None) != (described[0][1].get(key) or None):
                logging.getLogger(__name__).warning(
                    f"{described[0][0]} and {name} differ in their {key}, so their mean cannot predict from "
                    "raw rows. Give all runs the same data.encoding."
                )
                return None
    return described[0][1] if described else None


def _named_in_summary(run: Path, key: str) -> str:
    from decentralized.records.store.blobs import is_id

    folder = RunFolder(run)
    if not isinstance(id := folder.read_summary().get(key), str):
        raise InputError(f"{folder.summary}: has no {key}, so the run did not end with one model")
    if not is_id(id):
        raise InputError(f"{folder.summary}: {key}: {id!r:.70} is not an id")
    return id


def _parse_weights(text: str, count: int) -> list[int | float]:
    weights: list[int | float] = []
    for word in text.replace(",", " ").split():
        try:
            weight = float(word)
        except ValueError:
            weight = math.nan
        if not 0 < weight < 2**53:
            raise InputError(f"--weights: {word!r} should be a number above 0 and below 2^53")
        weights.append(int(weight) if weight.is_integer() else weight)
    if len(weights) != count:
        raise InputError(f"--weights: should be one for each of the {count} models, not {len(weights)}")
    return weights
