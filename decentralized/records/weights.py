"""A model's weights as a safetensors file, and its adapters as a folder that peft loads."""

import errno
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from decentralized.algorithms.flat import under_adapters
from decentralized.atomic import replacing
from decentralized.records.store.tensors import canonical

FORMAT = 1  # of an adapter's task.json


def save_model(model: torch.nn.Module, folder: Path) -> None:
    """A model from the user's own loop."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper would prefix every name
    if hasattr(model, "peft_config") and hasattr(model, "save_pretrained"):
        save_adapters(model, folder)
    else:
        save_weights(model.state_dict(), folder / "model.safetensors")


def save_adapters(
    model: Any, folder: Path, description: Mapping[str, Any] | None = None, **options: Any
) -> None:
    """`adapter/`, which peft writes with `options`, and all but the frozen base as `model.safetensors`."""
    base = under_adapters(model)
    with replacing(folder / "adapter") as draft:
        try:
            model.save_pretrained(draft, **options)
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None
        if description:
            (draft / "task.json").write_text(json.dumps({"format": FORMAT, **description}, indent=2))
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in base}
    save_weights(state, folder / "model.safetensors", description)


def save_weights(state: Mapping[str, Any], path: Path, description: Mapping[str, Any] | None = None) -> None:
    """Tied tensors are written under each of their names, so that `load_state_dict` finds them all."""
    tensors = dict(
        part for name, t in state.items() if isinstance(t, torch.Tensor) for part in _parts(name, t)
    )
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(canonical(tensors, {"description": json.dumps(description)} if description else None))


def _parts(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """Safetensors knows no sparse tensor, and no complex128."""
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return [(f"{name}.indices", sparse.indices()), *_parts(f"{name}.values", sparse.values())]
    if tensor.dtype == torch.complex128:
        return [(f"{name}.real", tensor.real), (f"{name}.imag", tensor.imag)]
    return [(name, tensor.dequantize() if tensor.is_quantized else tensor)]
