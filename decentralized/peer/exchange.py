"""One round: `begin` protects, selects, encodes and sends. `finish` receives, mixes and corrects.

This is what all rounds have in common. A subclass exchanges with the neighbours, or keeps one common model.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from decentralized.algorithms.flat import raw_pieces
from decentralized.algorithms.hooks import is_lending
from decentralized.algorithms.model import FlatModel, Layer
from decentralized.algorithms.safeguards import WITHHELD
from decentralized.codecs.entropy import Buffer
from decentralized.errors import NodeError
from decentralized.peer import health
from decentralized.peer.connection import Connection, exclusive
from decentralized.peer.hooks import HookList
from decentralized.protocol.actions import Procedure, Request, Wanted
from decentralized.protocol.transfer import MODEL

T = TypeVar("T")

_HELD_BACK = 0.25  # a weight that is worth a word
NOTHING = torch.empty(0, dtype=torch.int64, device="cpu")


class Exchange(ABC):
    """x is the model after the last round. The model itself holds y, which is x after the local steps."""

    owes_shift = False  # it adds the correction's shift itself, because the weights would round it away
    can_land = False  # a round on its way, between two steps

    def __init__(self, model: FlatModel, hooks: HookList, connection: Connection) -> None:
        self.model, self.hooks, self.connection, self.lock = model, hooks, connection, connection.lock
        self._machine, self._lap = connection.machine, connection.recorder.lap
        self.alone = hooks.sharing.silent or not (self._machine.overlay or self._machine.links.neighbours)
        self._protected = hooks.sharing.context.protected
        self.late = False  # its script began after the others had trained
        self.is_new = False  # it has taken a model that the others have trained, and has had no round since
        self.replays = False  # its loop runs again from the top on a saved model, and has had no round since
        self.is_ending = False
        self.resting: list[slice] = []  # the layers that were frozen all through the round's steps
        self.watch = health.DivergenceWatch()
        self.runaways: set[int] = set()  # the nodes that have withheld an update, as far as this one knows
        self._remade: dict[Layer, int] = {}  # the last round in which each was replaced
        # Of the round that has begun:
        self.indices: Tensor | None = NOTHING  # what was shared; None is everything
        self._metrics: dict[str, Any] = {}
        self._trained = 0.0  # the norm of what the steps did
        self._idle = False  # its steps, if it had any, moved nothing

    def begin(self, round: int, steps: int, moved: bool) -> None:
        """Raises DivergedError, before anything is sent, if the model is not finite."""
        if self._protected and self.hooks.protects:  # or the others would learn something of the raw steps
            moved, steps = True, 1
        sits_out = bool(self.hooks.participation and not self.hooks.participation.trains)
        self._idle, self._trained = not moved and not sits_out, 0.0
        self._begin(round, steps, moved)

    def finish(self, round: int) -> dict[str, Any]:
        """Waits for the others, and leaves the next x in the model. Returns the round's metrics."""
        weights = self._finish(round)
        if (shift := self.hooks.learner.shift) is not None:
            for span in self.resting:
                shift[span] = 0
        self.is_new = self.replays = False
        return self._metrics | self.hooks.metrics() | {"neighbours": len(weights), "weights": weights}

    def wait(self, procedure: Procedure[T]) -> T:
        return self.connection.wait(procedure, self.act)

    def act(self, action: Request) -> None:
        """Do what the protocol asks of the peer."""
        if isinstance(action, Wanted) and action.kind == MODEL and not self._machine.transfer.repeats(action):
            with self.model.weights.holding(self._harmless()) if self._protected else nullcontext():
                self._lend(action, raw_pieces(self.starting_tensors()))
        elif isinstance(action, Wanted):
            self._machine.transfer.lack(action)

    @exclusive
    def replace(self, together: bool = False) -> None:
        """The user has set the weights, or all nodes have `together`."""
        self._replace(together)

    @exclusive
    def take_up(self, news: Mapping[Layer, Tensor]) -> bool:
        """Share the parameters that the model has gained, or that have been unfrozen.

        Returns whether weights were set. A layer that is made anew in every round counts as trained.
        """
        round, replaced = self._machine.membership.next, list(filter(self.model.is_replaced, news))
        are_set = any(self._remade.get(layer, -math.inf) < round - 1 for layer in replaced)
        self._remade |= dict.fromkeys(replaced, round)
        self._extend({layer: tensor for layer, tensor in news.items() if layer not in self.model.layers})
        if are_set:
            self._replace(together=False)
        return are_set

    def starting_tensors(self) -> list[Tensor]:
        """What a new node takes from its neighbour."""
        return [tensor for _, tensor in sorted(self.model.as_joined().items())]

    def meet(self) -> None:  # noqa: B027
        """Once, when the node has said that it has its model. All nodes that start together are here."""

    def meeting(self) -> AbstractContextManager[object]:
        """Around a wait for all nodes, and `line_up`. The weights may hold anything meanwhile."""
        return nullcontext()

    def _harmless(self) -> Tensor:
        """The weights that a node may show, if its own are protected."""
        return self.start()

    def _extend(self, added: Mapping[Layer, Tensor]) -> None:
        """Here the shared layers are fixed."""
        for layer in (layer for layer, tensor in added.items() if tensor.requires_grad):
            raise NodeError(
                f"the parameter {layer.name} is new or was unfrozen after join, and with "
                f"{self.hooks.why_layers_are_fixed()} the shared layers are fixed. Have it in the model at "
                "join: named in `private`, or trainable, and freeze it afterwards."
            )
        self.model.lay_out(self.model.layers, self.model.buffer_layers)

    def _replace(self, together: bool) -> None:
        if self.replays and not together:
            self.undo()
            return self.connection.recorder.event("overruled", None, "it set its weights, but it has resumed")
        if self.alone or not self.hooks.sharing.guarded:
            return
        if self._protected:
            raise NodeError(
                "weights that are loaded after join would leave with no privacy: load them before it"
            )
        if (self.late or self.is_new) and not together:  # the others were at that line long ago
            self.undo()
            self.connection.recorder.event("overruled", None, "it set its weights, but it has joined late")
            return
        self.restart()
        self.hooks.correction.forget()
        self.watch.restart()
        self._replaced()

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint has y in its model already."""
        y = None if is_lending() else self.model.weights.copy()
        return {"y": y, "buffers": self.model.buffers.read().clone()} | self.hooks.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A subclass then sets the model to x, because y has not been protected."""
        self.model.buffers.move(state["buffers"])
        self.hooks.load_state_dict(state)

    @abstractmethod
    def start(self) -> Tensor:
        """x, which must be left as it is."""

    @abstractmethod
    def distance(self) -> float:
        """‖y − x‖."""

    @abstractmethod
    def undo(self) -> None:
        """y = x."""

    @abstractmethod
    def restart(self) -> None:
        """The model was replaced: x = y."""

    @abstractmethod
    def enter(self) -> None:
        """The node has its model, and is about to say so."""

    @abstractmethod
    def round_to_join(self, round: int) -> int:
        """A node that was frozen or cut off finds the others far ahead of `round`, and skips to them."""

    @abstractmethod
    def line_up(self, round: int) -> None:
        """The others have gone on to that round, while this node has waited for them in a meeting."""

    @abstractmethod
    def land(self) -> None:
        """With overlap, between two steps: wait for the round that is on its way, and apply it."""

    @abstractmethod
    def is_deserted(self) -> bool:
        """Whether all whom it could train with have finished."""

    @abstractmethod
    def conclude(self, closing: bool) -> None:
        """The node takes no more steps."""

    @abstractmethod
    def rewound(self) -> None:
        """All nodes have loaded an earlier state."""

    @abstractmethod
    def _begin(self, round: int, steps: int, moved: bool) -> None: ...

    @abstractmethod
    def _finish(self, round: int) -> dict[int, float]:
        """Write the next x into the model. Returns the weight of each other node."""

    @abstractmethod
    def _replaced(self) -> None: ...

    @abstractmethod
    def _partners(self, round: int) -> tuple[list[int], list[int]]:
        """The neighbours to tell the size of a change, and those whose size it can expect."""

    def _lend(self, wanted: Wanted, pieces: Iterable[Buffer]) -> None:
        """A snapshot, which the neighbour then fetches piece by piece while this node trains on."""
        file = self.connection.spool()
        try:
            for piece in pieces:
                file.write(piece)
        except NodeError as error:
            self.connection.recorder.event("unserved", wanted.neighbour, str(error))
            self._machine.transfer.lack(wanted)
        else:
            self._machine.transfer.lend(wanted, file)

    def _damp(self, shift: float, gone: float, skew: float) -> None:
        """`gone` is the share of the nodes that do not train, and `skew` what all have told of their own."""
        damping = self.hooks.damping
        was_free = damping.weight > _HELD_BACK
        damping.measure(self._trained, shift)
        damping.follow(gone, skew)
        if was_free and damping.weight <= _HELD_BACK:
            detail = "other nodes have stopped, and its data differ from theirs, so its steps count little"
            self.connection.recorder.event("held back", None, detail)

    def _guard(
        self, round: int, steps: int, layer_norms: Callable[[], tuple[Sequence[float], Sequence[float]]]
    ) -> float:
        """Returns the size to tell the others. The steps of a runaway are undone."""
        guard, membership = self.hooks.guard, self._machine.membership
        size = self._size(steps)
        guard.learn(membership.sizes())
        if guard.is_unusual(size) and guard.could_harm(self.model.weights.segments, *layer_norms()):
            self.wait(membership.compare_sizes(round, size, lambda: self._partners(round)))
            guard.learn(membership.sizes())
            if guard.usual and guard.is_unusual(size):
                return self._withhold(size)
        return size

    def _size(self, steps: int) -> float:
        return self._trained / math.sqrt(steps or 1) / self.hooks.mixing.pace

    def _withhold(self, size: float) -> float:
        self._name_runaway(self.connection.config.node, size / self.hooks.guard.usual)
        self.undo()
        self._trained, self._idle = 0.0, True
        return WITHHELD

    def _name_runaway(self, node: int, factor: float | None = None) -> None:
        if node not in self.runaways:
            self.runaways.add(node)
            how = f"{factor:.3g} times as far as its neighbours'" if factor else "far further than others'"
            detail = f"its steps move {how}, so they are left out. Check its learning rate and its data."
            self.connection.recorder.event("runaway", None if factor else node, detail)
