"""The layers through which one example reaches the others' gradients, or the weights, unclipped."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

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
