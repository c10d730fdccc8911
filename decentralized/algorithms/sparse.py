"""Some values of a vector in one bit each: its sign, times the mean magnitude in its layer."""

from collections.abc import Sequence

import numpy as np

from decentralized.algorithms.parts import Payload
from decentralized.codecs.indices import decode_indices, encode_indices
from decentralized.compiled import Bytes, BytesOut, Floats, FloatsOut, Ints, IntsOut, compiled
from decentralized.errors import WireError

SMALLEST_MESSAGE = 32  # bytes, enough for one value
LARGEST_SCALE = (127 + 50) << 7  # 2⁵⁰ as a bfloat16; the wire refuses values whose squares overflow


class SparseSigns:
    """The parts are `indices`, `signs`, and in `scales` one bfloat16 for each layer that has an index.

    Decoding does no arithmetic but a change of sign, so every machine gets the same bits.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.smallest = 8 * SMALLEST_MESSAGE + 2 * len(sizes)  # bytes in a message that is worth its headers
        self.ends = np.cumsum(sizes, dtype=np.int64)
        self._length, self._cuts = sum(sizes), np.zeros(len(sizes) + 1, np.int64)

    def encode(self, indices: np.ndarray, negative: np.ndarray, sums: np.ndarray) -> Payload:
        signs = np.packbits(negative).tobytes()
        return {"indices": encode_indices(indices), "signs": signs, "scales": self.scales(indices, sums)}

    def sums(self, indices: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """In each layer that has an index."""
        return np.add.reduceat(magnitudes, self._cut(indices)[:-1])

    def scales(self, indices: np.ndarray, sums: np.ndarray) -> bytes:
        scales = np.empty(2 * len(sums), np.uint8)
        _round_means(sums, self._cut(indices), scales)
        return scales.tobytes()

    @staticmethod
    def magnitudes(payload: Payload, count: int, layers: int) -> np.ndarray:
        """The scales of a payload with so many indices, in so many layers."""
        if len(payload["signs"]) != -(-count // 8) or len(payload["scales"]) != 2 * layers:
            raise WireError("signs or scales that do not fit the indices")
        if (bits := np.frombuffer(payload["scales"], "<u2")).max(initial=0) > LARGEST_SCALE:
            raise WireError("a scale that is negative, or too large")
        return (bits.astype(np.uint32) << 16).view(np.float32)

    def indices(self, payload: Payload) -> np.ndarray:
        return decode_indices(payload["indices"], self._length)

    def values(self, payload: Payload, indices: np.ndarray) -> np.ndarray:
        signs, scales = np.frombuffer(payload["signs"], np.uint8), np.frombuffer(payload["scales"], np.uint8)
        cuts, values = self._cut(indices), np.empty(len(indices), np.float32)
        if len(signs) != -(-len(indices) // 8) or len(scales) != 2 * len(cuts) - 2:
            raise WireError("signs or scales that do not fit the indices")
        if not _expand(cuts, signs, scales, values):
            raise WireError("a scale that is negative, or too large")
        return values

    def _cut(self, indices: np.ndarray) -> np.ndarray:
        """Where each layer that has indices begins among them, and their end. The next call reuses it."""
        return self._cuts[: _find_cuts(indices, self.ends, self._cuts)]


@compiled()
def _find_cuts(indices: Ints, ends: Ints, cuts: IntsOut) -> int:
    found = 1
    for end in ends:
        cuts[found] = np.searchsorted(indices, end)
        found += cuts[found] > cuts[found - 1]
    return found


@compiled()
def _round_means(sums: Floats, cuts: Ints, scales: BytesOut) -> None:
    """Each to the nearest bfloat16."""
    for layer, total in enumerate(sums):
        bits = int(np.float32(total / (cuts[layer + 1] - cuts[layer])).view(np.uint32))
        scale = min((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, LARGEST_SCALE)
        scales[2 * layer], scales[2 * layer + 1] = scale & 255, scale >> 8


@compiled()
def _expand(cuts: Ints, signs: Bytes, scales: Bytes, values: FloatsOut) -> bool:
    """A bfloat16 is the upper half of a float32, whose highest bit is the sign."""
    bits = values.view(np.uint32)
    for layer in range(len(cuts) - 1):
        scale = scales[2 * layer] + 256 * scales[2 * layer + 1]
        if scale > LARGEST_SCALE:
            return False
        for i in range(cuts[layer], cuts[layer + 1]):
            negative = (signs[np.uint64(i >> 3)] >> (7 - (i & 7))) & 1
            bits[np.uint64(i)] = (negative << 31) | (scale << 16)
    return True
