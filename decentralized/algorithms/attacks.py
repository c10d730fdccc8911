"""Lasting attacks on `broadcast`, to try rules against. A node trains as usual, and sends something else."""

from abc import abstractmethod
from collections.abc import Collection
from statistics import median_low
from typing import ClassVar

import numpy as np
from torch import Tensor

from decentralized.algorithms.hooks import Hooks
from decentralized.algorithms.mixing.measures import length
from decentralized.algorithms.parts import Payload
from decentralized.algorithms.selection import largest
from decentralized.algorithms.sharing.broadcast import BETA, Broadcast

Sparse = tuple[np.ndarray, np.ndarray]  # indices and values

_UNSTABLE = 4  # times the length of an honest update


class Attack(Hooks):
    """`faulty` are all nodes that attack. This one sees the others' updates a round late."""

    state: ClassVar[tuple[str, ...]] = ("honest",)

    def __init__(self, factor: float, faulty: Collection[int]) -> None:
        self._factor, self._faulty = factor, faulty
        self.honest: dict[int, Sparse] = {}  # the updates since its own last one

    @abstractmethod
    def forge(self, sharing: Broadcast, own: Sparse, honest: list[Sparse]) -> Sparse:
        """What it sends in place of `own`."""

    def overhear(self, sharing: Broadcast, node: int, update: Payload) -> None:
        if node not in self._faulty and len((sparse := _decoded(sharing, update))[0]):
            self.honest[node] = sparse

    def replace(
        self, sharing: Broadcast, round: int, update: Payload, pull: tuple[Tensor, float] | None
    ) -> Payload:
        """Its correction goes on as if the true update had left.

        A node that the model does not follow can become unstable. It then starts afresh, so the attack lasts.
        """
        own, honest, self.honest = _decoded(sharing, update), list(self.honest.values()), {}
        sent = sharing.sent[round]
        sharing.sent[round] = sent._replace(own=0.0)
        if pull:
            sharing.vectors.apply(update, [(pull[0], -pull[1] * (1 + 2 * sharing.skew) * sent.own)])
        if honest and length(own[1]) > _UNSTABLE * _usual_length(honest):
            for vector in (sharing.accumulator, *(pull or ())[:1]):
                vector.zero_()
        return {**update, **_encoded(sharing, self.forge(sharing, own, honest))}


class Reverse(Attack):
    """Sign flipping: −factor times the true update."""

    def forge(self, sharing: Broadcast, own: Sparse, honest: list[Sparse]) -> Sparse:
        return own[0], own[1] * np.float32(-self._factor)


class Collude(Attack):
    """A little is enough: μ − factor · σ, from the mean and the spread of the honest in each coordinate.

    It is compressed as an honest change is, and is no longer than the median update. All who collude hear
    the same, and so send the same.
    """

    state = (*Attack.state, "variance", "unsent")
    variance: np.ndarray | None = None
    unsent: np.ndarray | None = None

    def forge(self, sharing: Broadcast, own: Sparse, honest: list[Sparse]) -> Sparse:
        if not honest:
            return own
        mean, squares = np.zeros((2, len(sharing.z)), np.float32)
        for indices, values in honest:
            mean[indices] += values / len(honest)
            squares[indices] += values**2 / len(honest)
        variance = np.maximum(squares - mean**2, 0)
        self.variance = variance if self.variance is None else 0.9 * self.variance + 0.1 * variance
        wanted = mean - self._factor * np.sqrt(self.variance)
        self.unsent = unsent = wanted if self.unsent is None else BETA * self.unsent + wanted
        count = median_low(len(indices) for indices, _ in honest)
        while True:
            indices = largest(unsent, count, zeros=False)
            payload = _encoded(sharing, (indices, unsent[indices]))
            if not sharing.room or sum(map(len, payload.values())) <= sharing.room:
                break
            count = int(0.95 * count)
        values = sharing.signs.values(payload, indices)
        unsent[indices] -= values
        return indices, values * np.float32(min(1.0, _usual_length(honest) / (length(values) or 1.0)))


def _usual_length(updates: list[Sparse]) -> float:
    return median_low(length(values) for _, values in updates)


def _decoded(sharing: Broadcast, update: Payload) -> Sparse:
    return (indices := sharing.signs.indices(update)), sharing.signs.values(update, indices)


def _encoded(sharing: Broadcast, update: Sparse) -> Payload:
    indices, values = update
    return sharing.signs.encode(indices, np.signbit(values), sharing.signs.sums(indices, np.abs(values)))
