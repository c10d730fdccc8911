"""Rounds in which each node averages with its neighbours."""

from collections.abc import Mapping
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from torch import Tensor

from decentralized.algorithms.corrections.base import Mixed
from decentralized.algorithms.corrections.drift import DriftBalance
from decentralized.algorithms.flat import as_tensor
from decentralized.algorithms.hooks import Note, kept
from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.parts import Payload, View
from decentralized.algorithms.safeguards import WITHHELD
from decentralized.algorithms.sharing import Sharing
from decentralized.algorithms.sharing.replicas import OutOfStep
from decentralized.codecs.entropy import Buffer
from decentralized.codecs.values import decode_values, encode_values
from decentralized.errors import NodeError, WireError
from decentralized.peer import health
from decentralized.peer.buffers import Changed, decode_changed, encode_changed, overlaid
from decentralized.peer.connection import Connection
from decentralized.peer.exchange import NOTHING, Exchange
from decentralized.peer.hooks import HookList
from decentralized.peer.resync import Resync
from decentralized.protocol.actions import Deliver, Request, Wanted
from decentralized.protocol.message import Message, Parts
from decentralized.protocol.rounds import AHEAD
from decentralized.protocol.transfer import REPLICA


class Heard(NamedTuple):
    """A neighbour's round message, checked and decoded."""

    degree: int
    model: View
    buffers: Changed
    tracked: View | None  # a correction's own vector, which travels whole
    note: Note
    idle: bool  # its steps have moved nothing
    withheld: bool
    skew: int


class Sent(NamedTuple):
    """What `finish` must know of `begin`."""

    degree: int
    own: Tensor  # the node's side of the mix
    tracked: Tensor | None


class NeighbourExchange(Exchange):
    def __init__(self, model: FlatModel, x: Tensor, hooks: HookList, connection: Connection) -> None:
        super().__init__(model, hooks, connection)
        assert isinstance(hooks.sharing, Sharing)
        self.x, self._sharing = x, hooks.sharing
        self._admit()
        replicas, network = hooks.sharing.replicas, connection.settings
        self._resync = Resync(self._machine, replicas) if replicas else None
        correction = hooks.correction.settings.part
        self._tracks = correction.tracks
        self._first_buffers = model.buffers.read().clone()  # those that still are so need not travel
        self._was_loaded, self._balance = False, None
        if correction.sums_pulls and not network.lockstep:
            self._balance = DriftBalance(connection.config.node, len(x), 2 * network.staleness + 4)
        self._heard: dict[int, Heard] = {}  # the newest of each neighbour since the last mix
        self._sent = Sent(0, x, None)
        self._generation = 0  # how often the weights have been set. Only nodes that agree in it mix.
        self._behind: dict[int, int] = {}  # messages in a row from a neighbour that has not set them yet

    def start(self) -> Tensor:
        return self.x

    def distance(self) -> float:
        return health.gap(self.model.weights.read(), self.x)

    def undo(self) -> None:
        self.model.weights.write(self.x)

    def restart(self) -> None:
        self.x.copy_(self.model.weights.read())
        self._sharing.restart(self.x)
        self._admit()

    def land(self) -> None:
        """Its rounds never overlap."""

    def enter(self) -> None:
        if not self.is_new and not self._was_loaded:
            self._first_buffers.copy_(self.model.buffers.read())
        if self._resync:
            self._resync.compare()

    def act(self, action: Request) -> None:
        if isinstance(action, Deliver):
            self._read(*action)
        elif isinstance(action, Wanted) and action.kind == REPLICA and self._resync:
            self._resync.serve(action)
        else:
            super().act(action)

    def round_to_join(self, round: int) -> int:
        if self.connection.settings.mode == "async" or self.connection.config.schedule.changes or self.alone:
            return round
        return theirs - 1 if (theirs := self._machine.membership.slowest_round()) > round + AHEAD else round

    def line_up(self, round: int) -> None:
        """Their messages are read in the next round."""

    def is_deserted(self) -> bool:
        return self._is_lone() and bool(self._machine.meetings.finished())

    def conclude(self, closing: bool) -> None:
        self._hold_back()  # steps that have not filled a round
        if closing and self.hooks.sharing.guarded and not self.alone:
            self._machine.meetings.say_finished(self._machine.membership.next - 1)

    def rewound(self) -> None:
        """The replicas are out of step, and snapshots will mend them."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"x": kept(self.x), "generation": self._generation}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.weights.write(self.x.copy_(state["x"]))
        super().load_state_dict(state)
        self._heard.clear()
        self._was_loaded = True
        self._generation = max(self._generation, state["generation"])
        if self._resync and "identity" in state:  # it is no snapshot, after which the rounds would go on
            self._resync.loaded_at = state["round"]

    def _replaced(self) -> None:
        self._generation += 1
        self._heard.clear()

    def _partners(self, round: int) -> tuple[list[int], list[int]]:
        return list(self._machine.rounds.targets(round)), list(self._machine.rounds.sources(round))

    def _admit(self) -> None:
        self.x.copy_(self.model.weights.move(self._sharing.admit(self.x.clone())))

    def _begin(self, round: int, steps: int, moved: bool) -> None:
        weights, size = self.model.weights, None
        y = weights.read()
        if (protected := self.hooks.protect(round, self.x, y, moved)) is not y:
            y = weights.write(protected)
        change, self._metrics = health.measure_change(self.x, y, self.model.buffers.read(), round)

        def layer_norms() -> tuple[list[float], list[float]]:
            changes, starts = ([float(each.norm()) for each in weights.split(v)] for v in (change, self.x))
            return changes, starts

        if self._sharing.guarded and not self.alone:
            self._trained = health.gap(change, self.hooks.correction.shift) * moved
            if (size := self._guard(round, steps, layer_norms) if moved else 0.0) == WITHHELD:
                change.zero_()
            self._machine.membership.size = round, size
        self._lap("protect")
        if not self.alone:
            self._send(round, y, change, size)

    def _finish(self, round: int) -> dict[int, float]:
        weights: dict[int, float] = {}
        if self.alone:
            self.wait(self._machine.links.wait(list))  # for nobody: it only answers what has come
        else:
            self.wait(self._machine.rounds.finish(round))
            self._lap("receive")
            weights = self._mix(round)
            self._lap("mix")
        np.copyto(self.x.numpy(), self.model.weights.vector.numpy())
        return weights

    def _correct(self, mixed: Tensor, pull: Tensor, tracked: Tensor | None, lone: bool) -> None:
        correction = self.hooks.correction
        if lone or self._idle:
            self.model.weights.move(mixed)
            correction.forget()
        else:
            after = self.model.weights.move(correction.steer(self.x, mixed))
            correction.follow(Mixed(self.x, after, pull, tracked, self.hooks.damping.held))

    def _send(self, round: int, y: Tensor, change: Tensor, size: float | None) -> None:
        sharing, degree = self._sharing, self._machine.rounds.degree(round)
        if (weight := self._hold_back()) < 1:
            change.mul_(weight)
        tracked = change.clone() if self._tracks else None
        fields: dict[str, object] = {"round": round, "degree": degree}
        fields |= {"size": size, "skew": self.hooks.damping.told} if size is not None else {}
        fields |= {"idle": True} if self._idle and size != WITHHELD else {}
        fields |= {"generation": self._generation} if self._generation else {}
        fields |= {"balance": self._balance.entries} if self._balance else {}
        fields |= {"note": note} if (note := self.hooks.note(change)) else {}
        payload, own, indices = sharing.share(y, change, round)
        buffers = encode_changed(self.model.buffers, self._first_buffers)
        encoded: dict[str, Buffer] = {"buffers": buffers} if buffers else {}
        encoded |= {} if tracked is None else {"tracked": encode_values(tracked.numpy())}
        self._lap("encode")

        def message(parts: Payload) -> Message:
            return Message("round", fields, {**parts, **encoded})

        self.connection.begin_round(
            round, (lambda n: message(payload(n))) if callable(payload) else message(payload)
        )
        self._lap("send")
        config = self.connection.config
        self.indices = indices if config.schedule.contacts(config.node, round).targets else NOTHING
        self._sent = Sent(degree, own, tracked)

    def _hold_back(self) -> float:
        if (weight := self.hooks.damping.weight) < 1:
            self.model.weights.move(self.model.weights.read().lerp_(self.x, 1 - weight))
        return weight

    def _mix(self, round: int) -> dict[int, float]:
        sharing, mixing, sent = self._sharing, self.hooks.mixing, self._sent
        heard, self._heard, own = dict(sorted(self._heard.items())), {}, sent.own
        self._sent = Sent(0, self.x, None)
        self.hooks.hear({n: message.note for n, message in heard.items()})
        weights = mixing.weights(sent.degree, {n: message.degree for n, message in heard.items()})
        views = {n: heard[n].model for n in weights}
        checked = mixing.check(own, views, weights)
        weights = {n: float(checked.get(n, 0.0)) for n in views}

        pull = sharing.pull(own, views, weights, mixing.pull)
        tracks = {n: view for n in weights if (view := heard[n].tracked)}
        tracked = None if sent.tracked is None else mixing.pull(sent.tracked, tracks, weights)
        distance, size = health.distance(pull, views, weights), health.norm(own)
        # A resting correction would not match these pulls with their opposites.
        matched = {n: weight for n, weight in weights.items() if not (heard[n].idle or heard[n].withheld)}
        is_plain = matched == weights or not self.hooks.correction.settings.part.sums_pulls
        booked = pull if is_plain else sharing.pull(own, {n: views[n] for n in matched}, matched, mixing.pull)
        booked = self._balance.book(round, own, matched) if self._balance else booked
        y, lone = self.model.weights.vector, not heard and self._is_lone()
        mixed = y if lone and self._idle and sharing.guarded else sharing.settle(own, pull, y)
        if any(heard[n].buffers for n in weights):
            mine = (buffers := self.model.buffers).vector
            theirs = {n: View(overlaid(mine, heard[n].buffers)) for n in weights}
            buffers.move(mine.add_(mixing.pull_buffers(mine, theirs, weights)))

        if sharing.guarded:
            skews = [self.hooks.damping.told, *(message.skew for message in heard.values())]
            shift = self.hooks.correction.shift
            self._damp(
                0.0 if shift is None else health.norm(shift), self._gone(round, heard), fmean(skews) / 255
            )
        self._correct(mixed, booked, tracked, lone)
        if warning := self.watch.check(max(self._metrics["update_norm"], distance), size):
            self.connection.recorder.event("diverging", None, warning)
        self._metrics["disagreement"] = distance / (size or 1.0)
        return weights

    def _is_lone(self) -> bool:
        return not any(map(self._machine.links.alive, self._machine.links.neighbours))

    def _gone(self, round: int, heard: Mapping[int, Heard]) -> float:
        """The share of the nodes that have finished, or of the neighbourhood whose steps move nothing.

        In lockstep, news counts only once it is sure to have arrived, so that a seed gives the same bits.
        """
        machine, lockstep = self._machine, self.connection.settings.lockstep
        finished = machine.meetings.finished().items()
        known = sum(not lockstep or last + self._hops.get(node, 0) <= round for node, last in finished)
        neighbours = set(machine.links.neighbours)
        idle = sum(message.idle for message in heard.values())
        idle += len(machine.meetings.waiting().keys() & neighbours - heard.keys())
        gone = max(known / self.connection.config.schedule.size, idle / (1 + len(neighbours)))
        return 1.0 if gone and (idle >= len(neighbours) or (not heard and self._is_lone())) else gone

    @cached_property
    def _hops(self) -> dict[int, int]:
        return nx.single_source_shortest_path_length(
            self.connection.config.schedule.graph, self.connection.config.node
        )

    def _read(self, neighbour: int, message: Message) -> None:
        try:
            if message.kind == "round":
                if message.fields.get("size") == WITHHELD:
                    self._name_runaway(neighbour)
                is_alike = self._is_of_this_generation(neighbour, message)
                heard = self._decode(neighbour, message)
                self._heard |= {neighbour: heard} if is_alike else {}
            elif self._resync:
                self._resync.take(neighbour, message)
        except WireError as error:
            if self._resync and isinstance(error, OutOfStep):
                self._resync.ask(neighbour)
            else:
                self._machine.links.refuse(neighbour, error)

    def _is_of_this_generation(self, neighbour: int, message: Message) -> bool:
        theirs = message.get("generation", int) if "generation" in message.fields else 0
        if self.late:
            self._generation = max(self._generation, theirs)
        self._behind[neighbour] = (self._behind.get(neighbour, 0) + 1) * (theirs < self._generation)
        if self._behind[neighbour] > 2 * self.connection.settings.staleness:
            raise NodeError(
                f"this node's weights were set between two steps, and those of node {neighbour} were not. "
                "Averaging would undo that. Set them at every node, or before join, or use "
                "sharing.method = 'broadcast', which takes them to all."
            )
        return theirs == self._generation

    def _decode(self, neighbour: int, message: Message) -> Heard:
        degree, nodes = message.get("degree", int), self.connection.config.schedule.most
        if degree >= nodes:
            raise WireError(f"a degree of {degree} among {nodes} nodes")
        skew = min(255, message.get("skew", int)) if "skew" in message.fields else 0
        note = message.get("note", dict) if "note" in message.fields else {}
        tracked, payload = None, Parts(message.parts)
        buffers = decode_changed(self.model.buffers, payload.pop("buffers", b""))
        if self._tracks:
            tracked = View(as_tensor(decode_values(payload["tracked"], len(self.x))))
            del payload["tracked"]
        if self._balance:
            self._balance.hear(neighbour, message.fields["round"], message.fields.get("balance"))
        view = self._sharing.receive(neighbour, payload)
        if self._balance:
            self._balance.see(neighbour, message.fields["round"], view.values)
        return Heard(
            degree,
            view,
            buffers,
            tracked,
            note,
            "idle" in message.fields,
            message.fields.get("size") == WITHHELD,
            skew,
        )
