"""The training loop as its peer knows it: what it trains, and what a checkpoint must hold of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from decentralized.algorithms.flat import under_adapters
from decentralized.algorithms.parts import Local
from decentralized.algorithms.randomness import random_state, set_random_state
from decentralized.algorithms.ties import is_plain
from decentralized.errors import NodeError
from decentralized.peer.optimizers import Optimizers
from decentralized.records.weights import save_model


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class Loop:
    """These are arguments of `join`."""

    model: nn.Module
    optimizer: Optimizers | None
    local_steps: int
    auto_sync: bool
    rounds: int | None
    local: Local
    stateful: Stateful | Mapping[str, Stateful]
    saver: Callable[[Path], object] | None

    shows_steps: ClassVar[bool] = True  # the peer sees each step as it is taken

    def steps_of_round(self, followed: int) -> int:
        """`followed` are those that the peer has seen. With no optimizer, a round is one step."""
        return followed if self.optimizer else 1

    def save(self, folder: Path) -> None:
        save_into(folder, self.saver or (lambda folder: save_model(self.model, folder)))

    def trained(self) -> dict[str, Any]:
        """Without the frozen weights."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if _lies_beside(parameter)}
        return {
            "model": {name: value for name, value in self.model.state_dict().items() if name not in frozen},
            "optimizer": self.optimizer.state_dict() if self.optimizer else None,
        }

    def frozen(self) -> dict[str, Tensor]:
        """A node may have taken another's. Only peft's base is left out, which the handshake checks."""
        base = under_adapters(self.model)
        named = self.model.named_parameters()
        return {name: p.detach() for name, p in named if _lies_beside(p) and name not in base}

    def load_model(self, tensors: Mapping[str, Any]) -> None:
        """A layer that the loop has yet to add or replace gets its weights from the gossip, later."""
        later = set[str]()
        for place, layer in self.model.named_modules(remove_duplicate=False):
            parameters, buffers = (
                {name: t for name, t in named(place, False, False) if _differs(tensors.get(name), t)}
                for named in (layer.named_parameters, layer.named_buffers)
            )
            if parameters or hasattr(layer, "running_mean"):
                later |= {*parameters, *buffers}
                continue
            for name, buffer in buffers.items():  # such as a memory that has grown
                buffer.data = buffer.new_empty(tensors[name].shape)
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            if name in tensors and _is_expanded(tensor):  # torch cannot copy into it
                tensor.data = tensor.data.contiguous()
        state = self.model.state_dict()  # it has the layers' versions, without which some load amiss
        state.clear()
        state.update({name: value for name, value in tensors.items() if name not in later})
        self.model.load_state_dict(state, strict=False)

    def load_trained(self, state: Mapping[str, Any]) -> None:
        self.load_model(state["model"])
        if self.optimizer:
            self.optimizer.load_state_dict(state["optimizer"])
            for name, parameter in self.model.named_parameters():
                if _differs(saved := state["model"].get(name), parameter):
                    self.optimizer.forget_resized(parameter, saved.shape)

    def state_dict(self) -> dict[str, Any]:
        return self.trained() | self.surroundings()

    def surroundings(self) -> dict[str, Any]:
        """What each process has of its own, also where several train one model."""
        own = self.stateful
        task = {k: v.state_dict() for k, v in own.items()} if isinstance(own, Mapping) else own.state_dict()
        return {"task": task, "random": random_state()}

    def load_surroundings(self, state: Mapping[str, Any]) -> None:
        if not isinstance(self.stateful, Mapping):
            self.stateful.load_state_dict(state["task"])
        elif odd := self.stateful.keys() ^ state["task"].keys():
            raise NodeError(f"join(stateful=...) and the checkpoint do not both have {min(odd)!r}")
        else:
            for name, each in self.stateful.items():
                each.load_state_dict(state["task"][name])
        set_random_state(state["random"])


def _lies_beside(parameter: Tensor) -> bool:
    """Frozen weights are saved once for all checkpoints, unless they are sparse or the like."""
    return not parameter.requires_grad and is_plain(parameter)


def _differs(saved: Tensor | None, own: Tensor) -> bool:
    """In shape. A lazy tensor takes any."""
    return saved is not None and not nn.parameter.is_lazy(own) and is_plain(own) and saved.shape != own.shape


def _is_expanded(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        nn.parameter.is_lazy(tensor) or tensor.is_nested or is_plain(tensor)
    )


def save_into(folder: Path, save: Callable[[Path], object]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        save(folder)
    except OSError as error:
        raise NodeError(f"cannot write the model into {folder}: {error.strerror or error}") from None
