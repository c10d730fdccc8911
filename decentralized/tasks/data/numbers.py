"""Numbers as they are written in a table, in any country."""

import re
from collections.abc import Iterable

from decentralized.textfile import FAILED_FORMULA

MISSING = {"", "?", "-", "na", "n/a", "<na>", "nan", "null"}
ERROR = re.compile(rf"{FAILED_FORMULA}|Err:\d{{3}}|####+")
"""What a spreadsheet shows for a formula that failed, or for a number in too narrow a column."""

_PLAIN = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "’": "'"})
_PLAIN |= {ord(sign) + 0xFEE0: sign for sign in "0123456789+-.,"}  # their full-width forms
_TRUTH = {"true": 1.0, "false": 0.0}
_GROUPS = {".": "[, ']", ",": "[. ']"}
_SPELLING = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{groups}\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?"
    )
    for mark, groups in _GROUPS.items()
}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes a number of it: 1,234 has two."""
    text = cell.translate(_PLAIN).strip().lower()
    if text in _TRUTH:
        return dict.fromkeys(_GROUPS, _TRUTH[text])
    return {
        mark: float(re.sub(_GROUPS[mark], "", text).replace(mark, "."))
        for mark, spelling in _SPELLING.items()
        if spelling.fullmatch(text)
    }


def is_number(cell: str) -> bool:
    return cell.isdecimal() or bool(readings(cell))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of all cells that can be read in one way only. None if there are none, or they disagree."""
    marks: set[str] = set()
    for cell in cells:
        written = "." * cell.count(".") + "," * cell.count(",")
        if written and written not in marks:
            found = readings(cell)
            marks.update(found if len(found) == 1 else ())
    return marks.pop() if len(marks) == 1 else None


def parse_number(cell: str, mark: str | None) -> float:
    """Raises a ValueError that completes the sentence "The cell ..."."""
    found = readings(cell)
    if not found:
        raise ValueError("has no value" if cell.lower() in MISSING else f"holds {cell!r:.40}, not a number")
    if mark in found:
        return found[mark]
    if len(set(found.values())) > 1:
        low, high = sorted(found.values())
        raise ValueError(f'holds {cell}, which may be {low:g} or {high:g}. Set data.decimal to "." or ","')
    return next(iter(found.values()))
