"""Texts with their labels, as they stand in a CSV or JSONL file.

A table of numbers is found by its numbers, and may have remarks beside them. Prose can hold any
character, so here the header shows the way, and nothing is taken out of a cell.
"""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from decentralized.errors import InputError, suggest
from decentralized.tasks.data.delimited import SAMPLE_ROWS
from decentralized.tasks.data.formats import MAX_BYTES
from decentralized.tasks.data.labels import LABEL_NAMES
from decentralized.tasks.data.sheet import SheetRow
from decentralized.tasks.data.spelling import fold
from decentralized.tasks.text.settings import CorpusSettings
from decentralized.textfile import line_error, parse_json, read_text

_TEXT_NAMES = ("text", "sentence", "content")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class LabelledText(NamedTuple):
    line: int
    text: str
    label: str


def read_csv(path: Path, settings: CorpusSettings, *, labelled: bool) -> Iterator[LabelledText]:
    lines = [line + "\n" for line in read_text(path, max_bytes=MAX_BYTES).split("\n")]
    start, separator, header = _find_header(lines, settings, path)
    names = [fold(cell) for cell in header]
    text = names.index(_choose(names, settings.text, _TEXT_NAMES, f"data.text: {path}"))
    label = names.index(_choose(names, settings.label, LABEL_NAMES, f"data.label: {path}")) if labelled else 0
    for line, cells in _rows(lines, start, separator, path):
        if any(cells[len(names) :]):
            cause = (
                f"has {len(cells)} cells, and the header {len(names)}. Put text with {separator!r} in quotes."
            )
            raise line_error(path, line, cause)
        cells += [""] * (len(names) - len(cells))
        if any(cells) and cells[: len(header)] != header:  # again, in files joined end to end
            yield LabelledText(line, cells[text], cells[label] if labelled else "")


def read_jsonl(path: Path, settings: CorpusSettings, *, labelled: bool) -> Iterator[LabelledText]:
    for line, value in _objects(read_text(path, max_bytes=MAX_BYTES), path):
        if not isinstance(value, dict):
            raise line_error(path, line, f'should be an object such as {{"text": "..."}}, not {value!r:.40}')
        fields, place = {fold(key): item for key, item in value.items()}, f"{path}, line {line}"
        text = fields[_choose(fields, settings.text, _TEXT_NAMES, f"data.text: {place}")]
        label = (
            fields[_choose(fields, settings.label, LABEL_NAMES, f"data.label: {place}")] if labelled else ""
        )
        if not isinstance(text, str):
            raise line_error(path, line, f"the text should be a string, not {text!r:.40}")
        if isinstance(label, list | dict):
            raise line_error(path, line, f"the label should be one name or number, not {label!r:.40}")
        # Half of a surrogate pair, as a text cut inside an emoji leaves, would stop the tokenizer.
        text = text.encode(errors="replace").decode().strip()
        yield LabelledText(line, text, "" if label is None else str(label).strip())


def _choose(names: Collection[str], given: str | None, usual: Collection[str], subject: str) -> str:
    wanted = [fold(given)] if given else list(usual)
    found = [name for name in names if name in wanted]
    if not found:
        raise InputError(f"{subject} has no {wanted[0]!r}. {suggest(wanted[0], names):.300}")
    if len(found) > 1:
        raise InputError(f"{subject} has both {found[0]!r} and {found[1]!r}. Name one, and only once.")
    return found[0]


def _find_header(lines: list[str], settings: CorpusSettings, path: Path) -> tuple[int, str, list[str]]:
    """The number of the first line that names the text column, its separator and its cells."""
    wanted = {fold(settings.text)} if settings.text else set(_TEXT_NAMES)
    for number, line in enumerate(islice(lines, SAMPLE_ROWS), start=1):
        readings = {
            separator: [cell.strip() for cell in _split(line, separator)]
            for separator in ("\t,;|" if path.suffix.lower() != ".csv" else ",\t;|")
        }
        for separator, cells in readings.items():
            if wanted & set(map(fold, cells)):
                return number, separator, cells
    first = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        f"data.text: {path} needs a header with a column {settings.text or 'text'!r}, "
        f"or else the right name here. It begins {first[:80]!r}."
    )


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def _rows(lines: list[str], start: int, separator: str, path: Path) -> list[SheetRow]:
    """Between tabs, quotes often stand for themselves. That shows in quotes that do not pair up."""
    limit = csv.field_size_limit(MAX_BYTES)
    try:
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            reader = csv.reader(
                lines[start:], delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
            )
            rows, line = [], start + 1
            try:
                for cells in reader:
                    rows.append(SheetRow(line, [cell.strip() for cell in cells]))
                    line = start + reader.line_num + 1
                return rows
            except csv.Error:
                if separator != "\t":
                    break
        raise line_error(path, line, 'the quotes do not pair up. Inside a quoted text, write " as "".')
    finally:
        csv.field_size_limit(limit)


def _objects(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line, whether they stand one to a line or in a list."""
    if not text.lstrip().startswith("["):
        for line, written in enumerate(text.split("\n"), start=1):
            if written.strip():
                yield line, parse_json(written, path, first_line=line)
        return
    decoder, line, start, end = json.JSONDecoder(), 1, 0, text.index("[") + 1
    for value in parse_json(text, path):  # which tells no positions, so each item is measured again
        before, start = start, _BETWEEN_ITEMS.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", before, start)
        yield line, value
        _, end = decoder.raw_decode(text, start)
