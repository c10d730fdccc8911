"""Pairwise masks, which hide each node's numbers and cancel in the sum of a whole group.

This is the one-time pad of Bonawitz et al. (arXiv 1611.04482). X25519, BLAKE2b and ChaCha20 are libsodium's.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from nacl.encoding import RawEncoder
from nacl.exceptions import CryptoError
from nacl.hash import blake2b
from nacl.public import Box, PrivateKey, PublicKey
from nacl.utils import randombytes_deterministic

from decentralized.errors import WireError


class Field(NamedTuple):
    """So many whole numbers, modulo 2^bits."""

    length: int
    bits: int


class Masks:
    """Its secret is new in each process, and is never saved."""

    def __init__(self, node: int) -> None:
        self._node, self._secret = node, PrivateKey.generate()
        self.key = bytes(self._secret.public_key)
        self._common: dict[bytes, bytes] = {}  # the secret that it has with each other key
        self._round = -1

    def hide(self, numbers: np.ndarray, group: Mapping[int, bytes], round: int, label: bytes) -> np.ndarray:
        """x_i + Σ_{j > i} m_ij − Σ_{j < i} m_ij, in uint64. `group` has each member's public key."""
        assert round > self._round, "a pad is used once"
        others = {node: key for node, key in group.items() if node != self._node}
        self._round, hidden = round, numbers.copy()
        self._common = {key: self._common.get(key) or self._agree(key) for key in others.values()}
        for node, key in others.items():
            seed = blake2b(round.to_bytes(8, "little") + label, key=self._common[key], encoder=RawEncoder)
            pad = np.frombuffer(randombytes_deterministic(hidden.nbytes, seed), "<u8")
            (np.add if node > self._node else np.subtract)(hidden, pad, out=hidden)
        return hidden

    def accepts(self, key: object) -> bool:
        """Not a point of low order, whose secret anybody would know."""
        try:
            return isinstance(key, bytes) and (key in self._common or bool(self._agree(key)))
        except CryptoError:
            return False

    def _agree(self, key: bytes) -> bytes:
        return Box(self._secret, PublicKey(key)).shared_key()


def size_of(fields: Sequence[Field]) -> int:
    return -(-sum(field.length * field.bits for field in fields) // 8)


def pack(numbers: np.ndarray, fields: Sequence[Field]) -> bytes:
    octets = np.split(numbers.astype("<u8").view(np.uint8).reshape(-1, 8), _ends(f.length for f in fields))
    bits = (np.unpackbits(part, 1, field.bits, "little") for part, field in zip(octets, fields, strict=False))
    return np.packbits(np.concatenate(list(bits), axis=None)).tobytes()


def add_up(packed: Sequence[bytes], fields: Sequence[Field]) -> list[np.ndarray]:
    """The sum of each field, in which the masks of a whole group have cancelled."""
    ones = np.zeros(8 * (size := size_of(fields)), np.uint16)  # at each place
    for each in packed:
        if len(each) != size:
            raise WireError("a masked update of the wrong length")
        ones += np.unpackbits(np.frombuffer(each, np.uint8))
    places = np.split(ones, _ends(field.length * field.bits for field in fields))
    return [
        part.reshape(-1, bits) @ (1 << np.arange(bits, dtype=np.uint64)) & np.uint64(2**bits - 1)
        for part, (_, bits) in zip(places, fields, strict=False)
    ]


def _ends(lengths: Iterable[int]) -> list[int]:
    return list(accumulate(lengths))
