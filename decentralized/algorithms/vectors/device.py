"""The vectors where the parameters live, in torch's operations, a bucket at a time.

No temporary is larger than a bucket or an update, and only an update's own bytes cross to main memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.flat import Flat, Piece, buckets
from decentralized.algorithms.parts import Payload
from decentralized.algorithms.selection import sampled_threshold
from decentralized.algorithms.sparse import SparseSigns
from decentralized.codecs.entropy import decompress
from decentralized.codecs.indices import SKIP
from decentralized.errors import WireError

Targets = Sequence[tuple[Tensor, float]]  # each vector gets an update times its factor


class Change(NamedTuple):
    """Sums over y − x. All but the first are of squares."""

    total: float
    squares: float
    trained: float  # less the shift
    shift: float
    start: float  # of x


class Selection(NamedTuple):
    """The top-k of e, in main memory."""

    indices: np.ndarray
    negative: np.ndarray
    sums: np.ndarray  # of the magnitudes in each layer that has an index
    squares: float


class Vectors:
    """z and e. The model's weights are y, and a round's steps start from x = z + lead · e, which is not kept.

    For a while, z may also hold a sparse guess at what is still on its way: `ahead`.
    """

    def __init__(self, weights: Flat, z: Tensor, e: Tensor, signs: SparseSigns) -> None:
        self.weights, self.z, self.e, self.signs = weights, z, e, signs
        self.lead = 0.0
        self.ahead: tuple[Payload, float] | None = None
        self.under: tuple[Tensor, Tensor] | None = None  # what z had where the guess is
        self._ends = torch.from_numpy(signs.ends).to(z.device)
        self._bits = torch.from_numpy(128 >> np.arange(8, dtype=np.uint8)).to(z.device)
        self._chosen: tuple[Tensor, Tensor] | None = (
            None  # the last selection's indices, and which are negative
        )
        self._own: tuple[bytes, bytes] | None = None  # the same, as they travel

    def start(self) -> Tensor:
        """x, in a new vector."""
        x = torch.empty_like(self.z)
        for piece in self.weights.pieces():
            x[piece.span] = self._start(piece)
        return x

    def settle(self) -> None:
        """y = x."""
        for piece in self.weights.pieces():
            piece.tensor.copy_(self._start(piece).view(piece.tensor.shape))

    def measure(self, shift: Tensor | None, owed: float = 0.0) -> Change:
        """`owed` is the share of the shift that counts as part of y, although y has not been given it."""
        sums = self.z.new_zeros(5)
        for piece in self.weights.pieces():
            change, x = self._change(piece, shift, owed)
            c = change[:0] if shift is None else shift[piece.span]
            trained = change if shift is None else change - c
            sums += torch.stack([change.abs().sum(), *(v.dot(v) for v in (change, trained, c, x))])
        return Change(*sums.cpu().tolist())

    def layer_norms(self) -> tuple[list[float], list[float]]:
        """Of y − x, and of x."""
        squares = self.z.new_zeros(len(self.weights.tensors), 2)
        for piece in self.weights.pieces():
            squares[piece.layer] += torch.stack([v.dot(v) for v in self._change(piece)])
        changes, starts = squares.sqrt().T.cpu().tolist()
        return changes, starts

    def accumulate(
        self, beta: float, shift: Tensor | None, owed: float, rows: dict[int, np.ndarray], keep: float
    ) -> None:
        """e = β e + y − x, and then the shift fades to `keep` of itself.

        What was trained in a layer of `rows` is first multiplied, row by row.
        """
        for piece in self.weights.pieces():
            change, _ = self._change(piece, shift, owed)
            c = None if shift is None else shift[piece.span]
            if piece.layer in rows:
                factors = torch.from_numpy(rows[piece.layer][piece.rows, None]).to(change.device)
                change = change.view(len(factors), -1).mul_(factors)
                change += 0 if c is None else c.view(len(factors), -1) * (1 - factors)
            self.e[piece.span].mul_(beta).add_(change.view(-1))
            if c is not None and keep != 1:
                c.mul_(keep)

    def select(self, k: int) -> Selection:
        """Exactly the k largest, with ties going to the lower index, less any zeros."""
        indices = self._over(self._threshold(k))
        if len(indices) < k:  # the sample has misled
            indices = self._over(0.0)
        magnitudes = self.e[indices].abs_()
        if len(indices) > k:
            cut = magnitudes.kthvalue(len(indices) - k + 1).values
            over, ties = magnitudes > cut, magnitudes == cut
            kept = over | (ties & (ties.cumsum(0) <= k - over.sum()))
            indices, magnitudes = indices[kept], magnitudes[kept]
        sums = [layer.sum() for layer in magnitudes.split(self._counts(indices))] if len(indices) else []
        *sums, squares = torch.stack([*sums, magnitudes.dot(magnitudes)]).cpu().tolist()
        negative, steps = self.e[indices] < 0, indices.diff(prepend=indices.new_zeros(1))
        width = min((2, 4, 8), key=lambda bits: bits * len(steps) + 64 * int((steps >= 2**bits - 1).sum()))
        gaps = self._fetched(steps.clamp(max=(top := 2**width - 1)), width).astype(np.int64)
        gaps[gaps == top] = steps[steps >= top].cpu().numpy()
        self._chosen, self._own = (indices, negative), None
        return Selection(gaps.cumsum(), self._fetched(negative, 1) > 0, np.array(sums, np.float32), squares)

    def recognize(self, update: Payload) -> None:
        """It was made of the last selection, so its indices and signs need not cross back."""
        self._own = bytes(update["indices"]), bytes(update["signs"])

    def squares(self) -> float:
        """‖e‖²."""
        return float(sum(bucket.dot(bucket) for bucket in buckets(self.e)))

    def apply(self, update: Payload, targets: Targets) -> None:
        """Raises WireError, with nothing changed, unless the update is sound."""
        indices, values = self._decode(update)
        for vector, factor in targets:
            vector.index_add_(0, indices, values.to(vector.dtype) * factor)

    def fold(self) -> None:
        """Put the guess into z."""
        if self.ahead and not self.under:
            indices, values = self._decode(self.ahead[0])
            self.under = indices, self.z[indices]
            self.z.index_add_(0, indices, values.to(self.z.dtype) * self.ahead[1])

    def unfold(self) -> bool:
        """Take it out again, to the bit. Returns whether it was in."""
        under, self.under = self.under, None
        if under:
            self.z.index_copy_(0, *under)
        return bool(under)

    @contextmanager
    def unfolded(self) -> Iterator[None]:
        was_folded = self.unfold()
        try:
            yield
        finally:
            if was_folded:
                self.fold()

    @contextmanager
    def carrying(self) -> Iterator[None]:
        """z, e and the guess may change in the block. The steps so far are then carried over to the new x."""
        self._shift_by_start(-1)
        self.unfold()
        try:
            yield
        finally:
            self.fold()
            self._shift_by_start(1)

    def _shift_by_start(self, sign: int) -> None:
        for piece in self.weights.pieces():
            piece.tensor.add_(self._start(piece).view(piece.tensor.shape).to(piece.tensor), alpha=sign)

    def _start(self, piece: Piece) -> Tensor:
        """As the weights' own type holds it, so that its rounding does not count as a change."""
        x = (
            (self.e[piece.span] * self.lead).add_(self.z[piece.span])
            if self.lead
            else self.z[piece.span].clone()
        )
        return x.to(piece.tensor.dtype).to(x.dtype)

    def _change(self, piece: Piece, shift: Tensor | None = None, owed: float = 0.0) -> tuple[Tensor, Tensor]:
        x = self._start(piece)
        change = piece.tensor.reshape(-1).to(x) - x
        return change.add_(shift[piece.span], alpha=owed) if owed and shift is not None else change, x

    def _threshold(self, k: int) -> float:
        if not (found := sampled_threshold(len(self.e), k)):
            return 0.0
        sample = self.e[:: found[0]].abs()
        return float(sample.kthvalue(len(sample) - found[1] + 1).values)

    def _over(self, threshold: float) -> Tensor:
        parts = buckets(self.e)
        found = ((each.abs() > threshold).nonzero().view(-1) for each in parts)
        return torch.cat([indices + at * len(parts[0]) for at, indices in enumerate(found)])

    def _counts(self, indices: Tensor) -> list[int]:
        """In each layer that has any."""
        ends = torch.searchsorted(indices, self._ends).int().cpu().numpy()
        return [count for count in np.diff(ends, prepend=0).tolist() if count]

    def _decode(self, update: Payload) -> tuple[Tensor, Tensor]:
        is_own = self._own == (update["indices"], update["signs"])
        indices, negative = self._chosen if is_own and self._chosen else self._upload(update)
        counts = self._counts(indices)
        magnitudes = self._moved(self.signs.magnitudes(update, len(indices), len(counts)))
        values = magnitudes.repeat_interleave(
            self._moved(np.array(counts, np.int64)), output_size=len(indices)
        )
        return indices, torch.where(negative, -values, values)

    def _upload(self, update: Payload) -> tuple[Tensor, Tensor]:
        symbols = decompress(update["indices"], most=len(self.z))
        count = int(np.count_nonzero(symbols != SKIP))
        if (last := int(symbols.sum(dtype=np.int64)) + count - 1) >= len(self.z):
            raise WireError(f"index {last} is outside a vector of {len(self.z)}")
        gaps = self._moved_in_bits(symbols)
        indices = (gaps + (named := gaps != SKIP)).cumsum(0).sub_(1)[named]
        bits = self._moved(np.frombuffer(update["signs"], np.uint8))[:, None] & self._bits
        return indices, bits.view(-1)[:count] > 0

    def _moved(self, data: np.ndarray) -> Tensor:
        return torch.from_numpy(data.copy()).to(self.z.device)

    def _moved_in_bits(self, symbols: np.ndarray) -> Tensor:
        """Most gaps are small. So all cross in a few bits, and those that do not fit cross again in full."""
        if not len(symbols) or np.mean(symbols >= 15) > 0.5:
            return self._moved(symbols)
        width = min((1, 2, 4), key=lambda bits: bits + 8 * np.mean(symbols >= 2**bits - 1))
        top, shifts = 2**width - 1, np.arange(0, 8, width, dtype=np.uint8)
        cut = np.pad(np.minimum(symbols, top), (0, -len(symbols) % len(shifts))).reshape(-1, len(shifts))
        packed = self._moved(np.bitwise_or.reduce(cut << shifts, axis=1))
        gaps = (packed[:, None] >> self._moved(shifts)).view(-1)[: len(symbols)] & top
        return gaps.masked_scatter_(gaps == top, self._moved(symbols[symbols >= top]))

    def _fetched(self, numbers: Tensor, width: int) -> np.ndarray:
        """They cross in so many bits each."""
        shifts = np.arange(0, 8, width, dtype=np.uint8)
        cut = torch.cat([numbers, numbers.new_zeros(-len(numbers) % len(shifts))]).to(torch.uint8)
        packed = (cut.view(-1, len(shifts)) << self._moved(shifts)).sum(1).to(torch.uint8).cpu().numpy()
        return (packed[:, None] >> shifts).ravel()[: len(numbers)] & (2**width - 1)
