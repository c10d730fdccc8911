"""Telling an adjacency matrix, whose rows would pass for edges or for lists of neighbours."""

from itertools import islice, product
from pathlib import Path

from decentralized.textfile import line_error, numbered_lines
from decentralized.topology.rows import FIELD, MAX_HEADINGS, is_heading, whole_number

_CORNER = 20  # so many rows and columns tell, however large the file


def refuse_matrix(text: str, path: str | Path) -> None:
    top = islice(numbered_lines(text), MAX_HEADINGS + _CORNER + 1)
    rows = {line: _cells(row) for line, row in top if not is_heading(row)}
    for above, beside in product((0, 1), repeat=2):  # a count or column numbers above it, row numbers beside
        lines = list(rows)[above:][:_CORNER]
        if _is_matrix([rows[line][beside:][:_CORNER] for line in lines]):
            raise line_error(
                path,
                lines[0],
                "this looks like an adjacency matrix, which is not read. "
                "Write one edge per line, as in '0 1', in a file named .edges.",
            )


def _cells(row: str) -> list[int | None]:
    return [whole_number(field[0]) for field in islice(FIELD.finditer(row), _CORNER + 1)]


def _is_matrix(rows: list[list[int | None]]) -> bool:
    """A matrix with weights, loops or directions lacks one of the three signs. A list has one at most."""
    if len(rows) < 3 or any(len(row) != len(rows) for row in rows):
        return False
    binary = all(cell in (0, 1) for row in rows for cell in row)
    loopless = all(row[node] == 0 for node, row in enumerate(rows))
    symmetric = rows == [list(column) for column in zip(*rows, strict=True)]
    return binary + loopless + symmetric >= 2
