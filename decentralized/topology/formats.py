"""The formats that networkx and SciPy parse for us, from GML to Matrix Market."""

import io
import re
from collections.abc import Callable
from pathlib import Path

import networkx as nx
import numpy as np
from networkx.readwrite.graph6 import data_to_n

from decentralized.errors import InputError
from decentralized.textfile import line_error, parse_json
from decentralized.topology import graphml
from decentralized.topology.names import node_names, numbered, renumbered
from decentralized.topology.specs import MAX_NODES

Parser = Callable[[str, str | Path], nx.Graph]

_GML = re.compile(r"^[ \t]*graph\s*\[", re.MULTILINE)
_PAJEK = re.compile(r"^\*vertices\s+(\d{1,18})", re.IGNORECASE | re.MULTILINE)
_DOT = re.compile(r"^(strict\s+)?(di)?graph\b[^\n{]*\s?\{(?!\}|')", re.MULTILINE)
_TOP = 4000  # so many letters tell the format


def parse(text: str, ending: str, path: str | Path) -> nx.Graph | None:
    """None if the text is in none of these formats, nor in GraphML."""
    if (found := _recognise(text[:_TOP].lstrip(), ending, path)) is None:
        return None
    name, parser = found
    try:
        return renumbered(parser(text, path))
    except InputError:
        raise
    except Exception as error:  # its parsers raise whatever a damaged file makes them run into
        cause = str(error).partition("\n")[0][:200] if isinstance(error, nx.NetworkXError) else ""
        cause = f"not valid {name}: {cause or 'a part of it is missing or malformed'}"
        if place := re.search(r" at \((\d+), \d+\)", cause):
            raise line_error(path, int(place[1]), cause.replace(place[0], "")) from None
        raise InputError(f"{path}: {cause}") from None


def _recognise(top: str, ending: str, path: str | Path) -> tuple[str, Parser] | None:
    if ending in (".g6", ".s6", ".graph6", ".sparse6") or top.startswith((">>graph6<<", ">>sparse6<<")):
        return "graph6 or sparse6", _graph6
    if ending == ".gexf" or (top.startswith("<") and "<gexf" in top):
        return "GEXF", _gexf
    if ending == ".graphml" or top.startswith("<"):
        return "GraphML", graphml.parse
    if top.startswith("{"):
        return "JSON for a graph", _json
    if ending in (".dot", ".gv") or _DOT.search(top):
        raise InputError(f"{path}: DOT is not read. Graphviz's gv2gml turns it into GML, which is.")
    if ending == ".gml" or _GML.search(top):
        return "GML", _gml
    if top.startswith("%%MatrixMarket"):
        return "Matrix Market", _matrix_market
    if _PAJEK.search(top):
        return "Pajek", _pajek
    if re.search(r"^LEDA\.GRAPH", top, re.MULTILINE):
        return "LEDA", lambda text, _: nx.parse_leda(text)
    if re.search(r"^[^\s#,;]+ \{", top, re.MULTILINE):
        return "as a multiline adjacency list", _multiline
    return None


def _gml(text: str, _: str | Path) -> nx.Graph:
    """Published files repeat edges and labels. networkx would refuse both."""
    graph = nx.parse_gml(_GML.sub(r"\g<0> multigraph 1 ", text, count=1), label=None)
    labels = {node: str(label) for node, label in nx.get_node_attributes(graph, "label").items()}
    return nx.relabel_nodes(graph, labels) if len(set(labels.values())) == len(graph) else graph


def gml_lines(graph: nx.Graph) -> list[str]:
    names = node_names(graph)
    distinct = dict(enumerate(names)) if len(set(names)) == len(names) else {}
    return list(nx.generate_gml(nx.relabel_nodes(graph, distinct)))


def _gexf(text: str, path: str | Path) -> nx.Graph:
    with graphml.document(text, path) as document:
        return nx.read_gexf(io.StringIO(document))


def _pajek(text: str, path: str | Path) -> nx.Graph:
    if lists := re.search(r"^\*(arcs|edges)list", text, re.IGNORECASE | re.MULTILINE):
        cause = f"{lists[0]} is not read. Save one edge per line, under *Edges."
        raise line_error(path, 1 + text.count("\n", 0, lists.start()), cause)
    graph = nx.parse_pajek([line for line in text.split("\n") if line.strip() and not line.startswith("%")])
    return _all_declared(graph, int(_PAJEK.findall(text)[0]), path)


def _matrix_market(text: str, path: str | Path) -> nx.Graph:
    from scipy.io import mminfo, mmread
    from scipy.sparse import coo_array

    data = f"{text.strip()}\n".encode()
    try:
        rows, columns, entries, *_ = mminfo(io.BytesIO(data))
        if rows != columns:
            raise ValueError(f"an adjacency matrix is square, and this is {rows} by {columns}")
        if rows > MAX_NODES or entries > len(data):
            raise ValueError(f"it states more entries than it holds, or over {MAX_NODES:,} nodes")
        links = np.transpose(coo_array(mmread(io.BytesIO(data))).coords) + 1
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a graph in Matrix Market: {error!s:.200}") from None
    return numbered(range(1, rows + 1), links.tolist())


def _graph6(text: str, path: str | Path) -> nx.Graph:
    graphs = re.sub(">>(graph|sparse)6<<", "", text).encode().split()
    if len(graphs) != 1:
        raise InputError(f"{path}: should hold one graph, not {len(graphs)}")
    (data,) = graphs
    if data_to_n([byte - 63 for byte in data.removeprefix(b":")[:8]])[0] > MAX_NODES:
        raise InputError(f"{path}: states more than the limit of {MAX_NODES:,} nodes")
    return nx.from_sparse6_bytes(data) if data.startswith(b":") else nx.from_graph6_bytes(data)


def _json(text: str, path: str | Path) -> nx.Graph:
    data = parse_json(text, path)
    if "elements" in data:
        return _all_declared(nx.cytoscape_graph(data), len(data["elements"]["nodes"]), path)
    if "adjacency" in data:
        return _all_declared(nx.adjacency_graph(data), len(data["nodes"]), path)
    if "nodes" in data:
        graph = nx.node_link_graph(data, edges="links" if "links" in data else "edges")
        return _all_declared(graph, len(data["nodes"]), path)
    if "children" in data:
        return nx.tree_graph(data)
    if not all(isinstance(others, list | dict) for others in data.values()):
        raise InputError(f'{path}: should have "nodes" and "edges", or give each node a list of neighbours')
    return nx.Graph({node: list(map(str, others)) for node, others in data.items()})


def _multiline(text: str, _: str | Path) -> nx.Graph:
    lines = filter(str.strip, text.split("\n"))
    return nx.parse_multiline_adjlist(lines, edgetype=str)  # with no type, it would evaluate the attributes


def _all_declared(graph: nx.Graph, declared: int, path: str | Path) -> nx.Graph:
    """networkx makes a node of a mistyped name, and one node of two that share a name."""
    if len(graph) > declared:
        raise InputError(f"{path}: an edge names the node {list(graph)[-1]!r:.40}, which is not declared")
    if len(graph) < declared:
        raise InputError(f"{path}: declares {declared} nodes, but only {len(graph)} distinct names")
    return graph
