"""What a file of numbered nodes says about how many it has, and what that means for their ids."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import networkx as nx

from decentralized.textfile import line_error
from decentralized.topology.names import numbered
from decentralized.topology.specs import MAX_NODES, Link, from_links


def counted(
    count: int | None, links: Sequence[Link], lines: Sequence[int], path: str | Path, lowest: int = 0
) -> nx.Graph:
    """The nodes are those that `links` name. Only a stated `count` adds others, from the id `lowest` on."""
    ids = set(chain.from_iterable(links))
    if count is not None and max(ids, default=-1) < count and (not lowest or 0 in ids):
        return from_links(count, links)
    if count in (None, len(ids)):
        return numbered(ids, links)
    if 0 not in ids and max(ids) <= count:
        return numbered(range(1, count + 1), links)
    line, link = next((line, link) for line, link in zip(lines, links, strict=True) if max(link) >= count)
    raise line_error(path, line, f"there is no node {max(link)}: the file states {count} nodes")


def stated_totals(
    first: Link, third: float | None, links: Sequence[Link], path: str | Path, line: int
) -> int | None:
    """The number of nodes, if the `first` row gives the numbers of nodes and edges, and is no edge itself.

    It may be `nodes edges`, `edges nodes`, or Matrix Market's `nodes nodes edges`. `links` follow it.
    """
    if not links:
        return None
    ids, (a, b) = set(chain.from_iterable(links)), first
    highest = max(ids)

    def holds_all(nodes: int) -> bool:
        return nodes == len(ids) or highest + (0 in ids) <= nodes <= MAX_NODES

    def counts_all(edges: float) -> bool:  # each once, or in both directions
        return len(links) in (edges, 2 * edges) or (
            0 < edges < len(links) and edges == len({frozenset(link) for link in links})
        )

    if third is not None:
        return a if a == b and holds_all(a) and counts_all(third) else None
    # As an edge, it would be a loop, touch no other edge, or reach far past the other ids.
    no_edge = a == b or not {a, b} & ids or max(a, b) > max(min(a, b), highest) + 1
    for nodes, edges in ((a, b), (b, a)):
        if (nodes == len(ids) or (nodes == a and holds_all(nodes))) and counts_all(edges):
            if no_edge and (nodes == len(ids) or not {a, b} & ids):
                return nodes
            if nodes == a:
                raise line_error(
                    path,
                    line,
                    "this may be an edge, or the numbers of nodes and edges. "
                    "Put the number of nodes alone on a line: above an edge, or in place of the two numbers.",
                )
    if no_edge and a == len(ids) and b > highest + 1:
        raise line_error(path, line, f"this seems to state {a} nodes and {b} edges, but {len(links)} follow")
    return None
