"""One round: `begin` protects, selects, encodes and sends. `finish` receives, mixes and corrects.

This is what all rounds have in common. A subclass exchanges with the neighbours, or keeps one common model.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.corrections.base import Mixed
from decentralized.algorithms.flat import FlatModel, raw_bytes
from decentralized.algorithms.safeguards import WITHHELD
from decentralized.errors import NodeError
from decentralized.peer import health
from decentralized.peer.connection import Connection, exclusive
from decentralized.peer.hooks import HookList
from decentralized.protocol.actions import Procedure, Request, Wanted
from decentralized.protocol.transfer import MODEL

T = TypeVar("T")

_HELD_BACK = 0.25  # a weight that is worth a word
NOTHING = torch.empty(0, dtype=torch.int64)


class Exchange(ABC):
    """`x` is the model after the last round. The model itself holds y, which is x after the local steps."""

    def __init__(self, model: FlatModel, x: Tensor, hooks: HookList, connection: Connection) -> None:
        self.model, self.x, self.hooks, self.connection = model, x, hooks, connection
        self._machine, self._lap = connection.machine, connection.recorder.lap
        self.lock = connection.lock
        self.alone = hooks.sharing.silent or not (self._machine.overlay or self._machine.links.neighbours)
        self._protected = hooks.sharing.context.protected
        self.late = False  # its script began after the others had trained
        self.is_new = False  # it has taken a model that the others have trained, and has had no round since
        self.is_ending = False
        self.watch = health.DivergenceWatch(x)
        self.runaways: set[int] = set()  # the nodes that have withheld an update, as far as this one knows
        # Of the round that has begun:
        self.indices: Tensor | None = NOTHING  # what was shared; None is everything
        self._metrics: dict[str, Any] = {}
        self._trained = 0.0  # the norm of what the steps did
        self._idle = False  # its steps, if it had any, moved nothing
        self._admit()

    def begin(self, round: int, steps: int, moved: bool) -> None:
        """Raises DivergedError, before anything is sent, if the model is not finite."""
        moved |= self._protected  # or the others would learn something of the raw steps
        sits_out = bool(self.hooks.participation and not self.hooks.participation.trains)
        model, self._idle, self._trained = self.model, not moved and not sits_out, 0.0
        y = model.weights.read()
        if (protected := self.hooks.protect(round, self.x, y, moved)) is not y:
            y = model.weights.write(protected)
        change, self._metrics = health.measure_change(self.x, y, model.buffers.read(), round)
        size = None
        if self.hooks.sharing.guarded and not self.alone:
            size = self._guard(round, change, steps) if moved else 0.0
            self._machine.membership.size = round, size
        self._lap("protect")
        if not self.alone:
            self._send(round, y, change, size)

    def finish(self, round: int) -> dict[str, Any]:
        """Waits for the others, and leaves the next x in the model. Returns the round's metrics."""
        weights: dict[int, float] = {}
        if self.alone:
            self.wait(self._machine.links.wait(list))  # for nobody: it only answers what has come
        else:
            self.wait(self._receive(round))
            self._lap("receive")
            weights = self._mix(round)
            self._lap("mix")
        self.is_new = False
        np.copyto(self.x.numpy(), self.model.weights.vector.numpy())
        return self._metrics | self.hooks.metrics() | {"neighbours": len(weights), "weights": weights}

    def wait(self, procedure: Procedure[T]) -> T:
        return self.connection.wait(procedure, self.act)

    def act(self, action: Request) -> None:
        """Do what the protocol asks of the peer."""
        transfer = self._machine.transfer
        if isinstance(action, Wanted) and action.kind == MODEL and not transfer.repeats(action):
            with self.model.weights.holding(self.x) if self._protected else nullcontext():
                state = b"".join(map(raw_bytes, self.model.tensors().values()))
            transfer.give(action, state, len(state))
        elif isinstance(action, Wanted):
            transfer.lack(action)

    def restart(self) -> None:
        """The model was replaced by a neighbour's."""
        self.x.copy_(self.model.weights.read())
        self.hooks.sharing.restart(self.x)
        self._admit()

    @exclusive
    def replace(self, together: bool = False) -> None:
        """The user has set the weights, or all nodes have `together`."""
        if self.alone or not self.hooks.sharing.guarded:
            return
        if self._protected:
            raise NodeError(
                "weights that are loaded after join would leave with no privacy: load them before it"
            )
        if (self.late or self.is_new) and not together:  # the others were at that line long ago
            self.model.weights.write(self.x)
            self.connection.recorder.event("overruled", None, "it set its weights, but it has joined late")
            return
        self.restart()
        self.hooks.correction.forget()
        self.watch.restart(self.x)
        self._replaced()

    def state_dict(self) -> dict[str, Any]:
        vectors = {"x": self.x, "y": self.model.weights.read(), "buffers": self.model.buffers.read()}
        return {name: vector.clone() for name, vector in vectors.items()} | self.hooks.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The model is set to x, because y has not been protected."""
        self.model.weights.write(self.x.copy_(state["x"]))
        self.model.buffers.write(state["buffers"])
        self.hooks.load_state_dict(state)

    @abstractmethod
    def start(self, round: int) -> None:
        """The node has its model as of this round, and is about to say so."""

    @abstractmethod
    def round_to_join(self, round: int) -> int:
        """A node that was frozen or cut off finds the others far ahead of `round`, and skips to them."""

    @abstractmethod
    def line_up(self, round: int) -> None:
        """The others have gone on to that round, while this node has waited for them in a meeting."""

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
    def _send(self, round: int, y: Tensor, change: Tensor, size: float | None) -> None: ...

    @abstractmethod
    def _receive(self, round: int) -> Procedure[None]: ...

    @abstractmethod
    def _mix(self, round: int) -> dict[int, float]:
        """Write the next x into the model. Returns the weight of each other node."""

    @abstractmethod
    def _replaced(self) -> None: ...

    @abstractmethod
    def _partners(self, round: int) -> tuple[list[int], list[int]]:
        """The neighbours to tell the size of a change, and those whose size it can expect."""

    def _correct(
        self, mixed: Tensor, pull: Tensor, tracked: Tensor | None, lone: bool, gone: float, skew: float
    ) -> None:
        """`gone` is the share of the nodes that do not train, and `skew` what all have told of their own."""
        correction, damping = self.hooks.correction, self.hooks.damping
        if self.hooks.sharing.guarded:
            was_free = damping.weight > _HELD_BACK
            damping.measure(self._trained, 0.0 if correction.shift is None else health.norm(correction.shift))
            damping.follow(gone, skew)
            if was_free and damping.weight <= _HELD_BACK:
                detail = (
                    "other nodes have stopped, and its data differ from theirs, so its steps count little"
                )
                self.connection.recorder.event("held back", None, detail)
        if lone or self._idle:
            self.model.weights.write(mixed)
            correction.forget()
        else:
            after = self.model.weights.write(correction.steer(self.x, mixed))
            correction.follow(Mixed(self.x, after, pull, tracked, damping.held))

    def _guard(self, round: int, change: Tensor, steps: int) -> float:
        """Returns the size to tell the others. The change of a runaway is undone."""
        guard, weights, membership = self.hooks.guard, self.model.weights, self._machine.membership
        self._trained = health.gap(change, self.hooks.correction.shift)
        size = self._trained / math.sqrt(steps or 1) / self.hooks.mixing.pace
        guard.learn(membership.sizes())
        if guard.is_unusual(size) and guard.could_harm(weights.split(change), weights.split(self.x)):
            self.wait(membership.compare_sizes(round, size, lambda: self._partners(round)))
            guard.learn(membership.sizes())
            if guard.usual and guard.is_unusual(size):
                self._name_runaway(self.connection.config.node, size / guard.usual)
                weights.write(self.x)
                change.zero_()
                self._trained, self._idle = 0.0, True
                return WITHHELD
        return size

    def _name_runaway(self, node: int, factor: float | None = None) -> None:
        if node not in self.runaways:
            self.runaways.add(node)
            how = f"{factor:.3g} times as far as its neighbours'" if factor else "far further than others'"
            detail = f"its steps move {how}, so they are left out. Check its learning rate and its data."
            self.connection.recorder.event("runaway", None if factor else node, detail)

    def _admit(self) -> None:
        self.x.copy_(self.model.weights.write(self.hooks.sharing.admit(self.x.clone())))
