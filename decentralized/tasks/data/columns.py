"""What a column of a table holds: numbers, categories, or something that is no input."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from decentralized.errors import InputError
from decentralized.tasks.data.numbers import ERROR, MISSING, parse_number, readings
from decentralized.tasks.data.samples import Unfit
from decentralized.tasks.data.spelling import fold
from decentralized.textfile import line_error

MAX_CATEGORIES = 1000
FEW = 10  # so many different values are categories, however few the rows

_LARGEST = float(np.finfo(np.float32).max)
_NO_NUMBER = {"none", ".", "..", "--", "–", "—"}  # missing among numbers, and a category among words
_UNIT = re.compile(r"\s*([$€£¥₹%])\s*")
_MEASURE = re.compile(r"[<>~(≤≥]?=?\s*[+-]?[\d.,]+\s*\D{0,8}")  # 5 kg, <0.05
_ID = re.compile(r"(?i:(?:.*[\W_])?(?:id|uuid|guid)|id[\W_].*)|.*[a-z]I[Dd]")
_THING = r"(?:row|serial|sample|record|case|obs|observation|patient|subject|participant|customer|user)"
_COUNTER = re.compile(
    rf"(?:.*[\W_])?(?:idx|row|no|nr|key|code(?: number)?)\.?|{_THING}[\W_]?(?:id|index|no|num\w*|names?)?"
    r"|index|(?:__index_)?level_0_*|unnamed[\W_]+0"  # what becomes of pandas' index
)
_NO_TITLE = re.compile(r"|X(?:\.\d+)?|V1|\.\.\.1|_c0")  # as R and Spark name a first column that has none
_TIME = re.compile(
    r"(?:.*[\W_])?(?:t|time\w*|(?:year|month|week|day|hour|minute|second|step|age)s?)(?:[\W_].*)?"
)


@dataclass(frozen=True)
class Column:
    name: str
    cells: np.ndarray
    values: np.ndarray
    """NaN where the cell is no number, and infinite where it is one that cannot be used."""
    is_word: np.ndarray
    """Where the cell is neither a number nor missing."""
    lines: np.ndarray
    path: Path
    mark: str | None

    @classmethod
    def parse(
        cls,
        name: str,
        cells: np.ndarray,
        lines: np.ndarray,
        path: Path,
        mark: str | None,
        missing: Collection[str],
    ) -> Self:
        """`missing` has the user's own words for a missing value, folded."""
        texts = cells.tolist()
        joined = "".join(texts)
        if not missing and "_" not in joined and (mark == "." or "." not in joined):
            with suppress(ValueError):  # the quick way, for plain numbers
                plain = [text.replace(",", ".") for text in texts] if mark == "," else texts
                return cls(name, cells, np.array(plain, float), np.zeros(len(texts), bool), lines, path, mark)
        present = {cell for cell in set(texts) if cell.lower() not in MISSING and fold(cell) not in missing}
        numbers = _numbers(present, mark)
        unusable = {float(word) for word in missing if "." in readings(word) and "," not in word}
        words = present - numbers.keys()
        if numbers and all(word.lower() in _NO_NUMBER for word in words):
            words = set()
        values = np.array([numbers.get(text, np.nan) for text in texts], float)
        values[np.isin(values, list(unusable))] = np.nan
        return cls(name, cells, values, np.array([text in words for text in texts], bool), lines, path, mark)

    def take(self, rows: np.ndarray) -> Self:
        parts = {key: getattr(self, key)[rows] for key in ("cells", "values", "is_word", "lines")}
        return replace(self, **parts)

    @property
    def is_present(self) -> np.ndarray:
        return self.is_word | ~np.isnan(self.values)

    def holds_text(self) -> bool:
        """Words among numbers are a slip, unless they are levels such as `3+` or codes such as tickets."""
        if not self.is_word.any():
            return False
        words = Counter(map(fold, self.cells[self.is_word].tolist()))
        numbers = self.values[~np.isnan(self.values)]
        levels = len(words) + len(np.unique(numbers))
        if levels > 2 * FEW and 2 * sum(bool(_MEASURE.fullmatch(word)) for word in words) > len(words):
            return False
        if len(words) >= levels - len(words) and words.total() > len(numbers):
            return True
        codes = [word for word in words if re.search(r"\d", word)]
        are_codes = len(codes) >= 3 and 10 * words.total() >= len(numbers)
        return are_codes or (levels <= FEW and min(words.values()) > 1)

    def numbers(self) -> np.ndarray:
        odd = np.flatnonzero(self.is_word | (np.abs(self.values) > _LARGEST)).tolist()
        for row in (row for row in odd if self.cells[row].lower() not in _NO_NUMBER):
            try:
                parse_number(
                    _UNIT.sub("", self.cells[row]) if not self.is_word[row] else self.cells[row], self.mark
                )
            except ValueError as error:
                hint = (
                    ". If that means no value, add it to data.missing. "
                    "Otherwise correct it, or name the column in data.categorical or data.ignore"
                )
                raise self.error(row, f"{error}{hint * bool(self.is_word[row])}.") from None
            raise self.error(row, f"holds {self.cells[row]:.40}, which is too large")
        return self.values

    def codes(self) -> tuple[np.ndarray, tuple[str, ...]]:
        """Each cell's position among the categories, or NaN, and those categories."""
        texts = self.cells[present := self.is_present].tolist()
        folded = {text: fold(text) for text in set(texts)}
        position = {name: at for at, name in enumerate(sorted(set(folded.values())))}
        codes = np.full(len(self.cells), np.nan)
        codes[present] = [position[folded[text]] for text in texts]
        return codes, tuple(position)

    def refuse_errors(self) -> None:
        """A formula that failed is not a value that nobody measured."""
        words = self.cells[self.is_word].tolist()
        if failed := next(filter(ERROR.fullmatch, words), None):
            row = np.flatnonzero(self.is_word)[words.index(failed)]
            hint = "Correct it, or add it to data.missing."
            raise self.error(row, f"holds {failed:.40}, a spreadsheet's error. {hint}")

    def error(self, row: int, cause: str) -> InputError:
        return line_error(self.path, self.lines[row], f"column {self.name!r} {cause}")


def names_an_id(title: str) -> bool:
    return bool(_ID.fullmatch(title))


def unfit(title: str, values: np.ndarray, categories: Collection[str] | None, *, leads: bool) -> Unfit | None:
    """Why a model should not learn from a column. It `leads` if it is the file's first."""
    if names_an_id(title):
        return "id"
    values = values[~np.isnan(values)]
    if categories is not None:
        return "text" if len(categories) > min(max(FEW, len(values) / 2), MAX_CATEGORIES) else None
    if len(values) < FEW or (values % 1).any() or (distinct := len(np.unique(values))) < 0.9 * len(values):
        return None
    if _COUNTER.fullmatch(fold(title)):
        return "row number"
    if _TIME.fullmatch(fold(title)) or 1800 <= values.min() <= values.max() <= 2100:  # such as years
        return None
    steps = np.diff(values)
    counts_rows = distinct == len(values) and values.min() in (0, 1) and values.max() <= 1.1 * len(values)
    ascends = np.mean(steps >= 0) > 0.85 if leads and _NO_TITLE.fullmatch(title) else np.all(steps == 1)
    return "row number" if counts_rows or (ascends and len(values) >= 2 * FEW) else None


def _numbers(cells: Collection[str], mark: str | None) -> dict[str, float]:
    """Those of `cells` that are numbers. They may all have one currency, or be percentages."""
    numbers = {cell: value for cell in cells if (value := _number(cell, mark)) is not None}
    units = {unit for cell in cells for unit in _UNIT.findall(cell)}
    if len(units) == 1 and not any(numbers.values()):
        scale = 100 if "%" in units else 1
        bare = {cell: _number(_UNIT.sub("", cell), mark) for cell in cells}
        return {cell: value / scale for cell, value in bare.items() if value is not None}
    return numbers


def _number(cell: str, mark: str | None) -> float | None:
    if mark == "." and "_" not in cell:
        with suppress(ValueError):
            return float(cell)
    if not readings(cell):
        return None
    try:
        return parse_number(cell, mark)
    except ValueError:  # it has two readings
        return np.inf
