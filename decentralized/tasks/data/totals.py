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
_FOOTER = 12  # rows at the end, each with another statistic
_COLUMNS = 50  # are evidence enough
_TRIES = 8  # rows that are examined in each search
_GROUP = 10_000  # the most rows that a subtotal is looked for after
_BELL = np.sqrt(2 * np.pi)  # near their mean, normal values are as dense as if spread over so many deviations

_Statistic = Callable[..., Any]
_USUAL: list[_Statistic] = [np.nansum, np.nanmean]  # one row may have some of each
_RARER: list[_Statistic] = [np.nanmedian, np.nanmin, np.nanmax, np.nanstd, partial(np.nanstd, ddof=1)]
_RARER.append(lambda values, axis: np.isfinite(values).sum(axis))  # the count


def find_totals(inputs: Sequence[Column], label: Column, others: Sequence[Column]) -> list[int]:
    """The rows of totals, subtotals and averages. `others` are not read as data, and may name them."""
    table = _Table([label, *inputs], [label, *inputs, *others])
    count, found = len(label.cells), []
    with warnings.catch_warnings(action="ignore"):  # of columns with no number
        if count and table.sums_up(0, np.arange(1, count)):
            found.append(0)
        while (row := table.next_subtotal(found[-1] + 1 if found else 0)) is not None:
            found.append(row)
        if count and not found:
            found += table.sorted_in()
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
        self._spread = _own_spread(self._values[:_GROUP])
        self._is_whole = np.count_nonzero(np.nan_to_num(self._values) % 1, axis=0) == 0
        self._worded = [column for column in every if column.is_word.any()]

    def name(self, row: int) -> str | None:
        """An `average` that other rows have too is a category."""
        for column in self._worded:
            word = column.cells[row]
            if _NAMED.fullmatch(word) and ("total" in word.lower() or np.sum(column.cells == word) == 1):
                return word
        return None

    def stands_out(self, row: int) -> bool:
        """It has a word of its own, in a column where few rows do."""
        for column in (column for column in self._worded if column.is_present[row]):
            words = [word.casefold() for word in column.cells[column.is_present].tolist()]
            is_alone = words.count(column.cells[row].casefold()) == 1
            if is_alone and (2 * len(set(words)) <= len(column.cells) + 2 or self.name(row)):
                return True
        return False

    def next_subtotal(self, start: int) -> int | None:
        """The first row that is the sum or the mean of those from `start` up to it."""
        group = self._values[start : start + _GROUP]
        sums, counts = np.nancumsum(group, axis=0)[:-1], np.cumsum(np.isfinite(group), axis=0)[:-1]
        rows = (start + 1 + _nearest(group[1:], sums, counts)).tolist()
        return next((row for row in rows if self.sums_up(row, np.arange(start, row), row - start)), None)

    def sorted_in(self) -> list[int]:
        """The rows that are the sum or the mean of all others, wherever sorting has put them.

        The middle one of evenly spaced samples is their mean too, so a mean needs a word of its own.
        """
        values, every = self._values, np.arange(len(self._values))
        rows = _nearest(values, np.nansum(values, axis=0) - values, np.isfinite(values).sum(axis=0) - 1)
        return [
            row
            for row in rows.tolist()
            if self.sums_up(row, np.delete(every, row), len(every))
            and (self.stands_out(row) or (values[row] == np.nanmax(values, axis=0)).any())
        ]

    def sums_up(self, row: int, rows: np.ndarray, among: int = 1) -> bool:
        """Most of its numbers are a statistic of `rows`, and too exactly for a sample that happens to fit.

        The more rows it was found `among`, the sooner one does.
        """
        filled = np.flatnonzero(np.isfinite(self._values[row]))
        if len(rows) < 2 or not filled.size:
            return False
        own, body = self._values[row, filled], self._values[rows][:, filled]
        rounding = np.array([_rounding(self._numeric[at].cells[row]) for at in filled]) + 1e-9 * np.abs(own)
        low, high = np.nanmin(body, axis=0), np.nanmax(body, axis=0)
        width = np.fmin(high - low, _BELL * self._spread[filled])
        step = np.maximum(2 * rounding, self._is_whole[filled])  # 7.0 among whole numbers is no finer than 7
        chance = np.maximum(np.mean(np.abs(body - own) <= rounding, axis=0), step / width)
        chance = np.where((own < low) | (own > high), np.minimum(chance, len(rows) ** -2.0), chance)

        def luck(statistics: list[_Statistic]) -> float:
            """How likely a sample is to fit so well. Half of the columns are less evidence than most."""
            fits = np.any([np.abs(f(body, axis=0) - own) <= rounding for f in statistics], axis=0)
            if (share := fits.mean()) < 0.5:
                return 1.0
            return np.prod(chance[fits & (chance <= 0.25)]) * (1 if share > 0.5 else 20)

        if (usual := luck(_USUAL)) < min(1e-5, 1e-3 / among):
            return True
        best = among * min(usual, *(len(_RARER) * luck([statistic]) for statistic in _RARER))
        return best < 0.2 if self.name(row) else best < 0.02 and self.stands_out(row)


def _own_spread(values: np.ndarray) -> np.ndarray:
    """Each column's deviation once those before it are known, or NaN if the rows are too few to tell.

    Where columns rise and fall together, a sample that is average in one is so in all.
    """
    finite = np.ma.masked_invalid(values)
    residuals = np.abs(np.diagonal(np.linalg.qr((finite - finite.mean(axis=0)).filled(0), mode="r")))
    told = min(len(values) // 2, len(residuals))
    spread = np.full(values.shape[1], np.nan)
    spread[:told] = residuals[:told] / np.sqrt(len(values) - 1 - np.arange(told))
    return spread


def _nearest(values: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """In order, the few rows of `values` in which most columns come closest to `sums`, or to the means."""
    if not values.size:
        return np.zeros(0, np.int64)
    off = np.sort(np.fmin(np.abs(sums / values - 1), np.abs(sums / counts / values - 1)))  # NaN comes last
    half, most = off[:, (off.shape[1] - 1) // 2], off[:, off.shape[1] // 2]
    rows = np.flatnonzero(half < 0.01)
    return np.sort(rows[np.argsort(most[rows], kind="stable")[:_TRIES]])


def _rounding(cell: str) -> float:
    """Half a unit of the last digit that is written."""
    decimals = re.search(r"[.,](\d+)\D*$", cell)
    return 0.5 * 10.0 ** -((len(decimals[1]) if decimals else 0) + 2 * ("%" in cell))
