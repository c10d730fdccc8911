"""From a table to samples: a row is a sample, one column is its label, and the others are its inputs."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from decentralized.errors import InputError, suggest
from decentralized.tasks.data.columns import Column, names_an_id, unfit
from decentralized.tasks.data.delimited import unmarked
from decentralized.tasks.data.encoding import Encoding
from decentralized.tasks.data.formats import read_grid
from decentralized.tasks.data.grid import Grid
from decentralized.tasks.data.labels import LABEL_NAMES, read_labels, sure_labels
from decentralized.tasks.data.numbers import decimal_mark, is_number
from decentralized.tasks.data.samples import Samples, Unfit
from decentralized.tasks.data.settings import DataSettings
from decentralized.tasks.data.sheet import Sheet
from decentralized.tasks.data.spelling import fold
from decentralized.tasks.data.totals import find_totals
from decentralized.textfile import line_error

logger = logging.getLogger(__name__)

_UNNAMED = re.compile(r"|#|unnamed: \d+(?:\.\d+)?")  # a row index or a margin


def read_table(
    path: Path,
    settings: DataSettings,
    encoding: Encoding | None = None,
    text: Collection[str] = (),
    *,
    quantities: bool = False,
) -> Samples:
    """With an `encoding`, just its columns are read, and as it has them. Columns in `text` are categories."""
    table = _Table(path, settings, encoding, read_grid(path, settings.sheet))
    at_label = table.label()
    chosen = table.inputs(at_label)
    label, inputs = table.column(at_label), [table.column(at) for at in chosen]
    others = [table.column(at) for at in table.first_unread([at_label, *chosen])]

    keep = np.ones(len(label.cells), bool)
    keep[find_totals(inputs, label, others)] = False
    _say_left_out(label, ~keep, "totals or averages of other rows")
    declared = (encoding.classes if encoding else settings.classes) or ()
    cells = label.cells.tolist()
    sure = set() if quantities else sure_labels(set(cells), declared)
    unlabelled = keep & ~label.is_present & np.array([cell not in sure for cell in cells], bool)
    if unlabelled.any() and unlabelled.sum() == keep.sum():
        raise label.error(0, "is the label, and has no value in any row. Name another in data.label.")
    words = [] if quantities else sorted(filter(str.isalpha, set(label.cells[unlabelled].tolist())))
    hint = f". If {words[0]!r} is a class, list all classes in data.classes." if words else ""
    _say_left_out(label, unlabelled, f"no label in column {label.name!r}{hint}")
    if not (keep := keep & ~unlabelled).all():
        label, inputs = label.take(keep), [column.take(keep) for column in inputs]

    cells, lines = label.cells.tolist(), label.lines.tolist()
    if settings.header is None and not table.sheet.header and not encoding and _starts_with_a_name(cells):
        raise line_error(path, lines[0], "may be a header or a sample. Set data.header to true or false.")
    if quantities and not label.is_word.all():  # as inputs are, so with any currency
        label.refuse_errors()
        y = label.numbers()
    else:
        y = read_labels(cells, lines, label.name, label.mark, path, declared)
    return table.samples(dict(zip(chosen, inputs, strict=True)), y, label.name, text)


def read_inputs(path: Path, settings: DataSettings, encoding: Encoding, grid: Grid | None = None) -> Samples:
    """Every row, to predict from. No label is needed."""
    table = _Table(path, settings, encoding, grid or read_grid(path, settings.sheet))
    inputs = {at: table.column(at) for at in table.inputs(None)}
    return table.samples(inputs, np.zeros(len(table.sheet.lines)), "", ())


class _Table:
    """A sheet's columns, as the settings name them."""

    def __init__(self, path: Path, settings: DataSettings, encoding: Encoding | None, grid: Grid) -> None:
        self._path, self._settings, self._encoding = path, settings, encoding
        known = [settings.label] if settings.label else LABEL_NAMES
        known = [
            fold(name) for name in (*known, *(encoding.columns if encoding else ())) if not is_number(name)
        ]
        self.sheet = sheet = Sheet(path, settings.header, set(known or LABEL_NAMES), grid)
        self.missing = {fold(word) for word in settings.missing or ()}
        self._names = [fold(cell) for cell in sheet.header] or [
            str(n + 1) for n in range(sheet.cells.shape[1])
        ]
        named = [at for at, name in enumerate(self._names) if not _UNNAMED.fullmatch(name)]
        if not sheet.header:
            named = np.flatnonzero((sheet.cells != "").any(axis=0)).tolist()
        for name, count in Counter(self._names[at] for at in named).items():
            if count > 1:
                raise InputError(f"{path}: {count} columns are named {name!r}")
        ignored = self._find_all(settings.ignore, "data.ignore", optional=encoding is not None)
        self._columns = [at for at in named if at not in ignored]
        self.mark = self._find_mark()

    def label(self) -> int:
        if self._settings.label:
            return self._find(self._settings.label, "data.label")
        likely = [at for at in self._columns if self._names[at] in LABEL_NAMES] or self._columns[-1:]
        if not likely:
            raise InputError(f"{self._path}: has no column to read")
        if len(likely) > 1:
            first, second, *_ = (self._names[at] for at in likely)
            raise InputError(
                f"{self._path}: the label may be {first!r} or {second!r}. Name it in data.label."
            )
        if self.sheet.header and not self._encoding and (name := self._names[likely[0]]) not in LABEL_NAMES:
            logger.warning(f"the label is the table's last column, {name!r:.60}, unless you set data.label")
        return likely[0]

    def inputs(self, label: int | None) -> list[int]:
        if self._encoding:
            if label is None and not self.sheet.header and len(self._names) == len(self._encoding.columns):
                self._names = self._encoding.columns
            found = {name: at for at, name in enumerate(self._names) if at != label}
            for name in (name for name in self._encoding.columns if name not in found):
                if name in self._names:
                    raise InputError(
                        f"{self._path}: {name!r} is an input of the model. Name the label in data.label."
                    )
                has = ", ".join(self._names) if self.sheet.header else f"{len(self._names)}, and no header"
                raise InputError(f"{self._path} lacks the model's input column {name!r}. It has: {has:.300}")
            return [found[name] for name in self._encoding.columns]
        if not (inputs := [at for at in self._columns if at != label]):
            raise InputError(f"{self._path}: has no input column beside the label. Are its cells separated?")
        return inputs

    def first_unread(self, read: Collection[int]) -> list[int]:
        return sorted(set(range(len(self._names))) - set(read))[:2]

    def column(self, at: int) -> Column:
        sheet, mark = self.sheet, "." if at in self.sheet.grid.floats else self.mark
        return Column.parse(self._names[at], sheet.cells[:, at], sheet.lines, self._path, mark, self.missing)

    def samples(self, inputs: dict[int, Column], y: np.ndarray, label: str, text: Collection[str]) -> Samples:
        settings, encoding, header = self._settings, self._encoding, self.sheet.header
        if encoding:
            categorical = {at for at, column in inputs.items() if column.name in encoding.categories}
            numeric = inputs.keys() - categorical
        else:
            categorical = self._find_all(settings.categorical, "data.categorical")
            categorical |= self._find_all(settings.categories, "data.categories")
            numeric = self._find_all(settings.numeric, "data.numeric") | self._find_all(
                settings.ranges, "data.ranges"
            )
        text = {*text, *map(fold, self.sheet.grid.categorical)}
        x = np.empty((len(y), len(inputs)))  # doubles, which hold a timestamp exactly
        categories: dict[str, tuple[str, ...]] = {}
        reasons: dict[str, Unfit] = {}
        for position, (at, column) in enumerate(inputs.items()):
            name, title = column.name, header[at] if header else ""
            column.refuse_errors()
            is_text = name in text or column.holds_text() or (names_an_id(title) and column.is_word.any())
            if at in categorical or (is_text and at not in numeric):
                x[:, position], categories[name] = column.codes()
            else:
                x[:, position] = column.numbers()
            if at not in categorical and at not in numeric:
                reason = unfit(title, x[:, position], categories.get(name), leads=at == self._columns[0])
                if reason and (reason != "row number" or len(inputs) > 1):  # alone, it is the x of a curve
                    reasons[name] = reason
        names = tuple(column.name for column in inputs.values())
        rows = np.arange(len(y))
        return Samples(x, y, rows, str(self._path), names, categories=categories, unfit=reasons, label=label)

    def _find(self, name: str, key: str) -> int:
        names = self._names
        if fold(name) in names:
            return names.index(fold(name))
        if unmarked(fold(name)) == names[0] != "":
            return 0
        if re.fullmatch(r"[0-9]{1,6}", name) and 1 <= int(name) <= len(names):
            return int(name) - 1
        hint = (
            suggest(name, names) if self.sheet.header else f"It has no header: count from 1 to {len(names)}."
        )
        raise InputError(f"{key}: {self._path} has no column {name!r}. {hint:.300}")

    def _find_all(self, names: Collection[str] | None, key: str, *, optional: bool = False) -> set[int]:
        found = set()
        for name in names or ():
            with suppress(*[InputError] * optional):
                found.add(self._find(name, key))
        return found

    def _find_mark(self) -> str | None:
        """A comma in a number, or semicolons between the cells, put the point in doubt.

        A trained model's mark is that of its training file, so this file's own numbers overrule it.
        """
        cells, assumed, given = self.sheet.cells, self.sheet.grid.decimal, self._settings.decimal
        if given and not self._encoding:
            return given

        def holding(mark: str) -> Sequence[str]:
            where = np.strings.find(cells, mark) >= 0
            where[:, sorted(set(range(cells.shape[1])) - set(self._columns))] = False
            return [cell.strip("$€£¥₹% ") for cell in cells[where].tolist()]

        commas = holding(",")
        if assumed and not given and not any(map(is_number, commas)):
            return assumed
        return decimal_mark([*commas, *holding(".")]) or given


def _say_left_out(label: Column, rows: np.ndarray, cause: str) -> None:
    if lines := label.lines[rows].tolist():
        more = f" and {len(lines) - 5:,} more" if len(lines) > 5 else ""
        where = f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}{more}"
        logger.warning(f"{label.path}, {where}: left out: {cause}")


def _starts_with_a_name(labels: list[str]) -> bool:
    """A header such as `2023,2024,region` looks like data, but for a label that no other row has."""
    counts = Counter(labels)
    alone = [label for label, count in counts.items() if count == 1]
    return len(labels) >= 5 * len(counts) > 0 and alone == labels[:1] and not is_number(labels[0])
