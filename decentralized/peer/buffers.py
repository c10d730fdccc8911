"""Float buffers on their way, such as BatchNorm's statistics. One that has not changed stays at home."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.flat import Flat, as_tensor
from decentralized.algorithms.model import FlatModel
from decentralized.codecs.entropy import Buffer
from decentralized.codecs.values import decode_values, encode_values, unpack_codes

Changed = list[tuple[slice, Tensor]]  # each buffer's place in the flat vector, and its values

_LATE_GAIN = 0.5  # a mean that comes a round late would make a node's buffers oscillate if it counted in full


def encode_changed(buffers: Flat, before: Tensor) -> bytes:
    """A bit for each buffer, and the values of those that differ from `before`. Nothing if none does."""
    now, old = buffers.array, before.numpy()
    flags = [not np.array_equal(now[span], old[span]) for span in buffers.spans]
    values = (encode_values(now[span]) for span in compress(buffers.spans, flags))
    return b"".join([np.packbits(flags).tobytes(), *values]) if any(flags) else b""


def decode_changed(buffers: Flat, data: Buffer) -> Changed:
    if not len(data):
        return []
    head = -(-len(buffers.spans) // 8)
    spans = list(compress(buffers.spans, unpack_codes(data[:head], len(buffers.spans), 1)))
    sizes = [span.stop - span.start for span in spans]
    values = as_tensor(decode_values(data[head:], sum(sizes)))
    return list(zip(spans, values.split(sizes), strict=True)) if spans else []


def overlaid(own: Tensor, changed: Changed) -> Tensor:
    theirs = own.clone()
    for span, values in changed:
        theirs[span] = values
    return theirs


class CommonBuffers:
    """Those of the common model. Each round's mean replaces the last."""

    def __init__(self, model: FlatModel) -> None:
        self._model, self._flat = model, model.buffers
        self.vector = model.buffers.read().clone()
        self.sent: dict[int, Tensor] = {}  # by round, while the steps go on without its mean
        self._known: dict[int, Tensor] = {}  # and the common ones that its updates were compared with
        self._sums: dict[tuple[int, int], tuple[Tensor, float]] = {}  # by span: of values, and of weights
        self._weight = 0.0  # of all updates

    @contextmanager
    def laying_out(self) -> Iterator[None]:
        """The model gains or loses buffers in the block. The vector takes the new ones from it."""
        before = dict(zip(self._model.buffer_layers, self._flat.split(self.vector), strict=True))
        yield
        self.vector, self.sent, self._known = self._model.buffers.read().clone(), {}, {}
        for layer, values in zip(self._model.buffer_layers, self._flat.split(self.vector), strict=True):
            values.copy_(before.get(layer, values))

    def encode(self) -> bytes:
        self._model.buffers.read()
        return encode_changed(self._flat, self.vector)

    def decode(self, data: bytes) -> Changed:
        return decode_changed(self._flat, data)

    def add(self, theirs: Changed, weight: float) -> None:
        self._weight += weight
        for span, values in theirs if weight else ():
            total, weights = self._sums.get((span.start, span.stop)) or (torch.zeros_like(values), 0.0)
            self._sums[span.start, span.stop] = total.add_(values, alpha=weight), weights + weight

    def end_round(self, round: int) -> None:
        """All of its updates have been added. Nodes that have left a buffer out count with the common one."""
        known = self._known.pop(round, self.vector)
        while self._sums:
            (start, stop), (total, weights) = self._sums.popitem()
            total.add_(known[start:stop], alpha=self._weight - weights)
            self.vector[start:stop].lerp_(total.div_(self._weight), min(1.0, self._weight))
        self._weight = 0.0

    def fly(self, round: int) -> None:
        self.sent[round] = self._flat.vector.clone()
        self._known = {last: self._known[last] for last in self._known.keys() & {round - 1}}
        self._known[round] = self.vector.clone()

    def land(self, round: int) -> None:
        """What the steps have done since that round is kept, and a variance stays positive."""
        if (sent := self.sent.pop(round, None)) is not None and len(sent):
            own = self._model.buffers.read()
            moved = own.add(self.vector - sent, alpha=_LATE_GAIN)
            self._flat.move(torch.where((moved <= 0) & (own > 0) & (self.vector > 0), own, moved))

    def settle(self) -> None:
        """The model takes the common ones."""
        self.sent.clear()
        self._model.buffers.move(self.vector)

    def differ(self) -> bool:
        return not torch.equal(self._model.buffers.read(), self.vector)

    def state_dict(self) -> dict[str, Any]:
        return {
            "buffers": self.vector.clone(),
            "buffers sent": dict(self.sent),
            "buffers known": dict(self._known),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.vector.copy_(state["buffers"])
        self.sent = {round: sent.clone() for round, sent in state["buffers sent"].items()}
        self._known = {round: known.clone() for round, known in state["buffers known"].items()}
