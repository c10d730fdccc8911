"""A round of the default method: making this node's update, and adding up those of all."""

import math
from collections import deque
from itertools import groupby
from typing import Any

import msgpack
import torch
from torch import Tensor

from decentralized.algorithms.attacks import Attack
from decentralized.algorithms.corrections.base import Correction, Mixed
from decentralized.algorithms.corrections.drift import Drift
from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.parts import Payload
from decentralized.algorithms.safeguards import WITHHELD
from decentralized.algorithms.sharing.broadcast import GUESS, Broadcast
from decentralized.algorithms.vectors.device import Vectors
from decentralized.errors import WireError
from decentralized.peer import health
from decentralized.peer.catching_up import CommonModel
from decentralized.peer.connection import Connection
from decentralized.peer.exchange import Exchange
from decentralized.peer.hooks import HookList
from decentralized.protocol.history import Entry
from decentralized.protocol.message import Parts, unpack_unwalked
from decentralized.protocol.rounds import AHEAD

HEAD = 64  # bytes of an update that are neither payload nor buffers
_GROWTH = 16  # a neighbour's model may have gained layers
_PARTS = ("signs", "scales", "moments", "buffers")  # of an update, after its weight and its skew


class UpdateExchange(Exchange):
    """With overlap, a round ends as soon as its update is sent. It is then `flying`, and lands later."""

    def __init__(self, model: FlatModel, hooks: HookList, connection: Connection) -> None:
        super().__init__(model, hooks, connection)
        assert isinstance(hooks.sharing, Broadcast)
        self._sharing = hooks.sharing
        self._rounds, self._node = self._machine.common, connection.config.node
        self._schedule, self._common = connection.config.schedule, CommonModel(model, hooks.sharing)
        self._buffers = self._common.buffers
        self.owes_shift = model.weights.is_coarse and not hooks.protects
        self._wants_pull = hooks.correction.settings.part.follow not in (Correction.follow, Drift.follow)
        self.can_land = not self._wants_pull
        self._peers = deque([hooks.sharing.context.size], self._rounds.depth)  # how many trained, of late
        self._idle_nodes: set[int] = set()
        self._heard: dict[int, tuple[float, int]] = {}  # since the last round: each one's weight and skew
        self._was_replaced = False  # z has jumped since the last round
        self._is_open = False  # the steps are in e, so z may change freely until `_settle`
        self._flying = 0  # the round whose updates this node has yet to add
        self._guess: tuple[Any, float] | None = None  # for the round that has begun
        self._x: Tensor | None = None  # only if a hook has asked for it
        self._pull: Tensor | None = None  # only for a correction that wants it whole
        self._norms = 0.0, 0.0  # of the shift, and of x
        self._attack = next((part for part in hooks.all if isinstance(part, Attack)), None)

    @property
    def _vectors(self) -> Vectors:
        return self._sharing.vectors

    def start(self) -> Tensor:
        if self._x is None:
            self._x = self._vectors.start()
        return self._x

    def distance(self) -> float:
        return math.sqrt(squares) if (squares := self._vectors.measure(None).squares) < math.inf else math.inf

    def undo(self) -> None:
        self._x = None
        self._vectors.settle()

    def _begin(self, round: int, steps: int, moved: bool) -> None:
        hooks, weights, owed = self.hooks, self.model.weights, float(self.owes_shift and moved)
        if hooks.protects:
            y = weights.read()
            if (protected := hooks.protect(round, self.start().cpu().float(), y, moved)) is not y:
                weights.write(protected)
        change = self._vectors.measure(hooks.correction.shift if moved else None, owed)
        self._metrics = health.describe_change(
            change.total, change.squares, len(weights), self.model.buffers.read(), round
        )
        self._trained, self._norms = math.sqrt(change.trained) * moved, (change.shift**0.5, change.start**0.5)
        if self.alone:
            return self._lap("protect")
        size = self._guard(round, steps, self._layer_norms) if moved else 0.0
        self._machine.membership.size = round, size
        self._lap("protect")
        self._send(round, size, owed)

    def _layer_norms(self) -> tuple[list[float], list[float]]:
        return self._vectors.layer_norms()

    def _send(self, round: int, size: float, owed: float) -> None:
        """Nodes that have just gone still count: they may only be cut off, and their updates come late."""
        sharing, damping, peers = self._sharing, self.hooks.damping, max(self._peers)
        buffers = b"" if size == WITHHELD else self._buffers.encode()
        sharing.resize(peers if self._schedule.is_open else sharing.context.size, len(buffers) // 4 * 4)
        if self._schedule.is_open:
            sharing.moments.keep(self._schedule.part(self._node))
            self._make_room()
        self._expect_pull()
        weight = damping.weight / peers
        if counts := size > 0 and weight > 0 and not self._was_replaced:
            self._accumulate(owed)
        elif not weight:
            sharing.accumulator.zero_()
        self._vectors.unfold()
        self._is_open, self._was_replaced = True, False
        payload, indices = sharing.share(round, weight * counts, weight * self._peers[-1])
        if self._attack and len(indices):
            payload = self._attack.replace(sharing, round, payload, self._pulled())
        self.indices, self._guess = torch.from_numpy(indices), (payload, GUESS * peers) if counts else None
        parts = {**payload, "buffers": buffers}
        values = msgpack.packb(
            [weight, damping.told, *(parts[name] for name in _PARTS)], use_single_float=True
        )
        self._lap("encode")
        self.connection.send_update(round, self._peers[-1], size, bytes(payload["indices"]), values)
        self._lap("send")

    def _expect_pull(self) -> None:
        if self._wants_pull and self._pull is None:
            self._pull = torch.zeros_like(self.start())

    def _accumulate(self, owed: float) -> None:
        drift = self._drift()
        keep = 1 - drift.settings.leak * (1 - self.hooks.damping.held) if drift else 1.0
        self._sharing.accumulate(self.hooks.correction.shift, owed, keep)

    def _finish(self, round: int) -> dict[int, float]:
        if self.alone:
            self.model.weights.copy_into(self._sharing.z)
            self._x = None
            return {}
        overlaps = bool(self.connection.settings.overlap)
        if overlaps:
            self._buffers.fly(round)
        else:
            self._flying = round
        if self._flying:
            self._await_flying()
            self._lap("receive")
            self._take_flying()
        else:
            self.wait(self._machine.links.wait(list))  # for nobody: it only answers what has come
        if overlaps:
            self._flying, self._vectors.ahead = round, None if self._was_replaced else self._guess
        if self._was_replaced or not overlaps:
            self._buffers.settle()
        weights = self._conclude_round(round - overlaps)
        self._lap("mix")
        return weights

    def _await_flying(self) -> None:
        self.wait(self._rounds.finish(self._flying))

    def _take_flying(self) -> None:
        self._take(self._flying if self.connection.settings.mode == "sync" else math.inf)
        self._buffers.land(self._flying)
        self._ground()

    def _ground(self) -> None:
        """No round is on its way any more."""
        self._buffers.sent.pop(self._flying, None)
        self._vectors.ahead, self._flying = None, 0

    def _conclude_round(self, round: int) -> dict[int, float]:
        heard, self._heard, rounds, correction = self._heard, {}, self._rounds, self.hooks.correction
        others = set(rounds.training())
        there = {self._node, *heard, *others - rounds.meeting(round)}
        training = there - self._idle_nodes
        self._peers.append(max(1, len(training)))
        if heard:  # one for all, so that corrections cancel
            self._sharing.skew = sum(skew for _, skew in heard.values()) / len(heard) / 255
        finished = len(rounds.routes.via.keys() - there)
        gone = (
            finished + len(there & self._idle_nodes) * (not self.hooks.participation)
        ) / self._schedule.size
        self._damp(self._norms[0], 1.0 if gone and training <= {self._node} else gone, self._sharing.skew)
        before, pull, self._pull, self._was_replaced = self._x, self._pull, None, False
        for span in self.resting:
            self._sharing.accumulator[span] = 0
        self._settle()
        if self._idle or {*heard, *others} - self._idle_nodes <= {self._node}:
            correction.forget()
        elif before is not None and pull is not None:
            correction.follow(Mixed(before, self.start(), pull, None, self.hooks.damping.held))
        if warning := self.watch.check(self._metrics["update_norm"], self._norms[1]):
            self.connection.recorder.event("diverging", None, warning)
        self._metrics["disagreement"] = self._sharing.apart / (self._norms[1] or 1.0)
        return {node: weight for node, (weight, _) in sorted(heard.items()) if node != self._node}

    def _settle(self) -> None:
        self._vectors.fold()
        self.undo()
        self._is_open = False

    def _take(self, until: float) -> None:
        """Add the updates up to that round. One that is unsound counts as empty, at every node alike.

        Those of later rounds than the node's own pull on nothing: it has no update to compare them with.
        """
        pulled, in_step = self._flying and self._pulled(), self.connection.settings.mode == "sync"
        for round, entries in groupby(self._rounds.history.take(until), lambda entry: in_step * entry.round):
            pull = (*pulled, self._flying) if pulled and round <= self._flying else None
            for entry in entries:
                try:
                    if entry.peers:
                        self._add(entry, pull)
                except WireError as error:
                    self._machine.links.refuse(entry.origin, error)
            self._end_round(round, pull)
        self._common.changed()

    def _add(self, entry: Entry, pull: tuple[Tensor, float, int] | None) -> None:
        weight, skew, payload = self._unpack(entry)
        buffers = self._buffers.decode(bytes(payload["buffers"]))
        self._sharing.receive(entry.origin, payload, pull)
        self._buffers.add(buffers, weight)
        self._hear(entry, weight, skew, payload)

    def _end_round(self, round: int, pull: tuple[Tensor, float, int] | None) -> None:
        self._buffers.end_round(round)

    @staticmethod
    def _unpack(entry: Entry) -> tuple[float, int, Payload]:
        match unpack_unwalked(entry.values):
            case [float() as weight, int() as skew, bytes(), bytes(), bytes(), bytes()] as values if (
                0 <= weight <= 1 and 0 <= skew < 256
            ):
                return weight, skew, Parts(zip(_PARTS, values[2:], strict=True), indices=entry.indices)
        raise WireError("an update of the wrong shape")

    def _hear(self, entry: Entry, weight: float, skew: int, payload: Payload) -> None:
        if self._attack:
            self._attack.overhear(self._sharing, entry.origin, payload)
        self._heard[entry.origin] = round(weight, 6), skew
        (self._idle_nodes.discard if entry.size else self._idle_nodes.add)(entry.origin)
        if entry.size == WITHHELD:
            self._name_runaway(entry.origin)

    def _pulled(self) -> tuple[Tensor, float] | None:
        """The vector that a round's updates pull on, and by what factor."""
        if drift := self._drift():
            return drift.shift, drift.settings.kappa
        return None if self._pull is None else (self._pull, 1.0)

    def _drift(self) -> Drift | None:
        """That correction is linear in the updates, so it needs no pass of its own over the vectors."""
        acting = self.hooks.correction.acting
        return acting if isinstance(acting, Drift) and type(acting).follow is Drift.follow else None

    def _partners(self, round: int) -> tuple[list[int], list[int]]:
        training = set(self._rounds.training()) - self._machine.meetings.waiting().keys()
        return (listeners := self._rounds.routes.listeners()), [n for n in listeners if n in training]

    def _make_room(self) -> None:
        """For the longest thing that travels, which is the common model with its history."""
        buffers = self.model.buffers
        self._rounds.relay.largest = self._sharing.largest + 4 * len(buffers) + len(buffers.spans) // 8 + HEAD
        update, nodes = self._rounds.relay.largest + 2 * HEAD, len(self._schedule.graph)
        logs = (self._rounds.depth + AHEAD) * nodes * update
        size = self._sharing.z.nbytes + self.model.nbytes + 4 * len(buffers) + logs
        base = sum(tensor.nbytes for tensor in self.model.base.values())
        public = sum(tensor.nbytes for tensor in self._sharing.public())
        self._rounds.most_fetched = _GROWTH * max(size + base + public, self._machine.links.limit)
        self.connection.driver.reserve(self._machine.links.allow(size, queued=AHEAD))
