"""Following one rank's optimizer, and the loads between its steps."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from decentralized.algorithms.hooks import Hooks
from decentralized.errors import InputError
from decentralized.peer.callback import Callback
from decentralized.peer.loop import Loop
from decentralized.peer.settings import REGISTRIES, PeerSettings

_watched: WeakKeyDictionary[nn.Module, Callable[[nn.Module], None]] = WeakKeyDictionary()


class TeamSteps(Callback):
    """It is a callback of the first rank's peer, so that the count is in that peer's state."""

    state = ("taken",)

    def __init__(self, loop: Loop) -> None:
        self.taken = 0  # in this round
        self.slowing = 1.0  # the learning rate's factor
        self.are_news = False  # some steps are not known to the gossip yet
        self.loaded: list[Tensor] = []  # parameters, of which the same holds
        self._loop, self._undo = loop, list[Callable[[], object]]()
        self._rates: list[tuple[dict[str, Any], Any]] = []  # each group's own, during a step

    def follow(
        self, before: Callable[[], object], sync: Callable[[], object], load: Callable[[], bool]
    ) -> None:
        """`before` precedes each step. `load` precedes each load, and says whether it is the user's."""
        loop = self._loop

        def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            before()
            self._set_rates(optimizer, self.slowing)

        def after_step(optimizer: torch.optim.Optimizer, counts: bool) -> None:
            self._set_rates(optimizer, 1)
            self.taken, self.are_news = self.taken + counts, True
            if counts and loop.auto_sync and self.taken >= loop.local_steps:
                sync()

        def before_load(layer: nn.Module) -> None:
            if load():
                self.loaded += layer.parameters(recurse=False)

        if loop.optimizer:
            loop.optimizer.follow(before_step, after_step)
            self._undo.append(loop.optimizer.stop)
        for layer in loop.model.modules():
            _watched[layer] = before_load
            self._undo.append(layer.register_load_state_dict_pre_hook(_before_load).remove)

    def after_round(self, peer: Any) -> None:
        self.taken = 0

    def stop(self) -> None:
        for layer in self._loop.model.modules():
            _watched.pop(layer, None)
        while self._undo:
            self._undo.pop()()

    def _set_rates(self, optimizer: torch.optim.Optimizer, factor: float) -> None:
        """Between steps they are the optimizer's own, so a scheduler or a checkpoint sees no change."""
        for group, rate in self._rates:
            group["lr"] = rate
        self._rates = [(group, group["lr"]) for group in optimizer.param_groups] if factor != 1 else []
        for group, rate in self._rates:
            group["lr"] = rate * factor


def _before_load(layer: nn.Module, *_: Any) -> None:
    """A plain function, so that a copy of the model takes no peer along."""
    if watcher := _watched.get(layer):
        watcher(layer)


def refuse_acting_on_steps(settings: PeerSettings, callbacks: Sequence[Callback]) -> None:
    """The gossip has the weights only between rounds, and only at the first rank."""
    found = ["privacy.gate"] if settings.privacy and settings.privacy.gated else []
    found += ["privacy.unit = 'example'"] if settings.privacy and settings.privacy.per_example else []
    for registry in REGISTRIES:
        chosen = getattr(settings, registry.table)
        only_reads = chosen is settings.sharing and chosen.part.common
        if chosen.needs_steps(settings.symmetric) or (_acts(chosen.part) and not only_reads):
            found.append(f"{registry.table}: {registry.name(chosen.part)!r}")
    found += [f"the callback {type(each).__name__}" for each in callbacks if _acts(type(each))]
    if found:
        raise InputError(
            f"{found[0]} acts on each step, which it cannot with several ranks or a sharded model"
        )


def _acts(kind: type) -> bool:
    return any(
        getattr(kind, h) is not getattr(Hooks, h) for h in ("before_step", "on_gradients", "after_step")
    )
