"""What keeps one node from spoiling the others' model: a runaway, or the last one to go on training."""

import statistics
from collections.abc import Iterable, Sequence

from decentralized.algorithms.flat import Segment
from decentralized.algorithms.hooks import Hooks

RUNAWAY = 25.0  # times the usual size; honest nodes with unequal data can reach 12
WITHHELD = -1.0  # told in place of a size
_HARMLESS = 0.1  # of a layer's norm
_SKEW = 5.0  # higher holds back more of the later steps
_FADING = 50  # rounds


class RunawayGuard(Hooks):
    """A node withholds a change that is huge both beside its neighbours' and beside the weights.

    A change's size is its norm over the root of its steps. `usual` is the highest that the neighbours' median
    size has been, so steps that have shrunk with a schedule, or with convergence, set off no alarm.
    """

    state = ("usual",)

    def __init__(self, factor: float) -> None:
        self.usual, self._factor = 0.0, factor

    def learn(self, sizes: Iterable[float]) -> None:
        if moving := [size for size in sizes if size > 0]:
            self.usual = max(self.usual, statistics.median_low(moving))

    def is_unusual(self, size: float) -> bool:
        return 0 < self._factor * self.usual < size or (self._factor > 0 and not self.usual and size > 0)

    @staticmethod
    def could_harm(segments: Sequence[Segment], changes: Sequence[float], weights: Sequence[float]) -> bool:
        """From each layer's norms. Biases start at zero, so they count only if there is nothing else."""
        pairs = list(zip(changes, weights, strict=True))
        matrices = [pair for pair, segment in zip(pairs, segments, strict=True) if len(segment.shape) > 1]
        return any(change > _HARMLESS * weight for change, weight in matrices or pairs)


class Damping(Hooks):
    """Once some nodes have finished, the others' steps count less, the more their data differ.

    The drift correction c has measured that: s = ‖c‖² / ‖Δ‖², for a round's own steps Δ, is near 0 on alike
    data and above 0.5 on skewed data. When a share f of the nodes has been gone for t rounds:

        m = min(1, 5 s² f);  weight = (1 − m) / (1 + m t / 50)

    c stops fading too, so it goes on pulling for the nodes that are gone.
    """

    state = ("squares", "skew", "frozen", "gone", "rounds")

    def __init__(self) -> None:
        self.squares = 0.0  # a running mean of ‖Δ‖²
        self.skew = self.frozen = 0.0  # this node's s, and the highest mean when a node left
        self.gone, self.rounds = 0.0, 0

    @property
    def weight(self) -> float:
        m = min(1.0, _SKEW * self.frozen**2 * self.gone)
        return (1 - m) / (1 + m * self.rounds / _FADING)

    @property
    def held(self) -> float:
        """The part of the correction's leak that is stopped."""
        return min(1.0, 4 * self.frozen)

    @property
    def told(self) -> int:
        """s in 255ths."""
        return int(255 * self.skew)

    def measure(self, trained: float, shift: float) -> None:
        """From ‖Δ‖ and ‖c‖ of the round that has just ended."""
        if trained:
            self.squares += (trained**2 - self.squares) * (0.1 if self.squares else 1)
            self.skew = min(1.0, shift**2 / (self.squares or 1))

    def follow(self, gone: float, skew: float) -> None:
        """`skew` is the nodes' mean s. With weights of their own, one would outweigh the others."""
        if gone > self.gone or not gone:
            self.frozen = max(self.frozen, skew) if gone else 0.0
        self.gone, self.rounds = gone, self.rounds + 1 if gone else 0
