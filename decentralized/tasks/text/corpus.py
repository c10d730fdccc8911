"""From the [data] table to texts. They are `Samples` whose one input column holds strings."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from decentralized.errors import InputError
from decentralized.tasks.data.folders import files_under, is_hidden, split_folders, subfolders
from decentralized.tasks.data.formats import MAX_BYTES
from decentralized.tasks.data.labels import read_labels
from decentralized.tasks.data.samples import Dataset, Samples, label_names
from decentralized.tasks.data.settings import names_a_node
from decentralized.tasks.data.spelling import fold
from decentralized.tasks.text.entries import read_csv, read_jsonl
from decentralized.tasks.text.settings import CorpusSettings
from decentralized.textfile import line_error, read_text

_READERS = dict.fromkeys((".csv", ".tsv", ".tab"), read_csv) | dict.fromkeys(
    (".jsonl", ".ndjson", ".json"), read_jsonl
)
_PLAIN = ("", ".txt", ".text", ".md")


def load(settings: CorpusSettings, *, node: int, labelled: bool) -> tuple[Samples, Samples]:
    """The test texts are those of `data.test`, or else of a folder test/, or else held out."""
    pooled, settings = not names_a_node(settings.path), settings.for_node(node)
    train, test = read(settings.path or "", "data.path", settings, labelled)
    if pooled:  # one node's own data may well lack a class
        _require_classes(train, settings)
    if settings.test:
        other = read(settings.test, "data.test", settings, labelled)
        test = other.train if other.test is None else other.test
    return train.split(int(len(train) * settings.test_fraction)) if test is None else (train, test)


def read(name: str, key: str, settings: CorpusSettings, labelled: bool) -> Dataset:
    """Without `labelled`, all texts are of one class, unless a setting needs their labels."""
    labelled = labelled or bool(settings.classes) or settings.partition in ("shards", "dirichlet")
    path = Path(name).expanduser()
    try:
        if not path.exists():
            raise InputError(f"{key}: no such file or folder: {path}")
        if path.is_dir():
            return Dataset(*(_folder(part, settings, labelled) for part in split_folders(path) if part))
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename or path}: {error.strerror}") from None
    if path.suffix.lower() in _READERS:
        return Dataset(_table(path, settings, labelled))
    if labelled:
        raise InputError(f"{key}: {path} is read as plain text, with no labels. Use CSV, JSONL or a folder.")
    return Dataset(_samples(_cut(path, settings.separator or ""), None, path))


def _table(path: Path, settings: CorpusSettings, labelled: bool) -> Samples:
    entries = list(_READERS[path.suffix.lower()](path, settings, labelled=labelled))
    if not labelled:
        return _samples([entry.text for entry in entries if entry.text], None, path)
    for entry in entries:
        if not entry.text:
            raise line_error(path, entry.line, "has no text")
    cells, lines = [entry.label for entry in entries], [entry.line for entry in entries]
    labels = read_labels(cells, lines, settings.label or "label", None, path, settings.classes or ())
    samples = _samples([entry.text for entry in entries], labels, path)
    if not settings.classes:
        return samples
    names, positions = label_names(samples)
    rows = np.flatnonzero(np.isin(names, [fold(name) for name in settings.classes])[positions])
    return _samples(samples.x[rows, 0].tolist(), labels[rows], path)


def _folder(folder: Path, settings: CorpusSettings, labelled: bool) -> Samples:
    """A class is a subfolder, with a sample in each file, or else a file that holds many."""
    loose = [f for f in sorted(folder.iterdir()) if f.is_file() and f.suffix.lower() in _PLAIN]
    files = {file: fold(file.stem) for file in loose if not is_hidden(file.name)}
    nested = {file: fold(group.name) for group in subfolders(folder) for file in files_under(group, _PLAIN)}
    if labelled and not settings.classes:  # a README is no class, nor is any file beside subfolders
        files = {file: label for file, label in files.items() if not nested and label != "readme"}
    files |= nested
    if not files:
        raise InputError(f"{folder}: has no text files (.txt, .md or with no suffix)")
    chosen = {fold(name) for name in settings.classes or files.values()}
    texts, labels = [], []
    for file, label in files.items():
        if label in chosen:
            found = _cut(file, settings.separator or (None if file in nested else ""))
            texts += found
            labels += [label] * len(found)
    return _samples(texts, np.array(labels, str) if labelled else None, folder)


def _cut(file: Path, separator: str | None) -> list[str]:
    """At each line that holds just `separator`; with "\\n", at every line; with None, nowhere."""
    text = read_text(file, max_bytes=MAX_BYTES)
    pattern = (
        "\n" if separator == "\n" else rf"(?m)^[^\S\n]*+{re.escape((separator or '').strip())}[^\S\n]*+$"
    )
    pieces = [text] if separator is None else re.split(pattern, text)
    return [piece.strip() for piece in pieces if piece.strip()]


def _require_classes(samples: Samples, settings: CorpusSettings) -> None:
    if absent := {fold(name) for name in settings.classes or ()} - set(label_names(samples)[0]):
        raise InputError(f"data.classes: {samples.origin} has no text of the class {min(absent)!r}")


def _samples(texts: Sequence[str], labels: np.ndarray | None, origin: Path) -> Samples:
    x = np.empty((len(texts), 1), object)
    x[:, 0] = texts
    return Samples(
        x, np.zeros(len(x), np.int64) if labels is None else labels, np.arange(len(x)), str(origin)
    )
