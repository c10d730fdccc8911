"""A peer's parts and their state: how they are built, started, saved and loaded."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from decentralized.algorithms.hooks import lending
from decentralized.algorithms.parts import Context
from decentralized.errors import InputError
from decentralized.peer import start
from decentralized.peer.callback import Callback, by_name
from decentralized.peer.checkpoints import FORMAT, CommonCheckpoints, unwrapped, upgraded
from decentralized.peer.common import CommonExchange
from decentralized.peer.connection import Connection, exclusive
from decentralized.peer.consolidation.outcome import Outcome, genesis_of
from decentralized.peer.exchange import Exchange
from decentralized.peer.hooks import HookList
from decentralized.peer.loop import Loop
from decentralized.peer.neighbours import NeighbourExchange
from decentralized.peer.settings import PeerSettings
from decentralized.peer.steps import Steps
from decentralized.protocol.membership import differences
from decentralized.records.gathered import write_gathered


class Resumable:
    """The half of `Peer` that brings it to its first round, from nothing or from a saved state."""

    def __init__(
        self,
        loop: Loop,
        settings: PeerSettings,
        connection: Connection,
        callbacks: Sequence[Callback],
        checkpoints: CommonCheckpoints | None,
        state: Mapping[str, Any] | None,
    ) -> None:
        config, self._recorder = connection.config, connection.recorder
        self.id, (self.rank, self.size) = config.node, config.place
        self.round, self.lock = 0, connection.lock
        self.folder = config.folder.path if config.folder else None
        self.metrics: dict[str, Any] = {}
        self._loop, self._settings, self._checkpoints = loop, settings, checkpoints
        self._connection, self._links = connection, connection.machine.links
        self._callbacks = by_name(callbacks)
        self._closed = self._finished = self._has_synced = self._was_hurried = False
        self._concluded = self._deserted = False
        self._genesis: str | None = None  # the SHA-256 of the first model, unless this node came late
        self._outcome: Outcome | None = None

        model, schedule = settings.flatten(loop.model), config.schedule
        x = settings.first_vector(model)
        with self.lock:
            connection.await_members()
            neighbours, size, degree = schedule.neighbours(self.id), schedule.size, schedule.mean_degree
        context = Context(
            self.id,
            neighbours,
            config.seed,
            model.weights.segments,
            loop.rounds,
            size,
            loop.local,
            model,
            settings.symmetric,
            degree,
            bool(settings.privacy and settings.privacy.protects),
            schedule.is_open,
        )
        self._hooks = HookList(settings, context, x, callbacks)
        self._exchange: Exchange = (
            CommonExchange(model, self._hooks, connection)
            if self._hooks.sharing.common
            else NeighbourExchange(model, x, self._hooks, connection)
        )
        self._steps = Steps(self._exchange, loop)
        self._identity = start.identify(model, settings, config.schedule)
        self._start(state)

    @property
    @exclusive
    def members(self) -> list[int]:
        """The ids of all nodes that it has a path to. In an open network they come and go."""
        return sorted(self._connection.config.schedule.part(self.id))

    @property
    def done(self) -> bool:
        """Whether `rounds` are behind it, or the nodes have decided to stop early."""
        rounds = self._loop.rounds
        stops = self._deserted or any(callback.stops for callback in self._callbacks.values())
        return stops or bool(rounds and self.round >= rounds)

    @exclusive
    def checkpoint(self) -> None:
        """Write a checkpoint if one is due. Call it wherever the loop could go on from its `stateful`.

        After Ctrl-C it writes one of the same round at every node, and raises KeyboardInterrupt.
        """
        if not (checkpoints := self._checkpoints):
            return
        stop_round = self._connection.config.progress.stop_round()
        in_step = self._settings.network.mode == "sync" and not self._hooks.sharing.silent
        asked = stop_round is not None and (self.round >= stop_round or not in_step)
        stopping = (asked or self._links.hurried) and not self.done
        if stopping or checkpoints.is_due(self.round, self.done):
            with lending():
                own = {"stopped": stopping, "peer": self.state_dict(), "records": self._recorder.state_dict()}
            checkpoints.write(self.round, self._loop.state_dict() | own)
        if stopping:
            self._connection.close()  # in good order, so that the neighbours can finish this round too
            raise KeyboardInterrupt
        if not self._steps.taken:
            self._recorder.lap("between")

    @exclusive
    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the gossip needs to go on from here, fit for `torch.save`."""
        return {
            "format": FORMAT,
            "identity": {**self._identity, "the node's id": self.id},
            "round": self.round,
            "genesis": self._genesis,
            "traffic": asdict(self._links.traffic),
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
            **self._steps.state_dict(),
            **self._exchange.state_dict(),
        }

    @exclusive
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, before the first round. It sets the model's shared tensors too."""
        if self._has_synced and not self._exchange.alone:
            raise InputError(
                "a peer that has gossiped cannot go back: load the state first, or pass it to join"
            )
        self._load(state)
        self._exchange.model.weights.assign(state["y"])
        self._exchange.enter()
        self._connection.machine.membership.announce(self.round + 1)
        self._get_ready()

    @exclusive
    def snapshot(self) -> dict[str, Any]:
        """A copy of the model, the optimizer and the algorithms' state, for `rewind`."""
        own = {"format": FORMAT, "round": self.round, **self._exchange.state_dict()}
        return copy.deepcopy(self._loop.trained()) | {"peer": own}

    @exclusive
    def rewind(self, snapshot: Mapping[str, Any]) -> None:
        """Go back to a snapshot. The round and the position in the data stay, so the way on is a new one."""
        self._exchange.load_state_dict(upgraded(snapshot["peer"]))
        self._loop.load_trained(
            {"model": snapshot["model"], "optimizer": copy.deepcopy(snapshot["optimizer"])}
        )
        self._exchange.rewound()
        self._steps.begin_round()

    @exclusive
    def _start(self, state: Mapping[str, Any] | None) -> None:
        exchange, event, saved = self._exchange, self._recorder.event, None
        if state is not None:
            self._load(state)
        rounds, least = self._checkpoints.offer() if self._checkpoints and not state else ([self.round], 0)
        plan = start.agree(exchange, self._identity, rounds, least, adopt=self._settings.init == "adopt")
        if self._checkpoints and plan.round != self.round:
            saved = self._checkpoints.read(plan.round)
            self._loop.load_state_dict(saved)
            self._load(state := saved["peer"])
            event("resumed", None, f"from the checkpoint of round {self.round}")
        round = start.catch_up(exchange, plan, has_state=state is not None)
        self.round = max(self.round, round or 0)
        start.announce(exchange, self.round)
        if state is not None and round is None:
            if saved and state["y"] is None:
                self._loop.model.load_state_dict(saved["model"], strict=False)
            else:
                exchange.model.weights.assign(state["y"])
        if self.round == 0:
            self._genesis = genesis_of(self._loop.model)
        self._get_ready(saved and saved["records"])
        if folder := self._connection.config.folder:
            write_gathered(folder, self._connection.machine.agreements.settled)
        self._recorder.row.checkpoints = self._checkpoints is not None

    def _get_ready(self, records: Mapping[str, Any] | None = None) -> None:
        if self._checkpoints:
            self._checkpoints.latest = self.round
        self._exchange.watch.restart()
        self._hooks.begin(self.round + 1)
        self._recorder.open(self.round, self._hooks.sharing.segments)
        if records:
            self._recorder.load_state_dict(records)
        for callback in self._callbacks.values():
            callback.started(self)
        if self.done:
            self._last_round()
        self._steps.begin_round()

    def _load(self, state: Mapping[str, Any]) -> None:
        state = upgraded(state)
        identity = {**self._identity, "the node's id": self.id}
        if found := differences(identity, unwrapped(state["identity"], identity)):
            raise InputError(f"this peer and the saved one differ in {found}")
        self.round, self._genesis = state["round"], state["genesis"]
        self._steps.load_state_dict(state)
        vars(self._links.traffic).update(state["traffic"])
        self._exchange.load_state_dict(state)
        for name in self._callbacks.keys() & state["callbacks"].keys():  # a new one starts anew
            self._callbacks[name].load_state_dict(state["callbacks"][name])

    def _last_round(self) -> None:
        if not self._finished:
            self._finished = True
            for callback in self._callbacks.values():
                callback.finish(self)
