"""A node's checkpoints: each one safetensors file, with the rest of the state as JSON in its header.

Frozen weights lie beside them, in a file that all checkpoints with the same ones name in their header.
"""

import hashlib
import json
import logging
import re
import zlib
from collections.abc import Mapping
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
        self._whole: set[str] = set()  # the frozen weights that have been written, or checked

    def rounds(self) -> list[int]:
        return sorted(
            int(match[1]) for path in self._folder.glob("*") if (match := _NAME.fullmatch(path.name))
        )

    def save(self, round: int, state: Any, frozen: Mapping[str, torch.Tensor] | None = None) -> bool:
        """With `frozen` weights, the state gets their name as "frozen"."""
        name = frozen_name(frozen) if frozen else None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if frozen and name and name not in self._whole:
                if self.frozen(name) is None:
                    write_state(self._folder / name, dict(frozen))
                self._whole.add(name)
            write_state(self._path(round), state | {"frozen": name} if name else state, beside=name)
        except (OSError, SafetensorError) as error:
            logger.warning("The checkpoint of round %d is lost, and the run goes on: %s", round, error)
            return False
        return True

    def load(self, round: int) -> Any | None:
        """Its tensors are mapped from the file."""
        if (state := _read_whole(self._path(round))) is None:
            logger.warning("%s is damaged, so it is not used", self._path(round))
        return state

    def latest(self) -> Any | None:
        """The last one that is whole."""
        return next(filter(None, (_read_whole(self._path(round)) for round in reversed(self.rounds()))), None)

    def frozen(self, name: str) -> dict[str, torch.Tensor] | None:
        """None if they are missing or damaged."""
        return _read_whole(self._folder / Path(name).name)

    def keep(self, rounds: list[int]) -> None:
        """Remove all others, and what a killed writer has left."""
        others = [self._path(round) for round in self.rounds() if round not in rounds]
        if frozen := list(self._folder.glob("frozen-*")):
            needed = {_beside(self._path(round)) for round in rounds}
            others += [path for path in frozen if path.name not in needed]
            self._whole &= needed
        for path in (*others, *self._folder.glob(".*")):
            with suppress(OSError):
                path.unlink()

    def _path(self, round: int) -> Path:
        return self._folder / f"round-{round:06}.safetensors"


def frozen_name(weights: Mapping[str, torch.Tensor]) -> str:
    hasher = hashlib.sha256(repr([(name, t.dtype, tuple(t.shape)) for name, t in weights.items()]).encode())
    for piece in raw_pieces(weights.values()):
        hasher.update(piece)
    return f"frozen-{hasher.hexdigest()[:24]}.safetensors"


def write_state(path: Path, state: Any, beside: str | None = None) -> None:
    """`state` is a tree of dicts, lists, tuples, plain values, tensors and arrays. It needs `beside` too."""
    tensors: dict[str, torch.Tensor] = {}
    tree = json.dumps(_encode(state, tensors))
    header = {"format": str(FORMAT), "tree": tree, "crc32": _checksum(f"{FORMAT}{tree}", tensors)}
    with replacing(path, durable=True) as temporary, temporary.open("wb") as file:
        file.writelines(canonical(tensors, header | ({"beside": beside} if beside else {})))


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


def _read_whole(path: Path) -> Any | None:
    with suppress(OSError, SafetensorError, ValueError, LookupError, TypeError):
        return read_state(path, mapped=True)
    return None


def _beside(path: Path) -> str | None:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("beside")
    return None


def _checksum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    checksum = zlib.crc32(text.encode())
    for tensor in tensors.values():
        checksum = zlib.crc32(f"{tensor.dtype}{tuple(tensor.shape)}".encode(), checksum)
        for piece in raw_pieces([tensor]):
            checksum = zlib.crc32(piece, checksum)
    return str(checksum)


def _encode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """A container becomes [kind, content], since JSON knows no tuples and no keys but strings."""
    if isinstance(value, torch.Tensor) and value.is_sparse:
        parts = (value._indices(), value._values(), list(value.shape), value.is_coalesced())
        return ["sparse", _encode(parts, tensors)]
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        return [
            "compressed",
            _encode((value.to_sparse_coo(), str(value.layout).removeprefix("torch.")), tensors),
        ]
    if isinstance(value, torch.Tensor) and value.is_quantized:
        return ["quantized", _encode((value.int_repr(), *_grid(value)), tensors)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, torch.Tensor) and value.dtype == torch.complex128:
        return ["complex", _encode(torch.view_as_real(value.detach().resolve_conj()), tensors)]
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


def _grid(quantized: torch.Tensor) -> tuple[Any, ...]:
    if quantized.qscheme() == torch.per_tensor_affine:
        return quantized.q_scale(), quantized.q_zero_point()
    scales, zeros = quantized.q_per_channel_scales(), quantized.q_per_channel_zero_points()
    return scales, zeros, quantized.q_per_channel_axis()


def _decode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case ["tensor", name]:
            return tensors[name]
        case ["array", name]:
            return tensors[name].numpy()
        case ["sparse", parts]:
            indices, values, shape, coalesced = _decode(parts, tensors)
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
        case ["compressed", parts]:
            sparse, layout = _decode(parts, tensors)
            return sparse.to_sparse(layout=getattr(torch, layout))
        case ["quantized", parts]:
            codes, *grid = _decode(parts, tensors)
            if len(grid) == 2:
                return torch._make_per_tensor_quantized_tensor(codes, *grid)
            return torch._make_per_channel_quantized_tensor(codes, *grid)
        case ["dtype", name]:
            return getattr(torch, name)
        case ["complex", parts]:
            return torch.view_as_complex(_decode(parts, tensors))
        case ["dict", pairs]:
            return {_decode(key, tensors): _decode(item, tensors) for key, item in pairs}
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_decode(item, tensors) for item in items)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
    return value
