"""Which nodes train in a round: the `[participation]` table."""

import random
from functools import lru_cache
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from decentralized.algorithms.hooks import Hooks, Update
from decentralized.algorithms.parts import Context
from decentralized.errors import InputError
from decentralized.settings import Settings


class ParticipationSettings(Settings):
    count: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)] | None = None
    """How many nodes train in a round, or `[fewest, most]` for a number that is drawn in each."""
    fraction: float | None = Field(None, gt=0, le=1)
    """The share of the nodes that train in a round, in place of `count`."""

    def bounds(self, nodes: int) -> tuple[int, int]:
        """The fewest and the most nodes that train."""
        count = self.count or max(1, round((self.fraction or 1) * nodes))
        fewest, most = count if isinstance(count, list) else (count, count)
        if not (fewest <= most and 0 < most <= nodes):
            raise InputError(f"participation.count: should lie between 1 and the {nodes} nodes, not {count}")
        return fewest, most

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if self.count and self.fraction:
            raise InputError("participation.fraction: give it or participation.count, not both")
        return self


class Participation(Hooks):
    """All nodes draw the same ones from the common seed. The others only mix.

    They skip their correction too: it balances steps that they did not take.
    """

    def __init__(self, settings: ParticipationSettings, context: Context) -> None:
        self.trains = True
        self._bounds, self._context = settings.bounds(context.size), context

    def begin(self, round: int) -> None:
        self.trains = self._context.node in _drawn(
            self._context.seed, round, self._context.size, self._bounds
        )

    def protect(self, update: Update) -> Tensor | None:
        return update.y if self.trains else None

    def metrics(self) -> dict[str, float]:
        return {"trained": float(self.trains)}


@lru_cache(64)  # simulated nodes share the draw
def _drawn(seed: int, round: int, nodes: int, bounds: tuple[int, int]) -> frozenset[int]:
    draw = random.Random(f"participation/{seed}/{round}")
    return frozenset(draw.sample(range(nodes), draw.randint(*bounds)))
