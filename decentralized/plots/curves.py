"""Metrics against rounds, bytes or time, for several runs at once."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from decentralized.errors import InputError, suggest
from decentralized.plots import labels
from decentralized.plots.figure import FAINT, figure
from decentralized.plots.series import AXES, curve
from decentralized.records.run import Run

POINTS = 400
COLUMNS = 3
X_TITLES = {"rounds": "Round", "bytes": "Bytes sent per node", "time": "Seconds"}
DASHES = ("solid", "dashed", "dotted", "dashdot")  # for when the colours run out


def plot_curves(runs: Sequence[Run], path: Path, *, x: str = "rounds", metrics: Sequence[str] = ()) -> None:
    """Draw one panel per metric, by default the scores, with a line and a band for each run."""
    metrics = _choose(runs, metrics)
    _check_axis(runs, x)
    columns = min(len(metrics), COLUMNS)
    rows = -(-len(metrics) // columns)
    legend_rows = -(-len(runs) // (columns + 1))
    with figure(path, 4.1 * columns + 1.5, 3.5 * rows + 0.3 + 0.22 * legend_rows) as drawing:
        averaged = False
        for place, metric in enumerate(metrics, 1):
            averaged |= _draw_panel(drawing.add_subplot(rows, columns, place), runs, metric, x)
        drawing.legend(
            [Line2D([], [], **_pen(position)) for position in range(len(runs))],
            [f" {labels.shorten(run.name, 30)} ({_nodes(run)})" for run in runs],
            loc="outside upper left",
            ncols=columns + 1 if columns > 1 else 2,
            handletextpad=0.4,
        )
        note = "Line: mean over the nodes. Band: lowest to highest node."
        note += "\nDense curves average nearby rounds." if averaged else ""
        drawing.supxlabel(note, x=0.01, ha="left", color=FAINT, fontsize=8)


def _choose(runs: Sequence[Run], wanted: Sequence[str]) -> list[str]:
    logged = labels.in_order(metric for run in runs for metric in run.metrics)
    if not logged:
        raise InputError(f"{runs[0].path}: no metrics have been logged")
    for metric in wanted:
        if metric not in logged:
            raise InputError(f"{runs[0].path}: has no metric {metric!r}. {suggest(metric, logged)}")
    return list(wanted) or labels.scores(logged)[: 2 * COLUMNS] or logged[:COLUMNS]


def _check_axis(runs: Sequence[Run], x: str) -> None:
    if x not in AXES:
        raise InputError(f"cannot plot against {x!r}. {suggest(x, AXES)}")
    for run in runs:
        if AXES[x] is not None and run.metrics and AXES[x] not in run.metrics:
            raise InputError(f"{run.path}: its logs have no {x}. Plot against rounds instead.")


def _draw_panel(axes: Axes, runs: Sequence[Run], metric: str, x: str) -> bool:
    """Returns whether any point stands for more than one round."""
    averaged, ends = False, []
    for position, run in enumerate(runs):
        points = curve(run, metric, POINTS)
        if points is None or x not in points.x:
            continue
        at, pen = points.x[x], _pen(position)
        if flat := at[0] == at[-1]:  # a band of no width would be invisible
            axes.vlines(at, points.low, points.high, color=pen["color"], alpha=0.25, linewidth=6)
        axes.fill_between(at, points.low, points.high, color=pen["color"], alpha=0.16, linewidth=0)
        axes.plot(at, points.mean, marker="o" if flat or len(at) <= 30 else "", markersize=3.5, **pen)
        averaged |= bool(np.any(points.first != points.last))
        ends.append(at[-1])
    axes.set(title=labels.shorten(labels.title(metric), 44), xlabel=X_TITLES[x])
    axes.grid()
    if x == "bytes" and ends and 0 < 20 * min(ends) < max(ends):  # else the thrifty run is a vertical line
        axes.set(xscale="log", xlabel=f"{X_TITLES[x]} (log scale)")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        end = max(ends, default=0) or 1
        axes.set_xlim(-0.02 * end, 1.04 * end)  # a run that sends nothing stands clear of the axis
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x != "time", steps=[1, 2, 5, 10]))
    if x == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    if (unit := labels.unit(metric, runs)) != "plain":
        axes.yaxis.set_major_formatter(PercentFormatter(1) if unit == "percent" else EngFormatter("B"))
    return averaged


def _pen(position: int) -> dict:
    dashes = DASHES[position // len(labels.COLOURS) % len(DASHES)]
    return {"color": labels.colour(position), "linestyle": dashes, "linewidth": 1.6}


def _nodes(run: Run) -> str:
    return "1 node" if len(run.nodes) == 1 else f"{len(run.nodes):,} nodes"
