"""What has touched a model between two steps of its optimizer, as far as torch's hooks can tell."""

import threading
from functools import cache
from typing import Any, Literal
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook


class _Watchers(threading.local):
    """Each simulated node is a thread."""

    def __init__(self) -> None:
        self.all: WeakSet[Edits] = WeakSet()


_watchers = _Watchers()


def _note(actor: Optimizer | nn.Module, *_: Any) -> None:
    """A plain function, so that a copy of the model takes no peer along."""
    for edits in _watchers.all:
        edits.note(actor)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_note)


class Edits:
    def __init__(self, model: nn.Module, shared: list[Tensor], own: list[Optimizer]) -> None:
        self._shared, self._own = set(map(id, shared)), own
        layers = [layer for layer in model.modules() if self._holds(layer.parameters(recurse=False))]
        self._handles = [layer.register_load_state_dict_post_hook(_note) for layer in layers]
        self.edit: Literal["loaded", "trained"] | None = None
        _watch_optimizers()
        _watchers.all.add(self)

    def note(self, actor: Optimizer | nn.Module) -> None:
        if isinstance(actor, nn.Module):
            self.edit = "loaded" if self._holds(actor.parameters(recurse=False)) else self.edit
        elif actor not in self._own and any(self._holds(group["params"]) for group in actor.param_groups):
            self.edit = self.edit or "trained"

    def take(self) -> str | None:
        """Whether `load_state_dict`, or else another optimizer, has reached shared weights lately."""
        edit, self.edit = self.edit, None
        return edit

    def stop(self) -> None:
        _watchers.all.discard(self)
        for handle in self._handles:
            handle.remove()

    def _holds(self, tensors: Any) -> bool:
        return not self._shared.isdisjoint(map(id, tensors))
