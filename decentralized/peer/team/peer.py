"""What `join` returns at each rank of a node."""

import atexit
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from decentralized.errors import Finished, InputError, NodeError
from decentralized.peer.callback import Callback
from decentralized.peer.consolidation.outcome import Outcome, Score
from decentralized.peer.joining import Joining
from decentralized.peer.loop import Loop
from decentralized.peer.rank import Place
from decentralized.peer.recorder import as_numbers
from decentralized.peer.team.calls import pooled
from decentralized.peer.team.layout import Layout
from decentralized.peer.team.team import TOLD, Team
from decentralized.peer.validation import Validate
from decentralized.protocol.actions import Event


class TeamPeer:
    """It has the names of `Peer`. All ranks make each call, and the first one's arguments count.

    `rank` and `size` are the process's own. Any other attribute is the node's, as of the last call.
    """

    def __init__(
        self,
        layout: Layout,
        loop: Loop,
        validate: Validate | None,
        callbacks: Sequence[Callback],
        joining: Callable[[Place], Joining],
    ) -> None:
        self._team = team = Team(layout, loop, validate)
        self._model, self._closed, self._pid = loop.model, False, os.getpid()
        try:
            team.start(joining, callbacks)
        except BaseException as error:
            self.close(error)
            raise
        if len(layout.ranks) > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        else:
            self.rank, self.size = team.inner.rank, team.inner.size
        team.steps.follow(team.before_step, self.sync, team.before_load)
        if team.node:
            team.node.peer = self  # type: ignore[assignment]
        else:
            atexit.register(self._at_exit)  # as the first rank's node does

    def __getattr__(self, name: str) -> Any:
        if name not in TOLD:
            raise AttributeError(f"a peer has no attribute {name!r}")
        value = self._team.status[name]
        if name == "events":
            return [Event(*event) for event in value]
        return Path(value) if name == "folder" and value else value

    def sync(self, metrics: Mapping[str, Any] | None = None) -> None:
        """`metrics` are logged as their means over the ranks."""
        given = as_numbers(metrics or {}, "peer.sync")
        self._call("sync", lambda peer, heard: peer.sync(pooled([(1, each) for each in heard])), given)

    def average(self, samples: float = 1, *, public: bool = False, **metrics: Any) -> dict[str, float]:
        """Over the samples of all ranks of all nodes."""
        if not (isinstance(samples, Real) and 0 <= float(samples) < math.inf):
            raise InputError(f"peer.average: samples should be a number from 0, not {samples!r:.60}")

        def act(peer: Any, heard: list[Any]) -> dict[str, float]:
            return peer.average(sum(weight for weight, _ in heard), public=public, **pooled(heard))

        means = self._call("average", act, [float(samples), as_numbers(metrics, "peer.average")])
        return self._team.calls.crew.tell(means)

    def finish(self) -> None:
        self._call("finish", lambda peer, _: peer.finish())

    def log(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Only the first rank's numbers are logged, and the others need not call it."""
        if self._team.inner:
            self._team.inner.log(metrics, **more)

    def consolidate(self, samples: int = 1, *, score: Score | None = None, **options: Any) -> Outcome:
        """Every rank runs its `score`, and their mean counts."""
        if scorer := score if callable(score) else None:
            self._team.offer("score", lambda: scorer(self._model))
            score = lambda _: self._team.ask("score")  # noqa: E731
        outcome = self._call("consolidate", lambda peer, _: peer.consolidate(samples, score=score, **options))
        return Outcome(**self._team.calls.crew.tell(outcome and asdict(outcome)))

    def checkpoint(self) -> None:
        self._call("checkpoint", lambda peer, _: peer.checkpoint(), pulls=False)

    def state_dict(self) -> dict[str, Any]:
        """Empty at all ranks but the first. Those need to call it only if the model is sharded."""
        return self._team.read("state_dict", lambda: self._team.inner.state_dict()) or {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._call("load_state_dict", lambda peer, _: peer.load_state_dict(state))

    def snapshot(self) -> dict[str, Any]:
        """Empty at all ranks but the first."""
        return self._call("snapshot", lambda peer, _: peer.snapshot()) or {}

    def rewind(self, snapshot: Mapping[str, Any]) -> None:
        self._call("rewind", lambda peer, _: peer.rewind(snapshot))

    def close(self, error: BaseException | None = None) -> None:
        """With an `error` it waits for no other rank, and each gets an error at its next step or call."""
        if self._closed:
            return
        team = self._team
        try:
            if error is None:
                self._call("close", lambda peer, _: peer.close())
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._closed = True
            team.steps.stop()
            team.calls.crew.close()
            if team.inner:
                team.inner.close(error)

    def __enter__(self) -> Self:
        if self._team.inner:
            self._team.inner.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.close(None if isinstance(error, SystemExit) and not error.code else error)
        return isinstance(error, Finished)

    def _call(
        self, name: str, act: Callable[[Any, list[Any]], Any], given: Any = None, **options: Any
    ) -> Any:
        if self._closed:
            raise NodeError(f"this peer has left the network, so it cannot {name}")
        return self._team.call(name, lambda heard: act(self._team.inner, heard), given, **options)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:  # not in a forked worker
            self.close(getattr(sys, "last_value", None))
