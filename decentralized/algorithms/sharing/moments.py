"""Making the steps of Adam and its relatives comparable between nodes."""

from collections.abc import Collection
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.flat import buckets, real
from decentralized.algorithms.parts import Context
from decentralized.codecs.entropy import Buffer
from decentralized.errors import WireError

_NAMES = ("exp_avg_sq", "square_avg", "sum")  # of v, in the state of Adam, RMSprop and Adagrad
_SHARE = 0.03  # of an update's bytes
_UNIT = 2.0**-40  # of a root in fixed point
_PER_OCTAVE, _LOWEST = 4, -48  # a code c stands for 2^(c / 4 − 48), and 0 for unknown
_ROOTS = np.exp2(np.arange(256, dtype=np.float32) / _PER_OCTAVE + _LOWEST) * (np.arange(256) > 0)


class SecondMoments:
    """Adam divides by √v, so a node that has no use for a weight moves it as far as one that needs it.

    On skewed data the mean of such steps is far from a step on the pooled data. So for each row of a matrix,
    a node tells the others r, the mean of √v, and multiplies its change by r / mean_j r_j. That is the step
    which a common v would give. On alike data the factor is near 1. Each update carries a few rows, in turn.
    """

    def __init__(self, context: Context) -> None:
        self.optimizer: Any = None  # it has a `state`
        self.most: float | None = None  # no node's r counts for more than this many medians
        self._node, self._weights = context.node, context.model.weights if context.model else None
        matrices = [
            (at, shape[0]) for at, (_, shape) in enumerate(context.segments) if len(shape) > 1 and all(shape)
        ]
        self._ends = list(accumulate((rows for _, rows in matrices), initial=0))
        self._matrices = [at for at, _ in matrices]
        self._most, self._rows = 0 if context.protected else self._ends[-1], 0
        self._codes: dict[int, np.ndarray] = {}  # of each node that has told any

    @property
    def exist(self) -> bool:
        """Whether the optimizer keeps any."""
        states = self.optimizer.state.values() if self.optimizer else ()
        return any(name in state for state in states for name in _NAMES)

    def resize(self, room: int) -> None:
        """To an update of so many bytes."""
        self._rows = min(self._most, int(_SHARE * room))

    def keep(self, nodes: Collection[int]) -> None:
        self._codes = {node: codes for node, codes in self._codes.items() if node in nodes}

    @property
    def size(self) -> int:
        """Bytes in an update."""
        return self._rows and 4 + self._rows

    def tell(self, round: int) -> bytes:
        if not (self._rows and self.optimizer and self._weights):
            return b""
        first = (round - 1) % -(-self._ends[-1] // self._rows) * self._rows
        roots = self._roots(first, min(self._rows, self._ends[-1] - first))
        if not roots.any():
            return b""
        codes = np.minimum(_ROOTS.searchsorted(roots), 255).astype(np.uint8)
        return first.to_bytes(4, "little") + codes.tobytes()

    def _roots(self, first: int, count: int) -> np.ndarray:
        """This node's, of so many rows. One that has no second moment gets 0."""
        roots = np.zeros(count, np.float32)
        if not (self.optimizer and self._weights):
            return roots
        states = self.optimizer.state
        for at, start, end in zip(self._matrices, self._ends, self._ends[1:], strict=False):
            low, high = max(start, first), min(end, first + len(roots))
            state = states.get(self._weights.tensors[at], {}) if low < high else {}
            v = next((state[name] for name in _NAMES if name in state), None)
            if isinstance(v, Tensor) and v.shape == self._weights.tensors[at].shape and not v.is_sparse:
                some = buckets(real(v)[low - start : high - start])
                rows = torch.cat([bucket.float().sqrt().flatten(1).mean(1) for bucket in some])
                roots[low - first : high - first] = rows.nan_to_num().clamp(min=_ROOTS[1]).cpu().numpy()
        return roots

    def check(self, told: Buffer) -> None:
        if told and int.from_bytes(told[:4], "little") + len(told[4:]) > self._most:
            raise WireError("second moments of rows that the model does not have")

    def hear(self, node: int, told: Buffer) -> None:
        if told and (codes := np.frombuffer(told[4:], np.uint8)).any():
            first = int.from_bytes(told[:4], "little")
            self._codes.setdefault(node, np.zeros(self._most, np.uint8))[first : first + len(codes)] = codes

    def factors(self) -> dict[int, np.ndarray]:
        """For the rows of each matrix, by its place among the layers. None until they are known."""
        if self._node not in self._codes:
            return {}
        roots = _ROOTS[np.stack([self._codes[node] for node in sorted(self._codes)])]
        if self.most:
            roots = np.minimum(roots, self.most * np.sort(roots, 0)[len(roots) // 2])
        own, total = roots[sorted(self._codes).index(self._node)], roots.sum(0)
        factors = np.divide(own * np.count_nonzero(roots, 0), total, out=np.ones_like(own), where=own > 0)
        return self._by_matrix(factors)

    def _by_matrix(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        return dict(zip(self._matrices, np.split(rows, self._ends[1:-1]), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"codes": self._codes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._codes = state["codes"]


class SummedMoments(SecondMoments):
    """The same under secure aggregation, where a node learns only the mean of each row's r.

    They travel in fixed point, from the round after some node has said that it `shares` any.
    """

    def __init__(self, context: Context, room: int) -> None:
        super().__init__(context)
        self.is_secret = False  # they follow raw gradients, which privacy noise must hide
        self._each = max(1, int(_SHARE * room / 8))
        self.means = torch.zeros(self._ends[-1], dtype=torch.float32, device="cpu")
        self.turn = torch.zeros(2, dtype=torch.int64, device="cpu")  # the first row, and how many travel
        self._own = np.zeros(self._ends[-1], np.float32)

    @property
    def shares(self) -> bool:
        return self.exist and not self.is_secret

    @property
    def largest(self) -> int:
        return 8 * self._each

    def numbers(self) -> np.ndarray:
        first, count = self.turn.tolist()
        if count and self.shares:
            self._own[first : first + count] = self._roots(first, count)
        return np.minimum(self._own[first : first + count] / _UNIT, 2.0**50).round()

    def open(self, means: np.ndarray, is_wanted: bool) -> None:
        first, count = self.turn.tolist()
        self.means[first : first + count] = torch.from_numpy(means * _UNIT)
        first = (first + count) % max(1, len(self.means))
        self.turn[0], self.turn[1] = first, min(self._each, len(self.means) - first) * is_wanted

    def factors(self) -> dict[int, np.ndarray]:
        if not self._own.any():
            return {}
        own, means = self._own, self.means.numpy()
        factors = np.divide(own, means, out=np.ones_like(own), where=(own > 0) & (means > 0))
        return self._by_matrix(factors)

    def state_dict(self) -> dict[str, Any]:
        return {"own": self._own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own = state["own"]
