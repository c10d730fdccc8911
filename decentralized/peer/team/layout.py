"""Finding out from a model which processes train it together."""

import sys
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from decentralized.errors import InputError


@dataclass(frozen=True)
class Layout:
    model: nn.Module  # without DDP's wrapper
    ranks: tuple[int, ...] = ()  # in torch's world; none for a model that is this process's alone
    is_sharded: bool = False
    wrapper: nn.Module | None = None  # whose forward pass needs all ranks

    @classmethod
    def of(cls, model: nn.Module, group: Any) -> Self:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise InputError(f"join: group should be a process group of this rank's, not {group!r:.60}")
        if any(type(layer).__name__ == "FullyShardedDataParallel" for layer in model.modules()):
            raise InputError("join: FullyShardedDataParallel hides the parameters. Use FSDP2's fully_shard.")
        wrapper = None
        if isinstance(inner := _uncompiled(model), DistributedDataParallel):
            wrapper, model, group = inner, _uncompiled(inner.module), group or inner.process_group
        reshard(model)
        meshes = {parameter.device_mesh for parameter in model.parameters() if is_sharded(parameter)}  # type: ignore[attr-defined]
        ranks = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
        if group is not None:
            if not ranks <= (named := set(dist.get_process_group_ranks(group))):
                raise InputError("join: the model is sharded over other ranks too. Pass all as `group`.")
            ranks = named
        model = _uncompiled(model) if meshes or len(ranks) > 1 else model
        return cls(model, tuple(sorted(ranks)), bool(meshes), wrapper or (model if meshes else None))

    @property
    def is_team(self) -> bool:
        """Whether a plain peer cannot have the model."""
        return self.is_sharded or len(self.ranks) > 1


def is_sharded(value: Any) -> bool:
    """It imports nothing, since no DTensor exists unless the script has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP2 has whole copies in the parameters' places."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for layer in model.modules():
            if isinstance(layer, fsdp.FSDPModule):
                layer.reshard()


def _uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)
