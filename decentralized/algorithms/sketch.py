"""A few of a model's weights, which tell cheaply how far all of them have moved."""

import math

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.flat import Flat

_RUN, _RUNS = 16, 32  # weights side by side, as in a line of the cache, and such runs in each tensor


class Sketcher:
    """Two sketches lie about as far apart as their vectors. Of a small tensor, a sketch has all weights."""

    def __init__(self, weights: Flat) -> None:
        self._weights, draw = weights, np.random.default_rng(0)
        self._places = [_places(tensor.numel(), draw) for tensor in weights.tensors]
        pairs = list(zip(weights.tensors, self._places, strict=True))
        starts = np.cumsum([0, *(tensor.numel() for tensor in weights.tensors)])
        self._indices = np.concatenate(
            [start + places for start, places in zip(starts, self._places, strict=False)]
        )
        self._scales = np.concatenate(
            [np.full(len(at), t.numel() / (len(at) or 1), np.float32) for t, at in pairs]
        )
        self._on_device: dict[tuple[int, torch.device], Tensor] = {}

    def take(self, vector: Tensor | None = None) -> np.ndarray | Tensor:
        """Of the weights, or of a flat vector. It stays on their device."""
        if vector is None and not self._weights.is_aliased:
            home = self._weights.tensors[0].device
            samples = (
                t.detach().take(self._kept(at, t.device)) for at, t in enumerate(self._weights.tensors)
            )
            return torch.cat([sample.to(home, torch.float32) for sample in samples])
        vector = self._weights.vector if vector is None else vector
        return vector.numpy().take(self._indices) if vector.is_cpu else vector[self._kept(-1, vector.device)]

    def distance(self, one: np.ndarray | Tensor, other: np.ndarray | Tensor | int = 0) -> float:
        """Infinite if either is not finite."""
        if isinstance(one, Tensor):
            gap = one - torch.as_tensor(other, device=one.device) if not isinstance(other, int) else one
            squares = float(gap.dot(gap * self._kept(-2, one.device)))
        else:
            with np.errstate(all="ignore"):
                difference = one - (other.cpu().numpy() if isinstance(other, Tensor) else other)
                squares = float(np.vdot(difference, difference * self._scales))
        return math.sqrt(squares) if squares < math.inf else math.inf

    def _kept(self, which: int, device: torch.device) -> Tensor:
        """A tensor's places, or with −2 and −1 the scales and all indices."""
        if (which, device) not in self._on_device:
            array = (self._scales, self._indices)[which] if which < 0 else self._places[which]
            self._on_device[which, device] = torch.from_numpy(array).to(device)
        return self._on_device[which, device]


def _places(length: int, draw: np.random.Generator) -> np.ndarray:
    if length <= _RUN * _RUNS:
        return np.arange(length)
    stretch = length // _RUNS
    firsts = np.arange(_RUNS) * stretch + draw.integers(stretch - _RUN + 1, size=_RUNS)
    return (firsts[:, None] + np.arange(_RUN)).ravel()
