"""CSV and its kin. pandas splits the cells, once it is told the separator and spared the comments."""

import csv
import io
import re
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from decentralized.errors import InputError
from decentralized.tasks.data.grid import Grid, empty_cells, trim
from decentralized.tasks.data.numbers import is_number
from decentralized.textfile import FAILED_FORMULA, line_error

SAMPLE_ROWS = 60
MARK = re.compile(rf'\s*"?(?:(?!{FAILED_FORMULA})#(?![,;\t|"]|$)|//|%)[#/%]*(\s)?')
"""How a comment starts. A spreadsheet's error, such as #N/A, is none."""

_SEPARATORS = "\t;|, "  # of two that fit equally well, the earlier is taken
_REMARK = re.compile(r"\s#\s")
_NO_ROW = re.compile(r'"?sep=.\W*$|```\w*$')  # Excel's hint, and Markdown's fence
_CHUNK = 1 << 17  # cells that exist as Python's strings at a time
_OPEN_QUOTE = "a quote is not closed, and takes in the rows below"


def read_delimited(lines: list[str], path: Path) -> Grid:
    plain = list(islice((line for line in lines if line.strip() and not MARK.match(line)), SAMPLE_ROWS))
    sample = plain if len(plain) > 1 else [line for line in lines[:SAMPLE_ROWS] if line.strip()]
    tables = {separator: _usual_rows(sample, separator) for separator in _SEPARATORS}
    if len(tables["\t"]) >= len(tables[" "]):  # then spaces are part of the cells
        del tables[" "]
    separator = max(tables, key=lambda separator: _fit(tables[separator], separator))
    widths = {width for cells in tables[separator] for width in (len(cells), sum(map(bool, cells)))}
    return split_lines([_uncommented(line, separator, widths) for line in lines], separator, path)


def split_lines(lines: list[str], separator: str, path: Path, **dialect: str) -> Grid:
    import pandas as pd

    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    separators = np.array([line.count(separator) for line in lines])
    cells, count = empty_cells(len(lines), separators.max() + 1, path), 0
    names = separator.join(map(str, range(cells.shape[1])))  # as many as the longest line may need
    content = "\n".join([names, *lines, ""]).encode()
    options = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        with warnings.catch_warnings(action="ignore"):  # of a long first row, which its width gives away
            source, size = io.BytesIO(content), _CHUNK // cells.shape[1]
            for chunk in pd.read_csv(
                source, sep=separator, index_col=False, chunksize=size, **options | dialect
            ):
                cells[count : count + len(chunk)] = chunk.to_numpy()
                count += len(chunk)
    except pd.errors.ParserError as error:
        if found := re.search(r"inside string starting at row (\d+)", str(error)):
            raise line_error(path, int(found[1]), _OPEN_QUOTE) from None
        raise InputError(f"{path}: cannot be read as a table: {str(error).strip()}") from None

    cells, starts = cells[:count], np.arange(count)
    if count < len(lines):  # quoted cells span lines
        breaks = np.strings.count(cells, "\n").sum(axis=1)
        starts += np.cumsum(breaks) - breaks
    widths = np.add.reduceat(separators, starts) + 1
    if b'"' in content or dialect:
        widths -= np.strings.count(cells, separator).sum(axis=1)
    for row in np.flatnonzero(np.diff(starts, append=len(lines)) > 1).tolist():
        is_cut = widths[row] > cells.shape[1]
        if is_cut or any(_holds_a_row(cell, separator, widths[row]) for cell in cells[row]):
            raise line_error(path, starts[row] + 1, _OPEN_QUOTE)
    trim(cells)
    if b"'" in content:
        inside = np.strings.startswith(cells, "'") & np.strings.endswith(cells, "'")
        cells[inside] = [cell[1:-1].strip() for cell in cells[inside].tolist()]
    quoted = frozenset(at + 1 for at, line in enumerate(lines[:SAMPLE_ROWS]) if line.startswith('"'))
    return Grid(cells, starts + 1, widths, decimal=None if separator == ";" else ".", quoted=quoted)


def unmarked(cell: str) -> str:
    return _REMARK.split(re.sub(r"^(?:#+|//+|%+)\s*", "", cell))[0].strip()


def _usual_rows(lines: list[str], separator: str) -> list[list[str]]:
    """Those of the most common width."""
    rows = [cells for line in lines if len(cells := _split(line, separator)) > 1]
    counts = Counter(map(len, rows))
    usual = max(counts, key=lambda width: (counts[width], width), default=0)
    return [cells for cells in rows if len(cells) == usual]


def _fit(rows: list[list[str]], separator: str) -> int:
    """The right separator leaves numbers standing alone, and no other separator inside the cells."""
    other = re.compile('[\t;|",]' if separator == " " else '[\t;|]|^[^"]*"[^"]*$')
    scores = (1 if is_number(cell) else -bool(other.search(cell)) for cells in rows for cell in cells[:50])
    return len(rows) + sum(scores) if rows else -len(_SEPARATORS) * 50 * SAMPLE_ROWS


def _uncommented(line: str, separator: str, widths: set[int]) -> str:
    """A marked line that has one of the table's `widths` is no comment, and nor is one of numbers."""
    if "#" in line and (remark := _REMARK.search(line, line.rfind('"') + 1)):
        before = line[: remark.start()].rstrip()
        if is_number(before.rpartition(separator)[2].strip('" ')):
            line = before
    if not (mark := MARK.match(line)):
        return "" if _NO_ROW.match(line) else line.lstrip("\ufeff")
    if mark[1] and separator == " ":  # the mark is no cell of its own
        line = mark[0].rstrip() + line[mark.end() :].lstrip()
    cells = _split(line, separator)
    filled = [cell for cell in cells if cell]
    fits = len(filled) > 1 and (len(cells) in widths or len(filled) in widths)
    numeric = not mark[1] and sum(map(is_number, filled)) >= max(2, len(filled) / 2)
    return line if fits or numeric else ""


def _split(line: str, separator: str) -> list[str]:
    """The cells of one line, or none if its quotes do not close."""
    line = " ".join(line.split()) if separator == " " else line.strip(" ")
    try:
        reader = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
        return [cell.strip() for cell in next(reader)]
    except csv.Error:
        return []


def _holds_a_row(cell: str, separator: str, width: int) -> bool:
    lines = (line.split(separator) for line in cell.split("\n")[1:])
    return any(len(parts) >= max(width, 2) and any(map(is_number, parts)) for parts in lines)
