"""A linear compressor that all nodes have in common, so that compressed updates can be added up."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.flat import Segment

Shape = tuple[int, int]

_LONGEST_VECTOR = 4096  # a longer one is folded into a matrix
_JITTER = 0.01  # of a row's length. It keeps the next basis well defined, and lets it find new directions.


class Subspace:
    """Of each matrix M, it keeps the products with two orthonormal bases U and V, of `rank` rows each.

        compress:  P = V Mᵀ,  Q = U M
        expand:    Pᵀ V + Uᵀ (Q − Q Vᵀ V),  which projects M orthogonally
        turn:      U = orth(Σ_j P_j),  V = orth(Σ_j Q_j)

    So the bases follow the leading singular vectors of the nodes' sum, by one step of power iteration a
    round, as in PowerSGD (arXiv 1905.13727). They depend on nothing but sums. Small layers stay whole.
    """

    def __init__(self, segments: Sequence[Segment], rank: int, like: Tensor) -> None:
        self._shapes = [_as_matrix(segment.shape) for segment in segments]
        self.bases = {
            layer: (like.new_zeros(rank, shape[0]), like.new_zeros(rank, shape[1]))
            for layer, shape in enumerate(self._shapes)
            if _is_compressed(shape, rank)
        }
        self.runs = np.array([run for shape in self._shapes for run in _runs(shape, rank)])  # of like values
        self._lengths = [sum(_runs(shape, rank)) for shape in self._shapes]
        self.is_whole = np.repeat(
            [at not in self.bases for at in range(len(segments))], self._lengths
        )  # by value

    @staticmethod
    def highest_rank(segments: Sequence[Segment], values: float) -> int:
        """That takes no more than so many values; at least 1."""
        shapes, rank = [_as_matrix(segment.shape) for segment in segments], 1
        while any(_is_compressed(shape, rank) for shape in shapes):
            if sum(min((rank + 1) * sum(shape), math.prod(shape)) for shape in shapes) > values:
                break
            rank += 1
        return rank

    def compress(self, vector: Tensor) -> np.ndarray:
        parts: list[Tensor] = []
        for layer, matrix in self._matrices(vector):
            bases = self.bases.get(layer)
            parts += [bases[1] @ matrix.T, bases[0] @ matrix] if bases else [matrix]
        return torch.cat([part.reshape(-1) for part in parts]).cpu().double().numpy()

    def add(self, values: np.ndarray, into: Tensor, factor: float) -> None:
        """`factor` times what the values expand to."""
        parts = torch.from_numpy(values).to(into).split(self._lengths)
        for layer, matrix in self._matrices(into):
            if layer not in self.bases:
                matrix.add_(parts[layer].view_as(matrix), alpha=factor)
                continue
            (u, v), (p, q) = self.bases[layer], self._halves(layer, parts[layer])
            matrix.addmm_(torch.cat([p, u]).T, torch.cat([v, q - q @ v.T @ v]), alpha=factor)

    def turn(self, sums: np.ndarray | None, seed: bytes) -> None:
        """With no `sums`, the bases are random."""
        random = np.random.Generator(np.random.PCG64(int.from_bytes(seed, "little")))
        parts = torch.from_numpy(np.zeros(sum(self._lengths)) if sums is None else sums).split(self._lengths)
        for layer, bases in self.bases.items():
            for basis, half in zip(bases, self._halves(layer, parts[layer]), strict=True):
                rows = torch.nn.functional.normalize(half, eps=1e-100)
                jitter = torch.from_numpy(random.random(half.shape) - 0.5) * (12 / half.shape[1]) ** 0.5
                columns, triangle = torch.linalg.qr(rows.add_(jitter, alpha=_JITTER).T)
                basis.copy_((columns * triangle.diagonal().sign()).T)  # the sign is the library's whim

    def _halves(self, layer: int, part: Tensor) -> tuple[Tensor, Tensor]:
        u, v = self.bases[layer]
        return part[: u.numel()].view(u.shape), part[u.numel() :].view(v.shape)

    def _matrices(self, vector: Tensor) -> Iterator[tuple[int, Tensor]]:
        pieces = vector.split([math.prod(shape) for shape in self._shapes])
        return enumerate(piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True))


def _as_matrix(shape: tuple[int, ...]) -> Shape:
    size, rows = math.prod(shape), next((length for length in shape if length > 1), 1)
    if rows == size > _LONGEST_VECTOR:
        rows = next(divisor for divisor in range(math.isqrt(size), 0, -1) if size % divisor == 0)
    return rows, size // rows


def _is_compressed(shape: Shape, rank: int) -> bool:
    return rank * sum(shape) < math.prod(shape)


def _runs(shape: Shape, rank: int) -> list[int]:
    if _is_compressed(shape, rank):
        return [shape[0]] * rank + [shape[1]] * rank
    return [math.prod(shape)] if all(shape) else []
