"""Optimizers that train nothing of the model, so that no other node hears of their steps."""

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_BRIEF = 100  # steps


class Strangers:
    """One may serve an inner loop, as in meta-learning or the search for an adversarial input."""

    def __init__(self) -> None:
        self.turn = 0  # the steps of the loop's own optimizers
        self._seen = WeakTensorKeyDictionary()  # the first turn and the steps, whichever optimizer took them

    def lasts(self, tensor: Tensor) -> bool:
        """It is about to be trained. Whether that has outlived a step of the loop, or gone on for long."""
        first, steps = self._seen.get(tensor, (self.turn, 0))
        self._seen[tensor] = first, steps + 1
        return first != self.turn or (steps >= _BRIEF and isinstance(tensor, nn.Parameter))
