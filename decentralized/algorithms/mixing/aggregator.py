"""The Aggregator interface: how all nodes' updates become one step of the common model."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from decentralized.algorithms.mixing.base import Mixing
from decentralized.algorithms.parts import View
from decentralized.compiled import Floats, FloatsOut, compiled, floats

KEEP = 0.99  # of the sums from one round to the next, so they hold about a hundred rounds
NOTES = 4  # numbers that a rule may keep about each node
_CATCH_UP = 0.1  # of the gap between the trusted nodes' sums and the model's, in each round


class Heard(NamedTuple):
    """A round as every node sees it, with a row for each node that has trained. Only `notes` may change.

    Sparse updates share few coordinates, so they cannot be compared one by one. Their sums over time can.
    """

    nodes: list[int]
    updates: list[View]  # their mean is the plain step
    sums: Tensor  # of each node's updates, this one included, with the older ones fading
    total: Tensor  # the same sum of the steps that the common model has taken before this round
    notes: Tensor  # the rule's own, zero at first
    round: int  # counts those that were combined since the weights were last set, from 1


class Aggregator(Mixing):
    """A rule for `broadcast`. In a round, `trust` runs once, and then `combine`.

    Every node runs them on the same input, and must get the same bits.
    """

    class Settings(Mixing.Settings):
        members: int | None = Field(None, ge=2, le=1024)
        """Under `broadcast` with an invite: the most nodes that train at one time. The default is 16."""

    judges = True
    averages: ClassVar[bool] = False  # it can also mix with neighbours

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.averages = cls.weights is not Aggregator.weights

    def weights(self, degree: int, degrees: Mapping[int, int]) -> dict[int, float]:
        """Override it to mix with neighbours too. Otherwise the settings refuse those methods."""
        raise NotImplementedError

    def trust(self, heard: Heard) -> Sequence[float]:
        """A weight from 0 to 1 for each of `heard.nodes`."""
        return [1.0] * len(heard.nodes)

    def combine(self, heard: Heard, trust: Sequence[float]) -> Tensor:
        """The step, in a new tensor: the weighted mean of the updates, and a part of what was held back.

        So a node that regains trust has only been delayed, and what one that loses it has done is undone.
        Otherwise the drift corrections of the trusted nodes would no longer cancel.
        """
        shares = [weight / (sum(trust) or 1.0) for weight in trust]
        step = mean_gap(heard, [_CATCH_UP * share for share in shares])
        for share, (values, indices) in zip(shares, heard.updates, strict=True):
            assert indices is not None
            step.numpy()[indices.numpy()] += values.numpy() * np.float32((1 - _CATCH_UP) * share)
        return step


def mean_gap(heard: Heard, weights: Sequence[float]) -> Tensor:
    """Σ_j weight_j (sum_j − total), rounded alike on every machine."""
    gap = np.empty(len(heard.total), np.float32)
    _mean_gap(floats(heard.sums).ravel(), floats(heard.total), np.array(weights, np.float32), gap)
    return torch.from_numpy(gap)


@compiled()
def _mean_gap(sums: Floats, total: Floats, weights: Floats, gap: FloatsOut) -> None:
    gap[:] = 0
    for node, weight in enumerate(weights):
        row = sums[node * len(total) : (node + 1) * len(total)]
        assert len(row) == len(total) == len(gap)
        if weight:
            for i in range(len(row)):
                gap[i] += weight * (row[i] - total[i])
