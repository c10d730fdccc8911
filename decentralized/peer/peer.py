"""What `join` returns: one node's side of the gossip."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from decentralized.errors import Finished, InputError, NodeError
from decentralized.peer import pooling, reach
from decentralized.peer.connection import exclusive
from decentralized.peer.consolidation.outcome import Outcome, Score
from decentralized.peer.exchange import NOTHING
from decentralized.peer.loop import Loop
from decentralized.peer.recorder import as_numbers
from decentralized.peer.resumable import Resumable
from decentralized.peer.tables import ConsolidateSettings
from decentralized.protocol.actions import Event


class Peer(Resumable):
    """`rank` of `size` says which share of the data is this node's, and `folder` is its own, if it has one.

    In a fixed graph they are its `id` and the number of nodes. With an invite, they count this site's nodes.

    `round` counts the rounds behind it, which for a late node include those that it skipped, and
    `metrics` is what the last one logged.
    """

    def __init__(self, loop: Loop, *parts: Any) -> None:
        super().__init__(loop, *parts)
        self._in_block = False
        self._is_midway = False  # through a round or a meeting, so that its state is not one to go on from
        if loop.optimizer:
            self._steps.follow(loop.optimizer, then=self.sync if loop.auto_sync else None)

    @property
    def trains(self) -> bool:
        """Whether this node was drawn to train in the coming round. If not, its steps are undone."""
        return self._hooks.participation.trains if self._hooks.participation else True

    @property
    def deserted(self) -> bool:
        """Whether its script began again after a crash, and the others have finished since."""
        return self._deserted

    @property
    def bytes_sent(self) -> int:
        """To all neighbours so far, with headers, framing and encryption."""
        return self._links.traffic.sent

    @property
    def seconds(self) -> float:
        """Since the run began. In a simulation they are virtual."""
        return self._recorder.seconds()

    @property
    def events(self) -> list[Event]:
        """The latest things that have happened to this node, such as a lost neighbour."""
        return list(self._recorder.events)

    @property
    def epsilon(self) -> float | None:
        """The privacy spent so far, at `privacy.delta`. None without noise."""
        account = getattr(self._hooks.privacy.get("noise"), "account", None)
        return account.epsilon() if account else None

    @property
    def mean_samples(self) -> float | None:
        """With privacy for each example: the mean of the nodes' `samples`, which each has told with noise."""
        return getattr(self._hooks.privacy.get("noise"), "mean_samples", None)

    @exclusive
    def sync(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Run one round: share what the steps since the last one changed, and mix in the neighbours.

        `metrics` of those steps go into the round's row. Raises DivergedError, before anything is sent,
        if the model is not finite.
        """
        with self._loop.optimizer.closed() if self._loop.optimizer else nullcontext():  # to a callback's own
            self._sync(metrics)

    @exclusive
    def average(self, samples: float = 1, *, public: bool = False, **metrics: Any) -> dict[str, float]:
        """The mean of each metric over all nodes, weighted by `samples`, and the same at each.

        It waits until every node has called it, or has finished. The means are logged as `pooled_<name>`.
        The numbers leave as they are, so under noise or secure aggregation they must be declared `public`.
        """
        self._refuse_if_closed("average")
        if (promise := self._settings.privacy and self._settings.privacy.promise) and public is not True:
            raise InputError(
                f"peer.average would void the guarantee of {promise}: it sends its numbers as they are. "
                "If they come from public data, or you accept that, pass public=True."
            )
        with self._meeting():
            round, means = pooling.average(self._exchange, self.round, samples, metrics)
            self._line_up(round)
        self.log({f"pooled_{name}": mean for name, mean in means.items()})
        return means

    @exclusive
    def finish(self) -> None:
        """Take no more steps. With a common model, wait for all nodes, and take the one that they end with.

        `with` does this for you. Call it yourself to score that model inside the block.
        """
        self._refuse_if_closed("finish")
        self._conclude(closing=False)

    def log(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Put numbers into this round's metrics. The last `accuracy` goes into the summary too."""
        self._recorder.log(as_numbers({**(metrics or {}), **more}, "peer.log"))

    @exclusive
    def consolidate(
        self,
        samples: int = 1,
        *,
        group_size: int = 4,
        threshold: float | None = None,
        score: Score | None = None,
        store: str | Path | None = None,
    ) -> Outcome:
        """Replace the model with the mean of all nodes' models, weighted by `samples`. All must call it.

        With a `threshold`, a model goes in only if most of its group find `score(model)` at least that.
        Models and the manifest are kept in the folder `store`, by default in the node's own.
        """
        from decentralized.peer.consolidation.tiers import consolidate  # most runs need not import this

        self._refuse_if_closed("consolidate")
        self._settings.refuse_consolidation()
        settings = ConsolidateSettings.parse(
            {"group_size": group_size, "threshold": threshold}, "consolidate"
        )
        folder = store or (self.folder and self.folder / "store")
        among = None
        if self._hooks.sharing.common:  # nodes that have finished are still there, and will not take part
            with self._meeting():
                round, among = pooling.meet(self._exchange, self.round)
                self._line_up(round)
        self._outcome = outcome = consolidate(
            self._exchange, self._loop.model, settings, samples, score, folder, self._genesis, among
        )
        if outcome.id:
            self._exchange.replace(together=True)
        self._steps.begin_round()
        return outcome

    @exclusive
    def close(self, error: BaseException | None = None) -> None:
        """Leave the network and, unless there was an `error`, save the model. `with` does this for you."""
        if self._closed:
            return
        try:
            if error is None and not self._links.leaving:
                self._conclude(closing=True)
        except BaseException as failure:
            self.close(failure)
            raise
        self._closed, recorder, privacy = True, self._recorder, self._settings.privacy
        # After any other error in the loop, the model may have blown up.
        is_sound = self._concluded or isinstance(error, KeyboardInterrupt | InputError)
        if error and is_sound and not self._is_midway:
            self._checkpoint_at_once()
        self._steps.stop()
        apart = reach.apart(self._connection) if error is None and not self._links.leaving else {}
        self._connection.close(error)
        runaways = {"runaways": sorted(self._exchange.runaways)} if self._exchange.runaways else {}
        recorder.result |= {"bytes_sent": self.bytes_sent} | reach.elsewhere(self._connection)
        recorder.note_faults(apart | runaways)
        recorder.result |= self._outcome.summary() if self._outcome else {}
        if privacy and privacy.noisy:
            recorder.result |= {"epsilon": self.epsilon, "delta": privacy.delta, "privacy_unit": privacy.unit}
        try:
            if error is None:
                self._last_round()
                if self.folder:
                    self._save_result(self.folder)
        except BaseException as failure:
            error = failure
            raise
        finally:
            recorder.error = recorder.error or error

    def __enter__(self) -> Self:
        self._in_block = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.close(None if isinstance(error, SystemExit) and not error.code else error)
        return isinstance(error, Finished)

    def _sync(self, metrics: Mapping[str, Any] | None) -> None:
        self._refuse_if_closed("sync")
        self._refuse_fresh_start()
        if self._was_hurried:  # a whole round has passed, and the loop has not come to `checkpoint`
            raise KeyboardInterrupt
        if self._deserted and self._in_block:
            self._exchange.undo()
            self._steps.begin_round()
            raise Finished
        if self._concluded:
            raise NodeError("this peer has finished, so it cannot sync")
        given = as_numbers(metrics or {}, "peer.sync")
        self._steps.look()
        self._steps.survey()
        for callback in self._callbacks.values():
            callback.after_steps(given)
        exchange, round = self._exchange, self.round + 1

        self._is_midway = True
        self._begin(round)
        mixed = exchange.finish(round)

        self.round, self._has_synced, self._was_hurried = (
            exchange.round_to_join(round),
            True,
            self._links.hurried,
        )
        if self.round != round:
            self._recorder.event("joined", None, f"went on at round {self.round + 1}, where the others are")
        self._deserted = exchange.late and self.round >= (self._loop.rounds or 0) and exchange.is_deserted()
        self._hooks.begin(self.round + 1)
        self.metrics = self._links.traffic.metrics() | given | mixed
        self._recorder.round(round, self.metrics, exchange.indices, self._hooks.sharing.accumulator)
        exchange.indices = NOTHING
        for callback in self._callbacks.values():
            callback.after_round(self)
        if self.done:
            self._last_round()
        self._steps.begin_round()
        self._is_midway = False
        self._after_round()
        self._recorder.lap("between")

    def _begin(self, round: int) -> None:
        steps = self._loop.steps_of_round(self._steps.taken)
        moved = self._steps.end_round()
        self._recorder.lap("train")
        self._exchange.begin(round, steps, moved)

    def _conclude(self, closing: bool) -> None:
        """Steps that have not filled a round still count, and so do weights that were set after the last."""
        self._is_midway = True
        if self._loop.optimizer:
            self._loop.optimizer.is_open = False
        self._exchange.is_ending = self._hooks.sharing.common and not self._exchange.alone
        self._steps.release()
        if not (self.round or self._concluded or self._outcome):
            self._steps.require_sync()
        if not self._concluded:
            self._steps.survey(at_the_end=True, is_idle=self._deserted)
        if self._exchange.is_ending:
            self._steps.look(exactly=self._concluded or not self._steps.taken)
            if self._steps.moved and not (self._deserted or self._concluded):
                self._begin(self.round + 1)
        self._concluded = True
        self._exchange.conclude(closing)
        reach.require_others(self._connection)
        self._steps.begin_round()
        self._is_midway = False

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        self._steps.release()
        if not self._concluded:
            self._steps.look()
        self._is_midway = True
        with self._exchange.meeting():
            yield
        self._is_midway = False
        if not self._concluded:
            self._steps.begin_round()

    def _line_up(self, round: int) -> None:
        """After a meeting, nodes that took fewer steps go on in the same round as the others."""
        if round > self.round and not self._concluded:
            self._exchange.line_up(round)
            self.round = round
            self._connection.machine.membership.next = round + 1
            self._hooks.begin(round + 1)

    def _refuse_if_closed(self, verb: str) -> None:
        if self._closed or self._links.leaving:
            raise NodeError(f"this peer has left the network, so it cannot {verb}")
