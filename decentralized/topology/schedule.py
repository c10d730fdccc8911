"""Who exchanges with whom in each round. Every node derives the same answer from the common seed."""

import hashlib
import random
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import networkx as nx

from decentralized.topology.specs import Link, exponential_hops, random_regular, sorted_links

_KEPT_ROUNDS = 128  # the nodes of a simulation share one schedule, and may be in different rounds


class Contacts(NamedTuple):
    """Whom a node sends to and whom it hears from in one round, both sorted."""

    targets: tuple[int, ...]
    sources: tuple[int, ...]


class Schedule(ABC):
    """A choice, for each round, among the links of one graph. It also names sets of nodes by bit masks."""

    changes = True
    directed = False  # a node hears from others than it sends to
    is_open = False  # the graph itself changes, as members come and go
    version = 0  # counts those changes

    def __init__(self, graph: nx.Graph) -> None:
        self.graph, self.most = graph, len(graph)  # nodes that it can ever have

    def __contains__(self, node: object) -> bool:
        return type(node) is int and node in self.graph

    @property
    def size(self) -> int:
        return self.most

    @cached_property
    def fingerprint(self) -> str:
        """Differs between schedules that could disagree on any round."""
        return hashlib.sha256(repr(self._identity()).encode()).hexdigest()[:12]

    @cached_property
    def mean_degree(self) -> float:
        """How many neighbours a node sends to in the first round."""
        return sum(len(self.contacts(node, 1).targets) for node in range(self.size)) / self.size

    @cached_property
    def diameter(self) -> int:
        """In hops, and at most twice too high. Where the links change, the number of nodes."""
        if self.changes:
            return self.size
        firsts = [min(part) for part in nx.connected_components(self.graph)]
        return 2 * (sum(1 for _ in nx.bfs_layers(self.graph, firsts)) - 1)

    def part(self, node: int) -> frozenset[int]:
        """The nodes that it has a path to, itself included."""
        return self._parts[node][0]

    def part_mask(self, node: int) -> int:
        return self._parts[node][1]

    def bit(self, node: int) -> int:
        return 1 << node

    def nodes_in(self, mask: int) -> Iterator[int]:
        """In the order of the ids."""
        while mask:
            yield (lowest := mask & -mask).bit_length() - 1
            mask ^= lowest

    def to_runs(self, mask: int) -> list[tuple[int, bytes]]:
        """A mask as it travels: bit i of a run's bytes stands for its first node + i."""
        mask >>= (first := next(self.nodes_in(mask)))
        return [(first, mask.to_bytes(-(-mask.bit_length() // 8), "little"))]

    def from_run(self, first: int, bits: bytes) -> int:
        """0 if it names an unknown node."""
        mask = int.from_bytes(bits, "little")
        return mask << first if first + mask.bit_length() <= self.size else 0

    @cached_property
    def _parts(self) -> dict[int, tuple[frozenset[int], int]]:
        parts = [(frozenset(part), sum(map(self.bit, part))) for part in nx.connected_components(self.graph)]
        return {node: part for part in parts for node in part[0]}

    def _identity(self) -> tuple[object, ...]:
        rounds = [self.contacts(0, round) for round in range(1, 9)]
        return type(self).__name__, sorted_links(self.graph), rounds

    def neighbours(self, node: int) -> tuple[int, ...]:
        """Everyone whom `node` may ever talk to, sorted. The relation is symmetric."""
        return tuple(sorted(self.graph[node]))

    @abstractmethod
    def contacts(self, node: int, round: int) -> Contacts:
        """Rounds count from 1, and may be asked for in any order."""


class Static(Schedule):
    """Every link in every round."""

    changes = False

    def __init__(self, graph: nx.Graph) -> None:
        super().__init__(graph)
        everyone = map(super().neighbours, range(self.size))
        self._contacts = [Contacts(neighbours, neighbours) for neighbours in everyone]

    def neighbours(self, node: int) -> tuple[int, ...]:
        return self._contacts[node].targets

    def contacts(self, node: int, round: int) -> Contacts:
        return self._contacts[node]


class OnePeer(Schedule):
    """Node i sends to i + 2^k and hears from i - 2^k, with k going round from 0.

    When the size is a power of two, log2(size) rounds of halving give the exact average.
    """

    directed = True

    def __init__(self, graph: nx.Graph) -> None:
        super().__init__(graph)
        self._hops = exponential_hops(self.size)

    def contacts(self, node: int, round: int) -> Contacts:
        if not self._hops:
            return Contacts((), ())
        hop = self._hops[(round - 1) % len(self._hops)]
        return Contacts(((node + hop) % self.size,), ((node - hop) % self.size,))


class _Redrawn(Schedule):
    """A fresh undirected graph in each round."""

    def __init__(self, graph: nx.Graph, seed: int) -> None:
        super().__init__(graph)
        self._seed = seed
        self._kept: dict[int, tuple[int, array]] = {}

    def contacts(self, node: int, round: int) -> Contacts:
        links, first = self._links_in(round), node * self.size
        own = links[bisect_left(links, first) : bisect_left(links, first + self.size)]
        partners = tuple(link - first for link in own)
        return Contacts(partners, partners)

    def _links_in(self, round: int) -> array:
        """Each link from u to v as u · size + v, sorted. That takes far less memory than a graph."""
        kept = self._kept.get(round % _KEPT_ROUNDS)  # read once: the nodes may be threads
        if kept is None or kept[0] != round:
            drawn = self._draw(random.Random(f"{self._seed}/{round}"))
            links = sorted(u * self.size + v for link in drawn for u, v in (link, link[::-1]))
            kept = self._kept[round % _KEPT_ROUNDS] = round, array("q", links)
        return kept[1]

    def _identity(self) -> tuple[object, ...]:
        """Node 0's first rounds may be alike under two seeds, as when it has no links."""
        return *super()._identity(), self._seed

    @abstractmethod
    def _draw(self, rng: random.Random) -> Iterable[Link]: ...


class Matching(_Redrawn):
    """Random pairs along the graph's links. A node sits out only when all its neighbours are taken."""

    def __init__(self, graph: nx.Graph, seed: int) -> None:
        super().__init__(graph, seed)
        self._links = sorted_links(graph)

    def _draw(self, rng: random.Random) -> Iterable[Link]:
        taken: set[int] = set()
        for link in rng.sample(self._links, len(self._links)):
            if taken.isdisjoint(link):
                taken.update(link)
                yield link


class RandomRegular(_Redrawn):
    """A random regular graph on all nodes. One round's need not be connected: later ones make up for it."""

    def __init__(self, graph: nx.Graph, seed: int, degree: int) -> None:
        super().__init__(graph, seed)
        self._degree = degree

    def _draw(self, rng: random.Random) -> Iterable[Link]:
        return random_regular(self.size, self._degree, rng).edges
