"""The graph of an open network, whose members come and go."""

from collections.abc import Collection, Iterator

import networkx as nx

from decentralized.topology.schedule import Contacts, Schedule

MOST_MEMBERS = 4096  # in a network's whole life
FOUNDER = 0


class OpenGraph(Schedule):
    """One node's view. It has every member that the node has heard of, and each link that both ends report.

    Ids may be far apart, so a node's bit in a mask is its place in the order of hearing.
    """

    is_open = True
    most = MOST_MEMBERS
    fingerprint = "open"
    diameter = 1  # as far as checkpoints go: a node that is behind takes a neighbour's model

    def __init__(self, node: int = FOUNDER) -> None:
        self.graph, self._node = nx.Graph(), node
        self._order: list[int] = []
        self._bits: dict[int, int] = {}
        self._neighbours: dict[int, tuple[int, ...]] = {}
        self._reported: dict[int, Collection[int]] = {}
        self._part: tuple[int, frozenset[int]] = -1, frozenset()
        self.report(node, ())

    @property
    def size(self) -> int:
        """How many members can be reached, this one included."""
        return len(self.part(self._node))

    @property
    def mean_degree(self) -> float:
        return sum(degree for _, degree in self.graph.degree(self.part(self._node))) / self.size

    def report(self, node: int, links: Collection[int]) -> None:
        if is_new := node not in self._bits:
            self._bits[node] = 1 << len(self._order)
            self._order.append(node)
            self.graph.add_node(node)
        self._reported[node], before = links, set(self.graph[node])
        mutual = {other for other in links if other != node and node in self._reported.get(other, ())}
        self.graph.remove_edges_from((node, other) for other in before - mutual)
        self.graph.add_edges_from((node, other) for other in mutual - before)
        self.version += is_new or mutual != before
        for end in (node, *(mutual ^ before)):
            self._neighbours[end] = super().neighbours(end)

    def neighbours(self, node: int) -> tuple[int, ...]:
        return self._neighbours[node]

    def contacts(self, node: int, round: int) -> Contacts:
        return Contacts(neighbours := self.neighbours(node), neighbours)

    def part(self, node: int) -> frozenset[int]:
        if self._part[0] != self.version or node not in self._part[1]:
            self._part = self.version, frozenset(nx.node_connected_component(self.graph, node))
        return self._part[1]

    def part_mask(self, node: int) -> int:
        return sum(map(self.bit, self.part(node)))

    def bit(self, node: int) -> int:
        return self._bits.get(node, 0)

    def nodes_in(self, mask: int) -> Iterator[int]:
        return iter(sorted(self._order[place] for place in super().nodes_in(mask)))

    def to_runs(self, mask: int) -> list[tuple[int, bytes]]:
        return [(node, b"\1") for node in self.nodes_in(mask)]

    def from_run(self, first: int, bits: bytes) -> int:
        return self.bit(first) if bits == b"\1" else 0
