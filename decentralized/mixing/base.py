"""The Mixing seam: how neighbours' models combine with a node's own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from decentralized.compiled import Floats, FloatsOut, Ints, compiled
from decentralized.hooks import Hooks
from decentralized.mixing.agreement import Agreement
from decentralized.parts import Context, Part, View


class Mixing(Part, ABC):
    """In a round, `weights` runs once, then `check`, and then `pull` for each vector that is mixed."""

    class Settings(Part.Settings):
        agreement: bool | None = None  # log how far the neighbours' updates agree with the node's own

        def needs_whole_views(self) -> str | None:
            """Why the rule is unsound on views of some coordinates, if it is."""
            return None

        def gauges(self, context: Context, x: Tensor) -> list[Hooks]:
            return [Agreement(context.seed, len(x))] if self.agreement else []

    judges: ClassVar[bool] = False  # the pull depends on what was received, so a link's two ends differ

    @abstractmethod
    def weights(self, degree: int, degrees: Mapping[int, int]) -> dict[int, float]:
        """W_ij for the neighbours that were heard, given everyone's number of living neighbours.

        The node keeps the rest of the weight, so the weights are whole whoever is missing.
        """

    def check(self, own: Tensor, views: Mapping[int, View], weights: dict[int, float]) -> dict[int, float]:
        """The weights that the neighbours get, now that their models have been seen."""
        return weights

    def pull(self, own: Tensor, views: Mapping[int, View], weights: Mapping[int, float]) -> Tensor:
        """Σ_j W_ij (view_j − own), in a new tensor. Neighbours count in id order, so the bits repeat."""
        pull, mine = torch.empty_like(own), own.numpy()
        whole = [
            (view.values.numpy(), weights[n]) for n, view in sorted(views.items()) if view.indices is None
        ]
        start, factor = mine, -sum(weight for _, weight in whole)
        for first in range(0, len(whole) or 1, 4):
            group = whole[first : first + 4]
            group += [(mine, 0.0)] * (4 - len(group))
            _add_four(pull.numpy(), start, factor, *group[0], *group[1], *group[2], *group[3])
            start, factor = pull.numpy(), 1.0
        for neighbour, (values, indices) in sorted(views.items()):
            if indices is not None:
                _pull_at(pull.numpy(), mine, indices.numpy(), values.numpy(), weights[neighbour])
        return pull


@compiled("contract")
def _add_four(
    out: FloatsOut,
    s: Floats,
    ws: float,
    a: Floats,
    wa: float,
    b: Floats,
    wb: float,
    c: Floats,
    wc: float,
    d: Floats,
    wd: float,
) -> None:
    assert len(out) == len(s) == len(a) == len(b) == len(c) == len(d)
    for i in range(len(out)):
        out[i] = wa * a[i] + ws * s[i] + wb * b[i] + wc * c[i] + wd * d[i]


@compiled()
def _pull_at(pull: FloatsOut, own: Floats, indices: Ints, values: Floats, weight: float) -> None:
    for j, index in enumerate(indices):
        pull[index] += (values[j] - own[index]) * weight
