"""The two ends of the scale: everything, and nothing."""

import torch
from torch import Tensor

from decentralized.algorithms.flat import as_tensor
from decentralized.algorithms.parts import Context, View
from decentralized.algorithms.sharing.base import Payload, Share, Sharing
from decentralized.codecs.values import Precision, decode_values, encode_values
from decentralized.errors import WireError


class Full(Sharing):
    """Send the whole model: x = Σ_j W_ij y_j."""

    class Settings(Sharing.Settings):
        precision: Precision = "fp32"
        """How the values are rounded for sending. `fp32` loses nothing."""

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.length = len(x)

    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        return Share({"values": encode_values(y.numpy(), self.settings.precision)}, y)

    def receive(self, neighbour: int, payload: Payload) -> View:
        return View(as_tensor(decode_values(payload["values"], self.length, self.settings.precision)))


class Alone(Sharing):
    """Train alone, from the common initial model."""

    silent = True

    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        return Share({}, y, y.new_empty(0, dtype=torch.int64))

    def receive(self, neighbour: int, payload: Payload) -> View:
        raise WireError("a model, to a node that trains alone")
