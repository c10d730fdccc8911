"""The nodes that consolidate together: their one view of what has happened, and the routes between them."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, zip_longest
from typing import Any, TypeVar

import networkx as nx

from decentralized.peer.connection import Connection
from decentralized.peer.consolidation.delivery import Delivery

T = TypeVar("T")


class Changed(Exception):
    """The attempt must begin again. Every node finds that in the same poll, or in the next."""


class Group:
    """`graph` holds the nodes that answered the last poll, and the edges that still work."""

    def __init__(self, connection: Connection, delivery: Delivery) -> None:
        self.graph = self._whole = connection.config.schedule.graph
        self._connection, self._delivery = connection, delivery
        self._polls = 0
        self._history = b""  # a hash of all that was decided in this attempt
        self._heard = b""  # in the last poll

    def begin_attempt(self) -> None:
        self.graph, self._history = self._whole, b""

    def poll(self, answer: Any) -> dict[int, Any]:
        """A poll that decides something. The first is the roll call, and the same nodes must stay."""
        before, answers = set(self.graph), self.glance(answer)
        if self._history and answers.keys() != before:
            raise Changed(f"nodes {sorted(before ^ answers.keys())} dropped out")
        self._history = hashlib.sha256(self._history + self._heard).digest()[:4]
        return answers

    def glance(self, answer: Any) -> dict[int, Any]:
        """A poll of whoever is still there."""
        machine = self._connection.machine
        gathering = machine.group.all_gather(str(self._polls), [self._history, machine.group.gone(), answer])
        heard = self._connection.wait(gathering, self._delivery.act)
        if machine.links.hurried:
            raise KeyboardInterrupt
        self._polls += 1
        self._heard = b"".join(b"%b%x" % said for said in sorted(heard.items()))
        answers, cuts = {}, []
        for node, said in machine.group.by_node(heard).items():
            match said:
                case [history, list() as gone, value] if history == self._history:
                    answers[node] = value
                    cuts += [(node, other) for other in gone if isinstance(other, int)]
                case _:
                    raise Changed(f"node {node} has seen other answers")
        self.graph = self._whole
        if cuts or len(answers) < len(self._whole):
            self.graph = nx.restricted_view(self._whole, self._whole.nodes - answers.keys(), cuts)
        return answers

    def deliver(self, models: Iterable[tuple[str, Collection[int], Collection[int]]]) -> None:
        """Each model, by id, goes from its holders to its readers. This node does its part of that.

        A model may be named twice. It is then fetched from the nearest of all its holders, so that no
        two nodes wait for each other.
        """
        ends: dict[str, tuple[set[int], set[int]]] = {}
        for id, holders, readers in models:
            known = ends.setdefault(id, (set(), set()))
            known[0].update(holders)
            known[1].update(readers)
        paths = {id: routes(self.graph, *ends[id]) for id in ends}
        node = self._connection.config.node
        self._delivery.fetch(self._polls, {id: path[node] for id, path in paths.items() if node in path})


def tour(graph: nx.Graph, round: int) -> list[int]:
    """All nodes, depth first, so that those next to each other here are near in the graph."""
    nodes = sorted(graph)
    first = nodes[round % len(nodes)]
    near = nx.dfs_preorder_nodes(graph, first, sort_neighbors=sorted)
    return list(dict.fromkeys([*near, *nodes]))


def split(items: Sequence[T], size: int) -> list[list[T]]:
    """Runs of at most `size`, as even as can be. None is left alone, so pairs may include one three."""
    count = max(1, min(-(-len(items) // size), len(items) // 2))
    rest = iter(items)
    return [list(islice(rest, (len(items) + count - 1 - index) // count)) for index in range(count)]


def delegates(groups: Sequence[Sequence[int]], size: int) -> list[int]:
    """Who combines the groups' results: their members in turn, at least three so that one can be outvoted."""
    in_turn = [node for row in zip_longest(*groups) for node in row if node is not None]
    return in_turn[: max(size, 3)]


def routes(graph: nx.Graph, holders: Collection[int], readers: Collection[int]) -> dict[int, int]:
    """For each node on a shortest path from a holder to a reader, the neighbour that it fetches from."""
    sources = {node: node for node in sorted(holders) if node in graph}
    queue, unreached = deque(sources), set(readers) - sources.keys()
    while queue and unreached:
        node = queue.popleft()
        for neighbour in sorted(graph[node].keys() - sources.keys()):
            sources[neighbour] = node
            queue.append(neighbour)
            unreached.discard(neighbour)
    used: dict[int, int] = {}
    for node in readers:
        while sources.get(node, node) != node and node not in used:
            used[node] = sources[node]
            node = sources[node]
    return used
