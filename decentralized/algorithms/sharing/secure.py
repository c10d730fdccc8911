"""The default method under secure aggregation: updates in fixed point, of which only sums are ever read."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.hooks import kept
from decentralized.algorithms.privacy.masks import Field, size_of
from decentralized.algorithms.sharing.broadcast import Broadcast
from decentralized.algorithms.sharing.moments import SummedMoments
from decentralized.algorithms.subspace import Subspace

BETA = 0.97  # lower forgets more of what the subspace has missed
ADAPTIVE_BETA, ADAPTIVE_LEAD = 0.95, 0.7  # β and ρ under Adam and its relatives
MOST_GAIN = 1.7
DEARER = 4  # times the default budget: a common subspace holds less of a change than a node's own top-k
HEAD = 64  # bytes of an update that are not masked

_LEAST_BITS, _MOST_BITS = 5, 16  # of a node's own value
_FULL = 2**12 - 1  # the highest of the numbers that describe an update
_PER_OCTAVE, _LOWEST = 32, 2.0**-60  # of its size, and of the peaks
_PER_PEAK = 16  # a node tells its peak in 16ths of the last round's mean
_FIRST_PEAK = 2.0**-6
_HEADROOM = 1.5  # the range, over the nodes' mean peak in the last round
_UNIT = 2.0**-28  # of a buffer


class Opened(NamedTuple):
    """What a sum tells beside the change of z."""

    size: float  # the geometric mean of the nodes'
    skew: int
    averaged: list[slice]  # of the buffers


class SecureBroadcast(Broadcast):
    """Top-k's indices would give a node away, so all nodes project onto one `Subspace` S instead.

        e = β e + (y − x)
        w = round(clip(g S e / step));  send w, masked
        z += Sᵀ mean_j w_j · step;  e −= Sᵀ w · step / g;  x = z + ρ e

    g = ‖e‖ / ‖S e‖, up to a limit, makes up for what β forgets. It is 1 for layers that travel whole.
    ρ is 0, except for Adam on alike data: its steps keep their size, so from z it would repeat them for ever.
    Each run of values has a step, which follows the mean of the nodes' peaks. Those are summed too.
    A node's w is so small that no sum can overflow, and what clipping and rounding leave stays in e.
    """

    moments: SummedMoments

    def lay_out(self, x: Tensor) -> None:
        super().lay_out(x)
        context = self.context
        assert context.model
        carry = _carry(4 if context.is_open else context.size)
        room = self.room and self.room * (1 if self.settings.budget else DEARER)
        bits = 8 * (room - HEAD) if room else self.k * (_LEAST_BITS + carry)
        self._rank = rank = Subspace.highest_rank(context.segments, bits / (_LEAST_BITS + carry))
        self.subspace, self._spans = Subspace(context.segments, rank, x), context.model.buffers.spans
        self._bits = min(_MOST_BITS, max(_LEAST_BITS, bits // int(self.subspace.runs.sum()) - carry))
        self._most = 2 ** (self._bits - 1) - 1
        self._peaks = torch.zeros(len(self.subspace.runs), dtype=torch.float64, device="cpu")
        self._moving = torch.ones(len(self._spans), dtype=torch.bool, device="cpu")  # buffers that travel
        self._chain = torch.zeros(16, dtype=torch.uint8, device="cpu")
        self.moments = SummedMoments(context, bits // 8)
        self.largest = HEAD + size_of(self.fields(2**16)) + self.moments.largest
        self._own = self._gains = np.zeros(0)  # of the update that is on its way
        self._reset()

    @property
    def chain(self) -> bytes:
        """A count of the updates in z, and a hash of their sums. Masks cancel only where it is equal."""
        return self._chain.numpy().tobytes()

    def accumulate(self, shift: Tensor | None, owed: float, keep: float) -> None:
        self.vectors.accumulate(
            ADAPTIVE_BETA if self.moments.exist else BETA, shift, owed, self.moments.factors(), keep
        )

    def public(self) -> list[Tensor]:
        bases = (basis for pair in self.subspace.bases.values() for basis in pair)
        return [self._chain, self._peaks, self._moving, self.moments.means, self.moments.turn, *bases]

    def fields(self, nodes: int) -> list[Field]:
        """The values. The peaks, size, skew and weight. Whether each buffer has changed, and whether there
        are second moments. The buffers that travel. The second moments whose turn it is.
        """
        carry, runs = _carry(nodes), self.subspace.runs
        return [
            Field(int(runs.sum()), self._bits + carry),
            Field(len(runs) + 3, _FULL.bit_length() + carry),
            Field(len(self._spans) + 1, 1 + carry),
            Field(sum(span.stop - span.start for span in self.travelling()), 64),
            Field(int(self.moments.turn[1]), 64),
        ]

    def numbers(self, size: float, skew: int, weight: float, own: Tensor, common: Tensor) -> np.ndarray:
        """This node's term of the sum. `own` and `common` are the buffers, and with no `size` all of it.

        It leaves e at once. Sent twice, it would cancel in the difference of two sums and expose the rest.
        """
        values, runs = self.subspace.compress(self.accumulator) * bool(size), self.subspace.runs
        gain = math.sqrt(self.vectors.squares() / (np.vdot(values, values) or math.inf))
        self._gains = np.where(self.subspace.is_whole, 1.0, np.clip(gain, 1, MOST_GAIN))
        if self.moments.exist:
            delay = (self._gains.max() - 1) / (MOST_GAIN - 1)
            self.vectors.lead = float(ADAPTIVE_LEAD * delay * self.alike)
        values *= self._gains
        whole = np.rint(values / (steps := self._steps())).clip(-self._most, self._most)
        self._own = whole * steps
        self.subspace.add(self._own / self._gains, self.accumulator, -1.0)
        peaks = np.maximum.reduceat(np.abs(values), runs.cumsum() - runs) / self._peaks.numpy()
        octaves = math.log2(max(size / _LOWEST, 1))
        about = np.append(
            np.where(peaks > 0, peaks, 1) * _PER_PEAK, [octaves * _PER_OCTAVE, skew, weight * _FULL]
        )
        changed = [not torch.equal(own[span], common[span]) for span in self._spans]
        buffers = ((own[span] - common[span]).double().numpy() / _UNIT for span in self.travelling())
        parts = whole + self._most, np.rint(about).clip(0, _FULL), [*changed, self.moments.shares]
        return (
            np.concatenate([*parts, *map(_towards_zero, buffers), self.moments.numbers()])
            .astype(np.int64)
            .view(np.uint64)
        )

    def open(
        self,
        sums: Sequence[np.ndarray],
        nodes: int,
        buffers: Tensor,
        is_member: bool,
        pull: tuple[Tensor, float] | None,
    ) -> Opened:
        """Add the mean of so many nodes to z and the common `buffers`.

        `pull` is a vector and a factor, with which that gets the mean less this node's own update.
        """
        whole, about, changed, moves, roots = (each.view(np.int64) / nodes for each in sums)
        mean, averaged = (whole - self._most) * self._steps(), self.travelling()
        size, skew, weight = about[-3:].clip(0, _FULL).tolist()
        self.subspace.add(mean, self.z, weight / _FULL)
        if is_member:
            self.apart = float(np.linalg.norm(mean - self._own))
            if pull:  # skewed data need a strong correction, but at a low rank it comes late and oscillates
                strength = pull[1] * min(1 + self.skew, math.sqrt(self._rank))
                self.subspace.add((mean - self._own) / self._gains, pull[0], strength)
        pieces = torch.from_numpy(moves * _UNIT).split([span.stop - span.start for span in averaged] or [0])
        for span, move in zip(averaged, pieces, strict=False):
            buffers[span] = buffers[span].double() + move
        self._peaks.mul_(torch.from_numpy(about[:-3].clip(0.5) / _PER_PEAK)).clamp_(_LOWEST, 1 / _LOWEST)
        self._moving |= torch.from_numpy(changed[:-1] > 0)
        self.moments.open(roots, bool(changed[-1]))
        count = int.from_bytes(self.chain[:6], "big") + nodes
        self._link(count, self.chain + sums[0].astype("<u8").tobytes())
        self.subspace.turn(mean, self.chain)
        return Opened(_LOWEST * 2 ** (size / _PER_OCTAVE), min(255, round(skew)), averaged)

    def restart(self) -> None:
        super().restart()
        self._reset()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"public": list(map(kept, self.public()))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for tensor, saved in zip(self.public(), state["public"], strict=True):
            tensor.copy_(saved)

    def _reset(self) -> None:
        self._peaks.fill_(_FIRST_PEAK)
        for tensor in (self._moving, self.moments.means, self.moments.turn):
            tensor.zero_()
        self._link(0, str(self.context.seed).encode())
        self.subspace.turn(None, self.chain)

    def _link(self, count: int, news: bytes) -> None:
        chain = (count % 2**48).to_bytes(6, "big") + hashlib.sha256(news).digest()[:10]
        self._chain.copy_(torch.frombuffer(bytearray(chain), dtype=torch.uint8))

    def _steps(self) -> np.ndarray:
        """With more bits, the range grows too, so that a node with larger steps is clipped less."""
        headroom = _HEADROOM * 2 ** ((self._bits - _LEAST_BITS) / 3)
        return np.repeat(self._peaks.numpy() * headroom / self._most, self.subspace.runs)

    def travelling(self) -> list[slice]:
        return [span for span, moves in zip(self._spans, self._moving.tolist(), strict=True) if moves]


def _carry(nodes: int) -> int:
    """The bits that a sum needs beyond those of its terms."""
    return math.ceil(math.log2(nodes))


def _towards_zero(moves: np.ndarray) -> np.ndarray:
    """So that a variance never overshoots. The sum of 4,096 fits 64 bits."""
    return np.trunc(moves).clip(-(2.0**50), 2.0**50)
