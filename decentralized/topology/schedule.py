"""Who exchanges with whom in each round. Every node derives the same answer from the common seed."""

import hashlib
import random
from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import networkx as nx

from decentralized.topology.links import from_links, sorted_links
from decentralized.topology.specs import exponential_hops, random_regular


class Contacts(NamedTuple):
    """Whom a node sends to and whom it hears from in one round, both sorted."""

    targets: tuple[int, ...]
    sources: tuple[int, ...]


class Schedule(ABC):
    """A choice, for each round, among the links of one graph."""

    changes = True
    directed = False  # a node hears from others than it sends to

    def __init__(self, graph: nx.Graph) -> None:
        self.size = len(graph)
        self.graph = graph

    @cached_property
    def fingerprint(self) -> str:
        """Differs between schedules that could disagree on any round."""
        return hashlib.sha256(repr(self._identity()).encode()).hexdigest()[:12]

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
        self._contacts = [_both_ways(graph, node) for node in range(self.size)]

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
        self._latest: tuple[int, nx.Graph] | None = None

    def contacts(self, node: int, round: int) -> Contacts:
        latest = self._latest  # read once: nodes that are threads may share a schedule
        if latest is None or latest[0] != round:
            latest = self._latest = round, self._draw(random.Random(f"{self._seed}/{round}"))
        return _both_ways(latest[1], node)

    def _identity(self) -> tuple[object, ...]:
        """Node 0's first rounds may be alike under two seeds, as when it has no links."""
        return *super()._identity(), self._seed

    @abstractmethod
    def _draw(self, rng: random.Random) -> nx.Graph: ...


class Matching(_Redrawn):
    """Random pairs along the graph's links. A node sits out only when all its neighbours are taken."""

    def __init__(self, graph: nx.Graph, seed: int) -> None:
        super().__init__(graph, seed)
        self._links = sorted_links(graph)

    def _draw(self, rng: random.Random) -> nx.Graph:
        partners: dict[int, int] = {}
        for u, v in rng.sample(self._links, len(self._links)):
            if u not in partners and v not in partners:
                partners[u], partners[v] = v, u
        return from_links(self.size, partners.items())


class RandomRegular(_Redrawn):
    """A random regular graph on all nodes. One round's need not be connected: later ones make up for it."""

    def __init__(self, graph: nx.Graph, seed: int, degree: int) -> None:
        super().__init__(graph, seed)
        self._degree = degree

    def _draw(self, rng: random.Random) -> nx.Graph:
        return random_regular(self.size, self._degree, rng)


def _both_ways(graph: nx.Graph, node: int) -> Contacts:
    neighbours = tuple(sorted(graph[node]))
    return Contacts(neighbours, neighbours)
