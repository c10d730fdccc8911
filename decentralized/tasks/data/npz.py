"""NumPy's NPZ archives. Arrays of Python objects are refused, since reading them runs code."""

import logging
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from decentralized.errors import InputError
from decentralized.tasks.data.samples import Dataset, Samples, require_room

_INPUTS = "x|images?|data|features|inputs|arr0"
_LABELS = "y|labels?|targets?|arr1"
_SPLITS = {"train": "(train|training)?", "test": "(test|testing)", "val": "(val|valid|validation|dev)"}
_DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def read_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            return from_named_arrays(members, lambda name: _read(archive, members[name], path), path)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path}: not an NPZ file, or a damaged one ({error})") from None


def from_named_arrays(names: Iterable[str], get: Callable[[str], np.ndarray], origin: object) -> Dataset:
    """Pick out x and y for training, testing and validation, under any of their usual names.

    With no test samples, those for validation take their place.
    """
    used: set[str | None] = set()
    plain = {name: re.sub(r"[-_ ]", "", name.lower()) for name in names}

    def find(role: str, split: str) -> str | None:
        found = [name for name in plain if re.fullmatch(f"({role}){split}|{split}({role})", plain[name])]
        if len(found) > 1:
            raise InputError(f"{origin}: {found[0]!r} and {found[1]!r} could be the same thing; keep one")
        return found[0] if found else None

    def samples(split: str) -> Samples | None:
        x, y = find(_INPUTS, _SPLITS[split]), find(_LABELS, _SPLITS[split])
        used.update([x, y])
        if split != "train" and bool(x) != bool(y):
            raise InputError(
                f"{origin}: has {x or y!r} but no {'y' if x else 'x'}_{split}. Add one, or remove it."
            )
        return Samples.of(_channels_first(get(x)), get(y), origin) if x and y else None

    train = samples("train")
    if train is None:
        raise InputError(
            f"{origin}: needs arrays named x and y, or x_train, y_train, x_test and y_test. "
            f"It has: {', '.join(plain) or 'none':.200}"
        )
    test, validation = samples("test"), samples("val")
    if unread := [name for name in plain if name not in used]:
        logging.getLogger(__name__).warning(f"{origin}: these arrays are not read: {', '.join(unread):.200}")
    return (
        Dataset(train, validation) if test is None else Dataset(replace(train, validation=validation), test)
    )


def _read(archive: zipfile.ZipFile, member: str, path: Path) -> np.ndarray:
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise InputError(
                f"{path}: {member} holds Python objects. Save it as numbers, or with astype(str)."
            )
        require_room(math.prod(size or 1 for size in shape) * max(dtype.itemsize, 1), path)
        if (declared := math.prod(shape) * dtype.itemsize) > (held := _size(file, declared)):
            raise InputError(
                f"{path}: {member} declares {declared:,} bytes and holds {held:,}, so it is damaged"
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _size(file: IO[bytes], most: int) -> int:
    """Counted, since the archive's own sizes may be wrong too."""
    size = 0
    while size < most and (piece := file.read(1 << 20)):
        size += len(piece)
    return size


def _channels_first(x: np.ndarray) -> np.ndarray:
    """Images of bytes, laid out as torch wants them. Other arrays could be anything, and stay as they are."""
    if x.dtype == np.uint8 and x.ndim == 3:
        return x[:, None]
    if x.dtype == np.uint8 and x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        return x.transpose(0, 3, 1, 2)
    return x
