"""A sweep's list of variants: a TOML file with a table of changed settings under each name."""

from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

from decentralized.errors import InputError
from decentralized.peer.overrides import anchor
from decentralized.textfile import read_toml

_EXAMPLE = (
    'Start each variant with its name, as in ["Top 1%"], and write settings such as train.lr = 0.1 below.'
)


def read_variants(path: Path) -> dict[str, dict[str, Any]]:
    """Each name's settings by dotted key. Files in them are relative to this one."""
    variants: dict[str, dict[str, Any]] = {}
    for written, table in read_toml(path).items():
        name = " ".join(written.split())
        if not (name and isinstance(table, dict)):
            raise InputError(f"{path}: {written!r:.60} is no variant. {_EXAMPLE}")
        if name.casefold() in map(str.casefold, variants):  # some file systems would give both one folder
            raise InputError(f"{path}: two variants are called {name!r:.60}")
        with chdir(path.expanduser().parent):
            variants[name] = {key: anchor(key, value) for key, value in _dotted(table).items()}
        for key in variants[name]:
            if key.lower() == "seed":
                raise InputError(f"{path}: {name!r:.60} sets the seed. Use --seeds.")
            if key[:1].isdecimal():
                raise InputError(
                    f'{path}: put a name with a point in quotes, as in ["{name}.{key.split(".")[0]}"]'
                )
    if not variants:
        raise InputError(f"{path}: has no variants. {_EXAMPLE}")
    return variants


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """An empty table stays, since one such as `validation = {}` switches something on."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _dotted(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {prefix + key: value}
        )
    return flat
