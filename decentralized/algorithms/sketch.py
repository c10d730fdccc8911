"""A few of a model's weights, which tell cheaply how far all of them have moved."""

import math

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.flat import Flat, real
from decentralized.compiled import Floats, FloatsOut, Ints, compiled, floats

_RUN, _RUNS = 16, 16  # weights side by side, as in a line of the cache, and such runs in each tensor
_SCALES, _INDICES = -2, -1


class Sketcher:
    """It samples each tensor alike, and takes a small one whole."""

    def __init__(self, weights: Flat) -> None:
        self._weights, self.tensors, draw = weights, weights.tensors, np.random.default_rng(0)
        self._places = [_places(span.stop - span.start, draw) for span in weights.spans]
        layers = list(zip(weights.spans, self._places, strict=True))
        self._indices = np.concatenate([span.start + at for span, at in layers])
        scales = [(span.stop - span.start) / (len(at) or 1) for span, at in layers]
        self._scales = np.repeat(np.array(scales, np.float32), list(map(len, self._places)))
        self._seen: np.ndarray | Tensor = np.zeros_like(self._scales)
        self._on_device: dict[tuple[int, torch.device], Tensor] = {}

    def look(self) -> float:
        """How far the weights have moved since the last look. Infinite if they are not finite."""
        if isinstance(self._seen, np.ndarray) and self._weights.is_aliased:
            return _root(_compare(self._weights.array, self._indices, self._scales, self._seen))
        home, tensors = self._weights.tensors[0].device, enumerate(self._weights.tensors)
        samples = (real(tensor).take(self._kept(at, tensor.device)) for at, tensor in tensors)
        before, self._seen = self._seen, torch.cat([sample.to(home, torch.float32) for sample in samples])
        return self._length(
            self._seen - (before if isinstance(before, Tensor) else torch.from_numpy(before)).to(home)
        )

    def norm(self, vector: Tensor) -> float:
        """Of a flat vector, on any device."""
        if vector.is_cpu and vector.dtype == torch.float32:
            return _root(_compare(floats(vector), self._indices, self._scales, np.zeros_like(self._scales)))
        return self._length(vector[self._kept(_INDICES, vector.device)].float())

    def _length(self, sketch: Tensor) -> float:
        return _root(float(sketch.dot(sketch * self._kept(_SCALES, sketch.device))))

    def _kept(self, which: int, device: torch.device) -> Tensor:
        """A tensor's places, or else the scales or all indices."""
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


def _root(squares: float) -> float:
    return math.sqrt(squares) if squares < math.inf else math.inf


@compiled()
def _compare(vector: Floats, indices: Ints, scales: Floats, seen: FloatsOut) -> float:
    """Returns the squared distance from `seen`, which it brings up to date."""
    assert len(indices) == len(scales) == len(seen)
    total = 0.0
    for i in range(len(seen)):
        value = vector[np.uint64(indices[i])]
        total += scales[i] * np.float64(value - seen[i]) ** 2
        seen[i] = value
    return total
