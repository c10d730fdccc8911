"""Edge lists: an optional line of counts, then a pair of node ids per line.

Adjacency lists have the same headings, count line and node ids.
"""

import itertools
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import networkx as nx

from decentralized.errors import InputError
from decentralized.textfile import line_error, numbered_lines, split_fields
from decentralized.topology.cells import END_COLUMNS, as_number, end_columns
from decentralized.topology.counts import counted, stated_totals
from decentralized.topology.names import numbered
from decentralized.topology.specs import MAX_EDGES, MAX_NODES, Link, sorted_links

MAX_HEADINGS = 10
FIELD = re.compile(r"[^\s,;|:\"'\[\]]+")

_WHOLE = re.compile(r"\+?(\d{1,30})(?:[.,]0{1,2})?")  # a table of floats writes node 3 as 3.0
_SCIENTIFIC = re.compile(r"\d(?:\.\d{1,20})?[eE]\+\d\d?")  # and numpy.savetxt as 3.000e+00
_NAMED_COUNT = re.compile(r"(?:n|nodes)[\s:=,;]+(\d{1,18})|(\d{1,18})\s+nodes", re.IGNORECASE)
_LEADING_COLUMNS = {"", "id", "index", "edge", "weight"}  # pandas leaves its index column unnamed
_KONECT = re.compile(r"\s*% *(sym|asym|bip)\b")
_PAIR = re.compile(r"(\d{1,9})[ \t,;](\d{1,9})")
_UNNAMED_INDEX = re.compile(r"\A(?=\t[^\W\d]+\t)")  # in a TSV, where it would be stripped as an indent
_DECORATION = re.compile(r"\{.*|<?-[->]|[()\[\]]")  # networkx's attributes, arrows and brackets
_GAP = re.compile(r" *([,;|\t]) *| +")  # two kinds in a row may be an id such as 1,010
_TOO_WIDE = (
    "{} columns are too many for an edge and its weight. Name two of them source and target in a header, "
    "or if these are lists of neighbours, name the file .adj or .adjlist."
)


def whole_number(field: str) -> int | None:
    if found := _WHOLE.fullmatch(field):
        return int(found[1])
    if _SCIENTIFIC.fullmatch(field) and float(field).is_integer():
        return int(float(field))
    return None


def node_id(field: str, path: str | Path, line: int) -> int:
    node = whole_number(field)
    if node is None:
        raise line_error(path, line, f"{field!r:.40} is not a node id: this file's nodes are whole numbers")
    return node


def stated_count(text: str, path: str | Path, line: int) -> int | None:
    """The number in a line such as `16` or `nodes: 16`."""
    if len(text) > 200:
        return None
    fields = split_fields(text)
    if named := _NAMED_COUNT.fullmatch(text):
        fields = [named[1] or named[2]]
    count = whole_number(fields[0]) if len(fields) == 1 else None
    if count is not None and count > MAX_NODES:
        raise line_error(path, line, f"{count} nodes are more than the limit of {MAX_NODES:,}")
    return count


def is_heading(text: str) -> bool:
    """Whether a line is a title or column names. A mistyped row such as `O 1` or `0 one` is neither."""
    fields = split_fields(text[:200])
    if not fields or whole_number(fields[0]) is None:
        return not re.search(r"\d", text) or bool(re.match(r"[\W\d_]*[^\W\d_]{2}", text))
    return len(fields) > 2 and all(field[:1].isalpha() for field in fields[1:3])


@dataclass
class _Layout:
    """What the lines above the first edge say about the rest."""

    count: int | None = None
    count_line: int = 0
    ends: tuple[int, int] = (0, 1)
    named_columns: int = 0


class _Extra(NamedTuple):
    """What follows the two ends of an edge."""

    line: int
    columns: int
    weight: float | None


def parse(text: str, path: str | Path) -> nx.Graph:
    layout, rows = _read_top(numbered_lines(_UNNAMED_INDEX.sub("index", text, count=1)), path)
    plain = layout.ends == (0, 1)
    links: list[Link] = []
    lines = array("L")
    extras: list[_Extra] = []
    for line, row in rows:
        if plain and (pair := _PAIR.fullmatch(row)):  # nearly every line, at a fraction of the cost
            links.append((int(pair[1]), int(pair[2])))
        else:
            link, rest = _read_link(row, layout, path, line)
            links.append(link)
            extras += [_Extra(line, len(rest), as_number(rest[0]))] if rest else []
        lines.append(line)
        if len(links) > 2 * MAX_EDGES:
            raise line_error(path, line, f"more than the limit of {MAX_EDGES:,} edges")

    if not links and not layout.count:
        raise InputError(f"{path}: holds no graph. Write one edge per line, as in '0 1'.")
    if (konect := _KONECT.match(text)) and konect[1] == "bip":  # each side counts from 1
        pairs = [(f"left {u}", f"right {v}") for u, v in links]
        return numbered(itertools.chain.from_iterable(pairs), pairs)
    if extras and not (layout.named_columns or konect):
        _refuse_lists(text, links, extras, path)
    count, lowest = layout.count, 0
    if count is None:
        third = extras[0].weight if extras and extras[0].line == lines[0] else None
        if count := stated_totals(links[0], third, links[1:], path, lines[0]):
            links, lines, lowest = links[1:], lines[1:], int(third is not None)  # Matrix Market counts from 1
    graph = counted(count, links, lines, path, lowest)
    if {extra.weight for extra in extras} == {0, 1} and len(graph) > 2 and nx.density(graph) == 1:
        raise line_error(
            path,
            next(extra.line for extra in extras if extra.weight == 0),
            "every pair has a 0 or a 1, so a 0 may mean no edge. Remove these lines, or the weights.",
        )
    return graph


def _read_top(rows: Iterator[tuple[int, str]], path: str | Path) -> tuple[_Layout, Iterator[tuple[int, str]]]:
    layout, header = _Layout(), ""
    for seen, (line, row) in enumerate(rows):
        if layout.count is None and (count := stated_count(row, path, line)) is not None:
            layout.count, layout.count_line = count, line
        elif seen < MAX_HEADINGS and is_heading(row) and not _is_damaged_edge(row, header):
            header = row
        else:
            _name_columns(layout, header, row)
            return layout, itertools.chain([(line, row)], rows)
    return layout, rows


def _is_damaged_edge(row: str, header: str) -> bool:
    """Such as `NaN,1` right below `source,target`, which would pass for another heading."""
    return tuple(split_fields(header.lower())[:2]) in END_COLUMNS and bool(re.search(r"\d", row))


def _name_columns(layout: _Layout, header: str, first_row: str) -> None:
    names, cells = split_fields(header.lower()), split_fields(first_row)
    if len(names) == len(cells) > 2 and names[0] in _LEADING_COLUMNS:
        layout.ends = 1, 2
    if (ends := end_columns(names)) and len(names) <= len(cells):
        layout.ends, layout.named_columns = ends, len(names)


def _read_link(row: str, layout: _Layout, path: str | Path, line: int) -> tuple[Link, list[str]]:
    """And the fields after it."""
    fields = split_fields(_DECORATION.sub(" ", row))
    if len(fields) <= max(layout.ends) or row.count("(") > 1:
        raise line_error(path, line, f"an edge needs two node ids, as in '0 1', not {row!r:.40}")
    u, v = (node_id(fields[column], path, line) for column in layout.ends)
    rest = fields[max(layout.ends) + 1 :]
    has_time = len(rest) == 2 and not layout.named_columns and len(set(_GAP.findall(row))) == 1
    if len(fields) > layout.named_columns and len(rest) > 1 and not has_time:
        raise line_error(path, line, _TOO_WIDE.format(len(fields)))
    return (u, v), rest


def _refuse_lists(text: str, links: list[Link], extras: list[_Extra], path: str | Path) -> None:
    """Edges may have a weight and a time. Lists differ in length, or give each node one line."""
    wide = [extra for extra in extras if extra.columns == 2]
    if wide and (len(wide) < len(links) or len({u for u, _ in links}) == len(links) or len(links) <= 5):
        raise line_error(path, wide[0].line, _TOO_WIDE.format(4))
    if _may_be_ring_of_lists(text):
        raise line_error(
            path,
            extras[0].line,
            "these may be edges with weights, or nodes with their two neighbours. "
            "Remove the weights, or name the file .adjlist.",
        )


def _may_be_ring_of_lists(text: str) -> bool:
    """Whether each line reads as a node and two neighbours, both of which name it in turn."""
    lists: dict[int | None, list[int | None]] = {}
    for _, row in numbered_lines(text):
        node, *others = map(whole_number, split_fields(row) or [""])
        if node is None or not others:  # a heading, or the count
            continue
        if len(others) != 2 or node in lists:
            return False
        lists[node] = others
    return len(lists) > 2 and all(u in lists.get(v, ()) and u != v for u in lists for v in lists[u])


def counted_lines(graph: nx.Graph) -> Iterator[str]:
    """As decentralizepy writes it: the count, then every edge in both directions."""
    yield str(len(graph))
    for u, adjacent in sorted(graph.adjacency()):
        yield from (f"{u} {v}" for v in sorted(adjacent))


def plain_lines(graph: nx.Graph, separator: str = " ") -> Iterator[str]:
    """Every edge once. With no count line to keep it, an isolated node is written as a pair with itself."""
    loops = [(node, node) for node in nx.isolates(graph)]
    return (f"{u}{separator}{v}" for u, v in sorted(sorted_links(graph) + loops))


def table_lines(graph: nx.Graph, separator: str) -> Iterator[str]:
    yield f"source{separator}target"
    yield from plain_lines(graph, separator)
