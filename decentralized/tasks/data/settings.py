"""The [data] table."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from decentralized.errors import InputError
from decentralized.tasks.data.formats import SUFFIXES
from decentralized.tasks.data.samples import MAX_CLASSES
from decentralized.tasks.data.spelling import fold
from decentralized.tasks.settings import TaskSettings, choice_or_reference

FORMATS = ("csv", "npz", "images", "cifar10", "cifar100", "leaf")
NAMES = ("digits", "mnist", "fashion-mnist", *FORMATS)
_BY_SUFFIX = dict.fromkeys(SUFFIXES, "csv") | {".npz": "npz", ".json": "leaf"}
_TABLE_NAMES = ("table", "tsv", "arff", "excel", "parquet")  # all are read as csv is
_PARTITION_KEYS = {"shards": ["shards"], "alpha": ["dirichlet", "quantity"], "fractions": ["fractions"]}
_TABLE_KEYS = ("label", "ignore", "header", "decimal", "sheet", "missing", "categorical", "numeric")
_FORMAT_KEYS = {key: ["csv"] for key in _TABLE_KEYS} | {"image_size": ["images"]}
_NODE = re.compile(r"\{node(?::(0\d)d?)?\}")


class SplitSettings(TaskSettings):
    """Where samples of any kind are, and how they are dealt to the nodes."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # a column or a class may be named by a number
    file_keys: ClassVar[tuple[str, ...]] = ("path", "test")

    path: str | None = None
    """The file or folder. With `{node}` or `{node:02}` in it, each node has its own."""
    test: str | None = None
    """A test file or folder in the same format."""
    test_fraction: float = Field(default=0.2, ge=0, lt=1)
    """The share held out if there is no test set, in a split that does not depend on the seed."""

    partition: Literal["iid", "shards", "dirichlet", "quantity", "fractions", "users"] = "iid"
    """How one data set is dealt to the nodes; LEAF's is dealt by `users` unless you choose another."""
    shards: PositiveInt = Field(default=2, le=1000)
    """The shards that each node gets."""
    alpha: float = Field(default=0.5, gt=0)
    """The Dirichlet concentration of `dirichlet` and `quantity`: lower is more skewed."""
    fractions: list[NonNegativeFloat] | None = None
    """Each node's share of the samples; giving it selects the partition `fractions`."""
    seed: NonNegativeInt | None = None
    """Holds the partition fixed while the experiment's seed varies."""

    label: str | None = None
    """The label's column, by name or counting from 1; by default `label`, `class`, `target` or the last."""

    @field_validator("path", "test", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @model_validator(mode="after")
    def _resolve_partition(self) -> Self:
        if "partition" not in self.model_fields_set and self.fractions:
            object.__setattr__(self, "partition", "fractions")
        if self.partition == "fractions" and not self.fractions:
            raise InputError("data.fractions: missing. Give one number for each node.")
        if names_a_node(self.path) and self.partition not in ("iid", "users"):
            raise InputError("data.partition: with a file for each node there is nothing to partition")
        if names_a_node(self.test) and not names_a_node(self.path):
            raise InputError("data.test: may hold {node} only if data.path does")
        self._warn_of_idle_keys("partition", _PARTITION_KEYS)
        return self

    def _warn_of_idle_keys(self, chooser: str, users: dict[str, list[str]]) -> None:
        """No refusal: a sweep sets one choice's keys for all. A resolved file spells out all defaults."""
        for key, choices in users.items():
            value = getattr(self, key)
            is_default = value == type(self).model_fields[key].default
            meant = key in self.model_fields_set and not (is_default and chooser in self.model_fields_set)
            if meant and value is not None and getattr(self, chooser) not in choices:
                needed = " or ".join(map(repr, choices))
                logging.getLogger(__name__).warning(
                    f"data.{key} has no effect unless data.{chooser} is {needed}"
                )

    def for_node(self, node: int) -> Self:
        """The same settings with `{node}` or `{node:02}` in the paths filled in."""
        paths = {"path": self.path, "test": self.test}
        filled = {key: _NODE.sub(lambda m: format(node, m[1] or ""), at) for key, at in paths.items() if at}
        return self.model_copy(update=filled)


class DataSettings(SplitSettings):
    code_keys = ("name",)
    file_keys = (*SplitSettings.file_keys, "encoding")

    name: str = "digits"
    """A built-in data set, a format, or `file.py:function`; with a `path`, its suffix tells the format."""
    scale: Literal["auto", "none", "standard"] = "auto"
    """`auto` divides bytes by 255 and standardizes tables; `standard` does so by column or channel."""
    options: dict[str, Any] | None = None
    """Keyword arguments for your function."""

    ignore: list[str] | None = None
    """The columns of a table to leave out."""
    categorical: list[str] | None = None
    """Columns to read as categories, though they hold numbers or look like ids or free text."""
    numeric: list[str] | None = None
    """Columns to read as numbers, though they look like row numbers or ids."""
    missing: list[str] | None = None
    """Further cells that mean no value, such as `-999` or `unknown`."""
    header: bool | None = None
    """Whether the table has a header; by default its first rows tell."""
    decimal: Literal[".", ","] | None = None
    """The table's decimal mark; by default its numbers tell."""
    sheet: str | None = None
    """The sheet of an Excel workbook; by default the largest."""
    image_size: int | None = Field(default=None, gt=0, le=4096)
    """Scales and crops the images of a folder to squares of this side."""

    classes: list[str] | None = Field(default=None, min_length=2, max_length=MAX_CLASSES)
    """Declares the classes, in the order of the model's outputs; a number n stands for 0 to n − 1."""
    categories: dict[str, Annotated[list[str], Field(min_length=1)]] | None = None
    """Declares the categories of some columns, as in `{ sex = ["female", "male"] }`."""
    ranges: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] | None = None
    """Declares the values that are scaled to −1 and 1 in some columns, as in `{ age = [0, 100] }`."""
    encoding: str | None = None
    """Declares the whole encoding: an earlier model whose encoding is taken over, or a JSON file."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        return choice_or_reference("csv" if name.lower() in _TABLE_NAMES else name, NAMES)

    @field_validator("ignore", "categorical", "numeric", "missing", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value

    @field_validator("classes", mode="before")
    @classmethod
    def _counted(cls, value: Any) -> Any:
        return list(range(min(value, MAX_CLASSES + 1))) if isinstance(value, int) else _truths_as_text(value)

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        if classes and len(set(classes)) < len(classes):
            raise ValueError("names a class twice")
        return classes

    @field_validator("ranges")
    @classmethod
    def _rising(cls, ranges: dict[str, list[float]] | None) -> dict[str, list[float]] | None:
        for name, (low, high) in (ranges or {}).items():
            if low >= high:
                raise ValueError(f"{name} should go from low to high, not from {low:g} to {high:g}")
        return ranges

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        if self.path and "name" not in self.model_fields_set:
            object.__setattr__(self, "name", _BY_SUFFIX.get(Path(self.path).suffix.lower(), "images"))
        if "partition" not in self.model_fields_set and not self.fractions and self.name == "leaf":
            object.__setattr__(self, "partition", "users")

        if self.name in FORMATS and not self.path:
            raise InputError(f"data.path: missing. It says where the {self.name} data is.")
        if self.name == "digits" and (self.path or self.test):
            raise InputError(
                f"data.name: digits reads no files. For yours, choose from: {', '.join(FORMATS)}."
            )
        if self.options and self.name in NAMES:
            raise InputError(f"data.options: only your own function takes options, not {self.name}")
        for key in ("classes", "categories", "ranges") if self.encoding else ():
            if getattr(self, key):
                raise InputError(f"data.{key}: data.encoding declares that already. Give one of them.")
        as_text, as_numbers = (
            {fold(name) for name in (*(named or ()), *(declared or ()))}
            for named, declared in ((self.categorical, self.categories), (self.numeric, self.ranges))
        )
        for name in sorted(as_text & as_numbers):
            raise InputError(f"data: the column {name!r} is given as categories and as numbers")
        self._warn_of_idle_keys("name", _FORMAT_KEYS)
        return self


def _truths_as_text(names: Any) -> Any:
    return (
        [str(name).lower() if isinstance(name, bool) else name for name in names]
        if isinstance(names, list)
        else names
    )


def names_a_node(path: str | None) -> bool:
    return _NODE.search(path or "") is not None
