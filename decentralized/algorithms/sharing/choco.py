"""Gossip of compressed differences to a public copy."""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from decentralized.algorithms.parts import Context, View
from decentralized.algorithms.selection import count, drawn, largest, round_seed
from decentralized.algorithms.sharing.base import Payload, Share, Sharing
from decentralized.algorithms.sharing.replicas import Replicas
from decentralized.codecs import entropy
from decentralized.codecs.indices import decode_indices, encode_indices
from decentralized.codecs.values import (
    decode_values,
    encode_values,
    finite,
    pack_codes,
    read_array,
    unpack_codes,
)
from decentralized.errors import InputError, WireError

Indices = np.ndarray | None  # None is everywhere


class Choco(Sharing):
    """CHOCO-SGD (Koloskova et al.). What compression leaves out stays in y − x̂, and goes later.

    q = compress(y − x̂);  send q;  x̂ += q;  x = y + γ Σ_j W_ij (x̂_j − x̂_i)
    """

    class Settings(Sharing.Settings):
        compressor: Literal["topk", "random", "sign", "threshold"] = "topk"
        """How a node compresses the difference between its model and its public copy."""
        gamma: float | None = Field(None, gt=0, le=1)
        """γ, the mixing step: lower is slower and safer. The default is √`alpha` for `topk`, `alpha` for
        `random`, 0.4 for `sign`, and √(1 − `quantile`) for `threshold`."""
        alpha: float = Field(0.1, gt=0, le=1)
        """The share of the values that `topk` and `random` send."""
        quantile: float = Field(0.9, ge=0, lt=1)
        """`threshold` sends the values of each tensor that lie over this quantile."""
        bits: int = Field(8, ge=1, le=16)
        """`threshold` rounds them to 2^`bits` even levels."""
        annealing: float = Field(1.0, gt=0, le=1)
        """`threshold` multiplies its quantile by this in each round."""

        def check(self, mixing: Any, correction: Any) -> None:
            if correction.part.sums_pulls:
                raise InputError(
                    "sharing.method = 'choco' diverges with correction.method = 'drift', which would add up "
                    "pulls between copies that lag behind the models. Use tracking, or the method delta."
                )

    replicated = True
    replicas: Replicas
    state = ("replicas",)

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.compressor, safe_gamma = _build_compressor(
            settings, [math.prod(s.shape) for s in context.segments]
        )
        self.gamma = settings.gamma or safe_gamma
        self.replicas = Replicas(context.node, context.neighbours, x, self._update)

    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        unsent = torch.sub(y, self.replicas.own, out=change)
        seed = round_seed(self.context.seed, self.context.node, round)
        payload, indices = self.compressor.compress(unsent.numpy(), round, seed)
        shared = None if indices is None else torch.from_numpy(indices)
        return Share(self.replicas.publish(payload), self.replicas.own, shared)

    def receive(self, neighbour: int, payload: Payload) -> View:
        return View(self.replicas.follow(neighbour, payload))

    def settle(self, own: Tensor, pull: Tensor, y: Tensor) -> Tensor:
        return y.add_(pull.mul_(self.gamma))

    def restart(self, x: Tensor) -> None:
        self.replicas.restart(x)

    def _update(self, copy: Tensor, payload: Payload) -> None:
        values, indices = self.compressor.expand(payload)
        copy.numpy()[slice(None) if indices is None else indices] += values


class Compressor(ABC):
    """`sizes` are the lengths of the vector's tensors."""

    def __init__(self, sizes: list[int]) -> None:
        self.length = sum(sizes)
        self.edges = np.cumsum([0, *filter(None, sizes)])

    @abstractmethod
    def compress(self, vector: np.ndarray, round: int, seed: int) -> tuple[Payload, Indices]: ...

    @abstractmethod
    def expand(self, payload: Payload) -> tuple[np.ndarray, Indices]:
        """The values that a payload stands for, and where they go."""


class Largest(Compressor):
    """The k values of largest magnitude, unrounded."""

    def __init__(self, sizes: list[int], k: int) -> None:
        super().__init__(sizes)
        self.k = k

    def compress(self, vector: np.ndarray, round: int, seed: int) -> tuple[Payload, Indices]:
        indices = largest(vector, self.k)
        return {"values": encode_values(vector[indices]), "indices": encode_indices(indices)}, indices

    def expand(self, payload: Payload) -> tuple[np.ndarray, Indices]:
        indices = decode_indices(payload["indices"], self.length)
        return decode_values(payload["values"], len(indices)), indices


class Drawn(Largest):
    """k values at random, unrounded."""

    def compress(self, vector: np.ndarray, round: int, seed: int) -> tuple[Payload, Indices]:
        indices = drawn(seed, self.k, self.length)
        return {"values": encode_values(vector[indices]), "indices": seed.to_bytes(8, "little")}, indices

    def expand(self, payload: Payload) -> tuple[np.ndarray, Indices]:
        seed = int(read_array(payload["indices"], "<u8", 1)[0])
        return decode_values(payload["values"], self.k), drawn(seed, self.k, self.length)


class Sign(Compressor):
    """Every value's sign, times the mean magnitude of its tensor."""

    def compress(self, vector: np.ndarray, round: int, seed: int) -> tuple[Payload, Indices]:
        scales = np.add.reduceat(np.abs(vector), self.edges[:-1], dtype=np.float64) / np.diff(self.edges)
        return {"scales": encode_values(scales), "values": pack_codes(vector < 0, 1)}, None

    def expand(self, payload: Payload) -> tuple[np.ndarray, Indices]:
        scales = np.repeat(decode_values(payload["scales"], len(self.edges) - 1), np.diff(self.edges))
        return np.where(unpack_codes(payload["values"], self.length, 1), -scales, scales), None


class Threshold(Compressor):
    """Per tensor: drop what lies under a quantile of the magnitudes, round the rest to 2^bits even levels.

    The quantile is multiplied by `annealing` after each round.
    """

    def __init__(self, sizes: list[int], quantile: float, bits: int, annealing: float) -> None:
        super().__init__(sizes)
        self.quantile, self.bits, self.annealing = quantile, bits, annealing

    def compress(self, vector: np.ndarray, round: int, seed: int) -> tuple[Payload, Indices]:
        quantile = self.quantile * self.annealing ** (round - 1)
        kept, codes, ranges = [], [], []
        for start, end in zip(self.edges[:-1], self.edges[1:], strict=True):
            indices = start + largest(vector[start:end], end - start - int(quantile * (end - start)))
            values = vector[indices]
            low, step = values.min(), np.ptp(values) / np.float32(2**self.bits - 1)
            kept.append(indices)
            codes.append(np.rint((values - low) / (step or 1)).clip(0, 2**self.bits - 1).astype(np.uint16))
            ranges += [low, step]
        indices = np.concatenate(kept)
        packed = self._pack(np.concatenate(codes))
        return {
            "scales": encode_values(np.array(ranges)),
            "values": packed,
            "indices": encode_indices(indices),
        }, indices

    def expand(self, payload: Payload) -> tuple[np.ndarray, Indices]:
        indices = decode_indices(payload["indices"], self.length)
        ranges = decode_values(payload["scales"], 2 * (len(self.edges) - 1)).reshape(-1, 2)
        low, step = np.repeat(ranges, np.diff(np.searchsorted(indices, self.edges)), axis=0).T
        return finite(low + step * self._unpack(payload["values"], len(indices))), indices

    def _pack(self, codes: np.ndarray) -> bytes:
        """No code falls in the gap around zero, and most fall beside it, so whole bytes compress well."""
        return entropy.compress(codes) if 4 < self.bits <= 8 else pack_codes(codes, self.bits)

    def _unpack(self, data: entropy.Buffer, count: int) -> np.ndarray:
        if not 4 < self.bits <= 8:
            return unpack_codes(data, count, self.bits)
        codes = entropy.decompress(data, most=count)
        if len(codes) != count:
            raise WireError(f"{len(codes)} codes for {count} indices")
        return codes


def _build_compressor(settings: Choco.Settings, sizes: list[int]) -> tuple[Compressor, float]:
    """With a γ that is stable for it: the less of a vector it keeps, the smaller."""
    k = count(settings.alpha, sum(sizes))
    match settings.compressor:
        case "topk":
            return Largest(sizes, k), math.sqrt(settings.alpha)
        case "random":
            return Drawn(sizes, k), settings.alpha
        case "sign":
            return Sign(sizes), 0.4
        case "threshold":
            threshold = Threshold(sizes, settings.quantile, settings.bits, settings.annealing)
            return threshold, math.sqrt(1 - settings.quantile)
