"""The models and manifests that a user names, and model files as canonical bytes."""

import math
import pickle
import warnings
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from decentralized.errors import InputError
from decentralized.records.store.blobs import BLOCK, MANIFEST, MODEL, PREFIX, Linked, Piece, Store, is_id
from decentralized.records.store.layout import header, in_order, read_entries, values_start
from decentralized.records.store.manifest import Manifest
from decentralized.textfile import read_json

_WRAPPERS = ("state_dict", "model_state_dict", "model")  # where training checkpoints keep the model


def open_store(folder: Path) -> Store:
    """A run folder stands for the stores of all its nodes, and is written to in `store`."""
    if folder.is_file():
        raise InputError(f"{folder}: a store is a folder, and this is a file")
    if (folder / "nodes").is_dir() or (folder / "store").is_dir():
        return Store(folder / "store", sorted(folder.glob("nodes/*/store")))
    return Store(folder)


def find_model(store: Store, name: str) -> str:
    return name if is_id(name) else _complete(name, store.ids(MODEL), store, "model")


def find_or_link(store: Store, name: str) -> str:
    """A file is linked into the store if it can be read where it lies, and else copied."""
    if not _names_a_file(name):
        return find_model(store, name)
    path = Path(name)
    return store.link(path, read_model) if is_linkable(path) else store.put(read_model(path))


def find_manifest(store: Store, name: str) -> Manifest:
    if _names_a_file(name):
        return Manifest.of(read_json(name), name)
    ids = store.ids(MANIFEST)
    if any(id.startswith(name) for id in ids):
        return Manifest.load(store, _complete(name, ids, store, "manifest"))
    by_result = {(manifest := Manifest.load(store, id)).result.id: manifest for id in ids}
    return by_result[_complete(name, list(by_result), store, "manifest")]


def describe(store: Store, id: str, kind: str) -> str:
    if kind == MANIFEST:
        return f"manifest of {Manifest.load(store, id).result.id}"
    reader = store.reader(id)
    reader.finish()
    values = sum(math.prod(entry.shape) for entry in read_entries(reader.path))
    link = f", linked to {reader.path}" if isinstance(reader, Linked) else ""
    return f"model of {values:,} values, {decimal(reader.path.stat().st_size)}{link}"


def _names_a_file(name: str) -> bool:
    return not name.startswith(PREFIX) or Path(name).exists()


def _complete(start: str, ids: list[str], store: Store, what: str) -> str:
    found = [id for id in ids if id.startswith(start)]
    if not found:
        raise InputError(f"{start}: no such {what} in {store.folder}. Name another folder with --store.")
    if len(found) > 1:
        raise InputError(f"{start}: {len(found)} ids begin like this, so give more of it")
    return found[0]


def read_model(path: Path) -> Iterator[Piece]:
    """A safetensors file or one of `torch.save`, whatever its name. Only the latter needs torch."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] == b"{":
            yield from _read_safetensors(path)
        elif start.startswith((b"PK\x03\x04", b"\x80")):
            yield from _read_state_dict(path)
        else:
            raise InputError(f"{path}: neither a safetensors file nor a state dict from torch.save")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def is_linkable(path: Path) -> bool:
    """Whether its values lie in the canonical order, as in all that the safetensors library writes."""
    try:
        entries = [entry for entry in read_entries(path) if entry.size]
    except InputError:
        return False
    return entries == in_order(entries)


def _read_safetensors(path: Path) -> Iterator[Piece]:
    if not (entries := read_entries(path)):
        raise InputError(f"{path}: holds no tensors")
    ends = accumulate((entry.size for entry in entries), initial=values_start(path))
    starts = dict(zip(entries, ends, strict=False))
    yield header(entries)
    with path.open("rb") as file:
        for entry in in_order(entries):
            file.seek(starts[entry])
            for done in range(0, entry.size, BLOCK):
                yield file.read(min(BLOCK, entry.size - done))


def load_torch_file(path: Path) -> Any:
    """Tensors and plain values only, so that no code runs."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path}: holds more than tensors, and loading it could run code. Save model.state_dict()."
        ) from None
    except Exception:  # torch raises many kinds for a file that is cut short
        raise InputError(f"{path}: damaged, or not a state dict from torch.save") from None


def _read_state_dict(path: Path) -> Iterator[Piece]:
    import torch

    from decentralized.records.store.tensors import canonical

    state = load_torch_file(path)
    inner = [state.get(key) for key in _WRAPPERS] if isinstance(state, Mapping) else []
    state = next((found for found in inner if isinstance(found, Mapping)), state)
    if not isinstance(state, Mapping) or not state:
        raise InputError(f"{path}: holds no state dict")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise InputError(f"{path}: {name!r:.60} is no tensor. Save model.state_dict() by itself.")
    try:
        yield from canonical(state)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
