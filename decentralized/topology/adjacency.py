"""Adjacency lists: a line of neighbours per node.

In `.adj` a line's position says whose it is, so a blank line may be an isolated node or only a
blank line. In `.adjlist`, as networkx writes it, each line starts with its node.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import networkx as nx

from decentralized.errors import InputError
from decentralized.textfile import line_error, numbered_lines
from decentralized.topology.counts import counted, stated_totals
from decentralized.topology.edgelist import FIELD, MAX_HEADINGS, is_heading, node_id, stated_count
from decentralized.topology.names import numbered
from decentralized.topology.specs import MAX_EDGES, MAX_NODES, Link, from_links

_LABEL = re.compile(r"\d+\s*:")


class _Row(NamedTuple):
    line: int
    text: str
    ids: list[int]


def parse(text: str, path: str | Path) -> nx.Graph:
    count, rows = _read_rows(text, path)
    filled = [row for row in rows if row.ids]
    if filled and all(_LABEL.match(row.text) for row in filled):
        return _labelled(count, filled, path)
    mentioned = sorted({node for row in filled for node in row.ids})
    highest = max(mentioned, default=-1)

    if count is not None and count > highest:
        owned = _assign(count, rows, mentioned, path)
        return from_links(count, _links(owned))

    # No count line, or else a first line that is node 0's only neighbour. Symmetry proves the reading.
    lists = ([] if count is None else [[count]]) + [row.ids for row in filled]
    owners = sorted({node for ids in lists for node in ids})
    if lists and len(owners) == len(lists) and _symmetric(owned := dict(zip(owners, lists, strict=True))):
        places = [0] * (count is not None) + [
            at + (count is not None) for at, row in enumerate(rows) if row.ids
        ]
        nodes = range(owners[-1] + 1) if places == owners else owners  # with blank lines for the others
        return numbered(nodes, _links(owned))
    if count == len(filled) == len(mentioned):  # numbered from 1, or with gaps
        owned = {node: row.ids for node, row in zip(mentioned, filled, strict=True)}
        if _symmetric(owned):
            return numbered(mentioned, _links(owned))
    if not filled:
        raise InputError(f"{path}: holds no graph")
    if count is not None:
        raise _beyond_count(count, filled, path)
    raise line_error(
        path,
        filled[0].line,
        "expected the number of nodes. If each line starts with its own node, name the file .adjlist.",
    )


def parse_labelled(text: str, path: str | Path) -> nx.Graph:
    _, rows = _read_rows(text, path, has_count=False)
    filled = [row for row in rows if row.ids]
    if not filled:
        raise InputError(f"{path}: holds no graph")
    first, *others = filled
    ids = {node for row in others for node in row.ids}
    if first.ids == [len(ids)] and len(ids) not in ids and ids:
        cause = "this may be an isolated node, or the number of nodes. Move a node down, or remove a number."
        raise line_error(path, first.line, cause)
    if len(first.ids) == 2:
        links = [(row.ids[0], v) for row in others for v in row.ids[1:]]
        if count := stated_totals((first.ids[0], first.ids[1]), None, links, path, first.line):
            return _labelled(count, others, path)
    return _labelled(None, filled, path)


def _read_rows(text: str, path: str | Path, has_count: bool = True) -> tuple[int | None, list[_Row]]:
    count, headings, entries = None, 0, 0
    rows: list[_Row] = []
    for line, row in numbered_lines(text, keep_blank=True):
        if not entries:
            if has_count and count is None and (count := stated_count(row, path, line)) is not None:
                rows.clear()  # blank lines above the count are nobody's
                continue
            if row and headings < MAX_HEADINGS and is_heading(row):
                headings += 1
                continue
        rows.append(_Row(line, row, [node_id(field[0], path, line) for field in FIELD.finditer(row)]))
        entries += len(rows[-1].ids)
        if entries > 2 * MAX_EDGES + MAX_NODES or len(rows) > 3 * MAX_NODES:
            raise line_error(path, line, f"past the limit of {MAX_NODES:,} nodes and {MAX_EDGES:,} edges")
    return count, rows


def _assign(count: int, rows: list[_Row], mentioned: list[int], path: str | Path) -> dict[int, list[int]]:
    """Whose neighbours each row lists."""
    lists = [row.ids for row in rows if row.ids]
    if len(lists) == count:
        return dict(enumerate(lists))
    # When links are listed from both ends, the rows belong to the nodes that are mentioned, in order.
    if len(lists) == len(mentioned) and _symmetric(owned := dict(zip(mentioned, lists, strict=True))):
        return owned
    if len(rows) >= count and not any(row.ids for row in rows[count:]) and len(rows) <= count + 1:
        return dict(enumerate(row.ids for row in rows[:count]))
    last = max(row.line for row in rows if row.ids)
    raise line_error(path, last, f"the file states {count} nodes, but has {len(lists)} lines of neighbours")


def _links(owned: dict[int, list[int]]) -> Iterator[Link]:
    return ((u, v) for u, ids in owned.items() for v in ids)


def _symmetric(owned: dict[int, list[int]]) -> bool:
    pairs = set(_links(owned))
    return all(u != v and (v, u) in pairs for u, v in pairs)


def _labelled(count: int | None, rows: list[_Row], path: str | Path) -> nx.Graph:
    links = [(row.ids[0], v) for row in rows for v in row.ids]  # the loop keeps an isolated node
    return counted(count, links, [row.line for row in rows for _ in row.ids], path)


def _beyond_count(count: int, rows: list[_Row], path: str | Path) -> InputError:
    row = next(row for row in rows if max(row.ids) >= count)
    cause = f"there is no node {max(row.ids)}: the file states {count} nodes, numbered from 0"
    return line_error(path, row.line, cause)


def counted_lines(graph: nx.Graph) -> Iterator[str]:
    yield str(len(graph))
    yield from (" ".join(map(str, sorted(graph[node]))) for node in sorted(graph))


def labelled_lines(graph: nx.Graph) -> Iterator[str]:
    return (" ".join(map(str, [node, *sorted(graph[node])])) for node in sorted(graph))
