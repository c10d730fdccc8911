"""Any mix of discrete and continuous actions, as one choice and one vector of levels."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from decentralized.errors import InputError, NodeError

MAX_CHOICES = 4096


class Actions:
    """The discrete parts of a space combine into `choices` cases, the last part changing fastest.

    Its continuous parts make `levels` numbers, for which -1 is the lower bound and 1 the upper.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        leaves = list(_leaves(space))
        self._counts = [int(count) for leaf in leaves for count in _counts(leaf)]
        self.choices = math.prod(self._counts)
        boxes = [leaf for leaf in leaves if isinstance(leaf, spaces.Box)]
        low = np.array([bound for box in boxes for bound in box.low.flat], float)
        high = np.array([bound for box in boxes for bound in box.high.flat], float)
        self.levels = len(low)
        self._middle, self._radius = (low + high) / 2, np.where(high > low, (high - low) / 2, 1)
        self._unlimited = np.array([[-1] * self.levels, [1] * self.levels], np.float32)
        if self.choices > MAX_CHOICES:
            raise InputError(
                f"env.name: its discrete actions combine in more than {MAX_CHOICES:,} ways, "
                "and the agent values each one"
            )

    def decode(self, choice: int, levels: np.ndarray) -> Any:
        """The action as the environment takes it."""
        digits: list[int] = []
        for count in reversed(self._counts):
            choice, digit = divmod(choice, count)
            digits.insert(0, digit)
        return _build(self._space, iter(digits), iter(levels.tolist()))

    def limits(self, info: Mapping[str, Any]) -> np.ndarray:
        """Two rows: the lowest and the highest levels that can take effect in the next step."""
        if "action_limits" not in info:
            return self._unlimited
        try:
            limits = np.asarray(info["action_limits"], float)
        except (TypeError, ValueError):
            limits = np.empty(0)
        if limits.shape != self._unlimited.shape or not (limits[0] <= limits[1]).all():
            raise NodeError(
                f"the environment's action_limits should be (lows, highs), with {self.levels} numbers "
                f"in each and no low above its high, not {info['action_limits']!s:.80}"
            )
        return ((limits - self._middle) / self._radius).astype(np.float32).clip(-1, 1)


def _leaves(space: spaces.Space) -> Iterator[spaces.Space]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for member in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _leaves(member)
    else:
        yield space


def _counts(leaf: spaces.Space) -> list[int]:
    match leaf:
        case spaces.Discrete():
            return [int(leaf.n)]
        case spaces.MultiDiscrete():
            return leaf.nvec.ravel().tolist()
        case spaces.MultiBinary():
            return [2] * math.prod(leaf.shape)
        case spaces.Box() if leaf.is_bounded() and np.issubdtype(leaf.low.dtype, np.floating):
            return []
    raise InputError(
        f"env.name: the agent cannot act in {leaf!s:.80}. It takes Discrete, MultiDiscrete, MultiBinary, "
        "a Box of floats with finite bounds, and any Tuple or Dict of these."
    )


def _build(space: Any, digits: Iterator[int], levels: Iterator[float]) -> Any:
    match space:
        case spaces.Box():
            share = (np.fromiter(levels, float, space.low.size).reshape(space.shape) + 1) / 2
            return np.asarray(space.low * (1 - share) + space.high * share, space.dtype)
        case spaces.Discrete():
            return int(space.start) + next(digits)
        case spaces.Dict():
            return {key: _build(member, digits, levels) for key, member in space.items()}
        case spaces.Tuple():
            return tuple(_build(member, digits, levels) for member in space)
    chosen = np.fromiter(digits, space.dtype, math.prod(space.shape)).reshape(space.shape)
    return chosen + space.start if isinstance(space, spaces.MultiDiscrete) else chosen
