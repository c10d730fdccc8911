"""Samples as a reader hands them over."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from decentralized.errors import InputError

MAX_BYTES = 8 << 30
"""The most that one decoded array may take."""
MAX_CLASSES = 10_000

Unfit = Literal["id", "row number", "text"]
"""Why a column is no input: its name says that it is an id, its values count rows, or most are unique."""


@dataclass(frozen=True, eq=False)
class Samples:
    """Some `rows` of the arrays `x` and `y`. Subsets share the arrays, and so do forked nodes."""

    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray
    origin: str
    columns: tuple[str, ...] = ()
    users: np.ndarray | None = None
    validation: "Samples | None" = None
    """Those that the data set itself keeps apart from these and from its test samples."""
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """In these columns of a table, `x` holds a position among them. In any column, NaN is a missing value."""
    unfit: Mapping[str, Unfit] = field(default_factory=dict)
    label: str | None = None
    """The name of a table's column that `y` is from."""

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, origin: object, **details: Any) -> Self:
        """All rows of `x` and `y`, checked: one NaN would spread from its node to every other."""
        if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
            raise InputError(f"{origin}: inputs of shape {x.shape} do not match labels of shape {y.shape}")
        if x.dtype.kind not in "buif" or 0 in x.shape[1:]:
            raise InputError(f"{origin}: the inputs should be numbers, not {x.dtype} of shape {x.shape}")
        if y.dtype.kind not in "buifUS":
            raise InputError(f"{origin}: the labels should be numbers or text, not {y.dtype}")
        for what, array in (("input", x), ("label", y)):
            if array.dtype.kind == "f" and array.size:
                _require_finite(array, f"{origin}: the {what}")
        # One layout, or every batch that is taken from the array would copy all of it.
        x = np.ascontiguousarray(x[:, None] if x.ndim == 1 else x, x.dtype.newbyteorder("="))
        y = y[:, 0] if y.shape[1:] == (1,) else y
        return cls(x, y, np.arange(len(x)), str(origin), **details)

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, positions: np.ndarray) -> Self:
        return replace(self, rows=self.rows[positions])

    def fingerprint(self) -> str:
        """Of the inputs and labels of its rows, in their order."""
        hasher, step = hashlib.sha256(), max(1, 2**20 // max(1, self.x[:1].size))
        for array in (self.x, self.y):
            for start in range(0, len(self), step):
                piece = array.take(self.rows[start : start + step], axis=0)
                is_text = piece.dtype.kind in "OUS"
                hasher.update(json.dumps(list(map(str, piece.flat))).encode() if is_text else piece.tobytes())
        if self.categories:
            hasher.update(json.dumps(self.categories).encode())
        return hasher.hexdigest()[:16]

    def split(self, count: int) -> tuple[Self, Self]:
        """The rest, and `count` random samples. They are the same in every run, so that scores compare."""
        order = np.random.default_rng(0).permutation(len(self))
        return self.subset(np.sort(order[count:])), self.subset(np.sort(order[:count]))


class Dataset(NamedTuple):
    train: Samples
    test: Samples | None = None


def label_names(samples: Samples) -> tuple[list[str], np.ndarray]:
    """The distinct labels as text, with 3.0 as "3", and each sample's position among them."""
    if samples.y.ndim > 1:
        raise InputError(f"{samples.origin}: a class is one label, not an array of {samples.y.shape[1:]}")
    values, positions = np.unique(samples.y, return_inverse=True)
    if values.dtype.kind == "f" and (fractional := values[values % 1 != 0]).size:
        raise InputError(
            f"{samples.origin}: the label {fractional[0]:g} is not a class. "
            'Name the right column in data.label, or set train.loss = "mse" to predict a quantity.'
        )
    if len(values) > MAX_CLASSES:
        raise InputError(f"{samples.origin}: has {len(values):,} classes; the limit is {MAX_CLASSES:,}")
    if values.dtype.kind == "S":
        try:
            values = np.char.decode(values, "utf-8")
        except UnicodeDecodeError as error:
            raise InputError(f"{samples.origin}: the label {error.object!r:.40} is not UTF-8") from None
    return [value if isinstance(value, str) else str(int(value)) for value in values.tolist()], positions


def require_room(size: int, origin: object) -> None:
    """Refuse an array of `size` bytes before it is allocated, if it is past the limit."""
    if size > MAX_BYTES:
        raise InputError(f"{origin}: decodes to {size / 2**30:,.1f} GiB; the limit is {MAX_BYTES >> 30} GiB")


def _require_finite(array: np.ndarray, subject: str) -> None:
    within = tuple(range(1, array.ndim))
    largest = np.maximum(array.max(within), -array.min(within))
    bad = np.flatnonzero(~(largest <= np.finfo(np.float32).max))
    if bad.size:
        raise InputError(f"{subject} of sample {bad[0]} (counting from 0) is NaN, infinite or too large")
