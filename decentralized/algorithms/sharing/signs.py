"""The top-k of a vector in one bit a value: its sign, times the mean magnitude in its layer."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from decentralized.algorithms.flat import FlatModel
from decentralized.algorithms.parts import Context, Payload
from decentralized.algorithms.sharing.base import Sharing
from decentralized.algorithms.sharing.selection import count, largest
from decentralized.codecs.indices import decode_indices, encode_indices
from decentralized.compiled import Bytes, BytesOut, Floats, FloatsOut, Ints, IntsOut, compiled
from decentralized.errors import InputError, WireError

SMALLEST_MESSAGE = 32  # bytes, enough for one value
_LARGEST_SCALE = (127 + 50) << 7  # 2⁵⁰ as a bfloat16; the wire refuses values whose squares overflow


class SignedTopK(Sharing):
    """A method whose messages have `k` such values, or as many as fit into `room` bytes."""

    class Settings(Sharing.Settings):
        alpha: float | None = Field(None, gt=0, le=1)  # the part of the model that a message covers
        budget: int | None = Field(None, gt=0)  # bytes that a node sends in a round, without headers
        guard: float | None = Field(None, ge=0)  # a runaway's steps are this many times the others'; 0 is off

        @model_validator(mode="after")
        def _one_knob(self) -> Self:
            if self.alpha and self.budget:
                raise ValueError("alpha and budget both set the size of a message. Give one of them.")
            return self

        def check_model(self, model: FlatModel, neighbours: int, nodes: int) -> None:
            self.room(model, neighbours, nodes)

        def copies(self, neighbours: int, nodes: int) -> int:
            """How many messages a node sends in a round."""
            return neighbours

        def room(self, model: FlatModel | None, neighbours: int, nodes: int) -> int | None:
            """The bytes that a budget leaves for one message, after the buffers, which travel whole."""
            if self.budget is None:
                return None
            buffers, copies = 4 * len(model.buffers) if model else 0, max(1, self.copies(neighbours, nodes))
            if self.budget < (least := copies * (buffers + SMALLEST_MESSAGE)):
                raise InputError(
                    f"sharing.budget: a node needs at least {least} bytes a round here, not {self.budget}"
                )
            return self.budget // copies - buffers

    guarded = True

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.signs = SparseSigns([math.prod(segment.shape) for segment in context.segments])
        self.accumulator = torch.zeros_like(x)
        self.room = settings.room(context.model, len(context.neighbours), context.size)
        self.most = len(x)
        self.k = min(len(x), self.room or count(settings.alpha or 1, len(x)))

    def compress(self, v: np.ndarray) -> tuple[Payload, np.ndarray]:
        """Coded indices vary in size. So k aims just under `room`, and a message over it is made again."""
        while True:
            indices = largest(v, self.k) if self.k and len(v) else np.empty(0, np.int64)
            values = v.take(indices)
            if not values.all():  # a zero has no sign
                indices, values = indices[values != 0], values[values != 0]
            payload = self.signs.encode(indices, values)
            if not (self.room and len(v)):
                return payload, indices
            size = sum(map(len, payload.values()))
            aim = 0.98 * self.k * self.room / size
            if size <= self.room:
                self.k = min(int(aim) + 1, self.most, 8 * self.room)
                return payload, indices
            self.k = int(aim)


class SparseSigns:
    """The parts are `indices`, `signs`, and in `scales` one bfloat16 for each layer that has an index.

    Decoding does no arithmetic but a change of sign, so every machine gets the same bits.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.smallest = 8 * SMALLEST_MESSAGE + 2 * len(sizes)  # bytes in a message that is worth its headers
        self._ends = np.cumsum(sizes, dtype=np.int64)
        self._length, self._cuts = sum(sizes), np.zeros(len(sizes) + 1, np.int64)

    def encode(self, indices: np.ndarray, values: np.ndarray) -> Payload:
        signs = np.packbits(np.signbit(values)).tobytes()
        return {"indices": encode_indices(indices), "signs": signs, "scales": self.scales(indices, values)}

    def scales(self, indices: np.ndarray, values: np.ndarray) -> bytes:
        cuts = self._cut(indices)
        scales = np.empty(2 * len(cuts) - 2, np.uint8)
        _round_means(np.add.reduceat(np.abs(values), cuts[:-1]), cuts, scales)
        return scales.tobytes()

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
        return self._cuts[: _find_cuts(indices, self._ends, self._cuts)]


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
        scale = min((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, _LARGEST_SCALE)
        scales[2 * layer], scales[2 * layer + 1] = scale & 255, scale >> 8


@compiled()
def _expand(cuts: Ints, signs: Bytes, scales: Bytes, values: FloatsOut) -> bool:
    """A bfloat16 is the upper half of a float32, whose highest bit is the sign."""
    bits = values.view(np.uint32)
    for layer in range(len(cuts) - 1):
        scale = scales[2 * layer] + 256 * scales[2 * layer + 1]
        if scale > _LARGEST_SCALE:
            return False
        for i in range(cuts[layer], cuts[layer + 1]):
            negative = (signs[np.uint64(i >> 3)] >> (7 - (i & 7))) & 1
            bits[np.uint64(i)] = (negative << 31) | (scale << 16)
    return True
