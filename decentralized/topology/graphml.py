"""GraphML, as networkx, Gephi, igraph and yEd write it. Only nodes, labels and edges are kept."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError
from xml.parsers.expat import ErrorString

import networkx as nx

from decentralized.errors import InputError
from decentralized.textfile import line_error

_DECLARATION = re.compile(r"<!(ENTITY|ATTLIST)")  # either can make a small file huge


def parse(text: str, path: str | Path) -> nx.Graph:
    with document(text, path) as content:
        graphs = list(_GraphMLReader()(string=content))
    if len(graphs) != 1:
        raise InputError(f"{path}: should hold one GraphML <graph> with nodes")
    return graphs[0]


@contextmanager
def document(text: str, path: str | Path) -> Iterator[str]:
    """Yield XML that is safe to parse, and name the line at which parsing it fails."""
    if declaration := _DECLARATION.search(text):  # an external DOCTYPE is never fetched
        line = 1 + text.count("\n", 0, declaration.start())
        raise line_error(path, line, "a DOCTYPE with its own declarations is refused. Remove it.")
    content = text.lstrip()  # XML allows nothing above its declaration
    try:
        yield content
    except ParseError as error:
        line = error.position[0] + text.count("\n", 0, len(text) - len(content))
        raise line_error(path, line, f"not valid XML: {ErrorString(error.code)}") from None


def lines(graph: nx.Graph) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>'
    yield from nx.generate_graphml(graph)


class _GraphMLReader(nx.GraphMLReader):
    """networkx's own would fail on attributes that mean nothing here, and make a node of a mistyped name."""

    NS_GRAPHML = "*"  # any namespace, or none

    def find_graphml_keys(self, root: Element) -> tuple[dict, dict]:
        return {key.get("id"): key.get("attr.name", "").lower() for key in root.findall("{*}key")}, {}

    def decode_data_elements(self, *_: Any) -> dict:
        return {}

    def add_node(self, graph: nx.Graph, node: Element, keys: dict, *_: Any) -> None:
        if (name := node.get("id")) is None:
            raise nx.NetworkXError("a <node> has no id")
        if node.find("{*}graph") is not None:
            raise nx.NetworkXError(f"the node {name!r:.40} holds a nested graph, which is not supported")
        values = {keys.get(data.get("key")): (data.text or "").strip() for data in node.findall("{*}data")}
        graph.add_node(name.strip(), label=values.get("label") or values.get("name") or "")

    def add_edge(self, graph: nx.Graph, edge: Element, *_: Any) -> None:
        ends = [edge.get(end, "").strip() for end in ("source", "target")]
        if not all(name in graph for name in ends):
            raise nx.NetworkXError(f"the edge {ends!r:.80} names a node that is not declared")
        graph.add_edge(*ends)
