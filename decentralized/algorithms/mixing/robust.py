"""Rules that judge the neighbours: by dropping extremes, by clipping, or by their loss."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from decentralized.algorithms.hooks import Note
from decentralized.algorithms.mixing.aggregator import Aggregator, Heard, mean_gap
from decentralized.algorithms.mixing.measures import bucket_distances, middle
from decentralized.algorithms.mixing.metropolis import Metropolis
from decentralized.algorithms.parts import Context, View

_SAMPLE = 2048  # coordinates from which the logged weights are estimated
_SPOILT = 4  # times the median distance of the neighbours' buffers
_RADIUS = 1.5  # times the buckets' median distance
_PAIRS_FROM = 8  # nodes. With fewer, one attacker would spoil too large a share of the buckets.


class Median(Aggregator):
    """Per coordinate, the median of the neighbours and the node itself; of an even number, the middle two.

    Under `broadcast`, the model's sum moves to the median of all nodes' sums.
    A node's weight in the logs is its mean share in a coordinate.
    """

    class Settings(Aggregator.Settings):
        def needs_whole_views(self) -> str | None:
            return "would drop as an outlier each value that few neighbours sent"

    def trim(self, count: int) -> int:
        """How many of `count` values go at each end."""
        return (count - 1) // 2

    def weights(self, degree: int, degrees: Mapping[int, int]) -> dict[int, float]:
        return dict.fromkeys(degrees, 1 / (1 + len(degrees)))

    def check(self, own: Tensor, views: Mapping[int, View], weights: dict[int, float]) -> dict[int, float]:
        shares = self._shares([own, *(view.values for view in views.values())])
        return dict(zip(views, shares[1:], strict=True))

    def pull(self, own: Tensor, views: Mapping[int, View], weights: Mapping[int, float]) -> Tensor:
        kept = self._middle([own, *(view.values for _, view in sorted(views.items()))])
        return sum(kept[1:], start=kept[0]).div(len(kept)).sub_(own)

    def trust(self, heard: Heard) -> Sequence[float]:
        return self._shares(list(heard.sums))

    def combine(self, heard: Heard, trust: Sequence[float]) -> Tensor:
        return middle(heard.sums, self.trim(len(heard.nodes))).sub_(heard.total)

    def _shares(self, vectors: list[Tensor]) -> list[float]:
        stride = len(vectors[0]) // _SAMPLE | 1  # odd, or it would see one column of a layer
        rows = torch.stack([vector[::stride] for vector in vectors])
        ranked, trim = torch.from_numpy(np.sort(rows.numpy(), 0)), self.trim(len(rows))
        kept = ((ranked[trim] <= rows) & (rows <= ranked[-1 - trim])).float()
        return (kept / kept.sum(0)).mean(1).tolist()

    def _middle(self, rows: list[Tensor]) -> list[Tensor]:
        """Passes of a bubble sort, on whole vectors: for a few rows that is far faster than `torch.sort`."""
        for _ in range(self.trim(len(rows))):
            for dropped, kept in ((torch.maximum, torch.minimum), (torch.minimum, torch.maximum)):
                extreme, others, rows = rows[0], rows[1:], []
                for row in others:
                    rows.append(kept(extreme, row))
                    extreme = dropped(extreme, row)
        return rows


class Trimmed(Median):
    """Per coordinate, the mean of what is left without the `trim` highest and the `trim` lowest values."""

    class Settings(Median.Settings):
        trim: PositiveInt = 1
        """Values dropped at each end, which is how many faulty nodes it bears."""

    def trim(self, count: int) -> int:
        return min(self.settings.trim, super().trim(count))


class Wary(Metropolis):
    """A neighbour whose weights pass may still send spoilt buffers, so these are judged on their own."""

    def pull_buffers(self, own: Tensor, views: Mapping[int, View], weights: Mapping[int, float]) -> Tensor:
        distances = {neighbour: _distance(own, view) for neighbour, view in views.items()}
        limit = _SPOILT * statistics.median_low([each for each in distances.values() if each] or [0.0])
        return self.pull(own, {n: view for n, view in views.items() if distances[n] <= limit}, weights)


class Clipped(Wary, Aggregator):
    """ClippedGossip: x = y + Σ_j W_ij clip(y_j − y, τ), which scales W_ij by min(1, τ / ‖y_j − y‖).

    By default τ is the lower median of the neighbours' distances, so it is at most an honest one's
    while at least half are honest. Of two neighbours, one could make that 0, so there τ is at least ‖y − x‖.

    Under `broadcast` it is centered clipping after bucketing: the nodes' sums are averaged in random buckets,
    and each bucket pulls the model's sum by at most τ. That is 1.5 times their median distance by default.
    """

    class Settings(Metropolis.Settings, Aggregator.Settings):
        radius: float | None = Field(None, gt=0)
        """The distance τ beyond which a pull grows no more. By default it follows the median distance."""
        cutoff: float | None = Field(None, ge=1)
        """A neighbour or a bucket that is further than this many τ gets no weight."""
        bucket: PositiveInt | None = None
        """Under `broadcast`: nodes to average before clipping. The default is 2, or 1 under 8 nodes."""

    _stride = 0.0  # ‖y − x‖

    def note(self, change: Tensor) -> Note:
        self._stride = float(change.norm())
        return super().note(change)

    def trust(self, heard: Heard) -> Sequence[float]:
        count = len(heard.nodes)
        size = self.settings.bucket or 1 + (count >= _PAIRS_FROM)
        order = np.random.default_rng([self.context.seed, heard.round]).permutation(count)
        buckets = np.array_split(order, -(-count // size))
        distances, trust = bucket_distances(heard, buckets), np.zeros(count)
        radius = self.settings.radius or _RADIUS * statistics.median_low(distances) or 1.0
        for rows, distance in zip(buckets, distances, strict=True):
            trust[rows] = (
                radius / max(distance, radius) * (distance <= radius * (self.settings.cutoff or math.inf))
            )
        return trust.tolist()

    def combine(self, heard: Heard, trust: Sequence[float]) -> Tensor:
        return mean_gap(heard, [weight / len(trust) for weight in trust])

    def check(self, own: Tensor, views: Mapping[int, View], weights: dict[int, float]) -> dict[int, float]:
        distances = {neighbour: _distance(own, view) for neighbour, view in views.items()}
        # Neighbours that have not trained yet are where this node is. A τ of 0 would keep them all there.
        apart = [distance for distance in distances.values() if 0 < distance < math.inf]
        radius = self.settings.radius or max(
            statistics.median_low(apart or [1.0]), self._stride * (len(views) == 2)
        )
        limit = radius * (self.settings.cutoff or math.inf)
        return {
            neighbour: weights[neighbour] * radius / max(distance, radius) if distance <= limit else 0.0
            for neighbour, distance in distances.items()
        }


def _distance(own: Tensor, view: View) -> float:
    gap = view.values - (own if view.indices is None else own.index_select(0, view.indices))
    return math.sqrt(torch.dot(gap, gap))


class Loss(Wary):
    """W_ij ∝ W_ij exp(−β loss_j), over the neighbours and the node itself.

    A loss that is not finite gets no weight. A node that has no loss, for want of data, counts as
    the worst of those that have one.
    """

    class Settings(Metropolis.Settings):
        beta: float = Field(10.0, gt=0)
        """Higher shuns a neighbour with a high loss more sharply, and mixes honest ones less."""
        source: Literal["measured", "reported"] = "measured"
        """Whether the receiver measures each loss on its held-out samples, or the sender tells its own."""

        def needs(self) -> dict[str, str]:
            loss = "validation_loss" if self.source == "measured" else "train_loss"
            return super().needs() | {loss: f"mixing.rule = 'loss' with source = {self.source!r}"}

        def needs_whole_views(self) -> str | None:
            if self.source == "reported":
                return None
            return "measures the loss of each neighbour's whole model (source = 'reported' does not)"

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self._reported: dict[int, float | None] = {}

    def note(self, change: Tensor) -> Note:
        if self.settings.source == "measured":
            return super().note(change)
        assert self.context.local.train_loss
        loss = _number(self.context.local.train_loss())
        self._reported = {self.context.node: loss}
        return {**super().note(change), "loss": loss}

    def hear(self, notes: Mapping[int, Note]) -> None:
        super().hear(notes)
        for neighbour, note in notes.items():
            loss = note.get("loss", math.nan)
            self._reported[neighbour] = loss if isinstance(loss, float | None) else math.nan

    def check(self, own: Tensor, views: Mapping[int, View], weights: dict[int, float]) -> dict[int, float]:
        node = self.context.node
        losses = self._reported
        if self.settings.source == "measured":
            models = {node: own, **{neighbour: view.values for neighbour, view in views.items()}}
            losses = {owner: self._measure(model) for owner, model in models.items()}
        finite = [loss for loss in losses.values() if loss is not None and math.isfinite(loss)]
        least, worst = min(finite, default=0.0), max(finite, default=0.0)
        trust = {}
        for owner, weight in {node: max(0.0, 1 - sum(weights.values())), **weights}.items():
            loss = worst if (known := losses[owner]) is None else known
            trust[owner] = (
                weight * math.exp(self.settings.beta * (least - loss)) if math.isfinite(loss) else 0
            )
        total = sum(trust.values()) or 1.0
        return {neighbour: trust[neighbour] / total for neighbour in weights}

    def _measure(self, vector: Tensor) -> float | None:
        assert self.context.model and self.context.local.validation_loss
        with self.context.model.weights.holding(vector):
            return _number(self.context.local.validation_loss())


def _number(loss: Any) -> float | None:
    return None if loss is None else float(loss.detach() if isinstance(loss, Tensor) else loss)
