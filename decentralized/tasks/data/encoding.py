"""How raw samples become a model's inputs and targets. It is plain data, and is stored with the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from decentralized.errors import InputError
from decentralized.settings import Settings
from decentralized.tasks.data.samples import Samples, Unfit, label_names
from decentralized.tasks.data.spelling import positions

Size = Annotated[int, Field(gt=0, le=1 << 24)]
Array = TypeVar("Array", bound=Any)
PIXEL_SCALE = [255.0]


class UnknownClassError(InputError):
    def __init__(self, origin: str, label: str, classes: Sequence[str]) -> None:
        super().__init__(
            f"{origin}: has the class {label!r:.60}, and the model only {', '.join(classes):.200}"
        )
        self.label = label


class Encoding(Settings):
    """A number becomes (x − mean) / scale, and 0 if it is missing.

    A table's inputs are its numbers, then a flag for each of `flagged`, and then one for each category.
    """

    shape: tuple[Size, ...] = Field((), max_length=8)
    """Of one sample as the model takes it. For a table it follows from the rest."""
    columns: list[str] = Field([])
    """The columns of a table that are read, in order."""
    classes: list[str] | None = Field(None, min_length=1)
    """In the order of the model's outputs. None if it predicts quantities."""
    outputs: Size = 1
    """How many classes or quantities there are."""
    mean: list[float] = Field([0.0])
    scale: list[PositiveFloat] = Field([1.0])
    """One for all, or one for each column or channel."""
    categories: dict[str, list[str]] = Field({})
    """Of the columns that hold no numbers. A missing or unknown value sets none of their flags."""
    flagged: list[str] = Field([])
    """The columns of numbers that have a flag to say that the value is missing."""
    left_out: dict[str, Unfit] = Field({})
    """The columns that were found to be no inputs."""
    target_mean: float = 0.0
    target_scale: PositiveFloat = 1.0
    """A quantity is `target_mean` + `target_scale` × the model's output."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if len(set(self.columns)) < len(self.columns) or {*self.categories, *self.flagged} - set(
            self.columns
        ):
            raise ValueError("columns should name each column once, those of categories and flagged included")
        if self.columns:
            flags = len(self.flagged) + sum(map(len, self.categories.values()))
            object.__setattr__(self, "shape", (len(self.columns) - len(self.categories) + flags,))
        if self.classes:
            object.__setattr__(self, "outputs", len(self.classes))
        if not self.shape:
            raise ValueError("needs columns or a shape")
        if {len(self.mean), len(self.scale)} - {1, len(self.columns) or self.shape[0]}:
            raise ValueError("mean and scale should have one number, or one for each column or channel")
        return self

    @classmethod
    def described(cls, description: Mapping[str, Any], origin: object) -> Self:
        """From a model's description, whose keys about the model and its files are not needed here."""
        try:
            return cls.parse({key: description[key] for key in description if key not in _OTHER_KEYS})
        except InputError as error:
            raise InputError(f"{origin}: not an encoding that this version reads: {error}") from None

    def describe(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @property
    def is_scaled(self) -> bool:
        return (self.mean, self.scale) != ([0], [1])

    def apply(self, samples: Samples) -> Samples:
        """`samples` with these columns, categories and classes. `inputs` does the rest, by batch."""
        validation = None if samples.validation is None else self.apply(samples.validation)
        return replace(self.arrange(samples), y=self._targets(samples), validation=validation)

    def arrange(self, samples: Samples) -> Samples:
        """`apply`, but for the labels."""
        spare = self.left_out.keys() | samples.unfit.keys() - set(self.columns)
        columns = [name for name in samples.columns if name not in spare]
        require_columns("the training data", self.columns, samples.origin, columns)
        if not self.columns:
            require_shape("the training data", self.shape, samples.origin, samples.x.shape[1:])
            return samples
        x = samples.x
        if list(samples.columns) != self.columns or self.categories:
            position = {name: at for at, name in enumerate(samples.columns)}
            x = x.take([position[name] for name in self.columns], axis=1)
        for at, name in enumerate(self.columns):
            if name in self.categories:
                present, names, codes = _categories_of(samples, name, slice(None))
                found = np.array(positions(names, self.categories[name]), float)
                x[present, at] = np.where(found < 0, np.nan, found)[codes]
            elif words := samples.categories.get(name):
                raise InputError(
                    f"{samples.origin}: column {name!r} holds text, such as {words[-1]!r:.40}, "
                    "and the model takes numbers there. If it means no value, add it to data.missing."
                )
        categories = {name: tuple(known) for name, known in self.categories.items()}
        return replace(samples, x=x, columns=tuple(self.columns), categories=categories, unfit={})

    def unknown(self, samples: Samples) -> dict[str, list[str]]:
        """By column, the categories in the rows of `samples` that the model has no input for."""
        found = {}
        for name in filter(self.categories.__contains__, samples.columns):
            known = self.categories[name]
            _, names, _ = _categories_of(samples, name, samples.rows)
            if new := [each for each, at in zip(names, positions(names, known), strict=True) if at < 0]:
                found[name] = new
        return found

    def inputs(self, x: np.ndarray) -> np.ndarray:
        """For some rows of what `apply` returns."""
        if (self.mean, self.scale) == ([0], PIXEL_SCALE):
            scaled = np.divide(x, np.float32(255), dtype=np.float32)
        else:
            scaled = ((x - self._moments[0]) / self._moments[1]).astype(np.float32) if self.is_scaled else x
        if not self.columns:
            return scaled
        scaled = np.where(np.isnan(scaled), 0, scaled)
        if not (self.categories or self.flagged):
            return scaled
        numeric, flagged, column, code = self._layout
        return np.hstack([scaled[:, numeric], np.isnan(x[:, flagged]), x[:, column] == code])

    def targets(self, y: np.ndarray) -> np.ndarray:
        """What the model should put out for some labels of `apply`."""
        return y if self.classes else (y - self.target_mean) / self.target_scale

    def in_own_units(self, outputs: Array) -> Array:
        """Undoes `targets`. A model of your own may return anything, if its targets are not scaled."""
        if (self.target_mean, self.target_scale) == (0, 1):
            return outputs
        return outputs * self.target_scale + self.target_mean

    @cached_property
    def _moments(self) -> list[np.ndarray]:
        return [np.reshape(values, (-1, *[1] * (len(self.shape) - 1))) for values in (self.mean, self.scale)]

    @cached_property
    def _layout(self) -> list[np.ndarray]:
        """The columns of the numbers and of the flagged ones, and the column and code of each category."""
        at = {name: position for position, name in enumerate(self.columns)}
        pairs = [(at[name], code) for name in at for code in range(len(self.categories.get(name, ())))]
        numeric = [at[name] for name in at if name not in self.categories]
        parts = numeric, [at[name] for name in self.flagged], [c for c, _ in pairs], [c for _, c in pairs]
        return [np.array(part, np.int64) for part in parts]

    def _targets(self, samples: Samples) -> np.ndarray:
        if self.classes is None:
            if samples.y.dtype.kind in "US" and len(samples):
                raise InputError(f"{samples.origin}: train.loss needs numbers as targets, not text")
            if (count := int(np.prod(samples.y.shape[1:]))) != self.outputs:
                raise InputError(
                    f"{samples.origin}: has {count} targets a sample, and the model {self.outputs}"
                )
            return samples.y.astype(np.float32)
        names, name_of_sample = label_names(samples)
        found = positions(names, self.classes)
        if -1 in found:
            raise UnknownClassError(samples.origin, names[found.index(-1)], self.classes)
        return np.array(found, np.int64)[name_of_sample]


_OTHER_KEYS = ("format", "model", "data", "loss", "alpha")


def _categories_of(samples: Samples, name: str, rows: Any) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Which of `rows` have a value in the column, the distinct values as text, and the position of each."""
    column = samples.x[rows, samples.columns.index(name)]
    values, codes = np.unique(column[present := ~np.isnan(column)], return_inverse=True)
    words = samples.categories.get(name)  # or this file has only numbers there
    return present, [words[int(value)] if words else f"{value:.15g}" for value in values], codes


def require_columns(origin: str, columns: Sequence[str], other: str, other_columns: Sequence[str]) -> None:
    if odd := set(columns) ^ set(other_columns):
        has, lacks = (origin, other) if min(odd) in columns else (other, origin)
        raise InputError(f"{lacks} lacks the input column {min(odd)!r}, which {has} has")


def require_shape(origin: str, shape: Sequence[int], other: str, other_shape: Sequence[int]) -> None:
    if tuple(shape) != tuple(other_shape):
        raise InputError(f"{other} has inputs of shape {tuple(other_shape)}, and {origin} of {tuple(shape)}")
