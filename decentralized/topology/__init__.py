"""Who talks to whom. A graph is a `networkx.Graph` on the nodes 0 to n-1, without loops."""

from decentralized.topology.files import read_graph, write_graph
from decentralized.topology.measures import describe, disconnection_warning
from decentralized.topology.names import node_names
from decentralized.topology.open import OpenGraph
from decentralized.topology.schedule import Schedule, Static
from decentralized.topology.settings import GraphSettings
from decentralized.topology.specs import make_graph

__all__ = [
    "GraphSettings",
    "OpenGraph",
    "Schedule",
    "Static",
    "describe",
    "disconnection_warning",
    "make_graph",
    "node_names",
    "read_graph",
    "write_graph",
]
