"""The common model as it travels to a node that is too far behind for updates."""

import hashlib
import math
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import msgpack
from torch import Tensor

from decentralized.algorithms.flat import fill, raw_pieces
from decentralized.algorithms.model import FlatModel, Layer
from decentralized.algorithms.sharing.broadcast import Broadcast
from decentralized.codecs.entropy import Buffer
from decentralized.errors import WireError
from decentralized.peer import health
from decentralized.peer.buffers import CommonBuffers
from decentralized.protocol.message import is_count, unpack

_LENGTH = 8  # bytes
_PARTS = "z", "buffers", "frozen"
_TRAINED = {"float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"}
_FLOATS = {"float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"}
_WHOLE = {"bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))}
_DTYPES = _TRAINED | _FLOATS | _WHOLE
_MOST_AXES = 16


class Head(NamedTuple):
    about: Any
    parts: list[str] | None  # that follow. None if it has left out one that this node lacks.
    layers: list[Layer]  # of z
    buffer_layers: list[Layer]
    loose: list[Layer]


class CommonModel:
    """All that nodes with the same model have in common, in three parts. A fetch leaves out equal ones."""

    def __init__(self, model: FlatModel, sharing: Broadcast) -> None:
        self.buffers = CommonBuffers(model)
        self._model, self._sharing = model, sharing
        self._digests: dict[str, bytes] = {}

    def changed(self, frozen: bool = False) -> None:
        self._digests = {} if frozen else {n: each for n, each in self._digests.items() if n == "frozen"}

    def digests(self, *names: str) -> list[bytes]:
        """Of the named parts, or of all."""
        for name in set(names or _PARTS) - self._digests.keys():
            self._digests[name] = health.digest(self._tensors(name), msgpack.packb(self._form(name)))
        return [self._digests[name] for name in names or _PARTS]

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(self.digests())).digest()[:12]

    def pieces(self, about: Any, theirs: str) -> Iterator[Buffer]:
        """`theirs` has the digests of what the neighbour has already, in hex."""
        self.changed()
        sent = [
            name for name, digest in zip(_PARTS, self.digests(), strict=True) if digest.hex() not in theirs
        ]
        head = msgpack.packb([about, self.digests(), sent, self._model.layers, *self._form("buffers")])
        yield from (len(head).to_bytes(_LENGTH, "little"), head)
        yield from raw_pieces(tensor for name in sent for tensor in self._tensors(name))

    def read_head(self, file: IO[bytes], most: int) -> Head:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        match unpack(file.read(min(int.from_bytes(file.read(_LENGTH), "little"), most))):
            case [
                about,
                [bytes(), bytes(), bytes()] as digests,
                list() as sent,
                [_, *_] as layers,
                list() as averaged,
                list() as loose,
            ]:
                theirs = dict(zip(_PARTS, digests, strict=True))
                if any(name not in sent and self.digests(name) != [theirs[name]] for name in _PARTS):
                    return Head(about, None, [], [], [])
                return Head(
                    about,
                    [name for name in _PARTS if name in sent],
                    read_layers(layers, size, _TRAINED) if "z" in sent else self._model.layers,
                    read_layers(averaged, 4 * size, _FLOATS)
                    if "buffers" in sent
                    else self._model.buffer_layers,
                    read_layers(loose, size, _DTYPES) if "buffers" in sent else [],
                )
        raise WireError("a common model of the wrong shape")

    def read_parts(self, file: IO[bytes], head: Head) -> None:
        """The model must have the head's layers by now."""
        names, loose = head.parts or [], [layer.blank() for layer in head.loose]
        parts = {name: self._tensors(name) for name in _PARTS} | {"buffers": [self.buffers.vector, *loose]}
        fill([tensor for name in names for tensor in parts[name]], file, unchecked=loose)
        own = self._model.loose
        for layer, values in zip(head.loose, loose, strict=True):
            if (tensor := own.get(layer.name)) is not None:
                (tensor if tensor.shape == values.shape else tensor.resize_(values.shape)).data.copy_(values)
        self.changed(frozen="frozen" in names)

    def _form(self, part: str) -> list[Any]:
        model = self._model
        if part == "buffers":
            return [model.buffer_layers, [Layer.of(*named) for named in model.loose.items()]]
        return list(model.layers if part == "z" else model.frozen)

    def _tensors(self, part: str) -> list[Tensor]:
        if part == "buffers":
            return [self.buffers.vector, *self._model.loose.values()]
        return (
            [self._sharing.z, *self._sharing.public()] if part == "z" else list(self._model.frozen.values())
        )


def read_layers(told: list[Any], size: int, dtypes: set[str]) -> list[Layer]:
    """They must fit into `size` bytes."""
    layers = []
    for each in told:
        match each:
            case [str() as name, [*shape], str() as dtype] if (
                dtype in dtypes
                and len(shape) <= _MOST_AXES
                and all(map(is_count, shape))
                and math.prod(n or 1 for n in shape) < 2**40
            ):
                layers.append(Layer(name, tuple(shape), dtype))
            case _:
                raise WireError("a layer of the wrong shape")
    if sum(layer.nbytes for layer in layers) > size or len(set(layers)) < len(layers):
        raise WireError("layers that do not fit the model that has come")
    return layers
