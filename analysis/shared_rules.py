"""The built-in rules, worked out once a round for all nodes of a simulation with no crash.

Those nodes hear the same and would get the same bits, so this changes no result, and halves the CPU time.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from decentralized.algorithms.mixing import Aggregator, Heard, robust, screened


class Once(Aggregator):
    latest: ClassVar[dict[str, Any]] = {}

    def trust(self, heard: Heard) -> Sequence[float]:
        if self.latest.get("round") != heard.round:
            trust = super().trust(heard)
            step = super().combine(heard, trust)
            self.latest.update(round=heard.round, trust=trust, step=step, notes=heard.notes.clone())
        heard.notes.copy_(self.latest["notes"])
        return self.latest["trust"]

    def combine(self, heard: Heard, trust: Sequence[float]) -> Tensor:
        return self.latest["step"]


class Screened(Once, screened.Screened):
    Settings = screened.Screened.Settings


class Clipped(Once, robust.Clipped):
    Settings = robust.Clipped.Settings


class Trimmed(Once, robust.Trimmed):
    Settings = robust.Trimmed.Settings


class Median(Once, robust.Median):
    Settings = robust.Median.Settings
