"""The rows of a graph file that may hold names, which may have spaces and marks in them."""

import csv
import re
import unicodedata
from collections.abc import Iterator

from decentralized.textfile import numbered_lines

END_COLUMNS = [("source", "target"), ("src", "dst"), ("from", "to"), ("u", "v"), ("node1", "node2")]
END_COLUMNS += [("fromnodeid", "tonodeid"), ("node_1", "node_2"), ("id_1", "id_2"), ("id1", "id2")]

_QUOTED = r'"[^"]*"'
_REMARK = re.compile(rf"({_QUOTED})|(?:\s(?:#(?![A-Z/])|//)|\{{).*")  # a comment, or networkx's attributes
_ARROW = re.compile(r"\s+(?:<?->|--)\s+")


def rows_with_names(text: str) -> Iterator[tuple[int, str]]:
    """Like `numbered_lines`, but `C#` and `http://host` are names, and start no comment."""
    whole = text.split("\n")
    for line, _ in numbered_lines(text):
        row = _REMARK.sub(r"\1", whole[line - 1])
        yield line, _ARROW.sub("\t", row).strip().strip("|\u200b\ufeff").strip()


def delimiter_of(row: str) -> str:
    bare = re.sub(_QUOTED, "", row)
    return next((mark for mark in "\t;|," if mark in bare), " ")


def split_cells(row: str, delimiter: str) -> list[str]:
    """An empty cell before others is kept, so that later ones stay in their columns."""
    row = unicodedata.normalize("NFC", re.sub("[“”]", '"', row)).replace("\xa0", " ")
    try:
        cells = [cell.strip() for cell in next(csv.reader([row], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # a cell of absurd length
        return [row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def as_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None


def is_name(cell: str) -> bool:
    """It has a letter, is an address such as 10.0.0.1, or is a node of networkx's grids, such as (0, 1)."""
    return as_number(cell) is None and bool(re.search(r"[^\W\d_]|\d\.\d+\.\d+\.\d|^\(\d+(, \d+)+\)$", cell))


def end_columns(header: list[str]) -> tuple[int, int] | None:
    """Which columns hold the two ends of an edge, if the header says so."""
    names = [name.lower() for name in header]
    found = ((names.index(u), names.index(v)) for u, v in END_COLUMNS if u in names and v in names)
    return next(found, None)
