"""Scoring a node on its own held-out samples, and what all nodes decide from those scores."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from decentralized.errors import NodeError
from decentralized.peer.callback import Callback
from decentralized.peer.connection import Connection
from decentralized.peer.loop import Loop
from decentralized.peer.peer import Peer
from decentralized.peer.recorder import as_numbers
from decentralized.peer.tables import ValidationSettings
from decentralized.topology import Schedule

Validate = Callable[[], Mapping[str, Any]]

_OPEN_DELAY = 8  # rounds. All nodes need the same, and an open network is rarely as many hops wide.
_STOP = "stop"  # a topic, for nodes that have come late
_HUGE = 1e12  # a weight past this is about to overflow float32 in a sum of squares


class Milestones(Callback):
    """Keeps the model of every so many rounds for good."""

    def __init__(self, every: int, loop: Loop) -> None:
        self._every, self._loop = every, loop

    def after_round(self, peer: Peer) -> None:
        if peer.folder and peer.round % self._every == 0:
            self._loop.save(peer.folder / "rounds" / f"{peer.round:06}")


class Validation(Callback):
    """Keeps the model with the node's best score."""

    state = ("best", "round", "badness")

    def __init__(self, settings: ValidationSettings, validate: Validate, loop: Loop) -> None:
        self._settings, self._scores, self._loop = settings, validate, loop
        self.best, self.round = math.inf, 0
        self.badness: float | None = None  # in that round: the loss, or the error rate; None with no samples

    def after_round(self, peer: Peer) -> None:
        if peer.round % self._settings.every == 0:
            self._validate(peer)

    def finish(self, peer: Peer) -> None:
        if peer.round != self.round:
            self._validate(peer)

    def _validate(self, peer: Peer) -> None:
        self.round, metric = peer.round, self._settings.metric
        if not isinstance(given := self._scores(), Mapping):
            raise NodeError(f"validate() should return scores such as {{'loss': 0.3}}, not {given!r:.60}")
        if not (scores := as_numbers(given, "validate()")):
            return
        if metric not in scores:
            raise NodeError(f"validation.metric: this task has no {metric}, only {', '.join(scores)}")
        logged = {f"validation_{name}": value for name, value in scores.items()}
        badness = scores[metric] if metric == "loss" else 1 - scores[metric]
        self.badness = badness if math.isfinite(badness) else math.inf
        if self.badness < self.best:
            self.best, logged["best_round"] = self.badness, peer.round
            if peer.folder:
                self._loop.save(peer.folder / "best")
        peer.log(logged)


class Votes:
    """All nodes learn the mean of one number from each, with no wait of their own.

    After `delay` rounds a broadcast has reached all. If a fault kept some votes away, a node takes the mean
    of those that it has.
    """

    def __init__(self, connection: Connection, silent: bool) -> None:
        self.opened: int | None = None  # after this round
        self.delay = 0 if silent else rounds_to_spread(connection.config.schedule)
        self.delay *= 2 if connection.settings.overlap else 1  # a node waits for the round before its last
        self._node, self._broadcast = connection.config.node, connection.machine.broadcast
        self._own: Mapping[int, float | None] = {}

    def open(self, round: int, votes: Mapping[int, float | None]) -> None:
        """`votes` has this node's, and after a resume those that it had heard."""
        if self.opened is not None:
            self.close()
        self.opened = round
        self._own = votes
        if self.delay:
            self._broadcast.publish(f"votes {round}", {self._node: None, **votes})

    def close(self) -> float | None:
        votes = sorted(self._heard().values())
        self._broadcast.forget(f"votes {self.opened}")
        self.opened, self._own = None, {}
        return sum(votes) / len(votes) if votes else None

    def state_dict(self) -> dict[str, Any]:
        return {"opened": self.opened, "votes": self._heard()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["opened"] is not None:
            self.open(state["opened"], state["votes"])

    def _heard(self) -> dict[int, float]:
        votes = {**self._broadcast.by_node(self._broadcast.heard(f"votes {self.opened}")), **self._own}
        return {node: vote for node, vote in votes.items() if isinstance(vote, float) and vote > -math.inf}


class EarlyStopping(Callback):
    """Decay on a plateau, stopping and falling back, each decided on the mean of the nodes' validations.

    Nodes that a fault leaves with different verdicts come to no harm. One that stops says goodbye, and
    one that falls back alone has its replicas mended by snapshots.
    """

    state = ("poll", "best", "stale", "pace", "stops", "broke", "candidate", "refuge")

    def __init__(
        self,
        settings: ValidationSettings,
        validation: Validation,
        loop: Loop,
        connection: Connection,
        silent: bool,
    ) -> None:
        self._settings, self._validation, self._loop = settings, validation, loop
        self._report, self._broadcast = connection.recorder.event, connection.machine.broadcast
        self.poll, self.best, self.stale = Votes(connection, silent), math.inf, 0
        self._period = settings.every * (self.poll.delay // settings.every + 1)
        self.broke = False  # the model has overflowed since the last poll
        self.candidate: dict[str, Any] | None = None  # the node as it was when the poll opened
        self.refuge: dict[str, Any] | None = None  # and as it was at the best poll

    def started(self, peer: Peer) -> None:
        self.refuge = self.refuge or self._snapshot(peer)

    def after_steps(self, metrics: Mapping[str, float]) -> None:
        """A model that has overflowed cannot be sent, so it cannot wait for a verdict."""
        if self.refuge and not all(map(_sound, self._loop.model.parameters())):
            self._loop.load_trained(self.refuge | {"optimizer": copy.deepcopy(self.refuge["optimizer"])})
            self.broke = True

    def after_round(self, peer: Peer) -> None:
        if peer.round % self._period == 0:
            self.poll.open(peer.round, {peer.id: math.inf if self.broke else self._validation.badness})
            self.candidate, self.broke = self._snapshot(peer), False
        if self.poll.opened is not None and peer.round >= self.poll.opened + self.poll.delay:
            if (badness := self.poll.close()) is not None:
                self._decide(peer, badness)
            self.candidate = None
        lasts = self._broadcast.by_node(self._broadcast.heard(_STOP)).values()
        if not self.stops and any(isinstance(last, int) and last <= peer.round for last in lasts):
            self._stop(peer, "the others have, after polls that it had missed")

    def _decide(self, peer: Peer, badness: float) -> None:
        settings = self._settings
        if badness < self.best:
            self.best, self.stale, self.refuge = badness, 0, self.candidate
            return
        self.stale += 1
        too_bad = badness > self.best + (settings.fall_back or 0) * abs(self.best) or badness == math.inf
        if self.refuge and too_bad:
            peer.rewind(self.refuge)
            self.broke = False
            self._report("fell back", None, f"to the model of round {self.refuge['peer']['round']}")
        if settings.plateau and self.stale % settings.plateau == 0:
            self.pace *= settings.factor
            self._report("plateau", None, f"the learning rate is now {self.pace:g} of its own")
        if settings.stop and self.stale >= settings.stop:
            self._stop(peer, f"no better validation in {self.stale} polls")

    def _stop(self, peer: Peer, reason: str) -> None:
        self.stops = True
        self._report("stopped early", None, reason)
        if self.poll.delay:
            self._broadcast.publish(_STOP, {peer.id: peer.round})

    def _snapshot(self, peer: Peer) -> dict[str, Any] | None:
        return None if self._settings.fall_back is None else peer.snapshot()


@lru_cache(2)  # simulated nodes share their schedule
def rounds_to_spread(schedule: Schedule) -> int:
    """Until every node has heard from all that can reach it. A changing graph gets twice its first time."""
    if schedule.is_open:
        return _OPEN_DELAY
    known, everyone = [1 << node for node in range(schedule.size)], 2**schedule.size - 1
    round = last_news = 0
    while any(mask != everyone for mask in known) and round - last_news < schedule.size:
        round, before = round + 1, list(known)
        for node in range(schedule.size):
            for source in schedule.contacts(node, round).sources:
                known[node] |= before[source]
        last_news = round if known != before else last_news
    return last_news * (2 if schedule.changes else 1)


def _sound(parameter: torch.nn.Parameter) -> bool:
    return (
        not (parameter.requires_grad and parameter.numel()) or float(parameter.detach().abs().max()) < _HUGE
    )
