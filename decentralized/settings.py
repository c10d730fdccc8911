"""The base of every part's typed settings, and the wording of their errors."""

import typing
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from decentralized.errors import InputError, suggest


class Settings(BaseModel):
    """One table of an experiment file. Keys and fixed choices are read in any letter case."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, table: "Mapping[str, Any] | Self | None", name: str = "") -> Self:
        """Check `table`, or raise an InputError that names the key as `name.key`."""
        try:
            return cls.model_validate({} if table is None else table)
        except ValidationError as error:
            raise InputError(_explain(error.errors(), name)) from None

    @model_validator(mode="before")
    @classmethod
    def _fold_case(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        folded: dict[str, Any] = {}
        for written, value in table.items():
            key = str(written).lower().replace("-", "_")
            if key not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise _BadKey(written, f"unknown key. {suggest(key, cls.model_fields)}")
            if key in folded:
                raise _BadKey(written, "given twice, in different spellings")
            choices = _choices(cls.model_fields[key].annotation) if key in cls.model_fields else []
            folded[key] = (
                value.lower() if isinstance(value, str) and value.lower() in choices else plain(value)
            )
        return folded


def plain(value: Any) -> Any:
    """With Python's numbers and lists in place of NumPy's."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "tolist") else value


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


class _BadKey(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for member in typing.get_args(annotation) for choice in _choices(member)]


def _explain(errors: list[ErrorDetails], name: str) -> str:
    # A union fails once for each member. The member that got furthest is the one that was meant.
    members = [error for error in errors if _keys(error) == _keys(errors[0])]
    error = max(members, key=lambda error: (len(error["loc"]), not _is_wrong_type(error)))
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, InputError):  # raised by a nested `parse`, and already complete
        return str(cause)
    if cause is not None:
        problem = str(cause)
    elif error["type"] == "missing":
        problem = "missing"
    else:
        alike = [other for other in members if _is_wrong_type(other) and other["input"] is error["input"]]
        wanted = dict.fromkeys(map(_wanted, alike if _is_wrong_type(error) else [error]))
        problem = f"{' or '.join(wanted).replace(' or should be', ' or')}, not {error['input']!r:.60}"
    where = ".".join(filter(None, [name, *_keys(error), cause.key if isinstance(cause, _BadKey) else ""]))
    return f"{where}: {problem}" if where else problem


def _keys(error: ErrorDetails) -> list[str]:
    """pydantic puts the members of a union into the location too, and they are no keys."""
    names = [key for key in error["loc"] if isinstance(key, str) and key.isidentifier() and key.islower()]
    return [key for key in names if key not in ("int", "float", "str", "bool", "callable")]


def _is_wrong_type(error: ErrorDetails) -> bool:
    return error["type"].endswith(("_type", "_parsing"))


def _wanted(error: ErrorDetails) -> str:
    if error["type"] == "model_type":
        return "should be a table"
    return error["msg"].removeprefix("Input ").partition(", unable to")[0].partition(" after valid")[0]
