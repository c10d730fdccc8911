"""Sending the values of some coordinates: those that changed most, or a random subset."""

import math
import random
from collections.abc import Callable
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from decentralized import usercode
from decentralized.algorithms.flat import Segment, as_tensor
from decentralized.algorithms.parts import Context, View
from decentralized.algorithms.selection import count, drawn, largest, round_seed
from decentralized.algorithms.sharing.base import Payload, Share, Sharing
from decentralized.codecs.indices import decode_indices, encode_indices
from decentralized.codecs.values import (
    Precision,
    decode_values,
    encode_values,
    pack_floats,
    read_array,
    unpack_floats,
)
from decentralized.errors import InputError, suggest

Alpha = Annotated[float, Field(gt=0, le=1)]
Function = Callable[[Tensor], Tensor]

_TRANSFORMS = ("identity", "wavelet", "fft")
_WORTH_PACKING = 256  # values; below this the entropy coder's table costs more than it saves


class TopK(Sharing):
    """Select I by a score s, send T(y)[I], and take one's own value wherever a neighbour sent none.

    With a the accumulator, which is cleared at I:

        accumulation off                    s = T(y − x)
        accumulation                        s = a ← a + T(y − x)
        and accumulate_averaging_changes    s = a + T(y − x), and after mixing a ← a + T(x′ − x)
    """

    class Settings(Sharing.Settings):
        alpha: Alpha | Annotated[list[Alpha], Field(min_length=1)] = 0.1
        """The share of the values that is sent. From a list, each node draws one in every round."""
        metadata_cap: float = Field(1.0, ge=0, le=1)
        """From this `alpha` on, send everything, without indices, and clear the accumulator."""
        accumulation: bool = True
        """Choose values by their change since they were last sent, and not by this round's alone."""
        accumulate_averaging_changes: bool = False
        """Accumulate what mixing changes too."""
        transform: str | Function = "identity"
        """Choose and send coefficients of `identity`, `wavelet`, `fft`, or your function of a vector."""
        inverse: str | Function | None = None
        """The inverse of your `transform`. Without it, that only scores, and plain weights are sent."""
        wavelet: str = "haar"
        """The wavelet's name in PyWavelets."""
        level: int = Field(4, ge=1)
        """The levels of the wavelet transform."""
        precision: Precision = "fp32"
        """How the values are rounded for sending. `fp32` loses nothing."""

        @field_validator("transform")
        @classmethod
        def _known_transform(cls, name: Any) -> Any:
            if not isinstance(name, str) or usercode.is_reference(name):
                return name
            if name.lower() not in _TRANSFORMS:
                raise ValueError(f"{name!r} is unknown. {suggest(name, _TRANSFORMS)}")
            return name.lower()

        @field_validator("wavelet")
        @classmethod
        def _known_wavelet(cls, name: str) -> str:
            if name.lower() != "haar":  # spares everyone else the import
                import pywt

                if name.lower() not in (known := pywt.wavelist(kind="discrete")):
                    raise ValueError(f"{name!r} is unknown. {suggest(name, known)}")
            return name.lower()

        @model_validator(mode="after")
        def _consistent(self) -> Self:
            if self.accumulate_averaging_changes and not self.accumulation:
                raise ValueError("accumulate_averaging_changes needs accumulation")
            if self.inverse is not None and self.transform in _TRANSFORMS:
                raise ValueError("inverse goes with a transform of your own")
            return self

    partial = True
    state = ("accumulator",)

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.transform = _build_transform(settings, context.segments, len(x))
        self.accumulator = x.new_zeros(self.transform.length) if settings.accumulation else None
        self._scored: Tensor | None = None  # T(y − x), while it waits to be accumulated

    @property
    def segments(self) -> list[Segment]:
        return self.transform.segments

    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        score = self.transform.score(change)
        if self.accumulator is not None and self.settings.accumulate_averaging_changes:
            self._scored, score = score, score + self.accumulator
        elif self.accumulator is not None:
            score = self.accumulator.add_(score)
        own, alpha = self.transform.forward(y), self._alpha(round)
        if alpha >= self.settings.metadata_cap:
            self.restart(y)
            return Share({"values": encode_values(own.numpy(), self.settings.precision)}, own)
        indices = largest(score.numpy(), count(alpha, len(score)))
        if self.accumulator is not None:
            self.accumulator.numpy()[indices] = 0
        values = own.numpy().take(indices)
        packed = (
            pack_floats(values)
            if self._packs(len(values))
            else encode_values(values, self.settings.precision)
        )
        return Share({"values": packed, "indices": encode_indices(indices)}, own, torch.from_numpy(indices))

    def receive(self, neighbour: int, payload: Payload) -> View:
        length, precision = self.transform.length, self.settings.precision
        if "indices" not in payload:
            return View(as_tensor(decode_values(payload["values"], length, precision)))
        indices = decode_indices(payload["indices"], length)
        if self._packs(len(indices)):
            values = unpack_floats(payload["values"], len(indices))
        else:
            values = decode_values(payload["values"], len(indices), precision)
        return View(as_tensor(values), torch.from_numpy(indices))

    def settle(self, own: Tensor, pull: Tensor, y: Tensor) -> Tensor:
        if self._scored is None or self.accumulator is None:
            return self.transform.inverse(own.add_(pull))
        mixed = self.transform.inverse(own + pull)
        self.accumulator.add_(self._scored).add_(self.transform.score(mixed - y))
        self._scored = None
        return mixed

    def restart(self, x: Tensor) -> None:
        if self.accumulator is not None:
            self.accumulator.zero_()

    def _alpha(self, round: int) -> float:
        alpha = self.settings.alpha
        if isinstance(alpha, list):
            return random.Random(round_seed(self.context.seed, self.context.node, round)).choice(alpha)
        return alpha

    def _packs(self, values: int) -> bool:
        return self.settings.precision == "fp32" and values >= _WORTH_PACKING


class Jwins(TopK):
    """Top-k of wavelet coefficients, with a random alpha (Dhasade et al., JWINS)."""

    class Settings(TopK.Settings):
        alpha: Alpha | Annotated[list[Alpha], Field(min_length=1)] = Field(
            [0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 1.0]
        )
        metadata_cap: float = Field(0.5, ge=0, le=1)
        accumulate_averaging_changes: bool = True
        transform: str | Function = "wavelet"
        wavelet: str = "sym2"


class Transform:
    """The identity, and the interface of the others. `forward` may return its argument."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.length = sum(math.prod(segment.shape) for segment in segments)

    def score(self, change: Tensor) -> Tensor:
        return self.forward(change)

    def forward(self, vector: Tensor) -> Tensor:
        return vector

    def inverse(self, coefficients: Tensor) -> Tensor:
        return coefficients


class Wavelet(Transform):
    """The bands of PyWavelets' `wavedec`, coarsest first, with its default padding."""

    def __init__(self, length: int, wavelet: str, level: int) -> None:
        import pywt

        self._pywt, self._wavelet, self._length = pywt, pywt.Wavelet(wavelet), length
        self._level = min(level, pywt.dwt_max_level(length, self._wavelet))
        sizes = [len(band) for band in self._bands(torch.zeros(length, device="cpu"))]
        names = ["approximation", *(f"detail {level}" for level in range(self._level, 0, -1))]
        super().__init__([Segment(name, (size,)) for name, size in zip(names, sizes, strict=True)])
        self._cuts = np.cumsum(sizes)[:-1]

    def forward(self, vector: Tensor) -> Tensor:
        return torch.from_numpy(np.concatenate(self._bands(vector)))

    def inverse(self, coefficients: Tensor) -> Tensor:
        bands = np.split(coefficients.numpy(), self._cuts)
        return torch.from_numpy(self._pywt.waverec(bands, self._wavelet)[: self._length])

    def _bands(self, vector: Tensor) -> list[np.ndarray]:
        return self._pywt.wavedec(vector.numpy(), self._wavelet, level=self._level)


class Fourier(Transform):
    """The orthonormal real FFT. A real and an imaginary part are two coefficients."""

    def __init__(self, length: int) -> None:
        super().__init__([Segment("spectrum", (length // 2 + 1, 2))])
        self._length = length

    def forward(self, vector: Tensor) -> Tensor:
        return torch.view_as_real(torch.fft.rfft(vector, norm="ortho")).reshape(-1)

    def inverse(self, coefficients: Tensor) -> Tensor:
        spectrum = torch.view_as_complex(coefficients.view(-1, 2))
        return torch.fft.irfft(spectrum, n=self._length, norm="ortho")


class Scoring(Transform):
    """The user's function, which has no inverse: it scores the change, and plain weights travel."""

    def __init__(self, segments: list[Segment], function: Function) -> None:
        super().__init__(segments)
        self._function = function
        if self.score(torch.ones(self.length, device="cpu")).shape != (self.length,):
            raise InputError(
                "sharing.transform: changes the vector's length, so it needs sharing.inverse too"
            )

    def score(self, change: Tensor) -> Tensor:
        return _vector(self._function(change))


class Invertible(Transform):
    """The user's function and its inverse."""

    def __init__(self, length: int, forward: Function, inverse: Function) -> None:
        self._forward, self._inverse = forward, inverse
        probe = torch.linspace(-1, 1, length).mul_(1000).sin_()
        coefficients = self.forward(probe)
        back = self.inverse(coefficients.clone())
        if back.shape != probe.shape or not torch.allclose(back, probe, atol=1e-2):
            raise InputError("sharing.inverse: does not undo sharing.transform")
        super().__init__([Segment("coefficients", (len(coefficients),))])

    def forward(self, vector: Tensor) -> Tensor:
        return _vector(self._forward(vector.clone()))

    def inverse(self, coefficients: Tensor) -> Tensor:
        return _vector(self._inverse(coefficients))


def _vector(result: Tensor) -> Tensor:
    return torch.as_tensor(result, dtype=torch.float32, device="cpu").reshape(-1).contiguous()


def _build_transform(settings: TopK.Settings, segments: list[Segment], length: int) -> Transform:
    def function(given: str | Function, key: str) -> Function:
        return usercode.load(given, f"sharing.{key}") if isinstance(given, str) else given

    match settings.transform:
        case "identity":
            return Transform(segments)
        case "wavelet":
            return Wavelet(length, settings.wavelet, settings.level)
        case "fft":
            return Fourier(length)
    forward = function(settings.transform, "transform")
    if settings.inverse is None:
        return Scoring(segments, forward)
    return Invertible(length, forward, function(settings.inverse, "inverse"))


class RandomSubset(Sharing):
    """As top-k, but eight bytes of seed stand for the indices."""

    class Settings(Sharing.Settings):
        alpha: float = Field(0.1, gt=0, le=1)
        """The share of the values that is sent."""
        precision: Precision = "fp32"
        """How the values are rounded for sending. `fp32` loses nothing."""

    partial = True

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.k, self.length = count(settings.alpha, len(x)), len(x)

    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        seed = round_seed(self.context.seed, self.context.node, round)
        indices = torch.from_numpy(drawn(seed, self.k, self.length))
        values = encode_values(y[indices].numpy(), self.settings.precision)
        return Share({"values": values, "indices": seed.to_bytes(8, "little")}, y, indices)

    def receive(self, neighbour: int, payload: Payload) -> View:
        seed = int(read_array(payload["indices"], "<u8", 1)[0])
        values = decode_values(payload["values"], self.k, self.settings.precision)
        return View(as_tensor(values), torch.from_numpy(drawn(seed, self.k, self.length)))
