"""Edge lists and adjacency lists whose nodes have names in place of numbers."""

import itertools
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import networkx as nx

from decentralized.errors import InputError
from decentralized.textfile import FAILED_FORMULA, line_error
from decentralized.topology.cells import (
    as_number,
    delimiter_of,
    end_columns,
    is_name,
    rows_with_names,
    split_cells,
)
from decentralized.topology.edgelist import MAX_HEADINGS, stated_count
from decentralized.topology.names import numbered
from decentralized.topology.specs import MAX_EDGES

_SAMPLE = 100  # so many rows tell names from numbers
_NO_NAME = re.compile(rf'|{FAILED_FORMULA}|NaN|nan|[^"]*"')  # the last is the rest of a cell of two lines
_OWNER = re.compile(r"^([^:]+):\s+")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def has_names(text: str) -> bool:
    """Whether most rows do, down to the last. One name among numbers is a title, or a slip of the pen."""
    _, rows = _below_header(_rows(text, _SAMPLE))
    named = [any(map(is_name, row.cells[:2])) for row in rows]
    return 2 * sum(named) > len(named) and named[-1]


def parse_edges(text: str, path: str | Path) -> nx.Graph:
    has_header, rows = _below_header(_all_rows(text, path))
    count = None if has_header else stated_count(" ".join(rows[0].cells), path, rows[0].line)
    rows = rows[count is not None :]
    for line, cells in rows:
        if len(cells) < 2 or any(as_number(weight) is None for weight in cells[2:]):
            raise line_error(
                path,
                line,
                f"an edge is two names and perhaps a weight, not {cells!r:.60}. Put names with spaces in "
                "quotes, name the columns source and target, or name a file of neighbours .adjlist.",
            )
    graph = _graph([_Row(line, cells[:2]) for line, cells in rows], path, sure=has_header or "{" in text)
    if count not in (None, len(graph)):
        raise InputError(f"{path}: states {count} nodes, but names {len(graph)}")
    return graph


def parse_lists(text: str, path: str | Path) -> nx.Graph:
    return _graph(_all_rows(text, path), path, sure=False)


def _all_rows(text: str, path: str | Path) -> list[_Row]:
    rows = _rows(text, most := 2 * MAX_EDGES + MAX_HEADINGS)
    if len(rows) > most:
        raise line_error(path, rows[-1].line, f"more than the limit of {MAX_EDGES:,} edges")
    return rows


def _rows(text: str, most: int) -> list[_Row]:
    rows = list(itertools.islice(rows_with_names(text), most + 1))
    usual = Counter(delimiter_of(row) for _, row in rows[-_SAMPLE:][::-1]).most_common(1)
    return [_Row(line, split_cells(_OWNER.sub(rf"\1{usual[0][0]}", row), usual[0][0])) for line, row in rows]


def _below_header(rows: list[_Row]) -> tuple[bool, list[_Row]]:
    """Whether a header names the two ends of an edge. If so, only those columns of the rows below it."""
    for place, (_, header) in enumerate(rows[:MAX_HEADINGS]):
        if (ends := end_columns(header)) is None:
            continue
        below = [row for row in rows[place + 1 :] if row.cells != header]  # joined files repeat it
        if "u" in header and (place or any({"u", "v"} & {*row.cells} for row in below)):
            continue  # these may be nodes
        indexed = all(len(cells) == len(header) + 1 and cells[0].isdecimal() for _, cells in below)
        return True, [
            _Row(line, [cells[end + indexed] if end + indexed < len(cells) else "" for end in ends])
            for line, cells in below
        ]
    return False, rows


def _graph(rows: list[_Row], path: str | Path, sure: bool) -> nx.Graph:
    """Each row is a node and its neighbours. Unless one is `sure`, the first may be a title or a header."""
    _check_names(rows, path)
    if not sure and len(rows) > 1 and not any({*rows[0].cells} & {*row.cells} for row in rows[1:]):
        raise line_error(
            path,
            rows[0].line,
            "this may be a heading, or nodes that are linked to no others. "
            "Start a heading with #, or move these nodes further down.",
        )
    names = (name for row in rows for name in row.cells)
    return numbered(names, ((node, other) for _, (node, *others) in rows for other in others))


def _check_names(rows: list[_Row], path: str | Path) -> None:
    """A list declares no nodes, so a second spelling would silently become one more."""
    spellings: dict[str, str] = {}
    for line, cells in rows:
        for name in cells or [""]:
            if _NO_NAME.fullmatch(name):
                raise line_error(path, line, f"{name!r:.40} is not a node's name")
            plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".,;").split())
            if (first := spellings.setdefault(plain, name)) != name:
                cause = f"{name!r:.40} may be the node {first!r:.40}. Spell them alike, or clearly apart."
                raise line_error(path, line, cause)
