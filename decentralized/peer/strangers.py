"""Optimizers that train nothing of the model, so that no other node hears of their steps."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

_BRIEF = 100  # steps


class Strangers:
    """One may serve an inner loop, as in meta-learning or the search for an adversarial input."""

    def __init__(self) -> None:
        self.turn = 0  # the steps of the loop's own optimizers
        self._seen: WeakKeyDictionary[Optimizer, tuple[int, int]] = WeakKeyDictionary()  # first turn, steps

    def lasts(self, optimizer: Optimizer, tensors: Iterable[Tensor]) -> bool:
        """It is about to step. Whether it has outlived a step of the loop, or has long trained layers."""
        first, steps = self._seen.get(optimizer, (self.turn, 0))
        self._seen[optimizer] = first, steps + 1
        return first != self.turn or (steps >= _BRIEF and any(isinstance(t, nn.Parameter) for t in tensors))
