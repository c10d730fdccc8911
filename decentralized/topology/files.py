"""Graph files. The name's ending chooses the format."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import networkx as nx

from decentralized.errors import InputError
from decentralized.textfile import MIB, read_text
from decentralized.topology import adjacency, edgelist, graphml
from decentralized.topology.matrix import refuse_matrix

MAX_BYTES = 128 * MIB

_WRITERS: dict[str, Callable[[nx.Graph], Iterator[str]]] = {
    ".edges": edgelist.counted_lines,
    ".txt": edgelist.counted_lines,
    ".edgelist": edgelist.plain_lines,
    ".csv": partial(edgelist.table_lines, separator=","),
    ".tsv": partial(edgelist.table_lines, separator="\t"),
    ".adj": adjacency.counted_lines,
    ".adjlist": adjacency.labelled_lines,
    ".graphml": graphml.lines,
}


def read_graph(path: str | Path) -> nx.Graph:
    """A file that is neither XML nor named as an adjacency list is read as an edge list."""
    text = read_text(path, max_bytes=MAX_BYTES)
    ending = Path(path).suffix.lower()
    if ending == ".graphml" or text.lstrip().startswith("<"):
        return graphml.parse(text, path)
    refuse_matrix(text, path)
    if ending == ".adj":
        return adjacency.parse(text, path)
    if ending == ".adjlist":
        return adjacency.parse_labelled(text, path)
    return edgelist.parse(text, path)


def check_graph_name(path: str | Path) -> None:
    if Path(path).suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: the name must end in one of {', '.join(_WRITERS)}")


def write_graph(graph: nx.Graph, path: str | Path) -> None:
    """Write the whole file, or leave what was there."""
    check_graph_name(path)
    target = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for a name like ~g.edges)
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in _WRITERS[target.suffix.lower()](graph))
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
