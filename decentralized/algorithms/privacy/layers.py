"""The layers through which one example reaches the others' gradients, or the weights, unclipped."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils.parametrizations import _SpectralNorm

from decentralized.errors import InputError

Named = tuple[str, nn.Module]
_SUSPECTS = _BatchNorm | _InstanceNorm | nn.Embedding | nn.EmbeddingBag


def suspects(model: nn.Module) -> list[Named]:
    """Whether these leak can depend on their mode, which a loop may change at any time."""
    named = model.named_modules()
    return [(name, layer) for name, layer in named if isinstance(layer, _SUSPECTS) or _leak(layer)]


def refuse_leaks(layers: Iterable[Named]) -> None:
    for name, layer in layers:
        if leak := _leak(layer):
            raise InputError(
                f"privacy.unit = 'example' cannot protect the layer {name} ({type(layer).__name__}): {leak}"
            )


class FixedBuffers:
    """A layer of the user's own may keep statistics too. That shows only when its buffers change."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [
            (name, layer, first)
            for name, layer in model.named_modules()
            if (first := {key: buffer.to("cpu", copy=True) for key, buffer in _statistics(layer).items()})
        ]

    def refuse_changes(self) -> None:
        for name, layer, first in self._layers:
            for key, was in first.items():
                now = layer.get_buffer(key).to(was)
                if now.shape != was.shape or not torch.allclose(now, was, 0, 0, equal_nan=True):
                    raise InputError(
                        f"privacy.unit = 'example' cannot protect the layer {name} ({type(layer).__name__}): "
                        f"its buffer {key} changes in training, so it may keep exact statistics of the data. "
                        "Keep it fixed."
                    )


def _statistics(layer: nn.Module) -> dict[str, Tensor]:
    """Not counters, caches that are never saved, or what follows from the weights alone."""
    if isinstance(layer, _SpectralNorm) or hasattr(layer, "weight_orig"):
        return {}
    return {
        key: buffer
        for key, buffer in layer.named_buffers(recurse=False)
        if buffer.is_floating_point()
        and buffer.layout == torch.strided
        and key not in layer._non_persistent_buffers_set
    }


def _leak(layer: nn.Module) -> str | None:
    match layer:
        case _BatchNorm() if layer.training or not layer.track_running_stats:
            return (
                "it mixes the examples of a batch. Use GroupNorm or LayerNorm, as the model 'lenet' does, "
                "or freeze the layer and keep it in eval mode."
            )
        case _InstanceNorm() if layer.training and layer.track_running_stats:
            return "it keeps exact statistics of the data. Set track_running_stats=False."
        case nn.Embedding() | nn.EmbeddingBag() if layer.max_norm is not None or layer.scale_grad_by_freq:
            return "max_norm and scale_grad_by_freq show which rows a batch has looked up. Drop them."
        case _ if hasattr(layer, "calculate_qparams"):  # an observer, of torch or of torchao
            return "it keeps the exact range of the data. Quantize the model after training."
    return None
