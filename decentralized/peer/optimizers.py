"""All optimizers that train a model: those that `join` was given, and any that the loop makes later."""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import compress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from decentralized.errors import InputError
from decentralized.peer.strangers import Strangers

Before = Callable[[Optimizer, tuple[Any, ...], dict[str, Any]], Any]  # as torch's hook
After = Callable[[Optimizer, bool], None]  # and whether that was the last part of a step of the loop


class _Following(threading.local):
    """Each simulated node is a thread."""

    def __init__(self) -> None:
        self.all: WeakSet[Optimizers] = WeakSet()


_following = _Following()


class StandIn(torch.optim.Optimizer):
    """Its step does nothing. It lets a peer look at the weights, and read the real optimizer's `state`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__([{"params": list(model.parameters())}], {"lr": 1.0})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


class Optimizers:
    """They have the state and the parameter groups of one. What is `private` need not be the model's.

    With several, as in a GAN, a step of the loop is over when each has stepped, or one has twice.
    """

    def __init__(
        self, model: nn.Module, given: Sequence[Optimizer], private: Sequence[Tensor | nn.Module] = ()
    ) -> None:
        self.all = list(given)
        self._is_as_given = True
        self.is_open = True  # to optimizers that are made later
        self._model, self._aside = model, [each for each in private if isinstance(each, nn.Module)]
        self._known = {t for t in private if isinstance(t, Tensor)}  # and all that the model has ever had
        self._strangers: Strangers | None = None
        self._ignored: WeakSet[Optimizer] = WeakSet()
        self._handles: dict[Optimizer, list[Any]] = {}
        self._hooks: list[Callable[..., Any]] = []
        self._left_out: list[tuple[list[Any], dict[str, Any]]] = []  # of the last load: kinds and states
        self._owed = self._left_out
        self._depth = 0  # of calls of `step` within each other
        self._expected, self._stepped = set(given), set[Optimizer]()
        for optimizer in given:
            self.require_known(optimizer)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        """Of those that are in use."""
        return {
            tensor: entry
            for each in self.all
            if each in self._expected
            for tensor, entry in each.state.items()
        }

    def turns(self) -> list[list[bool]]:
        """Of each: whether the loop's last step used it, and whether this one has so far."""
        return [[each in self._expected, each in self._stepped] for each in self.all]

    def set_turns(self, turns: Sequence[Sequence[bool]]) -> None:
        """Those of another set of optimizers say nothing about these."""
        if len(turns) == len(self.all):
            self._expected, self._stepped = (
                set(compress(self.all, flags)) for flags in zip(*turns, strict=True)
            )

    def state_dict(self) -> dict[str, Any]:
        if len(self.all) == 1 and self._is_as_given:
            return self.all[0].state_dict()
        whole: dict[str, Any] = {"state": {}, "param_groups": [], "kinds": list(map(_kind, self.all))}
        for optimizer in self.all:
            own = _renumbered(
                optimizer.state_dict(), sum(len(group["params"]) for group in whole["param_groups"])
            )
            whole["state"] |= own["state"]
            whole["param_groups"] += own["param_groups"]
        return whole

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state of an optimizer that the loop has yet to make is left out."""
        self._left_out = []
        if "kinds" not in state:
            return self.all[0].load_state_dict(state)
        groups, waiting, first = state["param_groups"], list(self.all), 0
        for name, sizes in state["kinds"]:
            own, groups = groups[: len(sizes)], groups[len(sizes) :]
            if optimizer := next((each for each in waiting if _kind(each) == [name, sizes]), None):
                optimizer.load_state_dict(_renumbered(state | {"param_groups": own}, -first))
                waiting.remove(optimizer)
            else:
                self._left_out.append(([name, sizes], _renumbered(state | {"param_groups": own}, -first)))
            first += sum(map(len, sizes))

    def expect_the_rest(self) -> None:
        """After a resume, each state that was left out goes to the first new optimizer of its kind."""
        self._owed = self._left_out

    def forget_curvature(self) -> None:
        """L-BFGS would take the gossip's jump for a step of its own, and blow up."""
        for optimizer in self.all:
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.state.clear()

    def forget_resized(self, parameter: Tensor, shape: Sequence[int]) -> None:
        """A loaded state may be for a `shape` that the loop has yet to give the parameter."""
        for optimizer in self.all:
            if any(
                getattr(each, "shape", None) == shape for each in optimizer.state.get(parameter, {}).values()
            ):
                del optimizer.state[parameter]

    def require_known(self, optimizer: Optimizer) -> None:
        """Raises InputError if it trains what no other node would hear of."""
        self._known.update(self._model.parameters())
        aside = {tensor for module in self._aside for tensor in module.parameters()}
        for at, group in enumerate(optimizer.param_groups):
            for index, tensor in enumerate(group["params"]):
                if tensor.requires_grad and tensor not in self._known and tensor not in aside:
                    raise InputError(
                        f"{type(optimizer).__name__} trains a tensor of shape {list(tensor.shape)} that is "
                        f"not in the model: param_groups[{at}]['params'][{index}]. To share it, join with a "
                        "module that holds all, such as nn.ModuleList([model, other]). To keep it at home, "
                        "put the tensor or its module into join(..., private=[...]), or add it to a module "
                        "that is there."
                    )

    def follow(self, before: Before, after: After, *, minds_strangers: bool = True) -> None:
        """A step within another's, as of a subclass that calls `super().step()`, is part of that."""
        self._strangers = Strangers() if minds_strangers else None

        def enter(optimizer: Optimizer, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
            self._depth = self._depth + 1 if self._depth and _is_within_a_step() else 1  # one may have raised
            return before(optimizer, args, options) if self._depth == 1 else None

        def leave(optimizer: Optimizer, *_: Any) -> None:
            try:
                if self._depth == 1:
                    after(optimizer, self._completes(optimizer))
            finally:
                self._depth -= 1

        self._hooks = [_uncompiled(enter), _uncompiled(leave)]
        for optimizer in self.all:
            self._hook(optimizer)
        _watch_for_optimizers()
        _following.all.add(self)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """An optimizer that is first used in the block is not the loop's."""
        was_open, self.is_open = self.is_open, False
        try:
            yield
        finally:
            self.is_open = was_open

    def stop(self) -> None:
        _following.all.discard(self)
        for optimizer in list(self._handles):
            self._unhook(optimizer)

    def consider(self, optimizer: Optimizer) -> None:
        """It is about to step. A fresh one takes the place of those whose parameters it has."""
        if optimizer in self._handles or optimizer in self._ignored or not self.is_open:
            return
        if self._depth and _is_within_a_step():
            return
        own = set(parameters_of(optimizer))
        if isinstance(optimizer, StandIn) or own.isdisjoint(self._model.parameters()):
            return self._check_stranger(optimizer)
        old = [other for other in self.all if own.issuperset(parameters_of(other))]
        alike = [other for other in old if type(other) is type(optimizer)]
        self.all.insert(self.all.index(alike[0]) if alike else len(self.all), optimizer)
        for other in alike:  # one of another class may only be pausing
            self._unhook(other)
            self.all.remove(other)
        self._expected = self._expected - set(old) | {optimizer}
        self._is_as_given = False
        for at in [at for at, (kind, _) in enumerate(self._owed) if kind == _kind(optimizer)][:1]:
            groups = optimizer.param_groups  # a wrapper may share them, and the loop has set their rates
            optimizer.load_state_dict(self._owed.pop(at)[1])
            optimizer.param_groups = groups
        self._hook(optimizer)

    def _check_stranger(self, optimizer: Optimizer) -> None:
        is_followed = any(optimizer in each._handles for each in _following.all)  # by another model's peer
        first = next((tensor for tensor in parameters_of(optimizer) if tensor.requires_grad), None)
        if not self._strangers or is_followed or isinstance(optimizer, StandIn):
            self._ignored.add(optimizer)
        elif first is not None and self._strangers.lasts(first):
            self.require_known(optimizer)
            self._ignored.add(optimizer)

    def _completes(self, optimizer: Optimizer) -> bool:
        if self._strangers:
            self._strangers.turn += 1
        is_repeat = optimizer in self._stepped
        self._stepped.add(optimizer)
        if completes := is_repeat or self._stepped >= self._expected:
            self._expected, self._stepped = self._stepped, set()
        return completes

    def _hook(self, optimizer: Optimizer) -> None:
        enter, leave = self._hooks
        self._handles[optimizer] = [
            optimizer.register_step_pre_hook(enter),
            optimizer.register_step_post_hook(leave),
        ]

    def _unhook(self, optimizer: Optimizer) -> None:
        for handle in self._handles.pop(optimizer):
            handle.remove()


def unwrapped(optimizer: Any) -> Any:
    """The wrappers of Accelerate and Lightning run no hooks of their own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        hooks = getattr(optimizer, "_optimizer_step_pre_hooks", None)
        if hooks is not None and hooks is not inner._optimizer_step_pre_hooks:
            break
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (tensor for group in optimizer.param_groups for tensor in group["params"])


def _kind(optimizer: Optimizer) -> list[Any]:
    """Its class, and the sizes of its parameters by group."""
    return [
        type(optimizer).__name__,
        [[p.numel() for p in group["params"]] for group in optimizer.param_groups],
    ]


def _renumbered(state: Mapping[str, Any], by: int) -> dict[str, Any]:
    groups, entries = state["param_groups"], state["state"]
    return {
        "state": {at + by: entries[at] for group in groups for at in group["params"] if at in entries},
        "param_groups": [group | {"params": [at + by for at in group["params"]]} for group in groups],
    }


def _is_within_a_step() -> bool:
    """Whether torch's wrapper of `step` is on the stack twice."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return (
        sum("wrapper" in code.co_name and code.co_filename == inspect.getfile(Optimizer) for code in codes)
        > 1
    )


def _consider(optimizer: Optimizer, *_: Any) -> None:
    for optimizers in _following.all:
        optimizers.consider(optimizer)


@cache
def _watch_for_optimizers() -> None:
    register_optimizer_step_pre_hook(_uncompiled(_consider))


def _uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Hidden from torch.compile, at no cost to a step that is not compiled."""
    hidden = torch.compiler.disable(hook)
    return lambda *args: (hidden if torch.compiler.is_compiling() else hook)(*args)
