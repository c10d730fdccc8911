"""Sparse training: each node keeps a few weights, and sends only those."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from decentralized.algorithms.flat import as_tensor
from decentralized.algorithms.hooks import Step
from decentralized.algorithms.mixing.metropolis import Metropolis
from decentralized.algorithms.parts import Context, View
from decentralized.algorithms.selection import largest
from decentralized.algorithms.sharing.base import Payload, Rule, Share, Sharing
from decentralized.algorithms.sharing.replicas import Replicas
from decentralized.codecs.indices import decode_indices, encode_indices
from decentralized.codecs.values import Precision, decode_values, encode_values
from decentralized.errors import InputError, WireError


class Sparse(NamedTuple):
    tensor: Tensor
    mask: Tensor  # on the tensor's device
    density: float


class Masked(Sharing):
    """x_i = m_i ⊙ Σ_j m_j ⊙ y_j / Σ_j m_j, over the neighbours and the node itself.

    With agreed masks, m_i first becomes the largest |Σ_j m_j ⊙ y_j| of each tensor: the weights that are
    strong at many nodes. A unit's weights fit each other, so an average helps only nodes that hold the same.

    After some rounds' mix, the share f = drop · (1 + cos(πt/T)) / 2 of each tensor's active weights
    gives way to those with the largest gradient. A message holds the active values, and the positions
    at which the mask has flipped since the last one.
    """

    class Settings(Sharing.Settings):
        sparsity: float = Field(0.8, ge=0, lt=1)
        """The share of all trainable parameters that is zero."""
        masks: Literal["agreed", "own"] = "agreed"
        """Whether a node adopts its neighbours' strongest weights, or keeps its own mask as in DisPFL."""
        drop: float = Field(0.3, ge=0, le=1)
        """The share of the active weights that the first mask updates replace; 0 keeps the first mask."""
        every: PositiveInt = 10
        """The rounds between mask updates."""
        until: PositiveInt | None = None
        """The round from which there are no more mask updates, by default the last."""
        boost: float = Field(1.0, ge=0, le=1)
        """A sparse tensor's gradient is multiplied by density^−boost; lower it if training diverges."""
        precision: Precision = "fp32"
        """The number format of the values that are sent."""

        def check(self, mixing: Any, correction: Any) -> None:
            if mixing.part is not Metropolis or mixing.needs():
                raise InputError(
                    "sharing.method = 'masked' takes no mixing.rule or mixing.weights: it does its own "
                    "averaging, over the nodes that hold each weight. Leave them out, or use delta."
                )
            if correction.part.sums_pulls or correction.part.tracks:
                raise InputError(
                    "sharing.method = 'masked' takes no correction of drift: that needs what nodes gain "
                    "in a mix to sum to zero, and between different masks it does not"
                )

    replicated = True
    replicas: Replicas
    state = ("replicas", "mask", "gradient")

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.layers = Layers([segment.shape for segment in context.segments], settings.sparsity, context.seed)
        self.mask = torch.from_numpy(self.layers.strongest(x.numpy()))
        self.replicas = Replicas(context.node, context.neighbours, self.mask, self._flip)
        self.gradient: Tensor | None = None  # summed over a round that ends in a mask update
        self.round = 1
        self._overlap: dict[str, float] = {}
        self._disputed: tuple[Tensor, Tensor] | None = None  # Σ m ⊙ y and Σ m, from `pull` to `settle`
        self._positions: dict[int, tuple[int | None, Tensor]] = {}  # of each replica, as of a tag
        self._placed: list[Sparse] | None = None
        self._placed_in: list[Tensor] = []

    def admit(self, x: Tensor) -> Tensor:
        self.layers.prune(x.numpy())
        return x

    def restart(self, x: Tensor) -> None:
        self.mask, self._placed = torch.from_numpy(self.layers.strongest(x.numpy())), None
        self.replicas.restart(self.mask)

    def begin(self, round: int) -> None:
        self.round, self._overlap = round, {}

    def on_gradients(self, step: Step) -> None:
        """Sums them for regrowth, and scales them: with a fifth of its inputs, a unit learns slower."""
        trained = step.trained()
        if self._drop_share(self.round):
            if self.gradient is None:
                self.gradient = torch.zeros_like(self.mask)
            for tensor, total in zip(step.weights.tensors, step.weights.split(self.gradient), strict=True):
                if tensor.grad is not None and tensor in trained:
                    total.add_(tensor.grad.detach().to(total))
        for tensor, _, density in self._sparse(step):
            if tensor.grad is not None and tensor in trained:
                tensor.grad.mul_(density**-self.settings.boost)

    def after_step(self, step: Step) -> None:
        """Zeroes the inactive weights, and their moments in the optimizer."""
        for tensor, mask, _ in self._sparse(step):
            for held in (tensor.detach(), *step.optimizer.state.get(tensor, {}).values()):
                if isinstance(held, Tensor) and held.shape == mask.shape and held.is_floating_point():
                    held.mul_(mask)

    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        if self.gradient is None and self._drop_share(round):  # no optimizer is followed: its steps must do
            self.gradient = change.clone()
        flips = np.flatnonzero(self.mask.numpy() != self.replicas.own.numpy())
        news = self.replicas.publish({"indices": encode_indices(flips) if len(flips) else b""})
        active = self._active(self.context.node)
        values = encode_values(y.index_select(0, active).numpy(), self.settings.precision)
        return Share({**news, "values": values}, y, active)

    def receive(self, neighbour: int, payload: Payload) -> View:
        values = decode_values(payload["values"], self.layers.active, self.settings.precision)
        self.replicas.follow(neighbour, {name: payload[name] for name in ("indices", "tag")})
        return View(as_tensor(values), self._active(neighbour))

    def pull(
        self, own: Tensor, views: Mapping[int, View], weights: Mapping[int, float], rule: Rule
    ) -> Tensor:
        total, holders = own * self.mask, self.mask.clone()
        for _, (values, indices) in sorted(views.items()):
            assert indices is not None
            total.scatter_add_(0, indices, values)
            holders.scatter_add_(0, indices, torch.ones_like(values))
        if views:
            others = float(holders @ self.mask) / self.layers.active - 1
            self._overlap = {"mask_overlap": others / len(views)}
            if self.settings.masks == "agreed" and holders.count_nonzero() > self.layers.active:
                self._disputed = total, holders
        return total.div(holders.clamp_(min=1)).sub_(own).mul_(self.mask)

    def settle(self, own: Tensor, pull: Tensor, y: Tensor) -> Tensor:
        y.add_(pull)
        if self._disputed:
            total, holders = self._disputed
            self.layers.agree(self.mask.numpy(), total.numpy())
            torch.div(total, holders, out=y)
            self._disputed = self._placed = None
        y.mul_(self.mask)
        if self.gradient is not None:
            dropped = self._drop_share(self.round)
            self.layers.rewire(self.mask.numpy(), y.numpy(), self.gradient.numpy(), dropped)
            self.gradient = self._placed = None
            y.mul_(self.mask)
        return y

    def metrics(self) -> dict[str, float]:
        """`mask_overlap` is the share of this node's active weights that a neighbour has too, on average."""
        return self._overlap

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._placed = None

    def _drop_share(self, round: int) -> float:
        """f, or 0 if no update follows this round. With no T, t/T stays at one half."""
        if round % self.settings.every:
            return 0.0
        end = self.settings.until or self.context.rounds
        progress = min(1.0, round / end) if end else 0.5
        return self.settings.drop * (1 + math.cos(math.pi * progress)) / 2

    def _sparse(self, step: Step) -> list[Sparse]:
        if self._placed is None or self._placed_in is not step.weights.tensors:  # a layer may be replaced
            self._placed_in = step.weights.tensors
            if any(tensor.is_complex() for tensor in step.weights.tensors):
                raise InputError("sharing.method = 'masked' cannot thin out complex weights: choose another")
            pairs = zip(step.weights.tensors, step.weights.split(self.mask), strict=True)
            self._placed = [Sparse(t, mask.to(t), float(mask.mean())) for t, mask in pairs if not mask.all()]
        return self._placed

    def _active(self, owner: int) -> Tensor:
        """The positions that `owner` holds, as its last message told."""
        tag = self.replicas.tags[owner]
        if owner not in self._positions or self._positions[owner][0] != tag:
            positions = self._checked_positions(self.replicas.copies[owner].numpy() != 0)
            self._positions[owner] = tag, torch.from_numpy(positions)
        return self._positions[owner][1]

    def _flip(self, copy: Tensor, payload: Payload) -> None:
        if len(payload["indices"]):
            mask = copy.numpy() != 0
            mask[decode_indices(payload["indices"], len(mask))] ^= True
            self._checked_positions(mask)
            copy.numpy()[:] = mask

    def _checked_positions(self, mask: np.ndarray) -> np.ndarray:
        positions = np.flatnonzero(mask)
        if len(positions) != self.layers.active:
            raise WireError(f"a mask of {len(positions)} weights, where every node has {self.layers.active}")
        return positions


class Layers:
    """The tensors of a vector, each with a number of active weights that never changes.

    A mask is a float32 vector of ones and zeros.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], sparsity: float, seed: int) -> None:
        counts = active_counts(shapes, sparsity)
        spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(math.prod, shapes))])]
        self._sparse = [
            (span, k) for span, k in zip(spans, counts, strict=True) if k < span.stop - span.start
        ]
        self._seed = seed
        self.active = sum(counts)

    def strongest(self, x: np.ndarray) -> np.ndarray:
        """The mask of each tensor's largest weights. The seed breaks ties, as in a layer of zeros.

        Of random weights that is a random mask, and of a sparse model its own.
        """
        mask = np.ones(len(x), np.float32)
        for span, k in self._sparse:
            order = np.random.default_rng(self._seed).permutation(span.stop - span.start)
            mask[span] = 0
            mask[span][order[largest(x[span][order], k)]] = 1
        return mask

    def prune(self, x: np.ndarray) -> None:
        """Keep only the strongest weights of `x`, scaled so that each tensor keeps its norm.

        Unscaled, the signal would fade from layer to layer.
        """
        mask = self.strongest(x)
        for span, _ in self._sparse:
            kept = x[span] * mask[span]
            if kept.any():
                x[span] = kept * math.hypot(1, np.linalg.norm(x[span] - kept) / np.linalg.norm(kept))

    def agree(self, mask: np.ndarray, total: np.ndarray) -> None:
        """Move each tensor of `mask` to the largest |total|. An active weight never gives way to a zero."""
        for span, k in self._sparse:
            kept = largest(np.abs(total[span]) + mask[span] * np.finfo(np.float32).tiny, k)
            mask[span] = 0
            mask[span][kept] = 1

    def rewire(self, mask: np.ndarray, x: np.ndarray, gradient: np.ndarray, share: float) -> None:
        """In each tensor of `mask`, swap the weakest `share` of the active weights for the inactive ones
        with the largest |gradient|. None grows where the gradient is zero.
        """
        for span, k in self._sparse:
            held = mask[span] != 0
            active, wanted = np.flatnonzero(held), np.flatnonzero(~held & (np.abs(gradient[span]) > 0))
            if count := min(round(share * k), len(wanted)):
                mask[span][active[np.argsort(np.abs(x[span][active]), kind="stable")[:count]]] = 0
                mask[span][wanted[largest(gradient[span][wanted], count)]] = 1


def active_counts(shapes: Sequence[tuple[int, ...]], sparsity: float) -> list[int]:
    """Each tensor's density is min(1, c · Σdims / Πdims), with the c that gives `sparsity` in all."""
    sizes = np.array([math.prod(shape) for shape in shapes])
    sides = np.array([max(1, sum(shape)) for shape in shapes])
    whole = np.zeros(len(shapes), bool)
    while not whole.all():
        c = ((1 - sparsity) * sizes.sum() - sizes[whole].sum()) / sides[~whole].sum()
        overfull = ~whole & (c * sides >= sizes)
        if not overfull.any():
            return np.where(whole, sizes, np.maximum(1, np.rint(c * sides))).astype(int).tolist()
        whole |= overfull
    return sizes.tolist()
