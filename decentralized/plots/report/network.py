"""Where the report draws each node of a run, and which edges."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from decentralized.errors import InputError
from decentralized.records.run import Run
from decentralized.topology import read_graph
from decentralized.topology.layout import layout

MOST_EDGES = 20_000  # more would be a grey disc, and a slow one


def network(run: Run) -> dict[str, Any]:
    """Places in the square from -1 to 1, by node. Without a usable graph the nodes stand in rows."""
    if run.graph is None:
        return _in_rows(list(run.nodes), "The folder holds no graph, so the nodes stand in rows.")
    try:
        drawn = _place(run.graph, run.graph.stat().st_mtime_ns)
    except InputError as error:
        return _in_rows(list(run.nodes), f"The graph cannot be read: {error}")
    if not run.nodes.keys() <= drawn["places"].keys():
        return _in_rows(
            list(run.nodes), f"{run.graph.name} lacks some of these nodes, so they stand in rows."
        )
    return drawn


@lru_cache(maxsize=1024)
def _place(path: Path, modified: int) -> dict[str, Any]:
    """Cached, since a page that follows a run asks every few seconds and a layout can take as long."""
    graph = read_graph(path)
    places = layout(graph)
    places = places - (places.max(axis=0) + places.min(axis=0)) / 2
    places /= np.abs(places).max() or 1
    too_many = graph.number_of_edges() > MOST_EDGES
    return {
        "places": dict(enumerate(places.round(3).tolist())),
        "edges": [] if too_many else list(graph.edges),
        "note": f"Its {graph.number_of_edges():,} edges are too many to draw." if too_many else "",
    }


def _in_rows(nodes: list[int], note: str) -> dict[str, Any]:
    side = math.ceil(math.sqrt(len(nodes)))
    steps = [round((2 * step + 1) / side - 1, 3) for step in range(side)]
    places = {node: [steps[at % side], -steps[at // side]] for at, node in enumerate(nodes)}
    return {"places": places, "edges": [], "note": note}
