"""Telling a table's comments from its cells, which may hold `#`, `%` and `//` too."""

import csv
import re
from collections.abc import Collection

from decentralized.tasks.data.numbers import MISSING, is_number

_MARKED = re.compile(r'\s*"?(?:#(?![,;\t|"]|N/A|[A-Z/0]+[!?])|//|%)')
_MARK = re.compile(r"^(?:#+|//+|%+)\s*")
_REMARK = re.compile(r"\s#\s")
_SEPARATOR_LINE = re.compile(r'"?sep=.\W*$')  # Excel's


def is_marked(line: str) -> bool:
    """Whether the line starts as a comment does."""
    return _MARKED.match(line) is not None


def unmarked(cell: str) -> str:
    return _REMARK.split(_MARK.sub("", cell))[0].strip()


def content(line: str, separator: str, widths: Collection[int]) -> str:
    """The line without its comment. A marked line that has one of the table's `widths` is no comment."""
    if _SEPARATOR_LINE.match(line):
        return ""
    if "#" in line and (remark := _REMARK.search(line, line.rfind('"') + 1)):
        before = line[: remark.start()].rstrip()
        if is_number(before.rpartition(separator)[2].strip('" ')):
            line = before
    line = " ".join(line.split()) if separator == " " else line.lstrip("\ufeff")
    if not is_marked(line):
        return line
    spaced = re.match(r'\s*"?[#/%]+\s', line)
    if spaced and separator == " ":  # the mark is no cell of its own
        line = line.replace(" ", "", 1)
    cells = split(line, separator)
    filled = [cell for cell in cells if cell]
    fits = len(filled) > 1 and (len(cells) in widths or len(filled) in widths)
    numeric = not spaced and sum(map(is_number, filled)) >= max(2, len(filled) / 2)  # a row, if a damaged one
    return line if fits or numeric else ""


def split(line: str, separator: str) -> list[str]:
    """The cells of one line, or none if its quotes do not close."""
    try:
        reader = csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True, strict=True)
        return [cell.strip() for cell in next(reader)]
    except csv.Error:
        return []


def is_prose(cells: list[str]) -> bool:
    return not any(is_number(cell) or (cell and cell.lower() in MISSING) for cell in cells)
