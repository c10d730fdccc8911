"""Reading users' text files. A mistake is an InputError that names the file, the line and the cause."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from decentralized.errors import InputError

MIB = 1 << 20
FAILED_FORMULA = r"#(?:N/[AD]|NV\b|[¡¿]?[A-Z/0]+[!?])"
"""How a spreadsheet shows one, such as #N/A or #DIV/0!, in the language that it is set to."""


def line_error(path: str | Path, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: {cause}")


def read_text(path: str | Path, *, max_bytes: int = 256 * MIB) -> str:
    """UTF-8, or UTF-16 with a byte order mark, and with "\\n" ending its lines. Nothing is guessed."""
    try:
        with Path(path).expanduser().open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe, which the bounded read covers
            data = file.read(max_bytes + 1) if size <= max_bytes else b""
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = "is a folder, not a file" if isinstance(error, IsADirectoryError) else None
        raise InputError(f"{path}: {cause or getattr(error, 'strerror', None) or error}") from None
    if max(size, len(data)) > max_bytes:
        limit = f"{max_bytes / MIB:g} MiB" if max_bytes >= MIB else f"{max_bytes} bytes"
        raise InputError(f"{path}: larger than the limit of {limit}")
    return decode_text(data, path)


def decode_text(data: bytes, path: str | Path) -> str:
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        before, byte = error.object[: error.start].decode(error.encoding), error.object[error.start]
        raise _not_text(path, before, f"the byte {byte:#04x} is not {error.encoding.upper()}") from None
    if "\0" in text:
        raise _not_text(path, text.partition("\0")[0], "it holds a zero byte")
    return _with_newlines(text)


def _not_text(path: str | Path, before: str, cause: str) -> InputError:
    way_out = 'Save it as UTF-8 (in Excel, as "CSV UTF-8").'
    line = _with_newlines(before).count("\n") + 1
    return line_error(path, line, f"not a text file, or one in another encoding: {cause}. {way_out}")


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


# Files of one record per line

# Markdown's fence and Excel's `sep=;` line are comments too, but error cells, such as #N/A, are not.
_COMMENT = re.compile(rf"(?!{FAILED_FORMULA})#|//|^\s*+(?:%|;++\s|;++[^\W\d][^;]*$|sep=.?$|```)")
_BLANK = " \t\xa0\u200b\ufeff,;|\"'"
_SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")
_SEPARATOR_BESIDE_DECIMAL_COMMAS = re.compile(r"\s*[;|]\s*|\s+")


def numbered_lines(text: str, *, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    """Each line that says something, with its number and without its comment.

    A spreadsheet's empty row (`;;`) is blank. With `keep_blank`, blank lines come as "".
    """
    for number, line in enumerate(text.split("\n"), start=1):
        if comment := _COMMENT.search(line):
            line = line[: comment.start()]
        if line.strip(_BLANK):
            yield number, line.strip().strip("\u200b\ufeff")
        elif keep_blank and not comment:
            yield number, ""


def split_fields(line: str) -> list[str]:
    """Split at spaces, tabs, commas, semicolons or bars, and take the quotes off the fields.

    A comma is left in its field when the line's first separator is of another kind (`0;1;0,5`).
    An empty cell before others is kept, so that later ones stay in their columns.
    """
    line = line.strip().strip("|").strip()
    first = _SEPARATOR.search(line)
    separator = _SEPARATOR if first and "," in first[0] else _SEPARATOR_BESIDE_DECIMAL_COMMAS
    fields = [field.strip("\"'“”‘’,") for field in separator.split(line)]
    while fields and not fields[-1]:
        fields.pop()
    return fields


# JSON and TOML

_TOML_HINTS = {  # by what the line looks like: tomllib itself says little more than "Invalid value"
    r"^[^=\[]*$|^(;|//)": "Write a setting as key = value, and start a comment with #.",
    r"=\s*[+-]?(\d+,\s*\d|\.\d)|\[.*\b0,0\d": "Write a number as 1000 or 0.05, and a list as [256, 128].",
    r'"[^"]*\\': "Put a path with backslashes in 'single quotes'.",
    r"[“”„‘’]": 'Use straight "quotes".',
    r"\b(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"[\xa0\u200b\ufeff]": "It holds an invisible character. Type it again.",
    r";|\s//": "Give each setting its own line, and start a comment with #.",
    r"=\s*(?!true\b|false\b)[^\W\d]": 'Put text in "quotes".',
}


def read_json(path: str | Path, *, max_bytes: int = 1024 * MIB) -> Any:
    return parse_json(read_text(path, max_bytes=max_bytes), path)


def parse_json(text: str, path: str | Path, *, first_line: int = 1) -> Any:
    """A key with two values is refused, since `json` would silently drop the first."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if table.setdefault(key, value) is not value and table[key] != value:
                line = first_line + text.count("\n", 0, max(text.rfind(json.dumps(key)), 0))
                raise line_error(path, line, f"the key {key!r:.60} is given twice")
        return table

    try:
        return json.loads(text, object_pairs_hook=refuse_repeats)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 30].partition("\n")[0]
        cause = f"not JSON: {error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}."
        if found.startswith(tuple("#/]}'“„‘")):
            cause += ' JSON has no comments, no comma before ] or }, and only straight "quotes".'
        raise line_error(path, first_line + error.lineno - 1, cause) from None
    except InputError:
        raise
    except (ValueError, RecursionError):
        raise InputError(f"{path}: nested too deeply, or a number is too long") from None


def read_toml(path: str | Path, *, max_bytes: int = MIB) -> dict[str, Any]:
    text = read_text(path, max_bytes=max_bytes)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _explain_toml(error, text, path) from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: nested too deeply, or a number is too long") from None


def _explain_toml(error: tomllib.TOMLDecodeError, text: str, path: str | Path) -> InputError:
    cause, _, place = str(error).rpartition(" (at ")
    lines = text.rstrip("\n").split("\n")
    found = re.match(r"line (\d+)", place)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1].strip(" \t")[:80]
    if cause.startswith("Cannot"):  # overwrite a value, declare a table twice, and the like
        return line_error(path, number, f"{line!r} sets what is already set above.")
    hint = next((hint for pattern, hint in _TOML_HINTS.items() if re.search(pattern, line)), f"{cause}.")
    return line_error(path, number, f"cannot read {line!r}. {hint}")
