"""A picture of a graph."""

from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from decentralized.plots.figure import figure
from decentralized.plots.labels import shorten
from decentralized.topology import node_names
from decentralized.topology.layout import layout
from decentralized.topology.specs import sorted_links

MAX_LABELS = 128
MAX_DRAWN_EDGES = 20_000


def plot_graph(graph: nx.Graph, path: Path, title: str = "") -> None:
    with figure(path, 7, 7) as drawing:
        draw_graph(drawing.add_subplot(aspect="equal", adjustable="datalim"), graph, title)


def draw_graph(axes: Axes, graph: nx.Graph, title: str = "") -> None:
    """Nodes are coloured by degree where degrees differ, and carry their names where there is room."""
    n, positions = len(graph), layout(graph)
    links = np.array(sorted_links(graph), dtype=int).reshape(-1, 2)
    caption = f"{n:,} nodes, {len(links):,} edges"
    if len(links) > MAX_DRAWN_EDGES:
        links = np.random.default_rng(0).choice(links, MAX_DRAWN_EDGES, replace=False)
        caption += f" ({MAX_DRAWN_EDGES:,} drawn)"

    axes.set_axis_off()
    axes.set_title(f"{title}: {caption}" if title else caption)
    crowded = n > 2000  # a vector file of so many shapes is slow to open
    width = np.clip(12 / max(1, len(links)) ** 0.5, 0.15, 1.4)
    edges = LineCollection(list(positions[links]), colors="#7b8794", linewidths=width, rasterized=crowded)
    axes.add_collection(edges)

    diameter = np.clip(150 / n**0.5 if n > 128 else min(150 / n**0.5, 1300 / n), 0.8, 26)
    names = [shorten(name, 24) for name in node_names(graph) or map(str, range(n))] if n <= MAX_LABELS else []
    inside = all(len(name) <= 3 for name in names)
    diameter *= 1 if inside else 0.55  # to leave room for the names above the dots
    axes.margins(0.06 if inside else 0.1)
    degrees = np.array([graph.degree[node] for node in range(n)])
    x, y = positions.T
    dots = axes.scatter(x, y, s=diameter**2, color="#9ecae1", linewidths=0, zorder=2, rasterized=crowded)
    if degrees.min() < degrees.max():
        dots.set(array=degrees, cmap="Wistia", facecolor=None, clim=(degrees.min(), degrees.max()))
        axes.figure.colorbar(dots, ax=axes, label="neighbours", shrink=0.4, ticks=MaxNLocator(integer=True))
    style: dict[str, Any] = {"va": "center_baseline", "size": 0.45 * diameter}
    if not inside:
        style = {"va": "bottom", "size": np.clip(0.68 * diameter, 5, 9), "xytext": (0, diameter / 2 + 1)}
        style |= {"textcoords": "offset points", "bbox": {"fc": "white", "alpha": 0.7, "lw": 0, "pad": 0.3}}
    for node, name in enumerate(names):
        axes.annotate(name, (x[node], y[node]), ha="center", **style)
