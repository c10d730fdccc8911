"""Finding the table among a file's cells: below any title, above any notes, and with or without a header."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from decentralized.errors import InputError
from decentralized.tasks.data.delimited import MARK, unmarked
from decentralized.tasks.data.formats import read_grid
from decentralized.tasks.data.grid import Grid
from decentralized.tasks.data.numbers import ERROR, MISSING, is_number, readings
from decentralized.tasks.data.spelling import fold
from decentralized.textfile import line_error

_HEAD = 200  # the rows that show what a row of data looks like
_TELLING = 100  # and the columns
_PROSE = re.compile(r"[^\W\d]{2}\W*\s")


class SheetRow(NamedTuple):
    line: int
    cells: list[str]


class Sheet:
    """`header` says whether there is one; if it is None, a row is known as one by its text or by `names`.

    The table is in `cells`, and the number of each row's line in `lines`.
    """

    def __init__(
        self, path: Path, header: bool | None, names: Collection[str], grid: Grid | None = None
    ) -> None:
        self.path, self.grid = path, (grid := grid or read_grid(path))
        filled = grid.cells != ""
        rows = np.flatnonzero(filled.any(axis=1))
        if grid.header is not None:
            self.header, width, rows = grid.header, len(grid.header), np.arange(len(filled))
        elif not rows.size:
            raise InputError(f"{path}: is empty")
        else:
            head = _Head(self, rows[:_HEAD])
            self.header, start = head.find_start(header, names)
            width = len(self.header) or head.width
            rows = self._without_remarks(rows[grid.lines[rows] >= start], width, head)
        for row in rows[(grid.widths[rows] < width) | filled[rows, width:].any(axis=1)][:1]:
            cause = f"has {grid.widths[row]} cells, and the table {width} columns"
            raise line_error(path, grid.lines[row], cause)
        is_block = rows.size and rows[-1] - rows[0] < rows.size  # then a view saves a copy
        self.cells = grid.cells[slice(rows[0], rows[-1] + 1) if is_block else rows, :width]
        self.cells, self.lines = self.cells.reshape(len(rows), width), grid.lines[rows]

    def rows(self) -> Iterator[SheetRow]:
        return map(SheetRow, self.lines.tolist(), self.cells.tolist())

    def _without_remarks(self, rows: np.ndarray, width: int, head: "_Head") -> np.ndarray:
        """Comments among the rows, notes below them, and the header again in files joined end to end."""
        cells, header = self.grid.cells, self.header

        def is_remark(row: int, first: str) -> bool:
            if header and first == header[0] and cells[row, :width].tolist() == header:
                return True
            mark = MARK.match(first)
            return bool(mark and (mark[1] or head.numeric)) and not any(map(_is_value, cells[row]))

        def is_note(row: int) -> bool:
            filled = [cell for cell in cells[row] if cell]
            is_short = len(filled) == 1 < width or self.grid.widths[row] < width
            return is_short and bool(_PROSE.search(filled[0])) and not any(map(is_number, filled))

        kept = [
            row for row, first in zip(rows, cells[rows, 0].tolist(), strict=True) if not is_remark(row, first)
        ]
        while kept and is_note(kept[-1]):
            kept.pop()
        return np.array(kept, np.int64)


class _Head:
    """The first rows of a sheet, without the empty cells at their ends."""

    def __init__(self, sheet: Sheet, rows: np.ndarray) -> None:
        self._path, self._grid = sheet.path, sheet.grid
        cells, lines = sheet.grid.cells[rows], sheet.grid.lines[rows].tolist()
        ends = [np.flatnonzero(row)[-1] + 1 for row in cells != ""]
        every = [
            SheetRow(line, row[:end].tolist()) for line, row, end in zip(lines, cells, ends, strict=True)
        ]
        self._rows = [row for row in every if sum(map(bool, row.cells)) > 1] or every
        later = self._rows[len(self._rows) // 2 :]
        self._reach = sorted(len(row.cells) for row in later)[(len(later) - 1) // 2]  # of most rows
        written = sorted(sheet.grid.widths[rows][np.isin(lines, [row.line for row in later])])
        self.width = max(self._reach, int(written[(len(written) - 1) // 2]))
        columns = [[_at(row, at) for row in later] for at in range(min(self._reach, _TELLING))]
        self.numeric = [at for at, column in enumerate(columns) if _mostly_numbers(column)]

    def find_start(self, header: bool | None, names: Collection[str]) -> tuple[list[str], int]:
        """The header, or [] without one, and the first line of data. Whatever is above is a title."""
        full = [row for row in self._rows if len(row.cells) >= self._reach]
        first = next((row for row in full if self._is_data(row)), None)
        above = [row for row in full if first is None or row.line < first.line]
        # A marked line is the header only if there is no other, and then the nearest is.
        above = [row for row in above if not MARK.match(row.cells[0])] or [
            SheetRow(line, [_first_name(cells[0], names), *cells[1:]]) for line, cells in reversed(above)
        ]
        # A short row of numbers is data, and must not pass for a title.
        start = next(row for row in self._rows if row is (first or full[0]) or self._is_data(row, least=2))
        if header is False:
            return [], min(start.line, full[0].line) if not self.numeric else start.line
        named = [row for row in [*above, first] if row and any(fold(cell) in names for cell in row.cells)]
        if found := named or above:
            if not (named or header or self.numeric or first or self.width == 1):
                raise self._doubt(found[0], "may be a header or a sample")
            return found[0].cells, found[0].line + 1
        titles = [row for row in self._rows if row.line < start.line]
        if titles and len(titles[-1].cells) == self._reach - 1 > 1:
            return self._short_header(titles[-1], start), start.line
        if header:
            return full[0].cells, full[0].line + 1
        if _counts_up(start.cells) or self._numbers_the_columns(start):
            raise self._doubt(start, "may be a header that numbers the columns")
        return [], start.line

    def _is_data(self, row: SheetRow, least: int = 0) -> bool:
        """It has no names where the others have numbers, but for a slip. With only text, its values recur."""
        cells_there = [_at(row, at) for at in self.numeric]
        if not any(cells_there):
            others = [other for other in self._rows if other.cells != row.cells]
            cells = enumerate(row.cells[:_TELLING])
            return (
                sum(any(_at(other, at) == cell != "" for other in others) for at, cell in cells) > least // 2
            )
        if sum(map(is_number, row.cells[:_TELLING])) < least:
            return False
        if any(map(is_number, cells_there)):
            return 2 * sum(not cell or _is_value(cell) for cell in cells_there) >= len(cells_there)
        return all(not cell or _is_value(cell) for cell in cells_there)

    def _numbers_the_columns(self, row: SheetRow) -> bool:
        """As years or wavelengths do, in order, and with no name above those of the rows."""
        firsts = [other.cells[0] for other in self._rows if other.line > row.line]
        numbers = [min(readings(cell).values(), default=np.nan) for cell in row.cells[1:_TELLING]]
        is_corner = not row.cells[0] and all(firsts) and len(set(firsts)) == len(firsts) > 2
        return is_corner and len(numbers) > 2 and abs(np.sign(np.diff(numbers)).mean()) == 1

    def _short_header(self, header: SheetRow, first: SheetRow) -> list[str]:
        """R's write.table starts each row with a name of its own, in quotes, and gives that column none."""
        data = [row.cells[0] for row in self._rows if row.line >= first.line]
        padded = self._grid.widths[self._grid.lines == header.line][0] > len(header.cells)
        if {header.line, first.line} <= self._grid.quoted and not padded and len(set(data)) == len(data):
            return ["", *header.cells]
        cause = (
            f"has {len(header.cells)} names for {len(header.cells) + 1} columns. "
            "Name every column, or set data.header = false if this line is a title."
        )
        raise line_error(self._path, header.line, cause)

    def _doubt(self, row: SheetRow, cause: str) -> InputError:
        return line_error(self._path, row.line, f"{cause}. Set data.header to true or false.")


def _at(row: SheetRow, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _is_value(cell: str) -> bool:
    return is_number(cell) or (cell != "" and cell.lower() in MISSING) or bool(ERROR.fullmatch(cell))


def _mostly_numbers(cells: list[str]) -> bool:
    present = [cell for cell in cells if cell.lower() not in MISSING]
    return 2 * sum(map(is_number, present)) >= len(present) > 0


def _first_name(cell: str, names: Collection[str]) -> str:
    """NumPy's savetxt writes `# ` before the header, but `# of rooms` and `% fat` are names."""
    bare = unmarked(cell)
    is_mark = fold(bare) in names or re.fullmatch(r"#\s*\S+", cell)
    return bare if is_mark and fold(cell) not in names else cell


def _counts_up(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if cell.isdecimal()]
    return len(numbers) >= max(3, len(cells) - 1) and numbers == [str(n) for n in range(len(numbers))]
