"""A file may call its nodes anything. They get the ids 0 to n-1, and keep their names as a `label`."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import networkx as nx

from decentralized.topology.specs import from_links

_NUMBER = re.compile(r"n?(\d{1,30})")


def numbered(names: Iterable[Hashable], links: Iterable[tuple[Any, Any]]) -> nx.Graph:
    """Names such as `7` or `n7` are numbered in the order of their values, and others as they first come."""
    order = list(dict.fromkeys(names))
    values = {name: int(found[1]) for name in order if (found := _NUMBER.fullmatch(str(name)))}
    if len(values) == len(order):
        order.sort(key=values.__getitem__)
    ids = {name: node for node, name in enumerate(order)}
    return with_names(from_links(len(ids), ((ids[u], ids[v]) for u, v in links)), list(map(str, order)))


def renumbered(graph: nx.Graph) -> nx.Graph:
    """Any graph of networkx as one of ours. Where all nodes have a label or a name, it is kept."""
    keys = numbered(graph, graph.edges())
    for attribute in ("label", "name"):
        labels = {str(node): str(label) for node, label in nx.get_node_attributes(graph, attribute).items()}
        if len(labels) == len(graph) and all(labels.values()):
            return with_names(keys, [labels[key] for key in node_names(keys) or map(str, keys)])
    return keys


def with_names(graph: nx.Graph, names: Sequence[str]) -> nx.Graph:
    """Names that only repeat the ids are not kept."""
    if node_names(graph) or any(name != str(node) for node, name in enumerate(names)):
        nx.set_node_attributes(graph, dict(enumerate(names)), "label")
    return graph


def node_names(graph: nx.Graph) -> list[str]:
    """By id, and empty if the nodes have no names but their ids."""
    names = nx.get_node_attributes(graph, "label")
    return [names[node] for node in range(len(graph))] if names else []
