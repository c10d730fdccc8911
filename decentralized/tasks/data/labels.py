"""The labels of a table or of texts, and the slips that would make a class of their own."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from decentralized.tasks.data.delimited import unmarked
from decentralized.tasks.data.numbers import ERROR, MISSING, is_number, parse_number
from decentralized.tasks.data.spelling import fold, lookalikes, positions
from decentralized.textfile import line_error

MAX_LABEL = 200
LABEL_NAMES = ("label", "class", "target")
_LARGEST = float(np.finfo(np.float32).max)


def sure_labels(cells: Collection[str], declared: Collection[str]) -> set[str]:
    """Those of `cells` that are labels, however they look: the `declared` classes, and "-" beside "+"."""
    meant = {*map(fold, declared), *["-"] * ("+" in cells or set(cells) <= {"-", "", "?"})}
    return {cell for cell in cells if fold(cell) in meant}


def read_labels(
    cells: list[str],
    lines: list[int],
    name: str,
    mark: str | None,
    path: Path,
    declared: Collection[str] = (),
) -> np.ndarray:
    """Whole numbers, other numbers, or text in lower case, whichever fits all of them.

    A `declared` class is never taken for a slip.
    """
    first_line = dict(zip(reversed(cells), reversed(lines), strict=True))
    texts = sorted((cell for cell in first_line if not is_number(cell)), key=first_line.__getitem__)
    meant = sure_labels(first_line, declared)
    for cell in texts:
        if cell.lower() in MISSING and cell not in meant:
            hint = f". If {cell!r} is a class, list all classes in data.classes." * bool(cell)
            raise line_error(path, first_line[cell], f"the label, column {name!r}, has no value{hint}")
        if ERROR.fullmatch(cell):
            raise line_error(path, first_line[cell], f"the label is {cell:.40}, a spreadsheet's error")
        if len(cell) > MAX_LABEL:
            raise line_error(path, first_line[cell], f"the label is longer than {MAX_LABEL} characters")
    if len(first_line) > len(texts) == 1 and cells.count(texts[0]) == 1 and texts[0] not in meant:
        cause = f"the label {texts[0]!r} is the only one that is no number. For a header, set data.header."
        raise line_error(path, first_line[texts[0]], cause)
    if texts:
        folded = {cell: fold(cell) for cell in first_line}
        labels = [folded[cell] for cell in cells]
        for slip, label in _slips(Counter(labels)):
            if positions([slip], list(declared)) == [-1]:
                cause = (
                    f"the label {slip!r:.40} may be a class, or {label!r:.40} with a comment "
                    "or a stray mark. Correct it, or list all classes in data.classes."
                )
                raise line_error(path, lines[labels.index(slip)], cause)
        return np.array(labels)
    values = {cell: _number(cell, line, name, mark, path) for cell, line in first_line.items()}
    y = np.array([values[cell] for cell in cells])
    return y.astype(np.int64) if np.all((y % 1 == 0) & (np.abs(y) < 2**53)) else y


def _slips(counts: Counter[str]) -> list[tuple[str, str]]:
    """Each doubtful label, with the one that it may stand for. So is `a+`, if just one row has it."""
    found = [(label, bare) for label in counts if (bare := unmarked(label)) != label and bare in counts]
    for signs_count in (True, False):
        for group in lookalikes(counts, signs_count=signs_count):
            usual, *_, rare = sorted(group, key=lambda label: -counts[label])
            if signs_count or (counts[rare] == 1 and counts[usual] >= 10 and usual == group[0]):
                found.append((rare, usual))
    return found


def _number(cell: str, line: int, name: str, mark: str | None, path: Path) -> float:
    try:
        value = parse_number(cell, mark)
    except ValueError as error:
        raise line_error(path, line, f"column {name!r} {error}.") from None
    if abs(value) > _LARGEST:
        raise line_error(path, line, f"column {name!r} holds {cell:.40}, which is too large")
    return value
