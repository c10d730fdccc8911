"""A sparse vector in one bit a value: its sign, times the mean magnitude in its layer."""

from collections.abc import Sequence

import numpy as np

from decentralized.compiled import Bytes, FloatsOut, Ints, compiled
from decentralized.errors import WireError
from decentralized.sharing.base import Payload
from decentralized.wire.indices import decode_indices, encode_indices
from decentralized.wire.values import encode_values

_LARGEST_SCALE = 2.0**50  # the wire refuses values whose squares overflow
_LARGEST_BITS = int.from_bytes(encode_values(np.array([_LARGEST_SCALE]), "bf16"), "little")


class SparseSigns:
    """The parts are `indices`, `signs`, and in `scales` one bfloat16 for each layer that has an index.

    Adding a message to a vector takes one float32 addition a value, so every machine gets the same bits.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._edges = np.cumsum([0, *sizes], dtype=np.int64)

    def encode(self, indices: np.ndarray, values: np.ndarray) -> Payload:
        cuts = np.array(sorted(set(indices.searchsorted(self._edges).tolist())))  # between those layers
        scales = np.add.reduceat(np.abs(values), cuts[:-1]) / (cuts[1:] - cuts[:-1])
        return {
            "indices": encode_indices(indices),
            "signs": np.packbits(np.signbit(values)).tobytes(),
            "scales": encode_values(np.minimum(scales, _LARGEST_SCALE), "bf16"),
        }

    def indices(self, payload: Payload) -> np.ndarray:
        return decode_indices(payload["indices"], int(self._edges[-1]))

    def add(self, vector: np.ndarray, payload: Payload, indices: np.ndarray, sign: int = 1) -> None:
        """vector += sign · q. Raises WireError, with `vector` as it was, unless the payload is sound."""
        signs, scales = np.frombuffer(payload["signs"], np.uint8), np.frombuffer(payload["scales"], np.uint8)
        cuts = indices.searchsorted(self._edges)
        if not _is_sound(cuts, signs, scales):
            raise WireError("signs or scales that do not fit the indices, or a scale that is out of range")
        _add(vector, indices, cuts, signs, scales, sign)


@compiled()
def _scale_bits(scales: Bytes, number: int) -> int:
    return scales[2 * number] + 256 * scales[2 * number + 1]


@compiled()
def _is_sound(cuts: Ints, signs: Bytes, scales: Bytes) -> bool:
    """The indices of layer l are those from cuts[l] to cuts[l + 1]."""
    used = 0
    for layer in range(len(cuts) - 1):
        used += cuts[layer] < cuts[layer + 1]
    if len(signs) != (cuts[-1] + 7) // 8 or len(scales) != 2 * used:
        return False
    for number in range(used):  # noqa: SIM110, as Numba has no generators
        if _scale_bits(scales, number) > _LARGEST_BITS:  # the highest bit is the sign
            return False
    return True


@compiled()
def _add(vector: FloatsOut, indices: Ints, cuts: Ints, signs: Bytes, scales: Bytes, sign: int) -> None:
    used = 0
    for layer in range(len(cuts) - 1):
        if cuts[layer] < cuts[layer + 1]:
            scale = np.uint32(_scale_bits(scales, used) << 16).view(np.float32)  # the upper half
            used += 1
            for i in range(cuts[layer], cuts[layer + 1]):
                negative = (signs[i >> 3] >> (7 - (i & 7))) & 1
                vector[indices[i]] += scale * np.float32(sign * (1 - 2 * negative))
