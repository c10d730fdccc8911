"""A node's checkpoints: each one safetensors file, with the rest of the state as JSON in its header."""

import json
import logging
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from decentralized.algorithms.flat import as_tensor, raw_pieces
from decentralized.atomic import replacing
from decentralized.errors import NodeError
from decentralized.records.store.tensors import canonical

logger = logging.getLogger(__name__)

FORMAT = 1
_NAME = re.compile(r"round-(\d+)\.safetensors")


class Checkpoints:
    """A checkpoint that cannot be written, or read, is lost with a warning. The others stay."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def rounds(self) -> list[int]:
        return sorted(
            int(match[1]) for path in self._folder.glob("*") if (match := _NAME.fullmatch(path.name))
        )

    def save(self, round: int, state: Any) -> bool:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_state(self._path(round), state)
        except (OSError, SafetensorError) as error:
            logger.warning("The checkpoint of round %d is lost, and the run goes on: %s", round, error)
            return False
        return True

    def load(self, round: int) -> Any | None:
        """Its tensors are mapped from the file."""
        try:
            return read_state(self._path(round), mapped=True)
        except (OSError, SafetensorError, ValueError, LookupError, TypeError):
            logger.warning("%s is damaged, so an earlier checkpoint is used", self._path(round))
            return None

    def keep(self, rounds: list[int]) -> None:
        """Remove all others, and what a killed writer has left."""
        others = [self._path(round) for round in self.rounds() if round not in rounds]
        for path in (*others, *self._folder.glob(".*")):
            with suppress(OSError):
                path.unlink()

    def _path(self, round: int) -> Path:
        return self._folder / f"round-{round:06}.safetensors"


def write_state(path: Path, state: Any) -> None:
    """`state` is a tree of dicts, lists, tuples, plain values, tensors and arrays."""
    tensors: dict[str, torch.Tensor] = {}
    tree = json.dumps(_encode(state, tensors))
    header = {"format": str(FORMAT), "tree": tree, "crc32": _checksum(f"{FORMAT}{tree}", tensors)}
    with replacing(path, durable=True) as temporary, temporary.open("wb") as file:
        file.writelines(canonical(tensors, header))


def read_state(path: Path, *, mapped: bool = False) -> Any:
    """`mapped` tensors stay in the file, and take no memory. Copy what is to be kept."""
    with safe_open(path, "pt") as file:
        header = file.metadata()
        tensors = {str(index): file.get_tensor(str(index)) for index in range(len(file.keys()))}
    tensors = tensors if mapped else {name: tensor.clone() for name, tensor in tensors.items()}
    if header["crc32"] != _checksum(header["format"] + header["tree"], tensors):
        raise ValueError("wrong checksum")
    if int(header["format"]) > FORMAT:
        raise NodeError(
            f"{path}: has format {header['format']}, newer than this version's. Upgrade decentralized."
        )
    return _decode(json.loads(header["tree"]), tensors)


def _checksum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    checksum = zlib.crc32(text.encode())
    for tensor in tensors.values():
        checksum = zlib.crc32(f"{tensor.dtype}{tuple(tensor.shape)}".encode(), checksum)
        for piece in raw_pieces([tensor]):
            checksum = zlib.crc32(piece, checksum)
    return str(checksum)


def _encode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """A container becomes [kind, content], since JSON knows no tuples and no keys but strings."""
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, torch.Tensor) else "array"
        tensor = (
            value.detach()
            if isinstance(value, torch.Tensor)
            else as_tensor(np.require(value, requirements="C"))
        )
        tensors[name := str(len(tensors))] = tensor
        return [kind, name]
    if isinstance(value, dict):
        return ["dict", [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [_encode(item, tensors) for item in value]]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise NodeError(
        f"a checkpoint cannot hold a {type(value).__name__}. Set checkpoint.every = 0 to do without."
    )


def _decode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case ["tensor", name]:
            return tensors[name]
        case ["array", name]:
            return tensors[name].numpy()
        case ["dict", pairs]:
            return {_decode(key, tensors): _decode(item, tensors) for key, item in pairs}
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_decode(item, tensors) for item in items)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
    return value
