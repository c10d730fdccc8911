"""Sections and tables of a reference page."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

Row = tuple[str, ...]


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def link(heading: str) -> str:
    return f"[{heading}](#{anchor(heading)})"


def table(header: Row, rows: Iterable[Row]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def document(blocks: Iterable[str]) -> str:
    notice = "<!-- Made from the code by `python -m tools.reference`. Do not edit it by hand. -->"
    return "\n\n".join(filter(None, [notice, *blocks])) + "\n"


class SharedRows:
    """Tables that have rows in common. Each row is shown once, and later tables point to it by its name."""

    def __init__(self, header: Row) -> None:
        self._header = header
        self._shown_under: dict[Row, str] = {}

    def blocks(self, heading: str, rows: Sequence[Row]) -> list[str]:
        new, earlier = [], defaultdict(list)
        for row in rows:
            if (first := self._shown_under.setdefault(row, heading)) == heading:
                new.append(row)
            else:
                earlier[first].append(row[0])
        pointers = [f"As for {link(first)}: {', '.join(names)}." for first, names in earlier.items()]
        return [table(self._header, new) if new else "", "\n".join(pointers)]
