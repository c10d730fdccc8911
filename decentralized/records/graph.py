"""A run's own copy of its graph."""

import networkx as nx

from decentralized.records.folder import RunFolder, write_versioned
from decentralized.topology import node_names, write_graph


def save_graph(folder: RunFolder, graph: nx.Graph) -> None:
    """By id, and beside it the names from its file. A resume reads the copy, so the first names stay."""
    write_graph(graph, folder.graph)
    if (graph.name or node_names(graph)) and not folder.names.exists():
        write_versioned(folder.names, {"file": graph.name, "names": node_names(graph)})
