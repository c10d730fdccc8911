"""Link-state routing: which nodes can be reached, by which neighbour, and how far each has come."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgpack

from decentralized.errors import WireError
from decentralized.protocol.links import Links
from decentralized.protocol.membership import Membership
from decentralized.protocol.message import Message, is_count, unpack
from decentralized.topology import Schedule

TRAINING, FINISHED, CLOSING = range(3)  # a node's stages, in order
_GAP_PER_NODE, _GAPS_BETWEEN_SEARCHES = 1e-4, 10


class Status(NamedTuple):
    """What a node has last said of itself. The defaults go without saying, so a calm run sends none."""

    version: int = 0
    down: tuple[int, ...] = ()  # the neighbours that it cannot use
    late: bool = False  # its script began after the others had trained
    stage: int = TRAINING
    last: tuple[int, ...] = ()  # once it has finished: the life and number of its last update
    digest: bytes = b""  # of the model that it would end with


class Routes:
    """Statuses are flooded, and a higher version replaces a lower one."""

    def __init__(self, links: Links, membership: Membership, schedule: Schedule) -> None:
        self.via: dict[int, int] = {}  # the neighbour on a shortest path to each node that can be reached
        self.stalled: set[int] = set()  # neighbours that are connected, and pass nothing on
        self.forgers: set[int] = set()  # and those that have passed on a forged update
        self.on_tree = False  # all nodes use just the links of one spanning tree, in place of shortest paths
        self.awaits_until = -math.inf  # a lost neighbour may yet come back
        self._links, self._membership, self._schedule = links, membership, schedule
        self._statuses: dict[int, Status] = {}
        self._untold: dict[int, set[int]] = defaultdict(set)
        self._relay_at = self._search_at = -math.inf
        self._down_since: dict[int, float] = {}
        self._is_stale, self._version = True, schedule.version

    def __getitem__(self, node: int) -> Status:
        return self._statuses.get(node, _CALM)

    def tell(self, **changes: Any) -> None:
        own = self[self._links.node]
        if (changed := own._replace(**changes)) != own:
            self._keep(self._links.node, changed._replace(version=own.version + 1))

    def retell(self, neighbour: int) -> None:
        self._untold[neighbour] |= self._statuses.keys()

    def forget(self, neighbour: int) -> None:
        self._untold.pop(neighbour, None)
        self.stalled.discard(neighbour)

    def unreached(self) -> frozenset[int]:
        """The nodes to which the graph has a path, and its working links have none."""
        if not self._statuses:
            return frozenset()
        self._search()
        return self._schedule.part(self._links.node) - self.via.keys() - {self._links.node}

    def listeners(self) -> list[int]:
        """The neighbours that are there, and have a model."""
        return self._membership.ready(filter(self._links.alive, self._links.neighbours))

    def tick(self, ended: Callable[[int], bool]) -> bool:
        """Returns whether the routes may have changed."""
        links, listeners = self._links, self.listeners()
        down = [n for n in links.neighbours if n not in listeners or n in self.stalled or n in self.forgers]
        self._down_since = {n: self._down_since.get(n, links.now) for n in down}
        self.tell(down=tuple(sorted(down)))
        self._is_stale |= self._version != self._schedule.version
        if was_stale := self._is_stale and links.now >= self._search_at:
            self._is_stale, self._version = False, self._schedule.version
            self._search_at = links.now + _GAPS_BETWEEN_SEARCHES * self._gap()
            self._search()
        self.awaits_until = max(
            (
                since + links.settings.time_to_start
                for n, since in self._down_since.items()
                if self._may_return(n, ended)
            ),
            default=-math.inf,
        )
        return was_stale

    def relay(self, at_once: bool = True) -> float:
        """Returns when news that waits must go, or the routes must be worked out again."""
        due = self._search_at if self._is_stale and self._search_at > self._links.now else math.inf
        if not any(self._untold.values()):
            return due
        if not at_once and self._links.now < self._relay_at:
            return min(due, self._relay_at)
        for neighbour in self.listeners():
            if untold := self._untold[neighbour]:
                self._relay_at = self._links.now + self._gap()
                news = msgpack.packb([[node, *self[node]] for node in sorted(untold)])
                self._links.send([neighbour], Message("status", {}, {"news": news}))
                untold.clear()
        return due

    def hear(self, neighbour: int, message: Message) -> None:
        if not isinstance(news := unpack(message.parts["news"]), list):
            raise WireError("a status of the wrong shape")
        for node, status in [self._read(entry) for entry in news]:
            if node != self._links.node and status > self[node]:
                self._keep(node, status)
                self._untold[neighbour].discard(node)
            elif node == self._links.node and status > self[node]:  # it said that in an earlier life
                self._keep(node, self[node]._replace(version=status.version + 1))

    def _gap(self) -> float:
        """Seconds in which changes gather. In a large network, one fault brings hundreds."""
        return _GAP_PER_NODE * len(self._schedule.graph)

    def _may_return(self, neighbour: int, ended: Callable[[int], bool]) -> bool:
        link = self._links[neighbour]
        if self._schedule.is_open and neighbour in self.via:  # it is back, by another link
            return False
        return not (link.gone == "absent" or (link.gone and not link.failed) or ended(neighbour))

    def _keep(self, node: int, status: Status) -> None:
        self._is_stale |= status.down != self[node].down
        self._statuses[node] = status
        for neighbour in self._links.neighbours:
            self._untold[neighbour].add(node)

    def _search(self) -> None:
        """Of equally short ways, each node gets another, which spreads the load."""
        start = self._links.node
        ways = _first_hops(start, self._usable)
        if self.on_tree:
            tree = _spanning_tree(min(ways), self._usable)
            ways = _first_hops(start, tree.__getitem__)
        self.via = {node: sorted(first)[node % len(first)] for node, first in ways.items() if first}

    def _usable(self, node: int) -> Sequence[int]:
        neighbours, statuses = self._schedule.neighbours(node), self._statuses
        if not statuses:
            return neighbours
        down = statuses.get(node, _CALM).down
        return [n for n in neighbours if n not in down and node not in statuses.get(n, _CALM).down]

    def _read(self, entry: Any) -> tuple[int, Status]:
        match entry:
            case [
                node,
                version,
                list() as down,
                bool() as late,
                stage,
                [] | [_, _] as last,
                bytes() as digest,
            ]:
                if all(map(is_count, [node, version, stage, *down, *last])) and node in self._schedule:
                    down = sorted(filter(self._schedule.__contains__, set(down)))
                    return node, Status(version, tuple(down), late, stage, tuple(last), digest[:32])
        raise WireError("a status of the wrong shape")


_CALM = Status()


def _first_hops(start: int, neighbours: Callable[[int], Sequence[int]]) -> dict[int, set[int]]:
    """Breadth first: for each node that can be reached, the first hops of the shortest ways there."""
    ways: dict[int, set[int]] = {start: set()}
    frontier = [start]
    while frontier:
        found: dict[int, set[int]] = {}
        for node in frontier:
            for other in neighbours(node):
                if other not in ways:
                    found.setdefault(other, set()).update(ways[node] or [other])
        ways |= found
        frontier = list(found)
    return ways


def _spanning_tree(root: int, neighbours: Callable[[int], Sequence[int]]) -> dict[int, list[int]]:
    tree, order = {root: list[int]()}, [root]
    for node in order:
        for other in neighbours(node):
            if other not in tree:
                tree[node].append(other)
                tree[other] = [node]
                order.append(other)
    return tree
