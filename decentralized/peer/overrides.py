"""Changing an experiment's tables from the command line."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from decentralized import usercode
from decentralized.errors import InputError

_EITHER_OR = {"graph.spec": ["file"], "graph.file": ["spec", "nodes"]}  # keys that a key replaces
_CHOOSERS = {"sharing": "method", "mixing": "rule", "correction": "method"}


def parse_assignments(assignments: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    """From `table.key=value`. A value needs no quotes, and a file is relative to the current folder."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (piece.strip() for piece in assignment.partition("="))
        if not (equals and text and re.fullmatch(r"[\w-]+(\.[\w-]+){0,7}", key)):
            raise InputError(f"{flag} {assignment}: should look like train.lr=0.05")
        overrides[key] = anchor(key, parse_value(text))
    return overrides


def parse_value(text: str) -> Any:
    with suppress(tomllib.TOMLDecodeError, RecursionError):
        value = tomllib.loads(f"value = {text}")["value"]
        if isinstance(value, bool | int | float | str | list | dict):  # not a date
            return value
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(\.\d+|\d+\.)", text):
        return float(text)
    if re.fullmatch(r"\[[^\[\]]*\]", text):
        return [parse_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    return text


def override(tables: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `tables` with each dotted key set."""
    result = _folded(tables, depth=2)
    for name, chooser in _CHOOSERS.items():
        if isinstance(result.get(name), str):
            result[name] = {chooser: result[name]}
    for dotted, value in overrides.items():
        *path, key = [_fold(name) if depth < 2 else name for depth, name in enumerate(dotted.split("."))]
        if not path and key in _CHOOSERS and isinstance(value, str):
            path, key = [key], _CHOOSERS[key]
        table = result
        for name in path:
            if not isinstance(table.setdefault(name, {}), Mapping):
                raise InputError(f"{dotted}: {name} is a value, not a table")
            table[name] = dict(table[name])
            table = table[name]
        for replaced in _EITHER_OR.get(dotted.lower(), []):
            if f"graph.{replaced}" not in overrides:
                table.pop(replaced, None)
        table[key] = value
    return result


def _fold(key: str) -> str:
    return key.lower().replace("-", "_")


def _folded(table: Any, depth: int) -> Any:
    if not (depth and isinstance(table, Mapping)):
        return table
    folded = {}
    for key, value in table.items():
        if _fold(key) in folded:
            raise InputError(f"{key}: given twice, in different spellings")
        folded[_fold(key)] = _folded(value, depth - 1)
    return folded


def anchor(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [anchor(key, item) for item in value]
    if not isinstance(value, str):
        return value
    if key.lower().endswith((".path", ".test", ".file", ".encoding")) or (
        value.startswith(".") and Path(value).exists()
    ):
        return str(Path(value).expanduser().absolute())
    return usercode.anchor(value, Path.cwd())
