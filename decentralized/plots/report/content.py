"""What the report's charts show, as JSON. Its size is bounded in the number of rounds."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from decentralized.plots import labels
from decentralized.plots.groups import SeedCurve, SeedGroup, as_text, with_clocks
from decentralized.plots.report.network import network
from decentralized.plots.series import Curve, curve, layer_shares, logged_rounds, window
from decentralized.records.run import Run

VALUES_PER_CURVE = 16_000  # over all nodes: the more nodes, the fewer points
FEWEST_POINTS, MOST_POINTS = 40, 300
MOST_BESTS = 1_000
MOST_EVENTS = 3_000


def content(groups: Sequence[SeedGroup]) -> dict[str, Any]:
    """If any group has several seeds, all bands are over seeds. Otherwise they are over nodes."""
    runs = [run for group in groups for run in group.runs]
    names = labels.in_order(metric for run in runs for metric in run.metrics)
    rising = {name: _is_rising(name, runs) for name in _goals(names)}
    seeds = len(runs) > len(groups)
    curves = [
        [_over_seeds(group, name) if seeds else _over_nodes(group.runs[0], name) for name in names]
        for group in groups
    ]
    return {
        "seeds": seeds,
        "simulated": all(group.simulated for group in groups),
        "metrics": [
            {
                "at": at,
                "name": name,
                "title": labels.title(name),
                "unit": labels.unit(name, runs),
                "diagnostic": name in labels.DIAGNOSTICS,
                "rising": rising.get(name),
                "window": window(name, [_band(own[at]) for own in curves if own[at]]),
            }
            for at, name in enumerate(names)
        ],
        "groups": [
            {
                "label": group.label,
                "colour": labels.colour(position),
                "dashes": position // len(labels.COLOURS),
                "simulated": group.simulated,
                "curves": curves[position],
                "settings": _settings(group),
                "runs": [_run(run, names, rising) for run in group.runs],
            }
            for position, group in enumerate(with_clocks(groups))
        ],
    }


def _run(run: Run, metrics: list[str], rising: dict[str, bool]) -> dict[str, Any]:
    return {
        "name": run.name,
        "seed": run.settings.get("seed") if type(run.settings.get("seed")) is int else None,
        "names": run.names,
        "bests": [_bests(run, name, rising[name]) if name in rising else None for name in metrics],
        "network": network(run),
        "layers": _layers(run),
        **_events(run),
    }


def _over_nodes(run: Run, metric: str) -> dict[str, Any] | None:
    most = min(max(VALUES_PER_CURVE // max(len(run.nodes), 1), FEWEST_POINTS), MOST_POINTS)
    if (points := curve(run, metric, most)) is None:
        return None
    return {
        **_line(points, points.low, points.high),
        "nodes": {node: _rounded(row) for node, row in zip(points.nodes, points.values, strict=True)},
    }


def _over_seeds(group: SeedGroup, metric: str) -> dict[str, Any] | None:
    if (points := group.curve(metric, MOST_POINTS)) is None:
        return None
    band = points.mean - points.spread, points.mean + points.spread
    return {**_line(points, *band), "spread": _rounded(points.spread)}


def _line(points: Curve | SeedCurve, low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    return {
        "first": points.first.tolist(),
        "last": points.last.tolist(),
        "x": {axis: _rounded(at, digits=7) for axis, at in points.x.items()},
        "mean": _rounded(points.mean, digits=7),
        "low": _rounded(low),
        "high": _rounded(high),
        "count": np.isfinite(points.values).sum(axis=0).tolist(),
    }


def _band(line: Any) -> list[np.ndarray]:
    return [np.array(line[edge], float) for edge in ("mean", "low", "high")]


def _goals(metrics: list[str]) -> list[str]:
    """Those for which a target makes sense."""
    return [metric for metric in metrics if metric not in labels.DIAGNOSTICS]


def _is_rising(metric: str, runs: Sequence[Run]) -> bool:
    """Whether more is better. Where the name does not tell, the way that the runs went does."""
    if metric.endswith(("accuracy", "reward", "loss", "perplexity")):
        return metric.endswith(("accuracy", "reward"))
    curves = (points for run in runs if (points := curve(run, metric, 10)))
    return bool(sum(np.sign(points.mean[-1] - points.mean[0]) for points in curves) >= 0)


def _bests(run: Run, metric: str, rising: bool) -> dict[str, Any] | None:
    """Each round in which the mean over the nodes was better than ever. A target is first met in one."""
    if (points := curve(run, metric, len(logged_rounds(run, metric)))) is None:
        return None
    best = np.maximum.accumulate(points.mean if rising else -points.mean)
    at = np.flatnonzero(np.diff(best, prepend=-np.inf) > 0)
    at = at[np.unique(np.linspace(0, len(at) - 1, MOST_BESTS).round().astype(int))]
    columns = {"value": points.mean, **points.x}
    return {name: _rounded(column[at], digits=7) for name, column in columns.items()}


def _layers(run: Run) -> dict[str, Any] | None:
    histories = [history for node in run.nodes.values() if (history := node.shared()) and len(history.rounds)]
    histories = [history for history in histories if history.layers == histories[0].layers]
    if not histories or not histories[0].layers:
        return None
    first, last, shares = layer_shares(histories, MOST_POINTS // 2)
    return {
        "names": [layer.name for layer in histories[0].layers],
        "sizes": [layer.size for layer in histories[0].layers],
        "overall": _rounded(layer_shares(histories, 1)[2][:, 0]),
        "first": first.tolist(),
        "last": last.tolist(),
        "shares": [_rounded(row, digits=4) for row in shares],
    }


def _events(run: Run) -> dict[str, Any]:
    """How a node ended is left to `status`, since a killed one logs nothing about that."""
    events = [
        (node, event)
        for node, history in run.nodes.items()
        for event in history.events
        if event.kind not in ("failed", "interrupted")
    ]
    if (total := len(events)) > MOST_EVENTS:  # the rare kinds stay: a flood of one must not hide another
        frequency = Counter(event.kind for _, event in events)
        events.sort(key=lambda pair: (frequency[pair[1].kind], pair[1].round))
    shown = sorted(events[:MOST_EVENTS], key=lambda pair: (pair[1].round, pair[0]))
    return {
        "events": [{"node": node, **event._asdict(), "detail": event.detail[:500]} for node, event in shown],
        "eventCount": total,
    }


def _settings(group: SeedGroup) -> list[tuple[str, str]]:
    """Where its seeds differ, each value."""
    return [
        (key, ", ".join(dict.fromkeys(as_text(run.settings.get(key)) for run in group.runs)))
        for key in group.runs[0].settings
    ]


def _rounded(values: np.ndarray, digits: int = 5) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if abs(value) < 1e308 else None for value in values.tolist()]
