"""Numbers that tell how a round went, and the watch for divergence."""

import hashlib
import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.flat import raw_pieces
from decentralized.algorithms.parts import View
from decentralized.compiled import Floats, FloatsOut, compiled
from decentralized.errors import DivergedError

ADVICE = (
    "Lower the learning rate or the local steps. Or, where they apply, share more (sharing.alpha or "
    "sharing.budget) or weaken the drift correction (correction.kappa)."
)
_BLOCK = 2**14
_FLOAT32_MAX = 3.4e38
_CALM_ROUNDS = 3  # these set the scale
_ALARM = 20  # times that scale


def norm(vector: Tensor) -> float:
    array = vector.numpy()
    return math.sqrt(np.vdot(array, array))


def gap(vector: Tensor, other: Tensor | None) -> float:
    return norm(vector) if other is None else math.sqrt(_squared_gap(vector.numpy(), other.numpy()))


@compiled("reassoc")
def _squared_gap(one: Floats, other: Floats) -> float:
    assert len(one) == len(other)
    total = 0.0
    for i in range(len(one)):
        total += np.float64(one[i] - other[i]) ** 2
    return total


def digest(tensors: Iterable[Tensor], prefix: bytes = b"") -> bytes:
    hasher = hashlib.sha256(prefix)
    for piece in raw_pieces(tensors):
        hasher.update(piece)
    return hasher.digest()[:12]


def measure_change(x: Tensor, y: Tensor, buffers: Tensor, round: int) -> tuple[Tensor, dict[str, float]]:
    """y − x, with the mean, spread and norm of |y − x|. Raises DivergedError if y must not be shared."""
    change = torch.empty_like(y)
    return change, describe_change(*_subtract(y.numpy(), x.numpy(), change.numpy()), len(y), buffers, round)


def describe_change(
    total: float, squares: float, length: int, buffers: Tensor, round: int
) -> dict[str, float]:
    if not (squares < _FLOAT32_MAX and (not buffers.numel() or math.isfinite(norm(buffers)))):
        raise DivergedError(
            f"the model is not finite after the local steps of round {round}. "
            f"Look for NaN in this node's data. Otherwise: {ADVICE}"
        )
    mean = total / length
    spread = math.sqrt(max(0.0, squares / length - mean**2))
    return {"change_mean": mean, "change_std": spread, "update_norm": math.sqrt(squares)}


@compiled("contract", "reassoc")
def _subtract(y: Floats, x: Floats, change: FloatsOut) -> tuple[float, float]:
    """Returns the sums of |change| and of its squares. Within a block, float32 is precise enough."""
    assert len(y) == len(x) == len(change)
    total = squares = 0.0
    for start in range(0, len(y), _BLOCK):
        after, before, out = (
            y[start : start + _BLOCK],
            x[start : start + _BLOCK],
            change[start : start + _BLOCK],
        )
        block_total = block_squares = np.float32(0)
        assert len(after) == len(before) == len(out)
        for i in range(len(out)):
            out[i] = difference = after[i] - before[i]
            block_total += abs(difference)
            block_squares += difference * difference
        total, squares = total + float(block_total), squares + float(block_squares)
    return total, squares


def distance(pull: Tensor, views: Mapping[int, View], weights: Mapping[int, float]) -> float:
    """From the node's own side to the weighted mean of its neighbours.

    Views of some coordinates are scaled up to all. For top-k that errs on the high side.
    """
    seen = sum(weights[neighbour] * view.values.numel() for neighbour, view in views.items()) / pull.numel()
    return norm(pull) / math.sqrt(seen * sum(weights.values())) if seen else 0.0


class DivergenceWatch:
    """Warns once, when a round's motion has grown far past that of the first, and past the model's size."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._rounds, self._scale, self._floor, self._warned = 0, 0.0, 0.0, False

    def check(self, motion: float, size: float) -> str | None:
        """`size` is the model's norm."""
        self._floor = self._floor if self._rounds else size / 2
        self._rounds += 1
        if self._rounds <= _CALM_ROUNDS or not self._scale:
            self._scale = max(self._scale, motion)
        elif not self._warned and motion > max(_ALARM * self._scale, self._floor):
            self._warned = True
            return f"models move {motion / self._scale:.0f} times as far as at first. {ADVICE}"
        return None
