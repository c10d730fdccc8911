"""The moments of a round at which a part may act."""

import copy
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.flat import Flat
from decentralized.errors import InputError

Note = Mapping[str, Any]
Mean = Callable[[str, float], float]
"""`mean(name, value)` is the mean of all nodes' values."""

_ARRAY, _BYTES = "as numpy.ndarray", "as bytes"  # `torch.load` refuses arrays and b"", so both are disguised


_lends: ContextVar[bool] = ContextVar("lends", default=False)


class Step:
    """One local step. The gradients are in `weights.tensors`, on the model's device."""

    def __init__(
        self,
        weights: Flat,
        optimizer: torch.optim.Optimizer,
        x: Tensor | Callable[[], Tensor],
        optimizers: Any = None,
    ) -> None:
        self.weights, self.optimizer, self._x = weights, optimizer, x
        self.optimizers = (
            optimizers or optimizer
        )  # all of the loop's, with the `state` and `state_dict` of one

    @property
    def x(self) -> Tensor:
        """Where the round's steps started. The default method works it out only if it is asked for."""
        return self._x if isinstance(self._x, Tensor) else self._x()

    def trained(self) -> set[Tensor]:
        """The parameters that this step moves. Any other's gradient is stale, or for another optimizer."""
        groups = self.optimizer.param_groups
        return {tensor for group in groups for tensor in group["params"] if tensor.grad is not None}

    def unscale(self) -> bool:
        """Give the gradients their true size. False if they have overflowed, and the step will do nothing.

        GradScaler leaves both to a fused optimizer, and tells it through two attributes.
        """
        if getattr(self.optimizer, "found_inf", False):
            return False
        if (scale := getattr(self.optimizer, "grad_scale", None)) is not None:
            for tensor in self.trained():
                assert tensor.grad is not None
                tensor.grad.div_(scale.to(tensor.device))
            self.optimizer.grad_scale = None  # type: ignore[attr-defined]
        return True


class Update(NamedTuple):
    """What a round's steps did: y = x + trained + shift. None of it may be changed in place."""

    round: int
    x: Tensor
    y: Tensor
    shift: Tensor | None  # the correction's, which follows from what was already shared

    def trained(self) -> Tensor:
        """The part that the node's data caused, in a new tensor."""
        change = self.y - self.x
        return change if self.shift is None else change.sub_(self.shift)

    def rebuilt(self, trained: Tensor) -> Tensor:
        """The y that another `trained` gives, in a new tensor."""
        y = trained + self.x
        return y if self.shift is None else y.add_(self.shift)


class _ChecksState(ABCMeta):
    """Tries `state` as soon as an object is built, rather than hours later at its first checkpoint."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        hooks = super().__call__(*args, **options)
        if isinstance(hooks.state, str):
            raise InputError(f"{cls.__name__}.state: should be a tuple of names, such as ({hooks.state!r},)")
        for name in hooks.state:
            if not hasattr(hooks, name):
                raise InputError(
                    f"{cls.__name__}.state names {name!r}, so __init__ must set it. None will do."
                )
            if not hasattr(value := getattr(hooks, name), "state_dict"):
                with lending():
                    saved(value, f"{cls.__name__}.{name}")
        return hooks


class Hooks(metaclass=_ChecksState):
    """They are listed in the order in which they are called. These do nothing.

    A subclass names in `state` the attributes that a checkpoint must hold: tensors, arrays, plain values,
    lists, tuples and dicts of these, or an object with a `state_dict` of its own.
    """

    state: ClassVar[tuple[str, ...]] = ()
    resident: ClassVar[tuple[str, ...]] = ()  # those of `state` that are loaded in place, on their device
    pace = 1.0  # the learning rate of each step is multiplied by this

    def meet(self, mean: Mean) -> None:
        """Once, after the handshake. All nodes must ask for the same means, in the same order."""

    def begin(self, round: int) -> None:
        """This round is next. A node that was late or has resumed skips some."""

    def before_step(self, step: Step) -> None:
        """With a closure, the step has no gradients yet."""

    def on_gradients(self, step: Step) -> None:
        """May change the gradients. With a closure, it runs after each call of that."""

    def after_step(self, step: Step) -> None:
        """May change the weights, and the optimizer's state."""

    def protect(self, update: Update) -> Tensor | None:
        """The y that the round goes on with, before anything else has read it. None undoes the steps."""
        return update.y

    def note(self, change: Tensor) -> Note:
        """A few plain values, to travel with the model. `change` is the protected y − x."""
        return {}

    def hear(self, notes: Mapping[int, Note]) -> None:
        """The notes of the neighbours that are about to be mixed in. They may hold anything."""

    def metrics(self) -> dict[str, float]:
        """Numbers for the log of the round that has just ended."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """A copy, which later rounds leave alone."""
        state = {}
        for name in self.state:
            value = getattr(self, name)
            value = value.state_dict() if hasattr(value, "state_dict") else value
            state[name] = saved(value, f"{type(self).__name__}.{name}")
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.state:
            if name in self.resident:
                getattr(self, name).copy_(state[name])
            elif hasattr(current := getattr(self, name), "load_state_dict"):
                current.load_state_dict(restored(state[name]))
            else:
                setattr(self, name, restored(state[name]))


@contextmanager
def lending() -> Iterator[None]:
    """For a state that is written at once, and then dropped: in the block, its tensors are not copied."""
    token = _lends.set(True)
    try:
        yield
    finally:
        _lends.reset(token)


def is_lending() -> bool:
    return _lends.get()


def kept(tensor: Tensor) -> Tensor:
    """For a state."""
    return tensor.detach() if is_lending() else tensor.detach().to("cpu", copy=True)


def saved(value: Any, where: str) -> Any:
    """A copy in main memory that both a checkpoint and `torch.load(weights_only=True)` give back as it is."""
    kind = type(value)  # a subclass, such as a defaultdict, would come back as its base
    if isinstance(value, Tensor):
        return kept(value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return {_ARRAY: torch.from_numpy(value.copy())}
    if kind is bytes and not value:
        return {_BYTES: None}
    if isinstance(value, np.generic):
        return saved(value.item(), where)
    if kind in (dict, OrderedDict):
        return {saved(key, where): saved(item, f"{where}[{key!r}]") for key, item in value.items()}
    if kind in (list, tuple, torch.Size):
        return kind(saved(item, f"{where}[{at}]") for at, item in enumerate(value))
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    raise InputError(
        f"{where}: a checkpoint cannot hold a value of type {kind.__name__}. `state` may hold tensors, "
        "numeric arrays, numbers, text, bytes and None, in plain lists, tuples and dicts."
    )


def restored(value: Any) -> Any:
    """A copy, so that a saved state can be loaded twice."""
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].numpy().copy()
        return b"" if _BYTES in value else {key: restored(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(restored, value))
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.copy(value)
