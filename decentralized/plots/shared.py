"""What nodes shared: how often each parameter, how much of each layer, and the masks of sparse training."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import SubFigure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from decentralized.errors import InputError
from decentralized.plots import labels
from decentralized.plots.figure import FAINT, figure
from decentralized.plots.series import Curve, curve, layer_shares
from decentralized.records.run import Layer, Run, SharedHistory

BINS = 700  # along the model: about two pixels each
POINTS, MASK_POINTS = 300, 400
NAMED_LAYERS = 24


def plot_shared(runs: Sequence[Run], path: Path, *, node: int | None = None) -> None:
    """Draw three panels per run, for `node` or else the lowest one that logged its sharing."""
    chosen = [_choose(run, node) for run in runs]
    with figure(path, 12, 7.2 * len(runs)) as drawing:
        blocks = drawing.subfigures(len(runs), squeeze=False)[:, 0]
        for block, run, (node, history) in zip(blocks, runs, chosen, strict=True):
            name = f" ({labels.shorten(run.node_name(node), 30)})" if run.names else ""
            _draw_block(block, f"{labels.shorten(run.name, 60)}, node {node}{name}", history)


def _choose(run: Run, wanted: int | None) -> tuple[int, SharedHistory]:
    if wanted is not None and wanted not in run.nodes:
        raise InputError(f"{run.path}: has no node {wanted}")
    for node in run.nodes if wanted is None else [wanted]:
        history = run.nodes[node].shared()
        if history is not None and any(layer.size for layer in history.layers):
            return node, history
    whose = "no node has" if wanted is None else f"node {wanted} has not"
    raise InputError(f"{run.path}: {whose} logged what it shared")


def _draw_block(block: SubFigure, name: str, history: SharedHistory) -> None:
    grid = block.add_gridspec(2, 2, width_ratios=[2, 3], hspace=0.06)
    top = block.add_subfigure(grid[0, :]).subplots()
    left, right = (block.add_subfigure(grid[1, column]).subplots() for column in (0, 1))
    top.set_title("Along the model", pad=20)
    left.set_title("Sorted")
    right.set_title("Part of each layer that was sent")
    if (counted := history.counts()) is None:
        for axes in (top, left):
            _say(axes, "No counts have been saved yet.")
    else:
        counts, rounds = counted
        name += f": {len(counts):,} parameters over {rounds:,} rounds"
        _draw_along(top, counts, history.layers)
        _draw_sorted(left, counts)
        for axes in (top, left):
            axes.set(ylabel="Times shared", ylim=(0, 1.04 * max(int(counts.max()), 1)))
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.grid(axis="y")
    if len(history.rounds):
        _draw_layers(right, history)
    else:
        _say(right, "This node logged no single rounds.")
    block.suptitle(name, x=0.005, ha="left", fontsize=12, fontweight="bold")


def _draw_along(axes: Axes, counts: np.ndarray, layers: list[Layer]) -> None:
    length = len(counts)
    bounds = np.cumsum([0, *(layer.size for layer in layers)])
    edges = np.union1d(np.linspace(0, length, BINS + 1).astype(np.int64), bounds)  # no bin spans two layers
    starts, widths = edges[:-1], np.diff(edges)
    mean = np.add.reduceat(counts, starts, dtype=np.int64) / widths
    low, high = np.minimum.reduceat(counts, starts), np.maximum.reduceat(counts, starts)
    colour = labels.colour(0)
    binned = widths.max() > 1
    axes.stairs(high, edges, baseline=low if binned else 0, fill=True, color=colour, alpha=0.22, linewidth=0)
    axes.stairs(mean, edges, baseline=None, color=colour, linewidth=1.1)
    over = axes.get_xaxis_transform()
    axes.vlines(bounds[1:-1], 0, 1, transform=over, color=FAINT, linewidth=0.6, alpha=0.6, zorder=0.8)
    for layer, start in zip(layers, bounds, strict=False):
        room = int(195 * layer.size / length)  # in letters
        name = layer.name if len(layer.name) <= room else layer.name.removesuffix(".weight")
        if room >= min(len(name), 20):
            name = labels.shorten(name, max(room, 4))
            axes.text(start + layer.size / 2, 1.015, name, transform=over, ha="center", fontsize=7.5)
    note = f" Dark: mean of up to {widths.max():,} adjacent parameters. Light: their lowest to highest."
    axes.set_xlabel("Position; grey lines divide the layers." + (note if binned else ""))
    axes.set_xlim(0, length)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_sorted(axes: Axes, counts: np.ndarray) -> None:
    times, parameters = np.unique(counts, return_counts=True)
    edges = np.cumsum([0, *parameters[::-1]]) / len(counts)
    axes.stairs(times[::-1], edges, fill=True, color=labels.colour(0), alpha=0.22, linewidth=0)
    axes.stairs(times[::-1], edges, baseline=None, color=labels.colour(0), linewidth=1.6)
    never = parameters[0] if times[0] == 0 else 0
    axes.set_xlabel(f"Parameters, most shared first. Never shared: {never:,} ({never / len(counts):.1%})")
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_layers(axes: Axes, history: SharedHistory) -> None:
    first, last, shares = layer_shares([history], POINTS)
    layers = history.layers
    mesh = axes.pcolormesh(
        np.append(first - 0.5, last[-1] + 0.5),
        np.arange(len(layers) + 1) - 0.5,
        shares,
        cmap="viridis",
        norm=PowerNorm(0.5, 0, 1),  # large layers send a few percent, which a linear scale would hide
        rasterized=True,
    )
    name_layers(axes, layers)
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ticks = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1]
    bar = axes.figure.colorbar(mesh, ax=axes, ticks=ticks, format=PercentFormatter(1, decimals=0), pad=0.02)
    bar.ax.set_frame_on(False)


def name_layers(axes: Axes, layers: list[Layer]) -> None:
    """Down the y axis, and only some where there are many."""
    named = range(0, len(layers), -(-len(layers) // NAMED_LAYERS))
    axes.set_yticks(named, [labels.shorten(layers[row].name, 32) for row in named], fontsize=7.5)
    axes.set_ylim(len(layers) - 0.5, -0.5)


def _say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", color=FAINT, transform=axes.transAxes)
    axes.set_axis_off()


def plot_masks(runs: Sequence[Run], path: Path) -> None:
    found = [_masks(run) for run in runs]
    with figure(path, 11, 4 * len(runs)) as drawing:
        rows = drawing.subplots(len(runs), 2, squeeze=False)
        for (left, right), run, (history, overlap) in zip(rows, runs, found, strict=True):
            sizes = np.array([layer.size for layer in history.layers])
            active = history.sent[-1].astype(float)
            density = active / np.maximum(sizes, 1)
            name = labels.shorten(run.name, 30)
            left.set_title(f"{name}: {active.sum() / sizes.sum():.1%} of {sizes.sum():,} weights are active")
            _draw_density(left, history, density)
            _draw_overlap(right, overlap, chance=active @ density / active.sum())


def _masks(run: Run) -> tuple[SharedHistory, Curve]:
    """Any node's history will do, since all have the same number of active weights in each layer."""
    overlap = curve(run, "mask_overlap", MASK_POINTS)
    histories = (node.shared() for node in run.nodes.values())
    history = next((history for history in histories if history and history.sent[-1:].any()), None)
    if overlap is None or history is None:
        raise InputError(
            f"{run.path}: has logged no masks. They need sharing.method = 'masked', and a neighbour."
        )
    return history, overlap


def _draw_density(axes: Axes, history: SharedHistory, density: np.ndarray) -> None:
    layers = history.layers
    bars = axes.barh(range(len(layers)), density, color=labels.colour(0), height=0.7)
    name_layers(axes, layers)
    if len(layers) <= NAMED_LAYERS:
        counts = [f"{k:,} of {layer.size:,}" for k, layer in zip(history.sent[-1], layers, strict=True)]
        axes.bar_label(bars, counts, padding=3, fontsize=7.5, color=FAINT)
    axes.set(xlabel="Density", xlim=(0, 1.25), xticks=np.linspace(0, 1, 6))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_overlap(axes: Axes, overlap: Curve, chance: float) -> None:
    colour = labels.colour(0)
    axes.fill_between(overlap.last, overlap.low, overlap.high, color=colour, alpha=0.2, linewidth=0)
    marker = "o" if len(overlap.last) == 1 else None
    axes.plot(overlap.last, overlap.mean, color=colour, marker=marker, label="Mean, lowest and highest node")
    axes.axhline(chance, color=FAINT, linestyle="--", linewidth=1, label="Random masks of the same densities")
    axes.set(title="Active weights that a neighbour has too", xlabel="Round", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y")
    axes.legend(loc="best")
