"""A model as one file, with the description that says how to use it. Every export goes through here.

A safetensors file has the description as JSON in its metadata. A state dict from `torch.save` has it in
`_metadata`, where torch keeps its own notes, so that it stays a plain state dict.
"""

import json
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from decentralized import usercode
from decentralized.atomic import output_file
from decentralized.errors import InputError
from decentralized.records.folder import NodeFolder, RunFolder, read_versioned, write_versioned
from decentralized.records.store.blobs import MODEL, Piece, Store
from decentralized.records.store.files import load_torch_file, read_model
from decentralized.textfile import read_toml

FORMAT = 1  # of a description
DATA_KEYS = ("label", "ignore", "missing", "header", "decimal", "image_size")  # how its kind of file is read

Description = dict[str, Any]

_SUFFIXES = (".safetensors", ".pt", ".pth")
_KEY = "decentralized"
_IN_STORE = ".description.json"


def require_model_name(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: a model's name should end in .pt, .pth or .safetensors")


def write_model(pieces: Iterable[Piece], description: Description | None, path: Path) -> None:
    """`pieces` are canonical bytes. If they raise, as a damaged model's do, no file is left."""
    metadata = {"description": json.dumps(description)} if description else {}
    with output_file(path) as temporary, temporary.open("wb") as file:
        if path.suffix.lower() == ".safetensors":
            file.writelines(_with_metadata(iter(pieces), metadata) if metadata else pieces)
        else:
            import torch

            state: Any = OrderedDict(sorted(tensors_of(pieces).items()))
            state._metadata = {_KEY: metadata}
            torch.save(state, file)


def tensors_of(pieces: Iterable[Piece]) -> dict[str, Any]:
    from safetensors.torch import load

    return load(b"".join(map(bytes, pieces)))


def read_description(path: Path) -> Description | None:
    """Of a model file of either kind."""
    try:
        with safe_open(path, "numpy") as file:
            metadata: Any = file.metadata()
    except (OSError, SafetensorError):
        next(read_model(path))  # which explains what is wrong with anything but a state dict
        notes = getattr(load_torch_file(path), "_metadata", None)
        metadata = notes.get(_KEY) if isinstance(notes, Mapping) else None
    with suppress(TypeError, KeyError, ValueError):  # another program's metadata
        if isinstance(description := json.loads(metadata["description"]), dict):
            return _understood(description, path)
    return None


def describe_recipe(tables: Mapping[str, Any]) -> Description:
    """The part of a description that comes from an experiment's tables. It names no path of this machine."""
    model, loss = dict(tables.get("model", {})), tables.get("train", {}).get("loss", "cross-entropy")
    if usercode.is_reference(name := model.get("name", "")):
        model["name"] = Path(name).name
    data = {key: value for key, value in tables.get("data", {}).items() if key in DATA_KEYS}
    recipe = {"format": FORMAT, "model": model, "data": data, "loss": Path(loss).name}
    return json.loads(json.dumps(recipe, default=str))


def run_model(
    run: RunFolder, node: int | None, average: bool
) -> tuple[Iterator[Piece], Description | None, str]:
    """The model of `node`, the lowest that finished or the mean of all, its description, and whose it is."""
    if average and node is not None:
        raise InputError("give either --node or --average, not both")
    entries = run.read_summary().get("nodes", [])
    finished = [
        entry["id"] for entry in entries if entry.get("status") == "complete" and entry.get("model_sha256")
    ]
    if not finished or node not in (None, *finished):
        whose = "no node" if node is None else f"no node {node}"
        raise InputError(f"{run.path}: has {whose} that finished and saved a model")
    first = finished[0] if node is None else node
    description = _of_node(run.node(first))
    if average:
        return (
            _mean([run.node(each).model for each in finished]),
            description,
            f"the mean of {len(finished)} nodes",
        )
    return read_model(run.node(first).model), description, f"node {first}"


def stored_description(store: Store, id: str) -> Description | None:
    """An id is of the tensors alone. The rest is beside them, in the linked file, or with the run's node."""
    for folder in store.folders:
        model, node = folder / (id + MODEL), NodeFolder(folder.parent)
        if (beside := folder / (id + _IN_STORE)).is_file():
            return _understood(read_versioned(beside)["description"], beside)
        if model.is_symlink() and model.is_file():
            return read_description(model)
        if model.is_file() and node.result.is_file() and node.model.is_file():
            return _of_node(node)
    return None


def store_description(store: Store, id: str, description: Description | None) -> None:
    if description:
        try:
            write_versioned(store.folder / (id + _IN_STORE), {"description": description})
        except OSError as error:
            raise InputError(f"{store.folder}: cannot write: {error.strerror}") from None


def _understood(description: Description, origin: Path) -> Description:
    if isinstance(version := description.get("format"), int) and version > FORMAT:
        raise InputError(f"{origin}: was written by a later version. Upgrade decentralized.")
    return description


def _of_node(node: NodeFolder) -> Description | None:
    """A model from before descriptions named the architecture gets it from the run's experiment."""
    description, experiment = read_description(node.model), RunFolder(node.path.parent.parent).experiment
    if description and "columns" in description and "model" not in description and experiment.is_file():
        return description | describe_recipe(read_toml(experiment))
    return description


def _with_metadata(pieces: Iterator[Piece], metadata: dict[str, str]) -> Iterator[Piece]:
    start = bytearray()
    while len(start) < 8 or len(start) < 8 + int.from_bytes(start[:8], "little"):
        start += next(pieces)
    end = 8 + int.from_bytes(start[:8], "little")
    try:
        table = json.loads(start[8:end])
    except ValueError:
        for _ in pieces:  # the reader says at its end that the model is damaged
            pass
        raise
    text = json.dumps({"__metadata__": metadata, **table}, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text + start[end:]
    yield from pieces


def _mean(models: list[Path]) -> Iterator[Piece]:
    """Integer and bool tensors are those of the first."""
    from decentralized.records.store.tensors import canonical

    first = tensors_of(read_model(models[0]))
    sums = {name: tensor.double().clone() for name, tensor in first.items() if tensor.is_floating_point()}
    for path in models[1:]:
        state = tensors_of(read_model(path))
        for name, total in sums.items():
            if name not in state or state[name].shape != total.shape:
                raise InputError(f"{path}: has no {name} like that of {models[0]}, so they have no mean")
            total += state[name]
    yield from canonical(
        first | {name: (total / len(models)).to(first[name].dtype) for name, total in sums.items()}
    )
