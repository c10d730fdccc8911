"""A peer's parts and their state: how they are built, started, saved and loaded."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from decentralized.algorithms.hooks import is_lending, lending
from decentralized.algorithms.model import Layer
from decentralized.algorithms.parts import Context
from decentralized.algorithms.sharing.aggregated import AggregatedBroadcast
from decentralized.errors import InputError, NodeError
from decentralized.peer import start
from decentralized.peer.aggregating import AggregatingExchange
from decentralized.peer.callback import Callback, by_name
from decentralized.peer.checkpoints import FORMAT, CommonCheckpoints, unwrapped, upgraded
from decentralized.peer.common import CommonExchange
from decentralized.peer.connection import Connection, exclusive
from decentralized.peer.consolidation.outcome import Outcome, genesis_of
from decentralized.peer.exchange import Exchange
from decentralized.peer.hooks import HookList
from decentralized.peer.loop import Loop
from decentralized.peer.neighbours import NeighbourExchange
from decentralized.peer.restoring import require_same_answers, restore
from decentralized.peer.secure import SecureExchange
from decentralized.peer.settings import PeerSettings
from decentralized.peer.steps import Steps
from decentralized.protocol.membership import differences
from decentralized.records.earlier import ResumeError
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
        self._objection: ResumeError | None = None  # to a fresh start. Loading a state lifts it.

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
            bool(settings.privacy and settings.privacy.hides_weights),
            schedule.is_open,
        )
        self._hooks = HookList(settings, context, x, callbacks)
        self._exchange: Exchange
        if settings.privacy and settings.is_secure:
            self._exchange = SecureExchange(model, self._hooks, connection, settings.privacy.contributors)
        elif isinstance(self._hooks.sharing, AggregatedBroadcast):
            self._exchange = AggregatingExchange(model, self._hooks, connection)
        elif self._hooks.sharing.common:
            self._exchange = CommonExchange(model, self._hooks, connection)
        else:
            self._exchange = NeighbourExchange(model, x, self._hooks, connection)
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
        if self._checkpoints and not self._checkpoints.automatic:
            self._checkpoint(self._checkpoints)
            if not self._steps.taken:
                self._recorder.lap("between")

    def _after_round(self) -> None:
        if (checkpoints := self._checkpoints) and checkpoints.automatic and not checkpoints.rest:
            self._checkpoint(checkpoints)

    def _checkpoint_at_once(self) -> None:
        """The script has broken off. The ranks of a team could not be sure to meet for it."""
        checkpoints = self._checkpoints
        if (
            checkpoints
            and checkpoints.automatic
            and not checkpoints.rest
            and self._loop.shows_steps
            and self.round > (0 if self._concluded else checkpoints.latest)
        ):
            self._links.hurried, self._recorder.interruptible = True, False
            self._write_checkpoint(checkpoints, stopped=True, closed=self._concluded)

    def _checkpoint(self, checkpoints: CommonCheckpoints) -> None:
        stop_round = self._connection.config.progress.stop_round()
        in_step = self._settings.network.mode == "sync" and not self._hooks.sharing.silent
        asked = stop_round is not None and (self.round >= stop_round or not in_step)
        stopping = (asked or self._links.hurried) and not self.done
        if stopping:
            self._recorder.interruptible = False
        if stopping or checkpoints.is_due(self.round, self.done and not checkpoints.automatic):
            self._write_checkpoint(checkpoints, stopped=stopping)
        if stopping:
            self._connection.close()  # in good order, so that the neighbours can finish this round too
            self._recorder.error = KeyboardInterrupt()
            raise self._recorder.error

    def _write_checkpoint(self, checkpoints: CommonCheckpoints, stopped: bool, closed: bool = False) -> None:
        with lending():
            own = {"peer": self.state_dict(), "records": self._recorder.state_dict()}
        own |= {"later": self._steps.later.state_dict()} if checkpoints.automatic else {}
        flags = {"stopped": stopped, "closed": closed}
        checkpoints.write(self.round, self._loop, own | flags, must=not (checkpoints.automatic or closed))

    def _save_result(self, folder: Path) -> None:
        """The model, and a last checkpoint. If the first cannot be written, the second may yet be."""
        checkpoints, failure = self._checkpoints, None
        try:
            self._loop.save(folder)
        except Exception as error:
            failure = error
        if (
            checkpoints
            and self.round
            and self._concluded
            and checkpoints.is_due_at_the_end(has_model=not failure)
        ):
            self._write_checkpoint(checkpoints, stopped=True, closed=True)
        if isinstance(failure, NodeError) and checkpoints and checkpoints.exist():
            raise NodeError(f"{failure}. The checkpoints are kept: mend that, and a resume writes the model.")
        if failure:
            raise failure
        self._end_automatic_stops()

    def _keeps_its_own(self) -> None:
        """The script has taken or given the peer's state, so it has checkpoints of its own."""
        if self._checkpoints:
            self._checkpoints.give_way()
        self._end_automatic_stops()

    def _end_automatic_stops(self) -> None:
        if self._recorder.interruptible:
            self._recorder.row.checkpoints = False

    @exclusive
    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the gossip needs to go on from here, fit for `torch.save`."""
        if not is_lending():
            self._keeps_its_own()
        self._steps.release()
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
        self._objection = None
        self._keeps_its_own()
        self._exchange.model.weights.assign(state["y"])
        self._exchange.enter()
        self._connection.machine.membership.announce(self.round + 1)
        self._get_ready()

    @exclusive
    def snapshot(self) -> dict[str, Any]:
        """A copy of the model, the optimizer and the algorithms' state, for `rewind`."""
        self._steps.release()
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
        exchange, checkpoints, saved = self._exchange, self._checkpoints, None
        folder, answers = self._connection.config.folder, self._connection.machine.agreements.settled
        if state is not None:
            self._load(state)
            self._keeps_its_own()
        rounds, least = checkpoints.offer() if checkpoints and not state else ([self.round], 0)
        if folder and (rounds[-1] or (checkpoints and checkpoints.objection())):
            require_same_answers(folder, answers)
        plan = start.agree(exchange, self._identity, rounds, least, adopt=self._settings.init == "adopt")
        knows_its_place = state is not None
        if checkpoints and plan.round != self.round:
            knows_its_place = not checkpoints.automatic or bool(self._loop.stateful)
            saved = self._resume(checkpoints, plan.round, knows_its_place)
            state = saved["peer"]
        round = start.catch_up(exchange, plan, has_state=knows_its_place)
        self.round = max(self.round, round or 0)
        if checkpoints and state is None and not self.round:
            self._objection = checkpoints.objection()
            if not checkpoints.automatic:  # any other script may yet call `load_state_dict`
                self._refuse_fresh_start()
        start.announce(exchange, self.round)
        if state is not None and round is None:
            if saved and state["y"] is None:
                self._loop.load_model(saved["model"])
            else:
                exchange.model.weights.assign(state["y"])
        if self.round == 0:
            self._genesis = genesis_of(self._loop.model)
        self._get_ready(saved and saved["records"])
        if folder:
            write_gathered(folder, answers)
        self._recorder.interruptible = bool(checkpoints and checkpoints.automatic)
        self._recorder.row.checkpoints = bool(checkpoints and not checkpoints.rest)

    def _resume(self, checkpoints: CommonCheckpoints, round: int, knows_its_place: bool) -> dict[str, Any]:
        saved, loop = checkpoints.read(round), self._loop
        self._require_same(upgraded(saved["peer"]))
        saved["model"] = {**checkpoints.read_frozen(saved, loop), **saved["model"]}
        is_whole = restore(loop, saved, from_the_top=not knows_its_place)
        self._load(saved["peer"])
        if saved.get("closed") and self._hooks.sharing.common:  # all updates are in it, so none is owed
            loop.load_model(saved["model"])
            self._exchange.restart()
        if not knows_its_place:
            self._steps.later.saved, self._exchange.replays = dict(saved.get("later", {})), True
        detail = f"from the checkpoint of round {round}" + ", but its optimizer starts anew" * (not is_whole)
        self._recorder.event("resumed", None, detail)
        return saved

    def _refuse_fresh_start(self) -> None:
        if self._objection:
            raise self._objection

    def _get_ready(self, records: Mapping[str, Any] | None = None) -> None:
        if self._checkpoints:
            self._checkpoints.latest = self.round
        self._exchange.watch.restart()
        self._hooks.begin(self.round + 1)
        if not self._objection:
            self._recorder.open(self.round, self._hooks.sharing.segments)
        if records:
            self._recorder.load_state_dict(records)
        for callback in self._callbacks.values():
            callback.started(self)
        if self.done:
            self._last_round()
        self._steps.begin_round()

    def _require_same(self, state: Mapping[str, Any]) -> None:
        identity = {**self._identity, "the node's id": self.id}
        common = state.get("common", {})
        gained = {str(Layer(*layer)) for key in ("layers", "buffer layers") for layer in common.get(key, ())}
        loose = {str(Layer.of(*named)) for named in self._exchange.model.loose.items()}
        if (new := set(identity["model"]) - set(state["identity"]["model"]) - loose) and new <= gained:
            identity["model"] = state["identity"]["model"]  # the loop has made its later layers already
        if found := differences(identity, unwrapped(state["identity"], identity)):
            raise ResumeError(f"this peer and the saved one differ in {found}")

    def _load(self, state: Mapping[str, Any]) -> None:
        self._require_same(state := upgraded(state))
        self.round, self._genesis = state["round"], state["genesis"]
        self._steps.release()
        self._steps.load_state_dict(state)
        vars(self._links.traffic).update(state["traffic"])
        self._exchange.load_state_dict(state)
        for name in self._callbacks.keys() & state["callbacks"].keys():  # a new one starts anew
            self._callbacks[name].load_state_dict(state["callbacks"][name])

    def _last_round(self) -> None:
        self._refuse_fresh_start()
        if not self._finished:
            self._finished = True
            for callback in self._callbacks.values():
                callback.finish(self)
