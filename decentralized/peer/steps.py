"""Following an optimizer's steps, without touching the user's loop."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from decentralized.algorithms.hooks import Hooks, Step
from decentralized.algorithms.sketch import Sketcher
from decentralized.errors import InputError
from decentralized.peer.edits import Edits
from decentralized.peer.exchange import Exchange
from decentralized.peer.loop import Loop
from decentralized.peer.optimizers import After, Before, Optimizers, parameters_of
from decentralized.peer.restoring import LaterLayers

_JUMP = 3  # between two steps, this many times a round's motion means that the weights were set
_MOST_SHIFT = 100  # times the step before it


class Steps:
    """Lets the parts act on each step, spreads a correction's shift over them, and counts them.

    Sketches of the weights tell it how far each step has moved them, and whether anything else has.
    """

    def __init__(self, exchange: Exchange, loop: Loop) -> None:
        self.taken = 0
        self.moved = False  # by this round's steps
        self._exchange, self._weights, hooks = exchange, exchange.model.weights, exchange.hooks
        self._sharing, self._correction, self._parts = hooks.sharing, hooks.correction, hooks.all
        self._loop, self._per_round, self._sketch = loop, loop.local_steps, Sketcher(self._weights)
        self.later = LaterLayers(loop.model)
        self._edits = self._new_edits()
        self._trained: dict[int, Tensor] = {}  # all that any step has trained, by id
        self._awake: set[int] = set()  # those of this round
        overlap = exchange.connection.settings.overlap
        early = exchange.can_land and loop.shows_steps and overlap is not True and overlap < loop.local_steps
        self._lands_after = overlap if early else 0  # steps; with 0, at the round's end
        self._sharing.can_detour = bool(loop.optimizer and loop.shows_steps)
        self._timed = 0  # of the steps, so many have been told to the clock
        self._detoured = False
        self._rates: list[tuple[dict[str, Any], Any]] = []  # each group's own, during a step at another pace
        self._watches = False  # nobody may need to know how the weights move
        self._shift = 0.0  # about its norm
        self._gap: float | None = 0.0  # ‖y − x‖, if that is known
        self._motion = [0.0, 0.0]  # in the last round, and in this one
        self._jumped = [False, False]

    def follow(self, optimizers: Optimizers, then: Callable[[], object] | None) -> None:
        """`then` is called after the last step of each round."""
        minds = self._loop.shows_steps and not self._exchange.alone
        optimizers.follow(*self._around(optimizers, then), minds_strangers=minds)

    def survey(self, *, at_the_end: bool = False, is_idle: bool = False) -> None:
        """Take up the layers that are new or unfrozen. At the end, only those that trained or replace one."""
        exchange, model = self._exchange, self._exchange.model
        self.release()
        self.later.hand_over()
        news, may_grow = {} if exchange.alone else model.news(), not exchange.hooks.why_layers_are_fixed()
        if is_idle := is_idle or (at_the_end and all(tensor.grad is None for tensor in news.values())):
            news = {layer: t for layer, t in news.items() if may_grow and model.is_replaced(layer)}
        if news or (model.gained and may_grow and not is_idle):
            if exchange.take_up(news) and exchange.is_ending:
                self.moved = False
            self.begin_round()

    def release(self) -> None:
        """Before the model is read: let go of the tensors that no longer fit their places in the vectors."""
        self._release_resized()
        self._exchange.model.release_others()

    def begin_round(self) -> None:
        """The gossip has done with the weights."""
        shift = self._correction.shift
        if self._edits:
            self._edits.take()
        self._watches = shift is not None or self._sharing.guarded or self._correction.settings.part.steers
        self._shift = 0.0 if shift is None else self._sketcher.norm(shift)
        self._gap = None if self.taken else 0.0
        if self._watches:
            self._sketcher.look()

    def look(self, *, exactly: bool = False) -> None:
        """Between steps. A load sets the weights, and another optimizer trains them.

        Any other change sets them if it is large, unless it keeps coming or there is no optimizer to follow.
        """
        self._release_resized()
        if not self._watches:
            return
        edit = self._edits and self._edits.take()
        if not (jump := self._sketcher.look() or ((exactly or edit) and self._unseen())):
            return
        is_large = (
            bool(self._loop.optimizer)
            and not self._sharing.context.protected
            and jump > (0 if exactly else _JUMP * max(self._motion))
        )
        if self._edits and jump < math.inf and (edit == "loaded" or (is_large and not edit)):
            self._motion[1] += jump * any(self._jumped)
            self._jumped[1], self.moved, self._detoured = True, False, False
            self._exchange.replace()
            self.begin_round()
        else:
            self._motion[1] += jump
            self.moved, self._gap = True, None

    def require_sync(self) -> None:
        """At an end that no round has preceded. Raises InputError if the loop has trained without them."""
        loop, edit = self._loop, self._edits and self._edits.edit
        if (
            self._exchange.alone
            or not loop.shows_steps
            or (loop.auto_sync and self.taken)
            or edit == "loaded"
        ):
            return
        has_gradients = any(tensor.grad is not None for tensor in self._weights.tensors)
        if (self.taken or has_gradients or edit == "trained") and self._exchange.distance():
            raise InputError(
                "the model has changed since join, but no round was run, so each node has trained alone. "
                "Give join the optimizer whose step() the loop calls, or call peer.sync() every few steps."
            )

    def end_round(self) -> bool:
        """Returns whether the steps have moved the model. If so, all of the shift has been applied."""
        self.pass_time(least=not self._loop.optimizer)
        moved = self.moved or not self._watches or bool(self._exchange.distance())
        if moved and self.taken < self._per_round:
            self._add_shift(1 - self.taken / self._per_round)
        if self._detoured and (detour := self._sharing.detour):
            self._weights.add(detour[0], -detour[1])
        layers, awake, self._awake = (
            zip(self._weights.tensors, self._weights.spans, strict=True),
            self._awake,
            set(),
        )
        self._exchange.resting = [span for t, span in layers if not (t.requires_grad or id(t) in awake)]
        if self._loop.optimizer and not self._exchange.alone:
            self._loop.optimizer.forget_curvature()
        self.taken, self._timed, self.moved, self._detoured = 0, 0, False, False
        self._motion, self._jumped = [self._motion[1], 0.0], [self._jumped[1], False]
        return moved

    def pass_time(self, least: int = 0) -> None:
        """On a virtual clock, the steps so far take their time now."""
        self._exchange.connection.config.host.stepped(max(least, self.taken - self._timed))
        self._timed = self.taken

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.taken,
            "motion": [self.moved, self._detoured, *self._jumped, *self._motion],
            "turns": self._loop.optimizer.turns() if self._loop.optimizer else [],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.taken, (self.moved, self._detoured, *rest) = state["steps"], state["motion"]
        self._jumped, self._motion = rest[:2], rest[2:]
        if self._loop.optimizer:
            self._loop.optimizer.set_turns(state.get("turns", []))

    def stop(self) -> None:
        if self._edits:
            self._edits.stop()
        if self._loop.optimizer:
            self._loop.optimizer.stop()

    @property
    def _sketcher(self) -> Sketcher:
        """Of the layers that are shared now."""
        if self._sketch.tensors is not self._weights.tensors:
            self._sketch = Sketcher(self._weights)
            self._sketch.look()
            if self._edits:
                self._edits.stop()
                self._edits = self._new_edits()
        return self._sketch

    def _release_resized(self) -> None:
        if self._exchange.model.release_resized(self._exchange.start):
            self._trained = {}  # so that the next step takes them up

    def _new_edits(self) -> Edits | None:
        own = self._loop.optimizer.all if self._loop.optimizer else []
        return Edits(self._loop.model, self._weights.tensors, own) if self._sharing.guarded else None

    def _around(self, optimizers: Optimizers, then: Callable[[], object] | None) -> tuple[Before, After]:
        """What must happen before each step, and after it."""
        step = Step(self._weights, optimizers.all[0], self._exchange.start, optimizers)
        befores, changers, afters = map(self._acting, ("before_step", "on_gradients", "after_step"))

        def on_gradients(loss: Any = None) -> Any:
            for change in changers if changers and step.unscale() else ():
                change(step)
            return loss

        def before(optimizer: Optimizer, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
            self.look()
            step.optimizer = optimizer
            self._note_trained(optimizers, optimizer)
            for act in befores:
                act(step)
            if (pace := math.prod([part.pace for part in self._parts])) != 1 or self._rates:
                self._set_pace(optimizer, pace)
            if callable(closure := options.get("closure")):
                return args, {**options, "closure": lambda: on_gradients(closure())}
            if len(args) > 1 and callable(args[1]):  # the first is the optimizer
                return (args[0], lambda: on_gradients(args[1]()), *args[2:]), options
            return on_gradients()

        def after(optimizer: Optimizer, counts: bool) -> None:
            if self._rates:
                self._set_pace(optimizer, 1)
            self.taken += counts
            self._steer(counts)
            for act in afters:
                act(step)
            if counts and self.taken == self._lands_after:
                self._land()
            if counts and then and self.taken >= self._per_round:
                then()

        return before, after

    def _note_trained(self, optimizers: Optimizers, optimizer: Optimizer) -> None:
        """Before a step moves a parameter for the first time."""
        trained = {id(tensor): tensor for tensor in parameters_of(optimizer) if tensor.requires_grad}
        if not trained.keys() <= self._trained.keys():
            optimizers.require_known(optimizer)
            self.survey()
            self._trained |= trained
        self._awake |= trained.keys()

    def _steer(self, counts: bool) -> None:
        """After a step. One that has moved nothing is followed by nothing."""
        if not self._watches:
            return
        if motion := self._sketcher.look():
            self._gap = None
        elif not (motion := self._unseen()):
            return
        self._motion[1] += motion
        if counts and self.taken <= self._per_round:
            self._add_shift(min(1 / self._per_round, _MOST_SHIFT * motion / (self._shift or 1e-30)))
        if not self._detoured and (detour := self._sharing.detour):
            self._detoured = True
            self._weights.add(*detour)
        self._sketcher.look()
        self.moved = True
        self._gap = None if self._gap is None else self._exchange.distance()

    def _unseen(self) -> float:
        """A sketch misses a change of few weights, as in an embedding. This looks at all of them."""
        before, self._gap = self._gap, self._exchange.distance()
        return 0.0 if before in (None, self._gap) else self._gap

    def _land(self) -> None:
        self.pass_time()
        with self._exchange.lock:
            self._exchange.connection.recorder.lap("train")
            self._exchange.land()
            self._exchange.connection.recorder.lap("receive")
        self.begin_round()

    def _acting(self, hook: str) -> list[Callable[[Step], None]]:
        """The parts' hooks of that name which do something."""
        hooks = [getattr(part, hook) for part in self._parts]
        return [each for each in hooks if getattr(each, "__func__", None) is not getattr(Hooks, hook)]

    def _set_pace(self, optimizer: Optimizer, pace: float) -> None:
        """Between steps the rates are the optimizer's own, so a scheduler or a checkpoint sees no change."""
        for group, rate in self._rates:
            group["lr"] = rate
        self._rates = [(group, group["lr"]) for group in optimizer.param_groups] if pace != 1 else []
        for group, rate in self._rates:
            group["lr"] = rate * pace

    def _add_shift(self, share: float) -> None:
        if self._correction.shift is not None and not self._exchange.owes_shift:
            self._weights.add(self._correction.shift, share)
