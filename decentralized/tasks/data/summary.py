"""What a node tells the others about its data, and the classes of all sites together.

It tells names, counts and moments, and never a row. One site alone may well hold a single class.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from decentralized.errors import InputError, NodeError
from decentralized.tasks.data.encoding import Size
from decentralized.tasks.data.samples import MAX_CLASSES, Samples, Unfit, label_names
from decentralized.tasks.data.spelling import lookalikes, pooled, positions, some

_CHUNK = 1 << 20  # numbers taken at a time, so that images never exist as floats all at once

Count = Annotated[int, Field(ge=0, le=1 << 40)]


class DataSummary(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    shape: list[Size] = Field(min_length=1, max_length=8)
    columns: list[str]
    labels: list[str] | None
    """None if the targets are quantities, not classes."""
    only_train: list[str] = []
    only_test: list[str] = []
    """The labels that the test data lacks, and those that the training data lacks."""
    outputs: Size
    """How many quantities a sample has."""
    count: Count = 0
    mean: list[Annotated[float, Field(ge=-1e39, le=1e39)]] = []
    variance: list[Annotated[float, Field(ge=0, le=1e78)]] = []
    """Moments along the first axis of a sample: by column or by channel. Empty if not needed."""

    declared: str = ""
    """A digest of what the experiment declares about the encoding, if anything."""
    unfit: dict[str, Unfit] = {}
    """The columns that are no inputs. Nothing else is told about them."""
    categories: dict[str, list[str]] = {}
    missing: dict[str, Count] = {}
    """How many of the training rows have no value, for each column where some have none."""
    target: list[Annotated[float, Field(ge=-1e39, le=1e78)]] = []
    """The mean and the variance of a quantity that is to be scaled."""

    @classmethod
    def of_layout(cls, train: Samples, *, classes: bool, declared: str) -> "DataSummary":
        """Only names and shapes, which an empty file would have too."""
        if not classes and train.y.dtype.kind in "US" and len(train):
            raise InputError(f"{train.origin}: train.loss needs numbers as targets, not {str(train.y[0])!r}")
        return cls.model_construct(
            shape=list(train.x.shape[1:]),
            columns=list(train.columns),
            labels=[] if classes else None,
            outputs=int(np.prod(train.y.shape[1:])),
            declared=declared,
            unfit={name: reason for name, reason in train.unfit.items() if reason == "id"},
        )

    def with_rows(self, train: Samples, test: Samples, *, moments: bool, target: bool) -> Self:
        """With all that is learnt from the rows."""
        learnt: dict[str, Any] = {
            "count": len(train),
            "unfit": dict(train.unfit),
            "categories": {},
            "missing": {},
        }
        if self.labels is not None:
            trained = set(label_names(train)[0])
            tested = {
                label
                for part in (test, train.validation)
                if part is not None
                for label in label_names(part)[0]
            }
            learnt["labels"] = sorted(trained | tested)
            learnt |= {"only_train": sorted(trained - tested), "only_test": sorted(tested - trained)}
        if target and len(train):
            quantities = train.y[train.rows].astype(float)
            learnt["target"] = [float(quantities.mean()), float(quantities.var())]
        mean, variance = _moments(train) if moments and len(train) else (np.zeros(0), np.zeros(0))
        for at, name in enumerate(train.columns):
            if name in train.unfit or name in train.categories:
                mean[at : at + 1] = variance[at : at + 1] = 0
            if name not in train.unfit:
                absent = np.isnan(column := train.x[train.rows, at])
                if name in train.categories:
                    codes = np.unique(column[~absent])
                    learnt["categories"][name] = [train.categories[name][int(code)] for code in codes]
                elif absent.any():
                    learnt["missing"][name] = int(absent.sum())
        return self.model_copy(update=learnt | {"mean": mean.tolist(), "variance": variance.tolist()})

    def told(self) -> dict[str, Any]:
        """A resumed node must tell what it told before, so fields that came later are absent while empty."""
        later = ("declared", "unfit", "categories", "missing", "target")
        return self.model_dump(exclude={key for key in later if not getattr(self, key)})

    @classmethod
    def received(cls, value: Any, node: int) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            problem = " ".join([*map(str, first["loc"]), first["msg"]])
            raise NodeError(f"node {node} sent a malformed summary of its data: {problem:.200}") from None

    @property
    def trained(self) -> set[str]:
        return set(self.labels or ()) - set(self.only_test)

    @property
    def tested(self) -> set[str]:
        return set(self.labels or ()) - set(self.only_train)

    def has_numbers(self, column: str) -> bool:
        return column not in {*self.categories, *self.unfit} and self.missing.get(column, 0) < self.count

    def moments(self, columns: Sequence[str]) -> np.ndarray:
        """The means, the variances and the counts of values: of `columns`, or else of all channels."""
        if not columns:
            return np.array([self.mean, self.variance, [self.count] * len(self.mean)])
        at = {name: position for position, name in enumerate(self.columns)}
        counts = [self.count - self.missing.get(name, 0) for name in self.columns]
        return np.array([self.mean, self.variance, counts])[:, [at[name] for name in columns]]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.mean) != len(self.variance) or len(self.mean) not in (0, self.shape[0]):
            raise ValueError("the moments do not fit the shape")
        if self.target and (len(self.target) != 2 or self.target[1] < 0 or not self.count):
            raise ValueError("the target's moments are not those of any rows")
        if self.columns and [len(set(self.columns)), len(self.columns)] != self.shape * 2:
            raise ValueError("the columns do not fit the shape")
        if {*self.unfit, *self.categories, *self.missing} - set(self.columns):
            raise ValueError("it describes a column that it does not have")
        if any(count > self.count for count in self.missing.values()):
            raise ValueError("more values are missing than it has rows")
        return self


def _moments(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Of the values that are not missing."""
    x, rows = samples.x, samples.rows
    chunks = np.array_split(rows, min(len(rows), 1 + len(rows) * x[0].size // _CHUNK))
    others = (0, *range(2, x.ndim))
    count = np.maximum(sum((~np.isnan(x[chunk])).sum(others, keepdims=True) for chunk in chunks), 1)
    mean = (
        np.sum([np.nansum(x[chunk], others, np.float64, keepdims=True) for chunk in chunks], axis=0) / count
    )
    variance = np.sum([np.nansum(np.square(x[chunk] - mean), others) for chunk in chunks], axis=0)
    return mean.ravel(), variance / count.ravel()


def order_classes(labels: set[str]) -> list[str]:
    """Whole numbers from 0 are their own class indices, gaps included. Other labels are sorted."""
    if not all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", label) for label in labels):
        return sorted(labels)
    numbers = sorted(map(int, labels))
    if numbers and numbers[0] == 0 and numbers[-1] < MAX_CLASSES:
        numbers = list(range(numbers[-1] + 1))
    return [str(number) for number in numbers]


def pooled_labels(summaries: Collection[DataSummary]) -> set[str]:
    return pooled([labels for summary in summaries for labels in (summary.trained, summary.tested)])


def check_classes(summaries: Mapping[str, DataSummary], declared: bool) -> None:
    """Refuse labels from which nothing can be learnt. `summaries` are those of all sites, by name."""
    origin = next(iter(summaries)) if len(summaries) == 1 else "the data of all nodes"
    trained = pooled([summary.trained for summary in summaries.values()])
    tested = {label for summary in summaries.values() for label in summary.tested}
    if len(trained) == 1:
        raise InputError(
            f"{origin}: has only one class, {some(sorted(trained), 3)}, so there is nothing to tell apart. "
            "Check data.label, or that data.path is the folder just above those of the classes."
        )
    if trained and tested and max(positions(tested, list(trained))) < 0:
        raise InputError(
            f"{origin}: no test label ({some(sorted(tested), 3)}) "
            f"is among the training labels ({some(sorted(trained), 3)})"
        )
    for first, second, *_ in () if declared else lookalikes(pooled_labels(summaries.values())):
        raise InputError(
            f"{origin}: the labels {first!r:.40} and {second!r:.40} differ only by a mark. "
            "Spell them alike, or list all classes in data.classes."
        )
    count = sum(summary.count for summary in summaries.values())
    if len(trained) >= max(20, 0.8 * count):
        logging.getLogger(__name__).warning(
            f"{origin}: has {len(trained):,} classes for {count:,} training samples. "
            'Name the right column in data.label, or set train.loss = "mse" to predict a quantity.'
        )
