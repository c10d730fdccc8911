"""Texts as tokens, and a model's predictions for a batch of them."""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralized.tasks.data.samples import Samples
from decentralized.tasks.text.base import Base

_TEXTS_AT_ONCE = 256
TOKENS_AT_ONCE = 256  # in scoring: a node keeps whatever memory its activations once took


class Batch(NamedTuple):
    ids: Tensor
    mask: Tensor
    labels: Tensor | None
    """None if each token is the label of those before it."""

    def predict(self, model: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        """Logits and targets, with a row for each text, or for each token but the first."""
        logits = model(input_ids=self.ids, attention_mask=self.mask).logits.float()
        if self.labels is not None:
            return logits, self.labels
        real = self.mask[:, 1:].bool()
        return logits[:, -self.ids.shape[1] : -1][real], self.ids[:, 1:][real]  # after any virtual tokens


class Tokens:
    """A text to classify is cut off at `model.max_length`. One to continue is cut into several rows."""

    def __init__(self, samples: Samples, base: Base, device: torch.device) -> None:
        causal = base.settings.objective == "causal"
        texts = list(filter(None, (_windows if causal else _beginnings)(samples, base)))
        self._ids = [row for text in texts for row in text]
        self.texts = [range(*ends) for ends in pairwise(accumulate(map(len, texts), initial=0))]  # their rows
        self._labels = None if causal else torch.from_numpy(samples.y[samples.rows])
        self.rows = np.arange(len(self._ids))
        self._padding, self._device = base.padding, device

    def __len__(self) -> int:
        return len(self._ids)

    def batch(self, rows: np.ndarray) -> Batch:
        lengths = torch.tensor([len(self._ids[row]) for row in rows], device="cpu")
        mask = torch.arange(int(lengths.max()), device="cpu") < lengths[:, None]
        ids = torch.full(mask.shape, self._padding, device="cpu")
        ids[mask] = torch.from_numpy(np.concatenate([self._ids[row] for row in rows])).long()
        labels = None if self._labels is None else self._labels[rows].to(self._device)
        return Batch(ids.to(self._device), mask.long().to(self._device), labels)

    def by_length(self, rows: np.ndarray | None = None) -> Iterator[Batch]:
        """`rows`, or all, in batches that need next to no padding."""
        waiting = np.array(sorted(range(len(self)) if rows is None else rows, key=self.length, reverse=True))
        while len(waiting):
            taken, waiting = np.split(waiting, [max(1, TOKENS_AT_ONCE // self.length(waiting[0]))])
            yield self.batch(taken)

    def shuffle_targets(self, rng: np.random.Generator) -> None:
        """The labels among the rows, or else the tokens within each."""
        if self._labels is None:
            self._ids = [rng.permutation(row) for row in self._ids]
        else:
            self._labels = self._labels[rng.permutation(len(self))]

    def length(self, row: int) -> int:
        return len(self._ids[row])


def _beginnings(samples: Samples, base: Base) -> Iterator[list[np.ndarray]]:
    for ids in _encode(samples, base, truncation=True, max_length=base.settings.max_length):
        yield [np.array(ids or [base.padding], np.int32)]


def _windows(samples: Samples, base: Base) -> Iterator[list[np.ndarray]]:
    """They overlap by one token, so that each is predicted once. A text ends with the token that says so."""
    end, length = base.tokenizer.eos_token_id, base.settings.max_length
    for ids in _encode(samples, base, verbose=False):
        whole = np.array(ids if end is None or ids[-1:] == [end] else [*ids, end], np.int32)
        yield [whole[start : start + length] for start in range(0, len(whole) - 1, length - 1)]


def _encode(samples: Samples, base: Base, **options: Any) -> Iterator[list[int]]:
    for start in range(0, len(samples), _TEXTS_AT_ONCE):
        texts = samples.x[samples.rows[start : start + _TEXTS_AT_ONCE], 0].tolist()
        yield from base.tokenizer(texts, **options)["input_ids"]
