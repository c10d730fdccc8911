"""Rounds in which every node adds every node's update to one common model."""

import hashlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import torch
from torch import Tensor, nn

from decentralized.algorithms.flat import FlatModel, as_tensor, fill, raw_bytes
from decentralized.algorithms.safeguards import WITHHELD
from decentralized.algorithms.sharing.broadcast import Broadcast
from decentralized.codecs.values import decode_values, encode_values
from decentralized.errors import WireError
from decentralized.peer import health
from decentralized.peer.connection import Connection
from decentralized.peer.exchange import Exchange
from decentralized.peer.hooks import HookList
from decentralized.protocol.actions import Backlog, Deliver, Procedure, Request, Wanted
from decentralized.protocol.history import Base, Entry, History
from decentralized.protocol.message import Message, Parts, unpack
from decentralized.protocol.rounds import AHEAD
from decentralized.protocol.routes import CLOSING, FINISHED
from decentralized.protocol.transfer import COMMON

_PARTS = ("signs", "scales", "moments", "buffers")  # of an update, after its weight and its skew
_HEAD = 64  # bytes of an update that are neither payload nor buffers


class CommonExchange(Exchange):
    """Buffers travel whole, and each round's mean replaces the last."""

    def __init__(self, model: FlatModel, x: Tensor, hooks: HookList, connection: Connection) -> None:
        super().__init__(model, x, hooks, connection)
        assert isinstance(hooks.sharing, Broadcast)
        self._sharing, self._rounds, self._node = hooks.sharing, self._machine.common, connection.config.node
        self._schedule = connection.config.schedule
        self._buffers = model.buffers.read().clone()
        self._saved: Any = None  # the history that goes with a loaded state
        self._peers = deque([hooks.sharing.context.size], self._rounds.depth)  # how many trained, of late
        self._idle_nodes: set[int] = set()
        self._heard: dict[int, float] = {}  # since the last round, with the weights that they gave themselves
        self._skews: dict[int, int] = {}  # likewise, in 255ths
        self._was_replaced = False  # z has jumped since the last round
        self._proposal: list[Tensor] = []  # the weights that were set after the last step
        self._digests: list[bytes] = []  # of the model's parts, while it stands still

    def start(self, round: int) -> None:
        self._rounds.relay.largest = self._sharing.largest + 4 * len(self._buffers) + _HEAD
        history = self._rounds.read_history(self._saved) if self._saved else self._new_history(0, 0)
        self._make_room()
        self._rounds.start(history, self.late)

    def act(self, action: Request) -> None:
        if isinstance(action, Backlog):
            self._take(action.until)
        elif isinstance(action, Deliver):
            try:
                self._adopt(action.message)
            except WireError as error:
                self._machine.links.refuse(action.neighbour, error)
        elif action.kind == COMMON and self._rounds.is_started:
            self._give(action)
        else:
            super().act(action)

    def restart(self) -> None:
        super().restart()
        self._buffers, self._saved, self._digests = self.model.buffers.read().clone(), None, []

    def replace(self, together: bool = False) -> None:
        if together or self.late or not self.is_ending:
            return super().replace(together)
        self._proposal = [tensor.detach().clone() for tensor in self.model.tensors().values()]
        self.model.buffers.write(self._buffers)

    def line_up(self, round: int) -> None:
        """Its steps since the last round are carried over to the model as it now stands."""
        self.wait(self._rounds.await_meeting())
        self._take(round)
        self._heard.clear()
        self.connection.send_update(round, 0, 0.0, b"", b"")  # so that the others know its round
        x = self._sharing.settle(self.x, self.x, torch.empty_like(self.x))
        self.model.weights.write(self.model.weights.read().sub_(self.x).add_(x))
        self.x.copy_(x)

    def round_to_join(self, round: int) -> int:
        furthest = self._rounds.furthest_round() if self.connection.settings.mode == "sync" else 0
        return furthest - 1 if furthest > round + AHEAD else round

    def is_deserted(self) -> bool:
        training, routes = self._rounds.training(), self._rounds.routes
        return len(training) < len(routes.via) and all(routes[node].late for node in training)

    def conclude(self, closing: bool) -> None:
        if not torch.equal(self.model.buffers.read(), self._buffers):  # as after a pass with no steps
            self.begin(self._machine.membership.next, 0, moved=False)
        self._rounds.enter(CLOSING if closing else FINISHED)
        self._digests = []
        if not self.wait(self._rounds.conclude(self._final_digest)):
            if self._machine.links.hurried:
                raise KeyboardInterrupt
            self.connection.recorder.event(
                "unmatched", None, "it ends with its own model: some node is stuck"
            )
        self._take(np.inf)
        self._show()

    def rewound(self) -> None:
        self._replaced()

    def state_dict(self) -> dict[str, Any]:
        history = self._rounds.history.state(with_logs=False)
        own = [history, list(self._peers), sorted(self._idle_nodes), self._buffers.clone()]
        return super().state_dict() | {"common": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._saved, peers, idle, buffers = state["common"]
        self._peers, self._idle_nodes = deque(peers, self._rounds.depth), set(idle)
        self._buffers, self._digests = buffers.to("cpu", copy=True), []

    def _make_room(self) -> None:
        """For the longest message, which is the common model with its history."""
        update, nodes = self._rounds.relay.largest + 2 * _HEAD, len(self._schedule.graph)
        logs = (self._rounds.depth + AHEAD) * nodes * update
        size = 8 * len(self.x) + self.model.nbytes + 4 * len(self._buffers) + logs
        self.connection.driver.reserve(self._machine.links.allow(size, queued=AHEAD))

    def _replaced(self) -> None:
        self._rounds.adopt(
            self._new_history(self._rounds.history.base.generation + 1, self._machine.membership.next)
        )

    def _new_history(self, generation: int, round: int) -> History:
        return History(Base(generation, self._digest(), round), self._rounds.depth)

    def _partners(self, round: int) -> tuple[list[int], list[int]]:
        training = set(self._rounds.training()) - self._machine.meetings.waiting().keys()
        return (listeners := self._rounds.routes.listeners()), [n for n in listeners if n in training]

    def _send(self, round: int, y: Tensor, change: Tensor, size: float | None) -> None:
        """Nodes that have just gone still count: they may only be cut off, and their updates come late."""
        sharing, peers = self._sharing, max(self._peers)
        if self._schedule.is_open:
            sharing.resize(peers, self._schedule.part(self._node))
            self._make_room()
        weight, counts = self.hooks.damping.weight / peers, bool(size and size > 0) and not self._was_replaced
        sharing.weight, sharing.present = weight * counts, self.hooks.damping.weight * self._peers[-1] / peers
        if not weight:
            sharing.accumulator.zero_()
        payload, _, self.indices = sharing.share(y, change, round)
        assert isinstance(payload, Mapping) and size is not None
        buffers = b"" if size == WITHHELD else encode_values(self.model.buffers.vector.numpy())
        values = msgpack.packb(
            [
                weight,
                self.hooks.damping.told,
                *({**payload, "buffers": buffers}[part] for part in _PARTS),
            ],
            use_single_float=True,
        )
        self._lap("encode")
        self.connection.send_update(round, self._peers[-1], size, bytes(payload["indices"]), values)
        self._lap("send")

    def _receive(self, round: int) -> Procedure[None]:
        return self._rounds.finish(round)

    def _mix(self, round: int) -> dict[int, float]:
        self._take(round if self.connection.settings.mode == "sync" else np.inf)
        heard, self._heard, rounds = self._heard, {}, self._rounds
        others = set(rounds.training())
        there = {self._node, *heard, *others - rounds.meeting(round)}
        training = there - self._idle_nodes
        self._peers.append(max(1, len(training)))
        if skews := [self._skews.pop(node) for node in heard]:  # one for all, so that corrections cancel
            self._sharing.skew = sum(skews) / len(skews) / 255
        pull = self._sharing.pull(self.x, {}, {}, self.hooks.mixing.pull)
        if self._was_replaced:
            pull, self._was_replaced = pull.zero_(), False
        finished = len(rounds.routes.via.keys() - there)
        gone = (finished + len(there & self._idle_nodes) * (not self.hooks.participation)) / (
            self._schedule.size
        )
        mixed = self._sharing.settle(self.x, pull, self.model.weights.vector)
        gone = 1.0 if gone and training <= {self._node} else gone
        lone = {*heard, *others} - self._idle_nodes <= {self._node}
        self._correct(mixed, pull, None, lone, gone, self._sharing.skew)
        self.model.buffers.write(self._buffers)
        if warning := self.watch.check(self._metrics["update_norm"], 0.0):
            self.connection.recorder.event("diverging", None, warning)
        self._metrics["disagreement"] = health.norm(pull) / (health.norm(self.x) or 1.0)
        return {node: weight for node, weight in sorted(heard.items()) if node != self._node}

    def _take(self, until: float) -> None:
        """Add the updates up to that round. One that is unsound counts as empty, at every node alike."""
        total, weights = torch.zeros_like(self._buffers), 0.0
        for entry in self._rounds.history.take(until):
            try:
                weight, buffers = self._add(entry) if entry.peers else (0.0, None)
            except WireError as error:
                self._machine.links.refuse(entry.origin, error)
                continue
            if buffers is not None:
                total, weights = total.add_(buffers, alpha=weight), weights + weight
        if weights:
            self._buffers.lerp_(total.div_(weights), min(1.0, weights))
        self._digests = []

    def _add(self, entry: Entry) -> tuple[float, Tensor | None]:
        match unpack(entry.values):
            case [float() as weight, int() as skew, *parts] if (
                0 <= weight <= 1 and 0 <= skew < 256 and [*map(type, parts)] == [bytes] * len(_PARTS)
            ):
                payload = Parts(zip(_PARTS, parts, strict=True), indices=entry.indices)
            case _:
                raise WireError("an update of the wrong shape")
        buffers = as_tensor(decode_values(data, len(self._buffers))) if (data := payload["buffers"]) else None
        self._sharing.receive(entry.origin, payload)
        self._heard[entry.origin], self._skews[entry.origin] = round(weight, 6), skew
        (self._idle_nodes.discard if entry.size else self._idle_nodes.add)(entry.origin)
        if entry.size == WITHHELD:
            self._name_runaway(entry.origin)
        return weight, buffers

    def _show(self) -> None:
        self._sharing.accumulator.zero_()
        self.x.copy_(self.model.weights.write(self.model.weights.vector.copy_(self._sharing.z)))
        self.model.buffers.write(self._buffers)

    def _groups(self) -> dict[str, list[Tensor]]:
        """All that two nodes with the same model have in common."""
        fixed = self.model.fixed.values()
        return {
            "z": [self._sharing.z],
            "buffers": [self._buffers, *(tensor for tensor in fixed if not isinstance(tensor, nn.Parameter))],
            "frozen": [tensor for tensor in fixed if isinstance(tensor, nn.Parameter)],
        }

    def _final_digest(self) -> bytes:
        """All nodes have finished. Weights that were set at the end count, unless others trained on since."""
        proposal, self._proposal = self._proposal, []
        rounds = (entry.round for entry in self._rounds.history.latest.values())
        if proposal and max(rounds, default=0) > self._machine.membership.next:
            self.connection.recorder.event(
                "overruled", None, "it set its weights at its end, but others trained on"
            )
        elif proposal:
            for tensor, value in zip(self.model.tensors().values(), proposal, strict=True):
                tensor.detach().copy_(value)
            super().replace()
        return self._digest()

    def _digest(self) -> bytes:
        self._rounds.digests = b"".join(digests := self._part_digests()).hex()
        return hashlib.sha256(b"".join(digests)).digest()[:12]

    def _part_digests(self) -> list[bytes]:
        self._digests = self._digests or [health.digest(group) for group in self._groups().values()]
        return self._digests

    def _give(self, wanted: Wanted) -> None:
        """The model with its history, less the parts that the neighbour has already."""
        self._digests = []
        groups = zip(self._groups().items(), self._part_digests(), strict=True)
        parts = {
            name: b"".join(map(raw_bytes, group))
            for (name, group), digest in groups
            if digest.hex() not in wanted.name
        }
        about = [
            self._rounds.history.state(with_logs=True),
            self._digests,
            self._rounds.routes[self._node].digest,
        ]
        self._machine.transfer.give_parts(wanted, {"about": msgpack.packb(about), **parts})

    def _adopt(self, piece: Message) -> None:
        match unpack(piece.parts["about"]):
            case [state, [bytes(), bytes(), bytes()] as digests, bytes() as digest]:
                history, rounds = self._rounds.read_history(state), self._rounds
            case _:
                raise WireError("a common model of the wrong shape")
        groups, before = self._groups(), rounds.history
        lacks = any(
            n not in piece.parts and a != b
            for n, a, b in zip(groups, digests, self._part_digests(), strict=True)
        )
        if lacks or [*history.rank(), digest] <= [*before.rank(), rounds.routes[self._node].digest]:
            rounds.ask_again()
            return
        sent = [name for name in groups if name in piece.parts]
        fill(
            [tensor for name in sent for tensor in groups[name]], b"".join(piece.parts[name] for name in sent)
        )
        self._digests = []
        if history.rank() != before.rank():
            self.connection.recorder.event(
                "joined", None, "took a neighbour's common model in place of its own"
            )
            self._was_replaced = True
            self._sharing.accumulator.zero_()
            if history.base.generation != before.base.generation:
                self.hooks.correction.forget()
            rounds.adopt(history)
