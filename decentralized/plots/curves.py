"""Metrics against rounds, bytes or time, with a curve for each group of runs that differ only by seed."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from decentralized.errors import InputError, suggest
from decentralized.plots import labels
from decentralized.plots.figure import FAINT, figure, paper_width
from decentralized.plots.groups import SeedGroup, group_runs, with_clocks
from decentralized.plots.legend import add_legend
from decentralized.plots.series import AXES, curve, window
from decentralized.records.run import Run

POINTS = 400
COLUMNS = 3
NARROWEST_PANEL = 2.1  # inches, on paper
LETTERS_PER_INCH = 18  # on paper
X_TITLES = {"rounds": "Round", "bytes": "Bytes sent per node", "time": "Seconds of training"}
# With these, curves are told apart in grey too. No two of the first 40 have the same of both.
DASHES = ("solid", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))
MARKERS = "os^Dv<PX"  # one fewer than the colours, so that a colour comes back with another


class _Line(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    averaged: bool  # whether a point stands for more than one round
    seeds: set[int]  # how many count in its points


def plot_curves(
    runs: Sequence[Run],
    path: Path,
    *,
    x: str = "rounds",
    metrics: Sequence[str] = (),
    names: Sequence[str] = (),
    width: str | None = None,
    log_y: bool = False,
    y_range: tuple[float, float] | None = None,
) -> str:
    """Draw one panel per metric, by default the scores. Returns what lines and bands mean, for a caption."""
    groups, inches = group_runs(runs, names), paper_width(width, path)
    abreast = min(max(int(inches / NARROWEST_PANEL), 1), COLUMNS) if inches else COLUMNS
    metrics = _choose(runs, metrics, abreast if inches else 2 * COLUMNS)
    _check_axes(runs, x, log_y, y_range)
    groups = with_clocks(groups) if x == "time" else groups
    by_seed = any(len(group.runs) > 1 for group in groups)
    panels = [[_line(group, metric, x, by_seed) for group in groups] for metric in metrics]
    seeds = [set().union(*(line.seeds for line in lines if line)) for lines in zip(*panels, strict=True)]
    caption = _caption(set().union(*seeds), any(line.averaged for lines in panels for line in lines if line))
    ranges = [y_range if _kind(metric) == _kind(metrics[0]) else None for metric in metrics]
    windows = [
        None
        if asked or log_y
        else window(metric, [(line.mean, line.low, line.high) for line in lines if line])
        for metric, lines, asked in zip(metrics, panels, ranges, strict=True)
    ]
    caption += " A curve that diverges runs off the top." * any(windows)

    simulated = all(run.simulated for run in runs)
    columns = min(len(metrics), abreast)
    rows = -(-len(metrics) // columns)
    size = (
        (inches, rows * min(0.5 * inches / columns + 0.7, 3)) if inches else (4.1 * columns + 1.5, 3.5 * rows)
    )
    with figure(path, *size, paper=bool(inches)) as drawing:
        for place, (metric, lines) in enumerate(zip(metrics, panels, strict=True)):
            axes = drawing.add_subplot(rows, columns, place + 1)
            _draw_lines(axes, lines, windows[place])
            _fit_x(axes, x, [line.x[-1] for line in lines if line], simulated, size[0] / columns)
            _fit_y(axes, labels.unit(metric, runs), log_y, ranges[place] or windows[place])
            title = labels.shorten(labels.title(metric), 60) + " (log scale)" * log_y
            if inches:  # beside the panel, whose height is that of its row less the x axis
                axes.set_ylabel(textwrap.fill(title, int(LETTERS_PER_INCH * (size[1] / rows - 0.45))))
            else:
                axes.set_title(textwrap.fill(title, 36))
        handles = [Line2D([], [], **_pen(position)) for position in range(len(groups))]
        add_legend(drawing, handles, _entries(groups, seeds))
        if not inches:
            drawing.supxlabel(
                caption.replace(". ", ".\n" if columns < COLUMNS else ". "),
                x=0.01,
                ha="left",
                color=FAINT,
                fontsize=8,
            )
    return caption


def _choose(runs: Sequence[Run], wanted: Sequence[str], most: int) -> list[str]:
    logged = labels.in_order(metric for run in runs for metric in run.metrics)
    if not logged:
        raise InputError(f"{runs[0].path}: no metrics have been logged")
    for metric in wanted:
        if metric not in logged:
            raise InputError(f"{runs[0].path}: has no metric {metric!r}. {suggest(metric, logged)}")
    return list(wanted) or (labels.scores(logged) or logged[:COLUMNS])[:most]


def _kind(metric: str) -> str:
    """A range suits only metrics of one kind, such as `loss` and `train_loss`."""
    return metric.rpartition("_")[2]


def _check_axes(runs: Sequence[Run], x: str, log_y: bool, y_range: tuple[float, float] | None) -> None:
    if x not in AXES:
        raise InputError(f"cannot plot against {x!r}. {suggest(x, AXES)}")
    for run in runs:
        if AXES[x] is not None and run.metrics and AXES[x] not in run.metrics:
            raise InputError(f"{run.path}: its logs have no {x}. Plot against rounds instead.")
    if y_range and not (0 if log_y else -np.inf) < y_range[0] < y_range[1] < np.inf:
        raise InputError(f"--y-range: give the lower end first{', and above 0' * log_y}")


def _line(group: SeedGroup, metric: str, x: str, by_seed: bool) -> _Line | None:
    """All bands of a figure mean the same: the spread over seeds, or with no seeds that over nodes."""
    points = group.curve(metric, POINTS)
    if points is None or x not in points.x:
        return None
    low, high = points.mean - points.spread, points.mean + points.spread
    if not by_seed and (nodes := curve(group.runs[0], metric, POINTS)):
        low, high = nodes.low, nodes.high
    averaged = bool(np.any(points.first != points.last))
    return _Line(points.x[x], points.mean, low, high, averaged, set(points.seeds.tolist()))


def _caption(seeds: set[int], averaged: bool) -> str:
    caption = "Line: mean over the nodes. Band: lowest to highest node."
    if max(seeds, default=1) > 1:
        caption = (
            f"Line: mean over the nodes and {_seeds(seeds)}. Band: ± one standard deviation over the seeds."
        )
    return caption + " Each point averages nearby rounds." * averaged


def _entries(groups: list[SeedGroup], seeds: list[set[int]]) -> list[str]:
    """Each label, and what else a reader must know to compare its curve with the others."""
    uneven = len(set().union(*seeds)) > 1
    entries = []
    for group, counts in zip(groups, seeds, strict=True):
        note = f" ({_seeds(counts)})" * uneven if counts else " (nothing logged)"
        entries.append(labels.shorten(group.label, 200) + note)
    return entries


def _seeds(counts: set[int]) -> str:
    return " to ".join(map(str, sorted({min(counts), max(counts)}))) + " seed" + "s" * (max(counts) > 1)


def _draw_lines(axes: Axes, lines: list[_Line | None], shown: tuple[float, float] | None) -> None:
    far = 100 * max(map(abs, shown)) if shown else np.inf  # well out of sight, and still fit for a PDF
    for position, line in enumerate(lines):
        if line is None:
            continue
        pen = _pen(position)
        mean, low, high = np.clip([line.mean, line.low, line.high], -far, far)
        if line.x[0] == line.x[-1]:  # a band of no width would be invisible
            axes.vlines(line.x, low, high, color=pen["color"], alpha=0.25, linewidth=6)
        axes.fill_between(line.x, low, high, color=pen["color"], alpha=0.16, linewidth=0)
        step = max(1, round(len(line.x) / 7))  # each curve starts elsewhere, so that no marker hides another
        axes.plot(line.x, mean, markevery=(position * step // len(lines), step), **pen)
    axes.grid()


def _fit_x(axes: Axes, x: str, ends: list[float], simulated: bool, inches: float) -> None:
    """`inches` is the width of the panel, with its y axis."""
    title = "Simulated seconds" if x == "time" and simulated else X_TITLES[x]
    steps = min(max(int(2 * inches - 1), 2), 5)
    if x == "bytes" and ends and 0 < 20 * min(ends) < max(ends):  # else the thrifty run is a vertical line
        title += " (log scale)"
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(numticks=steps), minor_formatter=NullFormatter())
    else:
        end = max(ends, default=0) or 1
        axes.set_xlim(-0.02 * end, 1.04 * end)  # a run that sends nothing stands clear of the axis
        axes.xaxis.set_major_locator(MaxNLocator(steps, integer=x != "time", steps=[1, 2, 5, 10]))
    axes.set_xlabel(textwrap.fill(title, int(LETTERS_PER_INCH * (inches - 0.45))))
    if x == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))


def _fit_y(axes: Axes, unit: labels.Unit, log_y: bool, y_range: tuple[float, float] | None) -> None:
    if log_y:
        if axes.dataLim.ymax <= 0:
            raise InputError("--log-y: a metric has no value above 0. Choose others with --metric.")
        axes.set_yscale("log")
    if y_range:
        scale = 100 if unit == "percent" and y_range[1] > 2 else 1  # as the axis shows it, or as it is logged
        axes.set_ylim(y_range[0] / scale, y_range[1] / scale)
    formats: dict[str, Any] = {
        "percent": lambda value, _: f"{round(100 * value, 9):g}%",
        "bytes": EngFormatter("B"),
        "seconds": EngFormatter("s"),
    }
    if log_y:  # its usual labels are written as maths, which is switched off
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    if unit != "plain":
        axes.yaxis.set_major_formatter(formats[unit])


def _pen(position: int) -> dict[str, Any]:
    return {
        "color": labels.colour(position),
        "linestyle": DASHES[position % len(DASHES)],
        "marker": MARKERS[position % len(MARKERS)],
    }
