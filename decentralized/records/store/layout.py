"""The canonical bytes of a model: a safetensors file with one order of tensors and no metadata."""

import json
import math
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from decentralized.errors import InputError

# Bytes per element, in the order in which tensors are written. The safetensors library uses it too.
WIDTHS = {
    **{"U64": 8, "I64": 8, "F64": 8, "C64": 8, "F32": 4, "U32": 4, "I32": 4},
    **{"BF16": 2, "F16": 2, "U16": 2, "I16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "I8": 1, "U8": 1, "BOOL": 1},
}
_RANKS = {dtype: rank for rank, dtype in enumerate(WIDTHS)}


class TensorHeader(NamedTuple):
    """One entry of the header."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return WIDTHS[self.dtype] * math.prod(self.shape)


def in_order(entries: Iterable[TensorHeader]) -> list[TensorHeader]:
    return sorted(entries, key=lambda entry: (_RANKS[entry.dtype], entry.name))


def header(entries: Iterable[TensorHeader], metadata: dict[str, str] | None = None) -> bytes:
    """All that comes before the values."""
    table: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for entry in in_order(entries):
        table[entry.name] = {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "data_offsets": [end, end := end + entry.size],
        }
    text = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_entries(path: Path) -> list[TensorHeader]:
    """The tensors of any safetensors file, in the order in which their values lie in it."""
    if not path.is_file():
        raise InputError(f"{path}: not a file")
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = [TensorHeader(name, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()]
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: not a whole safetensors file ({error})") from None
    for name, dtype, _ in entries:
        if dtype not in WIDTHS:
            raise InputError(f"{path}: {name} has the dtype {dtype}, which is not supported")
    return entries


def values_start(path: Path) -> int:
    with path.open("rb") as file:
        return 8 + int.from_bytes(file.read(8), "little")


def difference(ours: Iterable[TensorHeader], theirs: Iterable[TensorHeader]) -> str:
    """The first tensor in which two models differ, or nothing."""
    for pair in zip_longest(sorted(ours), sorted(theirs)):
        if pair[0] != pair[1]:
            return " against ".join(f"{e.name} {e.dtype} {list(e.shape)}" if e else "no tensor" for e in pair)
    return ""
