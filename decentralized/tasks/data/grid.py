"""A file's cells as text, whatever its format. Only the functions that read one import pandas."""

from decimal import Decimal
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from decentralized.errors import InputError
from decentralized.tasks.data.samples import require_room

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_COLUMNS = 100_000
TEXT = np.dtypes.StringDType()  # 16 bytes for a short cell, where a Python string takes 60


class Grid(NamedTuple):
    cells: np.ndarray
    lines: np.ndarray
    """Where each row starts in the file."""
    widths: np.ndarray
    """How many cells each row was written with, the empty ones included."""
    header: list[str] | None = None
    """If the format has a place for it. Then all rows are data."""
    decimal: str | None = None
    """The decimal mark to assume unless a cell shows another."""
    categorical: frozenset[str] = frozenset()
    """The columns that the file itself declares to hold categories."""
    quoted: frozenset[int] = frozenset()
    """Those of the first lines that start with a quote."""
    floats: frozenset[int] = frozenset()
    """The columns that the file stores as numbers, whose decimal mark is in no doubt."""

    @classmethod
    def of(cls, frame: "DataFrame", *, named: bool, absent: str = "") -> Self:
        """`absent` stands in where the frame has no value."""
        if levels := [name for name in frame.index.names if name and name not in frame.columns]:
            frame = frame.reset_index(levels)
        cells, floats = empty_cells(len(frame), frame.shape[1], "the table"), set()
        for at, (_, column) in enumerate(frame.items()):
            cells[:, at] = np.where(column.isna(), absent, column.astype(str).to_numpy(object))
            if any(isinstance(value, float | Decimal) for value in column.dropna()):
                floats.add(at)
        trim(cells)
        names = [str(name) for name in frame.columns] if named else None
        categorical = frozenset(str(name) for name, kind in frame.dtypes.items() if kind == "category")
        lines, widths = np.arange(1, len(cells) + 1), np.full(len(cells), frame.shape[1])
        return cls(cells, lines, widths, names, ".", categorical, floats=frozenset(floats))


def empty_cells(rows: int, columns: int, origin: object) -> np.ndarray:
    if columns > MAX_COLUMNS:
        raise InputError(f"{origin}: has more than the limit of {MAX_COLUMNS:,} columns")
    require_room(rows * columns * TEXT.itemsize, origin)
    return np.empty((rows, columns), TEXT)


def trim(cells: np.ndarray) -> None:
    """Remove the blanks around each cell, those that do not show included."""
    for part in np.array_split(cells, 1 + cells.size // 100_000):  # so that no copy of all is made
        part[:] = np.strings.strip(part, " \t\n\xa0\u200b\u202f\u3000\ufeff")
