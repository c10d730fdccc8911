"""The same in compiled loops, for float32 weights in main memory. Each is one pass, with no temporary."""

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.parts import Payload
from decentralized.algorithms.selection import largest
from decentralized.algorithms.sparse import LARGEST_SCALE
from decentralized.algorithms.vectors.device import Change, Selection, Targets, Vectors
from decentralized.codecs.entropy import decompress
from decentralized.codecs.indices import SKIP
from decentralized.compiled import Bytes, Floats, FloatsOut, Ints, compiled
from decentralized.errors import WireError

_BLOCK = 2**11  # it stays in the fastest cache, and float32 is precise enough for its sums
_NONE = np.empty(0, np.float32)


class HostVectors(Vectors):
    """`model.to(...)` can move weights out of their flat vector at any time. Then torch takes over."""

    def settle(self) -> None:
        if not self.weights.is_aliased:
            return super().settle()
        _start(self.z.numpy(), self.e.numpy(), self.lead, self.weights.array)

    def measure(self, shift: Tensor | None, owed: float = 0.0) -> Change:
        if owed or not self.weights.is_aliased:
            return super().measure(shift, owed)
        c = _NONE if shift is None else shift.numpy()
        return Change(*_measure(self.weights.array, self.z.numpy(), self.e.numpy(), self.lead, c))

    def accumulate(
        self, beta: float, shift: Tensor | None, owed: float, rows: dict[int, np.ndarray], keep: float
    ) -> None:
        if owed or not self.weights.is_aliased:
            return super().accumulate(beta, shift, owed, rows, keep)
        ends, factors = self.signs.ends, np.ones(1, np.float32)
        if rows:
            runs = [rows.get(layer, factors) for layer in range(len(ends))]
            lengths = np.diff(ends, prepend=0) // (counts := [len(run) for run in runs])
            ends, factors = lengths.repeat(counts).cumsum(), np.concatenate(runs)
        y, c = self.weights.array, _NONE if shift is None else shift.numpy()
        _accumulate(
            y, self.z.numpy(), self.e.numpy(), self.lead, beta, c, keep, ends[-len(factors) :], factors
        )

    def select(self, k: int) -> Selection:
        e = self.e.numpy()
        values = e.take(indices := largest(e, k, zeros=False))
        if not values.all():  # a zero has no sign
            indices, values = indices[values != 0], values[values != 0]
        squares, negative = float(np.vdot(values, values)), np.signbit(values)
        return Selection(indices, negative, self.signs.sums(indices, np.abs(values, out=values)), squares)

    def squares(self) -> float:
        return float(np.vdot(e := self.e.numpy(), e))

    def apply(self, update: Payload, targets: Targets) -> None:
        (first, a), (second, b) = targets[0], targets[-1]
        symbols = decompress(update["indices"], most=len(self.z))
        signs, scales = np.frombuffer(update["signs"], np.uint8), np.frombuffer(update["scales"], np.uint8)
        other = second.numpy() if len(targets) > 1 else _NONE
        if not _apply(symbols, signs, scales, self.signs.ends, first.numpy(), a, other, b):
            raise WireError("an update whose indices, signs and scales do not fit each other, or the model")

    def _decode(self, update: Payload) -> tuple[Tensor, Tensor]:
        indices = self.signs.indices(update)
        return torch.from_numpy(indices), torch.from_numpy(self.signs.values(update, indices))

    def _shift_by_start(self, sign: int) -> None:
        if not self.weights.is_aliased:
            return super()._shift_by_start(sign)
        _add_start(self.z.numpy(), self.e.numpy(), self.lead, sign, self.weights.array)


@compiled()
def _start(z: Floats, e: Floats, lead: float, x: FloatsOut) -> None:
    assert len(z) == len(e) == len(x)
    for i in range(len(x)):
        x[i] = z[i] + lead * e[i] if lead else z[i]


@compiled()
def _add_start(z: Floats, e: Floats, lead: float, sign: float, y: FloatsOut) -> None:
    assert len(z) == len(e) == len(y)
    for i in range(len(y)):
        y[i] += sign * (z[i] + lead * e[i])


@compiled("contract", "reassoc")
def _measure(
    y: Floats, z: Floats, e: Floats, lead: float, c: Floats
) -> tuple[float, float, float, float, float]:
    """x comes from a loop with no liberties, so that weights which have not moved show no change at all."""
    starts, zeros = np.empty(_BLOCK, np.float32), np.zeros(_BLOCK, np.float32)
    total = squares = trained = shift = start = 0.0
    for at in range(0, len(y), _BLOCK):
        after = y[at : at + _BLOCK]
        x, moved = starts[: len(after)], c[at : at + _BLOCK] if len(c) else zeros[: len(after)]
        _start(z[at : at + _BLOCK], e[at : at + _BLOCK], lead, x)
        assert len(after) == len(x) == len(moved)
        one = two = three = four = five = np.float32(0)
        for i in range(len(x)):
            change = after[i] - x[i]
            one += abs(change)
            two += change * change
            three += (change - moved[i]) ** 2
            four += moved[i] * moved[i]
            five += x[i] * x[i]
        total, squares, trained = total + float(one), squares + float(two), trained + float(three)
        shift, start = shift + float(four), start + float(five)
    return total, squares, trained, shift, start


@compiled()
def _accumulate(
    y: Floats,
    z: Floats,
    e: FloatsOut,
    lead: float,
    beta: float,
    c: FloatsOut,
    keep: float,
    ends: Ints,
    factors: Floats,
) -> None:
    """Each run of the vectors, up to its end, has its factor."""
    start = 0
    for end, factor in zip(ends, factors):  # noqa: B905 (Numba)
        after, common, kept, shift = y[start:end], z[start:end], e[start:end], c[start:end]
        start, rest = end, np.float32(1) - factor
        assert len(after) == len(common) == len(kept)
        if len(shift):
            assert len(shift) == len(kept)
            for i in range(len(kept)):
                change = after[i] - (common[i] + lead * kept[i])
                kept[i] = beta * kept[i] + (factor * change + rest * shift[i])
                shift[i] *= keep
        else:
            for i in range(len(kept)):
                kept[i] = beta * kept[i] + factor * (after[i] - (common[i] + lead * kept[i]))


@compiled()
def _apply(
    symbols: Bytes,
    signs: Bytes,
    scales: Bytes,
    ends: Ints,
    first: FloatsOut,
    a: float,
    second: FloatsOut,
    b: float,
) -> bool:
    """It goes through the update twice, and writes only the second time. Returns whether that is sound."""
    for writes in (False, True):
        index, count, layer, end, taken, magnitude = -1, 0, -1, 0, 0, np.float32(0)
        for symbol in symbols:
            index += symbol + (symbol != SKIP)
            if symbol == SKIP:
                continue
            if index >= end:
                if index >= len(first) or taken + 2 > len(scales):
                    return False
                while index >= end:
                    layer += 1
                    end = ends[layer]
                bits, taken = scales[taken] + 256 * scales[taken + 1], taken + 2
                if bits > LARGEST_SCALE:
                    return False
                magnitude = np.uint32(bits << 16).view(np.float32)
            if writes:
                negative = (signs[np.uint64(count >> 3)] >> (7 - (count & 7))) & 1
                value = magnitude * np.float32(1 - 2 * negative)
                first[np.uint64(index)] += value * a
                if len(second):
                    second[np.uint64(index)] += value * b
            count += 1
        if index >= len(first) or taken != len(scales) or len(signs) != (count + 7) // 8:
            return False
    return True
