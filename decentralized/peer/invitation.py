"""The settings that an invite brings along, so that a site needs no experiment file of its own.

An invite comes from somebody else. It never names code to run, a file to read or a model to download.
"""

from collections.abc import Mapping
from typing import Any

from decentralized import usercode
from decentralized.settings import flatten

# What sites must have in common. A site's own file wins, table by table.
_COMMON = ("seed", "init", "sharing", "mixing", "correction", "privacy", "network")
_OF_A_LOOP = ("rounds", "schedule", "gradient", "validation", "personal")
_OF_A_TASK = ("model", "train", "eval", "data")  # of a supervised one, and only for a site with no file
_DATA = (
    *("label", "ignore", "categorical", "numeric", "missing", "scale", "test_fraction", "image_size"),
    *("classes", "categories", "ranges"),
)
_OF_ONE_SITE = {"train": ["device"], "network": ["bandwidth_mbit", "latency_ms", "loss"]}
_FILES = ("data.path", "data.encoding", "script.path")
_BUILT_IN_DATA = ("digits", "mnist", "fashion-mnist")


def to_offer(resolved: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The tables for an invite, and the keys that every site must set for itself."""
    flat = flatten(resolved)
    own = [key for key, value in flat.items() if _is_code(value) or key in _FILES]
    if resolved.get("task", "supervised") != "supervised":
        return _harmless(resolved, (*_COMMON, *_OF_A_LOOP)), ["task"]
    return _harmless(resolved, (*_COMMON, *_OF_A_LOOP, *_OF_A_TASK)), own


def to_take(offered: Mapping[str, Any], *, has_file: bool, is_script: bool) -> dict[str, Any]:
    names = _COMMON if is_script else (*_COMMON, *_OF_A_LOOP, *_OF_A_TASK * (not has_file))
    return _harmless(offered, names)


def _harmless(tables: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    kept = {name: tables[name] for name in names if name in tables}
    for name, table in kept.items():
        if isinstance(table, Mapping):
            keys = [
                key for key in table if key not in _OF_ONE_SITE.get(name, ()) and not _is_code(table[key])
            ]
            if name == "data":
                is_built_in = table.get("name") in _BUILT_IN_DATA and "path" not in table
                keys = [key for key in keys if key in _DATA or (key == "name" and is_built_in)]
            kept[name] = {key: table[key] for key in keys}
    return {name: table for name, table in kept.items() if isinstance(table, Mapping) or not _is_code(table)}


def _is_code(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(_is_code, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and ":" in value and usercode.is_reference(value.strip())
