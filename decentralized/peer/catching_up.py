"""The common model as it travels to a node that is too far behind for updates."""

import hashlib
from collections.abc import Iterator
from typing import IO, Any

import msgpack
from torch import Tensor, nn

from decentralized.algorithms.flat import FlatModel, fill, raw_pieces
from decentralized.codecs.entropy import Buffer
from decentralized.errors import WireError
from decentralized.peer import health
from decentralized.peer.buffers import CommonBuffers
from decentralized.protocol.message import unpack

_LENGTH = 8  # bytes


class CommonModel:
    """All that nodes with the same model have in common, in three parts. A fetch leaves out equal ones."""

    def __init__(self, model: FlatModel, z: Tensor) -> None:
        self.buffers = CommonBuffers(model)
        self._model, self._z = model, z
        self._digests: dict[str, bytes] = {}

    def changed(self, frozen: bool = False) -> None:
        self._digests = {} if frozen else {n: each for n, each in self._digests.items() if n == "frozen"}

    def digests(self, *names: str) -> list[bytes]:
        """Of the named parts, or of all."""
        parts = self._parts()
        for name in set(names or parts) - self._digests.keys():
            self._digests[name] = health.digest(parts[name])
        return [self._digests[name] for name in names or parts]

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(self.digests())).digest()[:12]

    def pieces(self, about: Any, theirs: str) -> Iterator[Buffer]:
        """`theirs` has the digests of what the neighbour has already, in hex."""
        self.changed()
        parts = self._parts()
        sent = [
            name for name, digest in zip(parts, self.digests(), strict=True) if digest.hex() not in theirs
        ]
        head = msgpack.packb([about, self.digests(), sent])
        yield from (len(head).to_bytes(_LENGTH, "little"), head)
        yield from raw_pieces(tensor for name in sent for tensor in parts[name])

    def read_head(self, file: IO[bytes], most: int) -> tuple[Any, list[str] | None]:
        """Returns `about`, and the parts that follow: None if it has left out one that this node lacks."""
        file.seek(0)
        match unpack(file.read(min(int.from_bytes(file.read(_LENGTH), "little"), most))):
            case [about, [bytes(), bytes(), bytes()] as digests, list() as sent]:
                theirs = dict(zip(self._parts(), digests, strict=True))
                lacks = any(name not in sent and self.digests(name) != [theirs[name]] for name in theirs)
                return about, None if lacks else [name for name in theirs if name in sent]
        raise WireError("a common model of the wrong shape")

    def read_parts(self, file: IO[bytes], names: list[str]) -> None:
        parts = self._parts()
        fill([tensor for name in names for tensor in parts[name]], file)
        self.changed(frozen="frozen" in names)

    def _parts(self) -> dict[str, list[Tensor]]:
        fixed = self._model.fixed.values()
        return {
            "z": [self._z],
            "buffers": [
                self.buffers.vector,
                *(tensor for tensor in fixed if not isinstance(tensor, nn.Parameter)),
            ],
            "frozen": [tensor for tensor in fixed if isinstance(tensor, nn.Parameter)],
        }
