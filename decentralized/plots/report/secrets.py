"""A report gets passed around, so settings that are named like secrets stay out of it."""

import re
from dataclasses import replace
from typing import Any

from decentralized.records.run import Run

_SECRET = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(api|access|auth|private)[\W_]?key|token$", re.IGNORECASE
)
_HIDDEN = "(hidden)"


def without_secrets(run: Run) -> Run:
    """Also for the labels that are made from its settings."""
    return replace(run, settings=_without_secrets("", run.settings), point=_without_secrets("", run.point))


def _without_secrets(key: str, value: Any) -> Any:
    """At any depth. Among a script's arguments, a flag is the key of what follows it."""
    if _SECRET.search(key):
        return _HIDDEN
    if isinstance(value, dict):
        return {name: _without_secrets(name, item) for name, item in value.items()}
    if isinstance(value, list):
        flags = [item if re.fullmatch(r"-[\w.-]+", str(item)) else "" for item in value]
        return [_without_secrets(str(flag), item) for flag, item in zip(["", *flags], value, strict=False)]
    if isinstance(value, str) and (named := re.match(r"([\w.-]+)=", value)) and _SECRET.search(named[1]):
        return named[0] + _HIDDEN
    return value
