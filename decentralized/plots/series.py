"""A run's many nodes and rounds, reduced to as many points as a picture can show."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from decentralized.records.run import NodeHistory, Run, SharedHistory

AXES = {"rounds": None, "bytes": "bytes_sent", "time": "time"}  # and the metric that each is read from
DIVERGED = 100  # times the peak of a usual curve


@dataclass(frozen=True)
class Curve:
    """One metric of one run. Point p averages what each node logged from `first[p]` to `last[p]`."""

    first: np.ndarray
    last: np.ndarray
    nodes: list[int]
    values: np.ndarray  # [node, point], NaN where the node logged nothing
    x: dict[str, np.ndarray]  # for each of AXES that the run has, the mean over the same nodes

    @property
    def mean(self) -> np.ndarray:
        return np.nanmean(self.values, axis=0)

    @property
    def low(self) -> np.ndarray:
        return np.nanmin(self.values, axis=0)

    @property
    def high(self) -> np.ndarray:
        return np.nanmax(self.values, axis=0)


def curve(run: Run, metric: str, most_points: int, among: np.ndarray | None = None) -> Curve | None:
    """None if no node logged `metric`. A node that has stopped counts in no later point.

    Time counts from the start of the first round. Curves `among` the same rounds have the same points.
    """
    logged = {node: _logged(history, metric) for node, history in run.nodes.items()}
    logged = {node: pair for node, pair in logged.items() if len(pair[0])}
    if not logged:
        return None
    first, last = spans(logged_rounds(run, metric) if among is None else among, most_points)

    def per_point(rounds: np.ndarray, values: np.ndarray) -> np.ndarray:
        points = last.searchsorted(rounds)
        with np.errstate(invalid="ignore"):
            return np.bincount(points, values, len(last)) / np.bincount(points, minlength=len(last))

    x = {}
    for axis, source in AXES.items():
        places = [_place(run.nodes[node], rounds, source) for node, (rounds, _) in logged.items()]
        known = [
            (rounds, at) for (rounds, _), at in zip(logged.values(), places, strict=True) if at is not None
        ]
        if known:
            x[axis] = per_point(*(np.concatenate(column) for column in zip(*known, strict=True)))
    return Curve(first, last, list(logged), np.array([per_point(*pair) for pair in logged.values()]), x)


def window(metric: str, lines: Sequence[Sequence[np.ndarray]]) -> tuple[float, float] | None:
    """The values to show where a loss that diverged would flatten the other `lines`, and else None.

    Each line is its mean and the lower and upper edge of its band.
    """
    peaks = [np.nanmax(high) for _, _, high in lines]
    if not metric.endswith(("loss", "perplexity")) or not peaks:
        return None
    limit = DIVERGED * median_low(peaks)
    if not 0 < limit < max(peaks):
        return None
    usual = [low for (_, low, _), peak in zip(lines, peaks, strict=True) if peak <= limit]
    bottom = min(map(np.nanmin, [*usual, *(mean for mean, _, _ in lines)]))
    top = max(peak for peak in peaks if peak <= limit)
    margin = 0.05 * (top - bottom or top)
    return float(bottom - margin), float(top + margin)


def logged_rounds(run: Run, metric: str) -> np.ndarray:
    """Those in which any node logged `metric`."""
    rounds = [_logged(history, metric)[0] for history in run.nodes.values()]
    return np.unique(np.concatenate([np.empty(0, np.int64), *rounds]))


def layer_shares(histories: Sequence[SharedHistory], most_points: int) -> tuple[np.ndarray, ...]:
    """The first and last round of each point, and the mean part of each layer sent, as [layer, point]."""
    first, last = spans(np.unique(np.concatenate([history.rounds for history in histories])), most_points)
    sizes = np.array([layer.size for layer in histories[0].layers])
    sent, seen = np.zeros((len(last), len(sizes))), np.zeros(len(last))
    for history in histories:
        points = last.searchsorted(history.rounds)
        np.add.at(sent, points, history.sent.astype(float))
        np.add.at(seen, points, 1.0)
    return first, last, (sent / seen[:, None] / np.maximum(sizes, 1)).T


def spans(rounds: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut sorted `rounds` into at most `most` runs of one length, and give the ends of each."""
    step = max(1, -(-len(rounds) // most))
    starts = np.arange(0, len(rounds), step)
    return rounds[starts], rounds[np.minimum(starts + step, len(rounds)) - 1]


def _logged(history: NodeHistory, metric: str) -> tuple[np.ndarray, np.ndarray]:
    column = history.columns.get(metric, np.full(len(history.rounds), np.nan))
    present = ~np.isnan(column)
    return history.rounds[present], column[present]


def _place(history: NodeHistory, rounds: np.ndarray, source: str | None) -> np.ndarray | None:
    """Where `rounds` lie on the axis read from the metric `source`; None if the node lacks it."""
    if source is None:
        return rounds.astype(float)
    known, totals = _logged(history, source)
    if source == "time":
        totals = np.maximum(totals - history.began, 0)  # a score may be logged before the first round
    return np.interp(rounds, known, totals, left=0) if len(known) else None
