"""The Sharing interface: what travels, and what it tells the receiver."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from torch import Tensor

from decentralized.algorithms.flat import Segment
from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.parts import Part, Payload, View
from decentralized.algorithms.sharing.replicas import Replicas
from decentralized.codecs.entropy import Buffer
from decentralized.errors import InputError

Rule = Callable[[Tensor, Mapping[int, View], Mapping[int, float]], Tensor]


class _Share(NamedTuple):
    payload: Payload | Callable[[int], Payload]  # one for all neighbours, or a function that makes each one's
    own: Tensor  # this node's side of the mix: a flat vector, in the same space as its neighbours' views
    indices: Tensor | None = None  # what was shared, for the logs; None is everything


class Share(_Share):
    """It refuses a part that is not bytes. The neighbours would, and the node would train on alone."""

    def __new__(cls, payload: Any, own: Tensor, indices: Tensor | None = None) -> Self:
        checked = (
            (lambda neighbour: _bytes_only(payload(neighbour))) if callable(payload) else _bytes_only(payload)
        )
        return super().__new__(cls, checked, own, indices)


def _bytes_only(payload: Payload) -> Payload:
    for name, part in payload.items():
        if not isinstance(part, Buffer | np.ndarray) or len(part) != memoryview(part).nbytes:
            raise InputError(f"Share: payload[{name!r}] should be bytes, such as tensor.numpy().tobytes()")
    return payload


class Method(Part):
    """What the `[sharing]` table can name: a way to average with neighbours, or `broadcast`."""

    class Settings(Part.Settings):
        buffers: Literal["average", "local"] = "average"
        """Whether float buffers, such as BatchNorm's statistics, are averaged or stay each node's own."""

        def correction(self) -> dict[str, object]:
            """The `[correction]` table that goes with this method, unless the user gives another."""
            return {"method": "none"}

        def check(self, mixing: Part.Settings, correction: Part.Settings) -> None:
            """Raise InputError, with the reason, if this method is unsound with these parts."""

        def check_model(self, model: FlatModel, neighbours: int, nodes: int) -> None:
            """Raise InputError if these settings do not fit this model, at a node with so many neighbours."""

    silent: ClassVar[bool] = False  # never exchanges anything
    partial: ClassVar[bool] = False  # a view covers some coordinates, and the receiver's own fill the rest
    replicated: ClassVar[bool] = False  # a message makes sense only after all earlier ones
    common: ClassVar[bool] = False  # every message reaches every node, and all have one model
    guarded: ClassVar[bool] = False  # a message carries too little to undo a runaway, or to follow a jump

    detour: tuple[Tensor, float] | None = None  # factor × vector is added from the first step to the last
    can_detour = False  # the peer follows each step
    accumulator: Tensor | None = None  # for `log.save_accumulated`

    @property
    def segments(self) -> list[Segment]:
        """The layout of the space that indices point into."""
        return self.context.segments


class Sharing(Method):
    """In a round, `share` runs once, `receive` once for each message, and then `settle`.

    x is the model after the last mix, and y is the model after this round's local steps.
    """

    replicas: Replicas | None = None

    @abstractmethod
    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        """`y` must be left as it is. `change` is y − x, and may be overwritten."""

    @abstractmethod
    def receive(self, neighbour: int, payload: Payload) -> View:
        """The payload is from the network: raise WireError, with no state changed, unless it is sound."""

    def pull(
        self, own: Tensor, views: Mapping[int, View], weights: Mapping[int, float], rule: Rule
    ) -> Tensor:
        """What mixing adds to `own`. A method with a mean of its own overrides the mixing `rule` here."""
        return rule(own, views, weights)

    def settle(self, own: Tensor, pull: Tensor, y: Tensor) -> Tensor:
        """The next x, given `pull` = Σ_j W_ij (view_j − own). It may be `y`, changed in place."""
        return y.add_(pull)

    def admit(self, x: Tensor) -> Tensor:
        """The nearest model to `x` that this method can start from. It may be `x`, changed in place."""
        return x

    def restart(self, x: Tensor) -> None:
        """The model was replaced by a neighbour's: forget whatever referred to the old one."""
