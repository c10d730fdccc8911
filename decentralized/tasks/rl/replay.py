"""The steps that an agent remembers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Transition(NamedTuple):
    """One step, or many with a leading axis on each field."""

    state: Any
    choice: Any
    levels: Any  # as they took effect, within the limits
    reward: Any
    next_state: Any
    goes_on: Any  # 0 if the episode ended by its own rules; a time limit is no such end
    limits: Any  # the lowest and the highest levels that could take effect
    next_limits: Any


class ReplayBuffer:
    """The last `capacity` transitions of the node's own experience. They never leave the node."""

    def __init__(self, capacity: int, inputs: int, levels: int) -> None:
        self.added, self._capacity = 0, capacity
        shapes = Transition((inputs,), (), (levels,), (), (inputs,), (), (2, levels), (2, levels))
        self._columns = {
            name: np.zeros((capacity, *shape), np.int64 if name == "choice" else np.float32)
            for name, shape in shapes._asdict().items()
        }

    def __len__(self) -> int:
        return min(self.added, self._capacity)

    def add(self, transition: Transition) -> None:
        for column, value in zip(self._columns.values(), transition, strict=True):
            column[self.added % self._capacity] = value
        self.added += 1

    def sample(self, count: int, random: np.random.Generator) -> Transition:
        rows = random.integers(len(self), size=count)
        return Transition(*(column.take(rows, axis=0) for column in self._columns.values()))

    def state_dict(self) -> dict[str, Any]:
        return {
            "added": self.added,
            **{name: rows[: len(self)].copy() for name, rows in self._columns.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.added = int(state["added"])
        saved = {"limits": [[-1], [1]], "next_limits": [[-1], [1]], **state}  # version 0.1 stored no limits
        for name, column in self._columns.items():
            column[: len(self)] = np.asarray(saved[name])
