"""Adjacency matrices, with or without names above and beside. Every entry but 0 is a link.

Their rows would pass for edges or for lists of neighbours, so every text file is looked at here first.
"""

import re
from itertools import islice
from pathlib import Path

import networkx as nx
import numpy as np

from decentralized.textfile import line_error
from decentralized.topology.cells import (
    as_number,
    delimiter_of,
    end_columns,
    is_name,
    rows_with_names,
    split_cells,
)
from decentralized.topology.edgelist import MAX_HEADINGS
from decentralized.topology.names import numbered
from decentralized.topology.specs import MAX_EDGES, Link

_CORNER = 20  # so many rows and columns tell a matrix, however large the file
_BRACKETS = re.compile(r"^[\[(\s]+|[\])\s,;]+$")

Rows = list[tuple[int, str]]
Names = tuple[list[str], list[str]]  # of the rows, and of the columns


def parse(text: str, path: str | Path) -> nx.Graph | None:
    """None if the text is no matrix."""
    rest = ((line, bare) for line, row in rows_with_names(text) if (bare := _BRACKETS.sub("", row)))
    rows = list(islice(rest, MAX_HEADINGS + _CORNER))
    if not rows:
        return None
    delimiter = delimiter_of(rows[-1][1])
    top = [split_cells(row, delimiter) for _, row in rows]
    if any(end_columns(cells) for cells in top[:MAX_HEADINGS] if len(cells) < _CORNER):
        return None
    width = len(top[-1])
    rows += islice(rest, width)
    for beside in (1, 0):
        above = len(rows) - (width - beside)
        if 0 <= above <= MAX_HEADINGS and (names := _names(top, rows[above:], above, beside, delimiter)):
            of_rows, of_columns = names
            for (line, _), name in zip(rows[above:], of_rows, strict=True):
                if name not in of_columns:
                    raise line_error(path, line, f"this adjacency matrix has no column {name!r:.40}")
            links = _links(rows[above:], beside, delimiter, path)
            return numbered(of_rows, ((of_rows[u], of_columns[v]) for u, v in links))
    _refuse_damaged(top, rows, path)
    return None


def _names(top: list[list[str]], body: Rows, above: int, beside: int, delimiter: str) -> Names | None:
    """None unless `body` is a matrix below `above` other rows and after `beside` columns."""
    size = len(body)
    corner = [cells[beside:][:_CORNER] for cells in top[above:][:_CORNER]]
    values = [[as_number(cell) for cell in cells] for cells in corner]
    if size < 2 or any(len(row) != len(values) or None in row for row in values):
        return None
    header = top[above - 1][-size:] if above and len(top[above - 1]) - size in (0, beside) else []
    firsts = [(split_cells(row, delimiter) or [""])[0] for _, row in body] if beside else []
    names = firsts or header or [str(node) for node in range(size)]
    if any(len(set(cells)) < len(cells) for cells in (header, firsts)):
        return None
    if any(_is_data(cells) for cells in top[: above - bool(header)]):
        return None
    has_corner = bool(header) and (len(top[above - 1]) == size or as_number(top[above - 1][0]) is None)
    if has_corner and set(firsts) == set(header):
        return firsts, header
    if not (_are_labels(header) and _are_labels(firsts) and _looks_like_one(np.array(values, float))):
        return None
    return names, header if any(map(is_name, {*firsts} & {*header})) else names


def _is_data(cells: list[str]) -> bool:
    return len(cells) > 1 and all(as_number(cell) is not None for cell in cells[1:])


def _are_labels(cells: list[str]) -> bool:
    """Names, or numbers that rise."""
    numbers = [number for cell in cells if (number := as_number(cell)) is not None]
    return any(map(is_name, cells)) or (numbers == sorted(numbers) and all(map(str.isdecimal, cells)))


def _looks_like_one(values: np.ndarray) -> bool:
    """Three columns may be edges with weights. More may be lists of neighbours, which repeat no node."""
    binary, no_ids = np.isin(values, (0, 1)).all(), (values[:, :2] != np.abs(values[:, :2].round())).any()
    loopless, symmetric = not values.diagonal().any(), (values == values.T).all()
    repeats = len(values) > 3 and any(len(set(row)) < len(row) for row in values.tolist())
    return len(values) > 2 and bool(binary or no_ids or int(loopless) + symmetric + repeats >= 2)


def _links(body: Rows, beside: int, delimiter: str, path: str | Path) -> list[Link]:
    links: list[Link] = []
    sums = np.zeros(len(body))
    for node, (line, row) in enumerate(body):
        cells = split_cells(row, delimiter)[beside:]
        values = np.array([as_number(cell) for cell in cells], float)
        if len(values) != len(body) or np.isnan(values).any():
            raise line_error(path, line, f"each row of this adjacency matrix needs {len(body)} numbers")
        if 2 < node == len(body) - 1 and values[-1] and np.allclose(values, sums):
            raise line_error(
                path, line, "these are the sums of the columns. Remove them, and those of the rows."
            )
        sums += values
        links += ((node, other) for other in values.nonzero()[0].tolist())
        if len(links) > 2 * MAX_EDGES + len(body):
            raise line_error(path, line, f"more than the limit of {MAX_EDGES:,} edges")
    return links


def _refuse_damaged(top: list[list[str]], rows: Rows, path: str | Path) -> None:
    """No list has rows that are mostly zeros and ones."""
    flags = [[as_number(cell) in (0, 1) for cell in cells[1:]] for cells in top]
    alike = [place for place, row in enumerate(flags) if sum(row) >= 3]
    if len(alike) < 2 or 2 * len(alike) < len(top) - min(alike[0], MAX_HEADINGS):
        return
    first = alike[0]
    odd = (at for at in range(first, len(top)) if len(top[at]) != len(top[first]) or not _is_data(top[at]))
    raise line_error(
        path,
        rows[next(odd, first)][0],
        "this looks like an adjacency matrix, which needs a number in every cell, and a row for each column",
    )
