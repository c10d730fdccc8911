"""The float buffers of the common model, such as BatchNorm's statistics."""

from typing import Any

import torch
from torch import Tensor

from decentralized.algorithms.flat import FlatModel, as_tensor
from decentralized.codecs.entropy import Buffer
from decentralized.codecs.values import decode_values, encode_values

_LATE_GAIN = 0.5  # a mean that comes a round late would make a node's buffers oscillate if it counted in full


class CommonBuffers:
    """They travel whole, and each round's mean replaces the last."""

    def __init__(self, model: FlatModel) -> None:
        self._model = model
        self.vector = model.buffers.read().clone()
        self.sent: dict[int, Tensor] = {}  # by round, while the steps go on without its mean
        self._total, self._weight = torch.zeros_like(self.vector), 0.0

    def encode(self) -> Buffer:
        return encode_values(self._model.buffers.read().numpy())

    def decode(self, data: bytes) -> Tensor | None:
        return as_tensor(decode_values(data, len(self.vector))) if data else None

    def add(self, theirs: Tensor | None, weight: float) -> None:
        if theirs is not None:
            self._total.add_(theirs, alpha=weight)
            self._weight += weight

    def end_round(self) -> None:
        """All of its updates have been added."""
        if self._weight:
            self.vector.lerp_(self._total.div_(self._weight), min(1.0, self._weight))
            self._total.zero_()
            self._weight = 0.0

    def fly(self, round: int) -> None:
        self.sent[round] = self._model.buffers.vector.clone()

    def land(self, round: int) -> None:
        """What the steps have done since that round is kept, and a variance stays positive."""
        if (sent := self.sent.pop(round, None)) is not None and len(sent):
            own = self._model.buffers.read()
            moved = own.add(self.vector - sent, alpha=_LATE_GAIN)
            self._model.buffers.write(torch.where((moved <= 0) & (own > 0) & (self.vector > 0), own, moved))

    def settle(self) -> None:
        """The model takes the common ones."""
        self.sent.clear()
        self._model.buffers.write(self.vector)

    def differ(self) -> bool:
        return not torch.equal(self._model.buffers.read(), self.vector)

    def state_dict(self) -> dict[str, Any]:
        return {"buffers": self.vector.clone(), "buffers sent": dict(self.sent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.vector.copy_(state["buffers"])
        self.sent = {round: sent.clone() for round, sent in state["buffers sent"].items()}
