"""One rank of a node, and at the first rank the peer that gossips for all."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from decentralized.errors import NodeError
from decentralized.peer.callback import Callback
from decentralized.peer.joining import Joining
from decentralized.peer.loop import Loop
from decentralized.peer.node import Node
from decentralized.peer.optimizers import Optimizers, StandIn
from decentralized.peer.peer import Peer
from decentralized.peer.rank import Place
from decentralized.peer.recorder import as_numbers
from decentralized.peer.team.calls import Calls, pooled
from decentralized.peer.team.crew import TO_START, Crew, place_of
from decentralized.peer.team.layout import Layout
from decentralized.peer.team.loop import NEVER, Keeper, TeamLoop
from decentralized.peer.team.steps import TeamSteps, refuse_acting_on_steps
from decentralized.peer.team.weights import Copies, Shards
from decentralized.peer.validation import Validate

TOLD = (
    *("id", "members", "round", "done", "trains", "deserted"),
    *("bytes_sent", "seconds", "metrics", "events", "epsilon", "mean_samples", "folder"),
)  # what all ranks know of the peer, as of its last call
_WAITS = 4  # times `network.patience`. One call may wait for members, a start and a model in turn.


class _Inner(Peer):
    """A checkpoint is rarely due, so the weights are pulled only when it asks for the state."""

    pull: Callable[[], None] = staticmethod(lambda: None)

    def state_dict(self) -> dict[str, Any]:
        self.pull()
        return super().state_dict()


class Team:
    """`node` and `inner` are there at the first rank only."""

    def __init__(self, layout: Layout, loop: Loop, validate: Validate | None) -> None:
        self.node: Node | None = None
        self.inner: Any = None
        self.status: dict[str, Any] = {}
        self.calls, self.steps = Calls(Crew(layout.ranks, TO_START)), TeamSteps(loop)
        self.is_first = not self.calls.crew.rank
        self._layout, self._loop, self._validate = layout, loop, validate
        self._callbacks: Sequence[Callback] = ()
        self._keeper = Keeper(loop, self.calls)
        model, optimizer = loop.model, loop.optimizer
        self._weights = (
            Shards(model, optimizer, self.is_first) if layout.is_sharded else Copies(model, optimizer)
        )
        self._stand_in = StandIn(self._weights.whole) if optimizer and self.is_first else None
        self._is_pulled = False  # in this call
        self._versions: list[int] | None = None  # of the frozen weights, while all ranks have the same
        self.calls.services |= {
            "pull": self._serve_pull,
            "push": lambda frozen: self._weights.push(self.calls.crew, frozen),
            "status": self._take_status,
            "reconnect": self._reconnect,
        }
        if saver := loop.saver:
            self.calls.services["save"] = lambda folder: saver(Path(folder))
        if loss := loop.local.train_loss:
            self.offer("loss", loss)
        if validate:
            self.calls.services["validate"] = lambda: self.calls.crew.gather(_scores(validate()))

    def start(self, joining: Callable[[Place], Joining], callbacks: Sequence[Callback]) -> None:
        place = place_of(self._layout.ranks)

        def build(loop: Loop, settings: Any, connection: Any, every: Sequence[Callback], *rest: Any) -> Peer:
            self._callbacks, self.inner = every, _Inner(loop, settings, connection, every, *rest)
            self.inner.pull = self._pull
            return self.inner

        def act(_: Any) -> None:
            settings = (joined := joining(place)).settings
            refuse_acting_on_steps(settings, callbacks)
            self.calls.everyone("reconnect", _WAITS * settings.network.patience + TO_START)
            validate = self._validate and self._scores
            self.node = joined.start(self._as_one(), validate, [self.steps, *callbacks], build)

        self.call("join", act)

    def call(
        self, name: str, act: Callable[[list[Any]], Any], given: Any = None, *, pulls: bool = True
    ) -> Any:
        """All ranks make it. Afterwards they have the same weights and status, even if it has raised."""

        def lead(heard: list[Any]) -> Any:
            self._is_pulled = False
            if any(loaded for loaded, _ in heard):
                self._versions = None
            wrapper = self._layout.wrapper
            guard = wrapper and wrapper.register_forward_pre_hook(self._refuse_alone, prepend=True)
            try:
                if pulls:
                    self._pull()
                result = act([given for _, given in heard])
            except BaseException:
                with suppress(NodeError):
                    self._publish()
                raise
            finally:
                if guard:
                    guard.remove()
            self._publish()
            return result

        return self.calls.make(name, lead, [bool(self.steps.loaded), given])

    def read(self, name: str, act: Callable[[], Any]) -> Any:
        """What only reads the weights. It needs the other ranks only if they have a part of them."""
        if self._layout.is_sharded and self.calls.crew.is_open:
            return self.call(name, lambda _: act())
        if not self.is_first:
            return None
        self._is_pulled = True
        if self.calls.crew.is_open:
            self._show(self._weights.moments())
        return act()

    def before_step(self) -> None:
        """Weights that any rank has loaded must reach the gossip before a step moves them."""
        if any(loaded for loaded, _ in self.calls.meet("a step", [bool(self.steps.loaded), None])):
            self.call("a step", lambda _: None)

    def before_load(self) -> bool:
        """And the steps so far must, before a load covers them. Returns whether the load is the user's."""
        if self.steps.are_news and not self.calls.is_inside:
            self.read("load_state_dict of the model", lambda: None)
        return not self.calls.is_inside

    def offer(self, name: str, function: Callable[[], Any]) -> None:
        """A function of the user's, which runs the model and returns a number or None."""
        self.calls.services[name] = lambda: self.calls.crew.gather(_number(function()))

    def ask(self, name: str) -> float | None:
        """The mean of what that function returns at each rank."""
        numbers = [number for number in self._with_weights(name) if number is not None]
        return sum(numbers) / len(numbers) if numbers else None

    def _as_one(self) -> TeamLoop:
        loop, local, saver = self._loop, self._loop.local, self._loop.saver
        if local.train_loss:
            local = replace(local, train_loss=(loss := lambda: self.ask("loss")), validation_loss=loss)
        if saver and self._layout.is_sharded:
            saver = lambda folder: self._with_weights("save", str(folder))  # noqa: E731
        model, steps, everyone = self._weights.whole, NEVER if self._stand_in else 1, self.calls.everyone
        if optimizers := Optimizers(model, [self._stand_in]) if self._stand_in else None:
            optimizers.is_open = False  # the real ones step at every rank, and are shown later
        return TeamLoop(
            model,
            optimizers,
            steps,
            False,
            loop.rounds,
            local,
            {},
            saver,
            everyone,
            self._keeper,
            lambda: self.steps.taken,
        )

    def _scores(self) -> Mapping[str, Any]:
        """The means of the ranks' scores, weighted by their `samples` if they tell them."""
        heard = self._with_weights("validate")
        means = pooled([(scores.get("samples", 1), scores) for scores in heard])
        return means | ({"samples": sum(s.get("samples", 0) for s in heard)} if "samples" in means else {})

    def _with_weights(self, service: str, *arguments: Any) -> Any:
        self._push()
        return self.calls.everyone(service, *arguments)

    def _pull(self) -> None:
        """Once in a call. After that, the whole model is ahead of the ranks'."""
        if not self._is_pulled:
            self._is_pulled = True
            self.calls.everyone("pull", self._versions is None)

    def _push(self) -> None:
        """Frozen weights change too when a node takes a neighbour's model."""
        versions = [p._version for p in self._weights.whole.parameters() if not p.requires_grad]
        self.calls.everyone("push", versions != self._versions)
        self._versions = versions

    def _serve_pull(self, frozen: bool) -> None:
        if self._layout.is_sharded and not dist.is_initialized():
            raise NodeError(
                "a sharded model needs its process group: close the peer before that is destroyed"
            )
        self._weights.pull(frozen)
        self._show(self._weights.moments())
        self.steps.loaded = []

    def _show(self, moments: Any) -> None:
        """Show the first rank's peer what has happened: as steps of another optimizer, or as loads."""
        steps = self.steps
        if self.inner:
            if self._stand_in and steps.are_news:
                StandIn(self._weights.whole).step()
            if steps.loaded:
                self._weights.note_loads(steps.loaded)
            if self._stand_in and (steps.are_news or (steps.loaded and self.calls.is_inside)):
                self._stand_in.state = moments
                self._stand_in.step()
        steps.are_news = False

    def _publish(self) -> None:
        if not self.inner:
            return
        if self._is_pulled:
            self._push()
        status = {name: getattr(self.inner, name) for name in TOLD}
        self.calls.everyone("status", status, self.steps.taken, math.prod(c.pace for c in self._callbacks))

    def _take_status(self, status: dict[str, Any], taken: int, pace: float) -> None:
        self.status, self.steps.taken, self.steps.slowing = status, taken, pace

    def _reconnect(self, seconds: float) -> None:
        self.calls.crew = Crew(self._layout.ranks, seconds)

    def _refuse_alone(self, *_: Any) -> None:
        if self.calls.is_alone:
            raise NodeError(
                "a callback or an audit runs at the first rank only, so it cannot run a model that needs all "
                "ranks. Score it in `validate`, or in your loop."
            )


def _scores(given: Any) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise NodeError(f"validate() should return scores such as {{'loss': 0.3}}, not {given!r:.60}")
    return as_numbers(given, "validate()")


def _number(given: Any) -> float | None:
    return None if given is None else as_numbers({"its result": given}, "loss or score")["its result"]
