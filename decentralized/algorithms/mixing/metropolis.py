"""The plain rule, with or without a weight for each node."""

import math
from collections.abc import Mapping
from typing import Literal

from pydantic import Field
from torch import Tensor

from decentralized.algorithms.hooks import Mean, Note
from decentralized.algorithms.mixing.base import Mixing
from decentralized.algorithms.parts import Context


class Metropolis(Mixing):
    """W_ij = min(1 / (1 + deg_i), w_j / (w_i (1 + deg_j))), which keeps the network's w-weighted mean.

    w is 1, or the sample count n, or n / (1 + h). Where the correction needs a symmetric W, the rule
    mixes as if w were 1 and scales the node's learning rate by w / mean(w), which has the same optimum.
    """

    class Settings(Mixing.Settings):
        weights: Literal["samples", "heterogeneity"] | None = None
        """Weigh each node by its number of samples, or by that and how evenly it holds the classes."""
        power: float | None = Field(None, gt=0, le=8)
        """The power of the class counts' standard deviation in the heterogeneity. The default is 0.8."""
        proportions: bool | None = None
        """Work the heterogeneity out from the classes' shares, in place of their counts."""

        def needs(self) -> dict[str, str]:
            fields = {None: [], "samples": ["samples"], "heterogeneity": ["class_counts"]}[self.weights]
            return dict.fromkeys(fields, f"mixing.weights = {self.weights!r}")

        def needs_steps(self, symmetric: bool) -> bool:
            return symmetric and self.weights is not None

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self._weight = _node_weight(settings, context)
        self._tells = settings.weights is not None and not context.symmetric
        self._ratios: dict[int, float] = {}  # w_j / w_i

    def meet(self, mean: Mean) -> None:
        if self.settings.needs_steps(self.context.symmetric):
            self.pace = self._weight / mean("weight", self._weight)

    def note(self, change: Tensor) -> Note:
        return {"weight": self._weight} if self._tells else {}

    def hear(self, notes: Mapping[int, Note]) -> None:
        if self._tells:
            told = {neighbour: note.get("weight") for neighbour, note in notes.items()}
            self._ratios = {
                neighbour: weight / self._weight if isinstance(weight, float) and 0 < weight < math.inf else 0
                for neighbour, weight in told.items()
            }

    def weights(self, degree: int, degrees: Mapping[int, int]) -> dict[int, float]:
        degree = max(degree, len(degrees))  # a neighbour may have come back since it was counted
        return {
            neighbour: min(1 / (1 + degree), self._ratios.get(neighbour, 1) / (1 + theirs))
            for neighbour, theirs in degrees.items()
        }


def _node_weight(settings: Metropolis.Settings, context: Context) -> float:
    """A node with no data counts as having one sample, so that it still passes models on."""
    local = context.local
    match settings.weights:
        case "samples":
            return float(local.samples or 1)
        case "heterogeneity":
            samples = sum(local.class_counts or ()) or 1
            return samples / (1 + local.heterogeneity(settings.power, settings.proportions))
    return 1.0
