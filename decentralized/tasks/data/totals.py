"""Rows that sum up the others. Arithmetic finds them, since they may be called anything or nothing."""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from decentralized.tasks.data.columns import Column
from decentralized.textfile import line_error

_NAMED = re.compile(r"(?:(?:grand |sub-?)?totals?|sum|average|mean) ?:?", re.IGNORECASE)
_FOOTER = 8  # rows at the end, each with another statistic
_COLUMNS = 50  # are evidence enough
_GROUP = 10_000  # the most rows that a subtotal is looked for after

_Statistic = Callable[..., Any]
_USUAL: list[_Statistic] = [np.nansum, np.nanmean]  # one row may have some of each
_RARER: list[_Statistic] = [np.nanmedian, np.nanmin, np.nanmax, np.nanstd, partial(np.nanstd, ddof=1)]


def find_totals(inputs: Sequence[Column], label: Column, others: Sequence[Column]) -> list[int]:
    """The rows of totals, subtotals and averages. `others` are not read as data, and may name them."""
    table = _Table([label, *inputs], [label, *inputs, *others])
    count, found = len(label.cells), []
    with warnings.catch_warnings(action="ignore"):  # of columns with no number
        if count and table.sums_up(0, np.arange(1, count)):
            found.append(0)
        while (row := table.next_subtotal(found[-1] + 1 if found else 0)) is not None:
            found.append(row)
        for row in range(max(count - _FOOTER, 0), count):
            above = np.delete(np.arange(row), [each for each in found if each < row])
            follows = row - 1 in found and row > 1 and table.stands_out(row)
            if row not in found and (follows or table.sums_up(row, above)):
                found.append(row)
    if count and count - 1 not in found and (name := table.name(count - 1)) and table.stands_out(count - 1):
        cause = f"the row {name!r} looks like totals, though not of the rows above. Delete it."
        raise line_error(label.path, label.lines[-1], cause)
    return sorted(found)


class _Table:
    def __init__(self, data: Sequence[Column], every: Sequence[Column]) -> None:
        numeric = [c for c in data if np.isfinite(c.values).sum() > c.is_word.sum()]
        self._numeric = [c for c in numeric if np.nanmin(c.values) < np.nanmax(c.values)][:_COLUMNS]
        self._values = np.reshape(
            [c.values for c in self._numeric], (len(self._numeric), len(data[0].cells))
        ).T
        self._worded = [column for column in every if column.is_word.any()]

    def name(self, row: int) -> str | None:
        return next((c.cells[row] for c in self._worded if _NAMED.fullmatch(c.cells[row])), None)

    def stands_out(self, row: int) -> bool:
        """It has a word of its own, in a column where few rows do."""
        for column in (column for column in self._worded if column.is_word[row]):
            words = [word.casefold() for word in column.cells[column.is_word].tolist()]
            is_alone = words.count(column.cells[row].casefold()) == 1
            if is_alone and (2 * len(set(words)) <= len(column.cells) + 2 or self.name(row)):
                return True
        return False

    def next_subtotal(self, start: int) -> int | None:
        """The first row that is the sum of those from `start` up to it."""
        group = self._values[start : start + _GROUP]
        close = np.isclose(group[1:], np.nancumsum(group, axis=0)[:-1], rtol=1e-3, atol=0) & (group[1:] != 0)
        rows = start + 1 + np.flatnonzero(2 * close.sum(axis=1) >= max(group.shape[1], 1))
        return next((int(row) for row in rows[:_FOOTER] if self.sums_up(row, np.arange(start, row))), None)

    def sums_up(self, row: int, rows: np.ndarray) -> bool:
        """Most of its numbers are a statistic of `rows`, and too exactly for a sample that happens to fit."""
        filled = np.flatnonzero(np.isfinite(self._values[row]))
        if len(rows) < 2 or not filled.size:
            return False
        own, body = self._values[row, filled], self._values[rows][:, filled]
        rounding = np.array([_rounding(self._numeric[at].cells[row]) for at in filled]) + 1e-9 * np.abs(own)
        low, high = np.nanmin(body, axis=0), np.nanmax(body, axis=0)
        chance = np.maximum(np.mean(np.abs(body - own) <= rounding, axis=0), 2 * rounding / (high - low))
        chance = np.where((own < low) | (own > high), np.minimum(chance, len(rows) ** -2.0), chance)

        def fit(statistics: list[_Statistic]) -> float:
            fits = np.any([np.abs(f(body, axis=0) - own) <= rounding for f in statistics], axis=0)
            return np.prod(chance[fits & (chance <= 0.25)]) if 2 * fits.sum() > len(fits) - 1 else 1.0

        usual = fit(_USUAL)
        if usual < 1e-5:
            return True
        if self.name(row):
            return min(usual, *(fit([statistic]) for statistic in _RARER)) < 0.2
        return self.stands_out(row) and min(usual, *(fit([statistic]) for statistic in _RARER)) < 0.02


def _rounding(cell: str) -> float:
    """Half a unit of the last digit that is written."""
    decimals = re.search(r"[.,](\d+)\D*$", cell)
    return 0.5 * 10.0 ** -((len(decimals[1]) if decimals else 0) + 2 * ("%" in cell))
