"""Bringing a checkpoint back into a loop, and refusing one that the loop does not go with."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from decentralized.algorithms.randomness import random_state
from decentralized.algorithms.ties import is_plain
from decentralized.peer.loop import Loop
from decentralized.protocol import agreements
from decentralized.records.earlier import ResumeError
from decentralized.records.folder import NodeFolder
from decentralized.records.gathered import read_gathered


class LaterLayers:
    """Those that the loop makes after `join`. If it runs again from its top, they get their weights back."""

    def __init__(self, model: nn.Module) -> None:
        self.saved: dict[str, Tensor] = {}  # until the loop has made them again
        self._model, self._first = model, dict(model.named_modules(remove_duplicate=False))
        self._parameters = {p: p.shape for p in model.parameters()}

    def hand_over(self) -> None:
        for name, tensor in self._made().items() if self.saved else ():
            if name in self.saved and self.saved[name].shape == tensor.shape:
                tensor.data.copy_(self.saved.pop(name))

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self._made().items()} | self.saved

    def _is_first(self, parameter: nn.Parameter) -> bool:
        return parameter in self._parameters and parameter.shape == self._parameters[parameter]

    def _made(self) -> dict[str, Tensor]:
        made = {name: p for name, p in self._model.named_parameters() if not self._is_first(p)}
        for place, layer in self._model.named_modules():
            if layer is not self._first.get(place):
                made |= dict(layer.named_buffers(place, recurse=False))
        return {name: t for name, t in made.items() if not nn.parameter.is_lazy(t) and is_plain(t)}


def restore(loop: Loop, saved: Mapping[str, Any], *, from_the_top: bool) -> bool:
    """Returns whether the optimizer has its state back.

    A loop that runs again `from_the_top` keeps its learning rates, because its scheduler starts anew. Unless
    it counts in rounds, it also draws the same random numbers, so that it splits its data as before.
    """
    is_whole = saved["optimizer"] is not None or loop.optimizer is None
    if is_whole:
        try:
            if from_the_top:
                _keep_rates(loop.trained()["optimizer"], saved["optimizer"])
            loop.load_trained(saved)
            if loop.optimizer:
                loop.optimizer.expect_the_rest()
        except Exception as error:  # it may have gained groups while it ran, or not be made for loading
            if not from_the_top:
                raise ResumeError(
                    f"the checkpoint does not fit the optimizer: {error}. If the loop adds parameter groups "
                    "later, give the optimizer all of them before join, with those layers frozen."
                ) from error
            is_whole = False
    if not is_whole:
        replace(loop, optimizer=None).load_trained(saved)
    if "task" in saved:
        draws_again = from_the_top and not loop.rounds
        loop.load_surroundings({**saved, "random": random_state()} if draws_again else saved)
    return is_whole


def require_same_answers(folder: NodeFolder, settled: Mapping[str, bytes]) -> None:
    """The saved model was built on the earlier answers of `all_gather`, such as the classes."""
    for name, answer in read_gathered(folder).items():
        before, now = agreements.read(answer), agreements.read(settled.get(name, answer))
        for node in sorted(before.keys() | now.keys()):
            if (was := repr(before.get(node))) != (given := repr(now.get(node))):
                raise ResumeError(
                    f"all_gather({name!r}): node {node} gave {was:.200} when the saved model was built, and "
                    f"now gives {given:.200}. Bring the earlier data back, or start anew in another folder. "
                    "If the model does not depend on it, remove each node's gathered.json."
                )


def _keep_rates(fresh: Any, saved: Any) -> None:
    for own, group in zip(_groups(fresh), _groups(saved), strict=True):
        group.update({key: own[key] for key in ("lr", "initial_lr") if key in own})


def _groups(state: Any) -> list[dict[str, Any]]:
    """The parameter groups in the state of any number of optimizers."""
    if isinstance(state, Mapping):
        return list(state["param_groups"]) if "param_groups" in state else _groups(list(state.values()))
    return [group for each in state for group in _groups(each)] if isinstance(state, list | tuple) else []
