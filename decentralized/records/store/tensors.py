"""Between torch's tensors and a model's canonical bytes."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from decentralized.algorithms.flat import raw_pieces
from decentralized.errors import InputError
from decentralized.records.store.layout import TensorHeader, header, in_order

_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.complex64: "C64", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}
_TORCH = {name: dtype for dtype, name in _DTYPES.items()}


def entries_of(state: Mapping[str, Tensor]) -> list[TensorHeader]:
    for name, tensor in state.items():
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.is_meta:
            raise InputError(
                f"{name} is a {tensor.layout} tensor of {tensor.dtype}, which safetensors cannot hold"
            )
    return in_order(TensorHeader(name, _DTYPES[t.dtype], tuple(t.shape)) for name, t in state.items())


def canonical(
    state: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    """A safetensors file, a bucket at a time. One of the store has no `metadata`."""
    entries = entries_of(state)
    yield header(entries, metadata)
    yield from raw_pieces(state[entry.name] for entry in entries)


def tensors_of(content: bytearray, entries: Sequence[TensorHeader]) -> dict[str, Tensor] | None:
    """Views of canonical bytes, or None if they hold other tensors than `entries`."""
    head = header(entries)
    if not content.startswith(head) or len(content) != len(head) + sum(entry.size for entry in entries):
        return None
    values, start, state = torch.frombuffer(content, dtype=torch.uint8), len(head), {}
    for entry in in_order(entries):
        state[entry.name] = values[start : start + entry.size].view(_TORCH[entry.dtype]).view(entry.shape)
        start += entry.size
    return state
