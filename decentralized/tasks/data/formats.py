"""The kinds of file that hold a table: delimited text and ARFF, compressed or not, Excel and Parquet."""

import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decentralized.errors import InputError, suggest
from decentralized.packed import OPENERS, read_unpacked
from decentralized.tasks.data.delimited import read_delimited, split_lines
from decentralized.tasks.data.grid import TEXT, Grid
from decentralized.tasks.data.samples import require_room
from decentralized.textfile import MIB, line_error

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_BYTES = 512 * MIB

_TEXT = (
    ".csv",
    ".tsv",
    ".tab",
    ".psv",
    ".txt",
    ".data",
    ".dat",
    ".train",
    ".test",
    ".tra",
    ".trn",
    ".tes",
    ".tst",
)
# Not calamine, which reads them all but takes an error cell for an empty one.
_EXCEL = {".xlsx": "openpyxl", ".xlsm": "openpyxl", ".xls": "xlrd", ".ods": "odf"}
_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_TEXT, ".arff", *_EXCEL, *_PARQUET, *OPENERS)

_ATTRIBUTE = re.compile(r"""\s*@attribute\s+(?:'(.*?)'|"(.*?)"|([^\s{]+))\s*(\{)?""", re.IGNORECASE)


def read_grid(path: Path, sheet: str | None = None) -> Grid:
    """`sheet` chooses one of a workbook's."""
    if path.suffix.lower() in _EXCEL:
        return _read_excel(path, sheet)
    if path.suffix.lower() in _PARQUET:
        return _read_parquet(path)
    text = read_unpacked(path, MAX_BYTES)
    is_arff = re.search(r"(?im)^[ \t]*@relation\b.*+(?:\s*+%.*+)*+\s*@attribute\b", text[:MIB])
    return (_read_arff if is_arff else read_delimited)(text.split("\n"), path)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other things that are not read
            yield
    except (InputError, ImportError):
        raise
    except Exception as error:  # each library has its own for a damaged file
        raise InputError(f"{path}: cannot be read as {kind} ({error!s:.200})") from None


def _read_excel(path: Path, sheet: str | None) -> Grid:
    import pandas as pd

    if zipfile.is_zipfile(path):
        with _reading(path, "a workbook"), zipfile.ZipFile(path) as archive:
            require_room(sum(member.file_size for member in archive.infolist()), path)
    with _reading(path, "a workbook"), pd.ExcelFile(path, _EXCEL[path.suffix.lower()]) as book:
        names = [str(name) for name in book.sheet_names]
        chosen = [name for name in names if sheet is None or name.casefold() == sheet.casefold()]
        if not chosen:
            raise InputError(f"data.sheet: {path} has no sheet {sheet!r}. {suggest(sheet or '', names):.300}")
        frames = {name: book.parse(name, header=None, dtype=object, na_filter=False) for name in chosen}
        first, *others = sorted(frames, key=lambda name: -frames[name].size)
        if book.engine == "openpyxl":
            _fill_merged(frames[first], book.book[first])
    if others := [name for name in others if frames[name].size]:
        logging.getLogger(__name__).warning(
            f"{path}: only the largest sheet is read, {first!r}, "
            f"and not {', '.join(map(repr, others)):.200}. To choose one, set data.sheet."
        )
    return Grid.of(frames[first], named=False, absent="#ERROR!")  # pandas does not tell which error


def _fill_merged(frame: "DataFrame", sheet: Any) -> None:
    """A cell that spans rows holds for each. openpyxl lists them only if it may load every empty cell."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as xml:
        spans = re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml.read())
    for left, top, _, bottom in (range_boundaries(span.decode()) for span in spans):
        if top <= frame.shape[0] and left <= frame.shape[1]:
            frame.iloc[top:bottom, left - 1] = frame.iat[top - 1, left - 1]


def _read_parquet(path: Path) -> Grid:
    from pyarrow import parquet

    with _reading(path, "Parquet"), parquet.ParquetFile(path, pre_buffer=False) as file:
        require_room(file.metadata.num_rows * file.metadata.num_columns * TEXT.itemsize, path)
        frame = file.read(use_threads=False).to_pandas(use_threads=False)  # the launcher forks later
        return Grid.of(frame, named=True)


def _read_arff(lines: list[str], path: Path) -> Grid:
    start = next((at + 1 for at, line in enumerate(lines) if line.strip().lower().startswith("@data")), 0)
    attributes = [found for line in lines[:start] if (found := _ATTRIBUTE.match(line))]
    if not attributes:
        raise InputError(f"{path}: an ARFF file needs @attribute lines, and then @data")
    rows = ["" if at < start or line.lstrip().startswith("%") else line for at, line in enumerate(lines)]
    if sparse := next((at + 1 for at, row in enumerate(rows) if row.lstrip().startswith("{")), None):
        raise line_error(path, sparse, "is in the sparse form of ARFF. Save the file with every value.")
    first = next((row for row in rows if row.strip()), "")
    quote = "'" if any("'" in row for row in rows) else '"'
    grid = split_lines(rows, "," if "," in first else " ", path, quotechar=quote, escapechar="\\")
    names = [found[1] or found[2] or found[3] or "" for found in attributes]
    nominal = frozenset(name for name, found in zip(names, attributes, strict=True) if found[4])
    data = (grid.cells != "").any(axis=1)
    return Grid(grid.cells[data], grid.lines[data], grid.widths[data], names, ".", nominal)
