"""Moving weights between the ranks' model and the whole one on which the first rank gossips."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from decentralized.algorithms.ties import is_plain
from decentralized.errors import NodeError
from decentralized.peer.optimizers import Optimizers
from decentralized.peer.team.crew import Crew
from decentralized.peer.team.layout import is_sharded, reshard

_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")  # of Adam, RMSprop and Adagrad


class Copies:
    """Each rank has the whole model, and the first gossips on its own copy.

    Frozen parameters move only if `frozen` says so. All ranks call the same methods, in the same order.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizers | None) -> None:
        self.whole = self._model = model
        self._optimizer = optimizer
        self._trained: set[str] = set()  # at any time, so that the gossip goes on moving them

    def pull(self, frozen: bool) -> None:
        """Bring `whole` up to date."""

    def push(self, crew: Crew, frozen: bool) -> None:
        """Give all ranks the bits of `whole`."""
        for _, tensor in self._tensors(frozen):
            shared = crew.share(tensor)
            if crew.rank:
                tensor.data.copy_(shared)

    def moments(self) -> Any:
        """The optimizer's state, by the parameters of `whole`."""
        return self._optimizer.state if self._optimizer else {}

    def note_loads(self, parameters: Collection[Tensor]) -> None:
        """Let the gossip know that `load_state_dict` has set these."""

    def _tensors(self, frozen: bool) -> Iterator[tuple[str, Tensor]]:
        """Tied ones once. They are looked up anew, because a module may replace a buffer."""
        seen = set()
        for name, tensor in self._state().items():
            self._trained |= {name} if tensor.requires_grad else set()
            is_frozen = isinstance(tensor, nn.Parameter) and name not in self._trained
            if id(tensor) not in seen and (frozen or not is_frozen):
                seen.add(id(tensor))
                yield name, tensor

    def _state(self) -> dict[str, Tensor]:
        state = self._model.state_dict(keep_vars=True)
        return {
            name.replace("_orig_mod.", ""): t
            for name, t in state.items()
            if isinstance(t, Tensor) and is_plain(t)
        }


class Shards(Copies):
    """Each rank has a part of the model. The first gossips on a shadow in main memory, which has no code."""

    def __init__(self, model: nn.Module, optimizer: Optimizers | None, is_first: bool) -> None:
        super().__init__(model, optimizer)
        self.whole, self._shadows = nn.Module(), dict[str, Tensor]()
        self._shapes = {name: tensor.shape for name, tensor in self._state().items()}
        made: dict[int, Tensor] = {}
        for name, tensor in self._state().items() if is_first else ():
            if id(tensor) not in made:
                made[id(tensor)] = _blank(tensor)
            self._shadows[name] = made[id(tensor)]
            _plant(self.whole, name.split("."), self._shadows[name])
        if hasattr(model, "peft_config"):  # by which the frozen base is known, and stays home
            self.whole.peft_config = model.peft_config

    def pull(self, frozen: bool) -> None:
        for name, tensor in self._state().items():
            if self._shapes.get(name) != tensor.shape:
                raise NodeError(
                    f"{name} is new or has changed its shape. A sharded model needs all layers at join."
                )
            if name in self._shadows and isinstance(tensor, nn.Parameter):
                self._shadows[name].requires_grad_(tensor.requires_grad)
        for name, tensor in self._tensors(frozen):
            full = gathered(tensor)
            if self._shadows:
                self._shadows[name].data.copy_(full)

    def push(self, crew: Crew, frozen: bool) -> None:
        for name, tensor in self._tensors(frozen):
            full = crew.share(self._shadows.get(name, tensor))
            if is_sharded(tensor):
                tensor.data.to_local().copy_(sharded_like(tensor, full).to_local())  # type: ignore[attr-defined]
            else:
                tensor.data.copy_(full)

    def moments(self) -> Any:
        """The gossip reads only the mean root of each row, so no more than that is gathered."""
        found, states = {}, super().moments()
        for name, tensor in self._tensors(frozen=False):
            for key, v in states.get(tensor, {}).items():
                if key in _SECOND_MOMENTS and tensor.dim() > 1 and v.shape == tensor.shape:
                    sums = v.float().sqrt().sum(list(range(1, v.dim())), keepdim=True)
                    rows = gathered(sums).cpu() / v.shape[1:].numel()
                    if self._shadows:
                        found[self._shadows[name]] = {key: rows.square().expand(v.shape)}
        return found

    def note_loads(self, parameters: Collection[Tensor]) -> None:
        loaded = set(map(id, parameters))
        for layer in {name.rpartition(".")[0] for name, t in self._tensors(True) if id(t) in loaded}:
            self.whole.get_submodule(layer).load_state_dict({}, strict=False)

    def _state(self) -> dict[str, Tensor]:
        reshard(self._model)
        return super()._state()


def gathered(value: Any) -> Any:
    return value.detach().full_tensor() if is_sharded(value) else value


def sharded_like(model: Any, full: Tensor) -> Any:
    """This rank's part of a tensor that all have. A dimension unlike that of `model` stays whole."""
    from torch.distributed.tensor import Replicate, distribute_tensor  # it takes a second to import

    placements = [
        Replicate()
        if hasattr(p, "dim") and full.shape[p.dim : p.dim + 1] != model.shape[p.dim : p.dim + 1]
        else p
        for p in model.placements
    ]
    return distribute_tensor(full, model.device_mesh, placements, src_data_rank=None)


def _blank(tensor: Tensor) -> Tensor:
    blank = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _plant(layer: nn.Module, path: list[str], tensor: Tensor) -> None:
    """Past `register_parameter`, which refuses such names as a plain module has methods of."""
    for name in path[:-1]:
        layer = layer._modules.setdefault(name, nn.Module()) or layer
    kept: Any = layer._parameters if isinstance(tensor, nn.Parameter) else layer._buffers
    kept[path[-1]] = tensor
