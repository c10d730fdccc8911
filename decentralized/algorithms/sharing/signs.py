"""What the methods have in common that send the top-k of a vector in one bit a value."""

import math
from collections.abc import Callable
from typing import Self, TypeVar

import torch
from pydantic import Field, model_validator
from torch import Tensor

from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.parts import Context, Payload
from decentralized.algorithms.selection import count
from decentralized.algorithms.sharing.base import Method
from decentralized.algorithms.sparse import SMALLEST_MESSAGE, SparseSigns
from decentralized.errors import InputError

T = TypeVar("T")


class SignedTopK(Method):
    """A method whose messages have `k` such values, or as many as fit into `room` bytes."""

    class Settings(Method.Settings):
        alpha: float | None = Field(None, gt=0, le=1)
        """The share of the weights that one update covers, in place of `budget`. With neither, `delta` takes
        0.045 and at least 3,000 values, and `broadcast` its default budget."""
        budget: int | None = Field(None, gt=0)
        """Bytes that a node sends in a round, without headers. Under `broadcast` that includes the updates
        that it passes on, and the default is about a hundredth of what `full` sends."""
        guard: float | None = Field(None, ge=0)
        """A node withholds steps that are this many times its neighbours'; by default 25, and 0 is off."""

        @model_validator(mode="after")
        def _one_knob(self) -> Self:
            if self.alpha and self.budget:
                raise ValueError("alpha and budget both set the size of a message. Give one of them.")
            return self

        def check_model(self, model: FlatModel, neighbours: int, nodes: int) -> None:
            self.room(model, neighbours, nodes)

        def copies(self, neighbours: int, nodes: int) -> int:
            """How many messages a node sends in a round."""
            return neighbours

        def room(self, model: FlatModel | None, neighbours: int, nodes: int) -> int | None:
            """The bytes that a budget leaves for one message, after the buffers, which travel whole."""
            if self.budget is None:
                return None
            buffers, copies = 4 * len(model.buffers) if model else 0, max(1, self.copies(neighbours, nodes))
            if self.budget < (least := copies * (buffers + SMALLEST_MESSAGE)):
                raise InputError(
                    f"sharing.budget: a node needs at least {least} bytes a round here, not {self.budget}"
                )
            return self.budget // copies - buffers

    guarded = True

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.lay_out(x)

    def lay_out(self, x: Tensor) -> None:
        """Start afresh from x, with the layers that the context now has."""
        settings, context = self.settings, self.context
        self.signs = SparseSigns([math.prod(segment.shape) for segment in context.segments])
        self.accumulator = torch.zeros_like(x)
        self.room = settings.room(context.model, len(context.neighbours), context.size)
        self.most = len(x)
        self.k = min(len(x), self.room or count(settings.alpha or 1, len(x)))

    def fit(self, encode: Callable[[int], tuple[Payload, T]]) -> tuple[Payload, T]:
        """Coded indices vary in size. So k aims just under `room`, and a message over it is made again."""
        while True:
            payload, rest = encode(self.k)
            if not self.room:
                return payload, rest
            size = sum(map(len, payload.values()))
            aim = 0.98 * self.k * self.room / size
            if size <= self.room:
                self.k = min(int(aim) + 1, self.most, 8 * self.room)
                return payload, rest
            self.k = int(aim)
            del payload, rest
