"""How sites arrive at one encoding: from what the experiment declares, and from their summaries."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from decentralized.errors import InputError, suggest
from decentralized.tasks.data.encoding import (
    PIXEL_SCALE,
    Encoding,
    UnknownClassError,
    require_columns,
    require_shape,
)
from decentralized.tasks.data.samples import Samples, Unfit
from decentralized.tasks.data.spelling import pooled, some
from decentralized.tasks.data.summary import DataSummary, order_classes, pooled_labels

_WHY = "Under privacy, nothing is taken from the rows"
_UNFIT: dict[Unfit, str] = {"id": "an id", "row number": "a row number or id", "text": "free text"}


@dataclass(frozen=True)
class Agreement:
    """With `private`, neither a site's summary nor the encoding depends on any row."""

    private: bool
    has_classes: bool
    standardize: bool = False
    pixels: bool = False
    target: str | None = None
    """The column of the quantity to predict, if it is scaled as the inputs are."""
    labels_are_meant: bool = False
    """The user has listed them, so that none is a slip for another."""

    classes: list[str] | None = None
    categories: Mapping[str, list[str]] = field(default_factory=dict)
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    fixed: Encoding | None = None
    """What the experiment declares: some parts, or all of it."""

    def summary(self, train: Samples, test: Samples) -> DataSummary:
        """All that a site tells the others about its data."""
        for key, names in (("categories", self.categories), ("ranges", self.ranges)):
            for name in sorted(names.keys() - {*train.columns, self.target if key == "ranges" else None}):
                hint = suggest(name, train.columns) if train.columns else "It is no table."
                raise InputError(f"data.{key}: {train.origin} has no input column {name!r}. {hint:.300}")
        layout = DataSummary.of_layout(train, classes=self.has_classes, declared=self._digest())
        if self.private:
            self._require_declared(train)
            return layout
        measure = self.standardize and not self.fixed
        return layout.with_rows(train, test, moments=measure, target=measure and self.target is not None)

    def encoding(self, summaries: Mapping[str, DataSummary]) -> Encoding:
        """Merge `summaries`, which are named for messages. The first one sets the order of the columns."""
        require_alike(summaries)
        if self.fixed:
            return self.fixed
        every = list(summaries.values())
        left_out = _left_out(every)
        columns = [name for name in every[0].columns if name not in left_out]
        categories = {
            name: self.categories.get(name) or sorted(pooled([one.categories.get(name, []) for one in every]))
            for name in columns
            if name in self.categories or any(name in one.categories for one in every)
        }
        if every[0].columns and not any(categories.get(name, True) for name in columns):
            raise InputError(f"{next(iter(summaries))}: has no input. {_say_left_out(left_out)}".strip())
        numeric = [name for name in columns if name not in categories]
        return Encoding(
            shape=tuple(every[0].shape),
            columns=columns,
            classes=(self.classes or order_classes(pooled_labels(every)) or None)
            if self.has_classes
            else None,
            outputs=every[0].outputs,
            categories=categories,
            flagged=[name for name in numeric if any(name in one.missing for one in every)],
            left_out=left_out,
            **self._scaling(every, columns, numeric),
            **self._target_scaling(every),
        )

    def apply(self, encoding: Encoding, train: Samples, test: Samples) -> tuple[Samples, Samples]:
        """Training rows must keep to what is declared."""
        try:
            encoded = encoding.apply(train), encoding.apply(test)
        except UnknownClassError as error:
            if self.fixed or self.classes:
                way_out = f"Add it to data.{'encoding' if self.fixed else 'classes'} at every site."
            else:
                way_out = "The network fixed its classes when it started. Leave those samples out."
            raise InputError(f"{error}. {way_out}") from None
        for name, new in encoding.unknown(train).items():
            if self.fixed or name in self.categories:
                key = "data.encoding" if self.fixed else f"data.categories.{name}"
                raise InputError(
                    f"{train.origin}: column {name!r} has the category {new[0]!r:.60}, which {key} lacks. "
                    "Add it there at every site, or to data.missing."
                )
        return encoded

    def remarks(self, encoding: Encoding, *parts: Samples) -> Iterator[str]:
        """What the user should know about the way in which `parts` are read."""
        if encoding.left_out and not self.fixed:
            yield _say_left_out(encoding.left_out)
        scalable = [*encoding.columns, *filter(None, [self.target])]
        raw = [name for name in scalable if name not in {*encoding.categories, *self.ranges}]
        if self.private and self.standardize and raw and not self.fixed:
            yield f"{_WHY}, so these columns are not scaled: {some(raw, 5)}. Give their data.ranges."
        for samples in parts:
            yield from say_unknown(encoding, samples)

    def _digest(self) -> str:
        declared = [self.classes, self.categories, self.ranges, self.fixed and self.fixed.describe()]
        text = json.dumps([self.private, *declared], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:12] if self.private or any(declared) else ""

    def _require_declared(self, train: Samples) -> None:
        if self.fixed:
            return
        if self.has_classes and not self.classes:
            raise InputError(f'data.classes: missing. {_WHY}: list the classes, as in ["no", "yes"].')
        for name in train.columns:
            if (reason := train.unfit.get(name)) and reason != "id":
                raise InputError(
                    f"{train.origin}: column {name!r} looks like {_UNFIT[reason]}. {_WHY}: name it in "
                    f"data.ignore, or to use it in data.{'categories' if reason == 'text' else 'ranges'}."
                )
            if not reason and name in train.categories and name not in self.categories:
                raise InputError(
                    f"data.categories.{name}: missing. {_WHY}: list the categories of that column, "
                    "or name it in data.ignore."
                )

    def _scaling(
        self, summaries: list[DataSummary], columns: list[str], numeric: list[str]
    ) -> dict[str, Any]:
        measured = [summary for summary in summaries if summary.count and summary.mean and not self.private]
        if not (measured or self.ranges):
            return {"scale": PIXEL_SCALE} if self.pixels else {}
        ones = np.ones(len(columns))
        mean, scale = (
            _pooled_moments([one.moments(columns) for one in measured]) if measured else (0 * ones, ones)
        )
        for at, name in enumerate(columns):
            if name in self.ranges or name not in numeric:
                low, high = self.ranges.get(name, (-1, 1))
                mean[at], scale[at] = (low + high) / 2, (high - low) / 2
        return {"mean": mean.tolist(), "scale": scale.tolist()}

    def _target_scaling(self, summaries: list[DataSummary]) -> dict[str, Any]:
        if self.target and self.target in self.ranges:
            low, high = self.ranges[self.target]
            return {"target_mean": (low + high) / 2, "target_scale": (high - low) / 2}
        moments = [np.c_[[*one.target, one.count]] for one in summaries if one.target]
        if self.private or not moments:
            return {}
        mean, deviation = _pooled_moments(moments)
        return {"target_mean": mean.item(), "target_scale": deviation.item()}


def require_alike(summaries: Mapping[str, DataSummary]) -> None:
    """Refuse sites that can have no encoding in common."""
    (origin, first), *_ = summaries.items()
    spare = _left_out(list(summaries.values()))
    for other, summary in summaries.items():
        ours, theirs = ([name for name in one.columns if name not in spare] for one in (first, summary))
        require_columns(origin, ours, other, theirs)
        if not (first.columns and summary.columns):
            require_shape(origin, first.shape, other, summary.shape)
        if (summary.labels is None, summary.outputs) != (first.labels is None, first.outputs):
            raise InputError(f"{other} and {origin} have different kinds of targets")
        if first.declared != summary.declared:
            keys = "data.classes, data.categories, data.ranges, data.encoding or [privacy]"
            raise InputError(f"{other} and {origin} differ in {keys}. All sites need the same.")
    worded = {name: other for other, summary in summaries.items() for name in summary.categories}
    for other, summary in summaries.items():
        for name in sorted(name for name in worded if name not in spare and summary.has_numbers(name)):
            raise InputError(
                f"column {name!r} holds text at {worded[name]}, and only numbers at {other}. Name it in "
                "data.categorical at every site, or add the text to data.missing if it means no value."
            )


def say_unknown(encoding: Encoding, samples: Samples) -> Iterator[str]:
    for name, new in encoding.unknown(samples).items():
        yield (
            f"{samples.origin}: column {name!r}: the model was not trained on {some(new, 5)}, read as missing"
        )


def _left_out(summaries: list[DataSummary]) -> dict[str, Unfit]:
    """One site is enough to spot an id. But at a small site even categories look like free text."""

    def is_outvoted(name: str) -> bool:
        against = sum(one.count for one in summaries if name in one.categories)
        return against > sum(one.count for one in summaries if name in one.unfit)

    found = {name: reason for one in reversed(summaries) for name, reason in one.unfit.items()}
    return {name: reason for name, reason in found.items() if reason != "text" or not is_outvoted(name)}


def _pooled_moments(moments: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation that the pooled rows would have, by the law of total variance."""
    means, within, counts = np.swapaxes(moments, 0, 1).copy()
    counts[:, counts.sum(axis=0) == 0] = 1  # a column with no value anywhere
    mean = np.average(means, axis=0, weights=counts)
    deviation = np.sqrt(np.average(within + (means - mean) ** 2, axis=0, weights=counts))
    deviation[deviation <= 1e-12 * np.abs(mean)] = 1  # a constant column, up to rounding
    return mean, deviation


def _say_left_out(left_out: Mapping[str, Unfit]) -> str:
    named = ", ".join(f"{name!r:.40} ({_UNFIT[reason]})" for name, reason in left_out.items())
    way_out = "To use a column, name it in data.numeric or data.categorical."
    return f"Left out of the inputs: {named:.400}. {way_out}" if left_out else ""
