"""Graph files. What a file holds chooses how it is read, and its name's ending how it is written."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import networkx as nx

from decentralized.atomic import output_file
from decentralized.errors import InputError
from decentralized.packed import OPENERS, read_unpacked
from decentralized.textfile import MIB
from decentralized.topology import adjacency, edgelist, formats, graphml, matrix, named
from decentralized.topology.specs import MAX_EDGES, MAX_NODES

MAX_BYTES = 128 * MIB
KEEP_NAMES = (".graphml", ".gml")

_WRITERS: dict[str, Callable[[nx.Graph], Iterable[str]]] = {
    ".edges": edgelist.counted_lines,
    ".txt": edgelist.counted_lines,
    ".edgelist": edgelist.plain_lines,
    ".csv": partial(edgelist.table_lines, separator=","),
    ".tsv": partial(edgelist.table_lines, separator="\t"),
    ".adj": adjacency.counted_lines,
    ".adjlist": adjacency.labelled_lines,
    ".graphml": graphml.lines,
    ".gml": formats.gml_lines,
}


def read_graph(path: str | Path) -> nx.Graph:
    """The graph is named after the file, and `node_names` gives what the file called its nodes."""
    file = Path(path)
    is_packed = file.suffix.lower() in OPENERS
    ending = Path(file.stem if is_packed else file).suffix.lower()
    if ending in (".gpickle", ".pickle", ".pkl"):
        raise InputError(f"{path}: a pickle can run any code, so it is not read. Save the graph as GraphML.")
    graph = _parse(read_unpacked(path, MAX_BYTES), ending, path)
    if not graph:
        raise InputError(f"{path}: holds no graph")
    if len(graph) > MAX_NODES or graph.number_of_edges() > MAX_EDGES:
        raise InputError(f"{path}: past the limit of {MAX_NODES:,} nodes and {MAX_EDGES:,} edges")
    graph.name = file.name
    return graph


def _parse(text: str, ending: str, path: str | Path) -> nx.Graph:
    if (graph := formats.parse(text, ending, path)) is not None:
        return graph
    if (graph := matrix.parse(text, path)) is not None:
        return graph
    if named.has_names(text):
        return (named.parse_lists if ending in (".adj", ".adjlist") else named.parse_edges)(text, path)
    lists = {".adj": adjacency.parse, ".adjlist": adjacency.parse_labelled}
    return lists.get(ending, edgelist.parse)(text, path)


def check_graph_name(path: str | Path) -> None:
    if Path(path).suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: the name must end in one of {', '.join(_WRITERS)}")


def write_graph(graph: nx.Graph, path: str | Path) -> None:
    """Write the whole file, or leave what was there."""
    check_graph_name(path)
    target = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for a name like ~g.edges)
    with output_file(target) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in _WRITERS[target.suffix.lower()](graph))
