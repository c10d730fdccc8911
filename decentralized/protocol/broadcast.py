"""The one way to tell every node something small: flooding along the graph's edges.

Under each topic a node publishes one value, and passes on whatever a neighbour does not have yet. Equal
values travel once, with a bit mask of the nodes that said them, so agreeing costs little however many do.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgpack

from decentralized.errors import WireError
from decentralized.protocol.actions import Procedure
from decentralized.protocol.links import Links
from decentralized.protocol.message import Message, is_count, unpack
from decentralized.protocol.roster import Forgery, Roster
from decentralized.topology import Schedule

LARGEST_VALUE = 2**16
LONGEST_TOPIC = 200
_MOST_UNOPENED = 32
_GAP_PER_NODE, _LONGEST_GAP = 1e-4, 0.02  # seconds between relays, in which news gathers into one message

Values = dict[bytes, int]
"""Each value, in msgpack, with the bit mask of the nodes that said it. None of it is to be trusted."""
_Said = tuple[bytes, int, dict[int, bytes]]  # a value, its mask, and any signature by node


@dataclass
class _Topic:
    values: Values = field(default_factory=dict)
    heard: int = 0  # the union of the masks
    cuts: dict[tuple[int, int], None] = field(default_factory=dict)  # who has given up on which neighbour
    told: dict[int, tuple[int, int]] = field(default_factory=dict)  # a neighbour's mask, and count of cuts
    signatures: dict[int, bytes] = field(default_factory=dict)
    opened: bool = False  # this node has published; until then it only listens


class Flood:
    """A topic is kept until it is forgotten, so a node that starts late, or again, gets all its values."""

    kind = "broadcast"

    def __init__(self, links: Links, schedule: Schedule, roster: Roster | None = None) -> None:
        """With a `roster`, each value is signed by the node that says it."""
        self._links, self._schedule, self._roster = links, schedule, roster
        self._topics: dict[str, _Topic] = {}
        self._gap = min(_LONGEST_GAP, _GAP_PER_NODE * schedule.size)
        self._has_news, self._next_relay = False, -math.inf

    def publish(self, name: str, values: Mapping[int, Any]) -> None:
        """`values` are by node: this one's, and any that it has heard in an earlier life."""
        topic = self._topics.setdefault(name, _Topic())
        for node, value in values.items():
            bit, packed = self._schedule.bit(node), msgpack.packb(value)
            if self._roster:
                if node != self._links.node:  # it has no signature for that
                    continue
                topic.signatures[node] = self._roster.sign("broadcast", name, packed)
            # The neighbours may have told it what it said before a restart.
            topic.values = {said: mask & ~bit for said, mask in topic.values.items() if mask != bit}
            topic.values[packed] = topic.values.get(packed, 0) | bit
            topic.heard |= bit
        topic.opened = self._has_news = True

    def heard(self, name: str) -> Values:
        return dict(self._topics[name].values) if name in self._topics else {}

    def by_node(self, values: Values) -> dict[int, Any]:
        """In the order of the ids. A value that cannot be read is None."""
        pairs = [(node, value) for value, mask in readable(values) for node in self._schedule.nodes_in(mask)]
        return dict(sorted(pairs, key=lambda pair: pair[0]))

    def speakers(self, name: str) -> Iterator[int]:
        return self._schedule.nodes_in(self._topics[name].heard if name in self._topics else 0)

    def names(self) -> list[str]:
        return list(self._topics)

    def unopened(self) -> list[str]:
        return [name for name, topic in self._topics.items() if not topic.opened]

    def forget(self, name: str) -> None:
        self.relay()
        self._topics.pop(name, None)

    def all_gather(self, name: str, value: Any) -> Procedure[Values]:
        """Publish, and wait for the values of all nodes that can be reached.

        A node gives up on a neighbour that is gone, or has said nothing for `patience`, and tells all.
        """
        links, patience = self._links, self._links.settings.patience
        self.publish(name, {links.node: value})
        topic, stalled_at = self._topics[name], links.now + patience
        known, end = None, math.inf
        while links.now < end and not links.hurried:
            for n in links.neighbours:
                stalled = links.now >= stalled_at and not topic.heard & self._schedule.bit(n)
                if (stalled or self._is_gone(n)) and (links.node, n) not in topic.cuts:
                    self._cut(topic, n)
            if known != (known := (topic.heard, len(topic.cuts), self._schedule.version)):
                if self._is_complete(topic):
                    break
                end = links.now + 2 * patience  # a stalled node's own neighbours give up first
            yield stalled_at if links.now < stalled_at else end
        self.relay()
        return self.heard(name)

    def tick(self) -> float:
        """Returns when news that waits must go."""
        if self._has_news and self._links.now >= self._next_relay:
            self.relay()
        return self._next_relay if self._has_news else math.inf

    def relay(self) -> None:
        """Pass all news on at once."""
        if not self._has_news:
            return
        self._has_news, self._next_relay = False, self._links.now + self._gap
        for name, topic in self._topics.items():
            for neighbour in self._audience() if topic.opened else ():
                has, cuts_told = topic.told.get(neighbour, (0, 0))
                if (news := topic.heard & ~has) or cuts_told < len(topic.cuts):
                    new = ((value, mask & news) for value, mask in topic.values.items() if mask & news)
                    said = [
                        [value, first, bits, *([topic.signatures[first]] if self._roster else [])]
                        for value, mask in new
                        for first, bits in self._schedule.to_runs(mask)
                    ]
                    body = msgpack.packb([said, list(topic.cuts)[cuts_told:]])
                    self._links.send([neighbour], Message(self.kind, {"topic": name}, {"news": body}))
                    topic.told[neighbour] = has | news, len(topic.cuts)

    def retell(self, neighbour: int) -> None:
        """The neighbour may have lost what it was told, or its link is closed."""
        for topic in self._topics.values():
            topic.told.pop(neighbour, None)
        self._has_news = True

    def hear(self, neighbour: int, message: Message) -> None:
        if neighbour not in self._audience():
            return
        name = message.get("topic", str)[:LONGEST_TOPIC]
        said, cuts = self._read(name, unpack(message.parts["news"]))
        topic = self._listen_to(name)
        has, cuts_told = topic.told.get(neighbour, (0, 0))
        for value, mask, signatures in said:
            if new := mask & ~topic.heard:
                topic.signatures |= signatures
                topic.values[value] = topic.values.get(value, 0) | new
                topic.heard |= new
            has |= mask
        topic.told[neighbour] = has, cuts_told
        topic.cuts |= dict.fromkeys(cuts)
        self._has_news |= topic.opened

    def _audience(self) -> Collection[int]:
        return self._links.neighbours

    def _is_gone(self, neighbour: int) -> bool:
        return not self._links.alive(neighbour)

    def _cut(self, topic: _Topic, neighbour: int) -> None:
        topic.cuts[self._links.node, neighbour] = None
        self._has_news = True

    def _is_complete(self, topic: _Topic) -> bool:
        """Whether every node that has been heard has heard from, or given up on, each of its neighbours."""
        everyone = self._schedule.part_mask(self._links.node)
        if (whole := topic.heard & everyone == everyone) or not topic.cuts:
            return whole
        found, frontier = {self._links.node}, [self._links.node]
        for node in frontier:
            if not topic.heard & self._schedule.bit(node):
                return False
            new = {n for n in self._schedule.neighbours(node) if (node, n) not in topic.cuts} - found
            found |= new
            frontier += new
        return True

    def _listen_to(self, name: str) -> _Topic:
        """Of the topics that this node has not opened, the oldest give way."""
        if name not in self._topics and len(unopened := self.unopened()) >= _MOST_UNOPENED:
            del self._topics[unopened[0]]
        return self._topics.setdefault(name, _Topic())

    def _read(self, name: str, news: Any) -> tuple[list[_Said], list[tuple[int, int]]]:
        match news:
            case [list() as said, list() as cuts]:
                return [self._read_value(name, entry) for entry in said], list(map(self._read_cut, cuts))
        raise WireError("a broadcast of the wrong shape")

    def _read_value(self, name: str, entry: Any) -> _Said:
        match entry:
            case [bytes() as value, first, bytes() as bits, *signature] if (
                is_count(first) and len(value) <= LARGEST_VALUE
            ):
                mask, roster = self._schedule.from_run(first, bits), self._roster
                if mask and not (roster or signature):
                    return value, mask, {}
                if mask and roster and [*map(type, signature)] == [bytes]:
                    if not roster.has_signed(first, signature[0], "broadcast", name, value):
                        raise Forgery(f"a value that node {first} has not signed")
                    return value, mask, {first: signature[0]}
        raise WireError("a broadcast value of the wrong shape, or from an unknown node")

    def _read_cut(self, entry: Any) -> tuple[int, int]:
        match entry:
            case [int() as node, int() as other] if self._schedule.graph.has_edge(node, other) or (
                self._schedule.is_open and node in self._schedule and other in self._schedule
            ):
                return node, other
        raise WireError("a broadcast about an unknown link")


class GroupFlood(Flood):
    """Among nodes that pause their rounds to do something together, from `enter` to `exit`.

    They arrive at different times and may leave. A neighbour that fails, restarts or stalls is told so and
    is out until the end, and no topic is kept.
    """

    kind = "group"

    def __init__(self, links: Links, schedule: Schedule) -> None:
        super().__init__(links, schedule)
        self._members: dict[int, tuple[int, int]] = {}  # neighbours, with the session in which they began
        self._paused: set[int] = set()
        self._spent: set[int] = set()  # their pause belongs to a group that this node has left

    def enter(self, among: Collection[int] | None = None) -> Procedure[None]:
        links = self._links
        yield from links.wait(list)  # for nobody: as a procedure, it runs once all that has arrived is read
        self._members = {
            n: links[n].session for n in links.neighbours if links.alive(n) and (among is None or n in among)
        }
        links.send(self._members, Message("pause", {"paused": True}))

    def exit(self) -> Procedure[list[int]]:
        """It waits a moment for the others to do the same, so that the next round waits for them."""
        self._spent |= self._audience()
        self._links.send(self._members, Message("pause", {"paused": False}))
        self._members.clear()
        self._topics.clear()
        return self._links.wait(lambda: self._spent, self._links.settings.grace)

    def gone(self) -> list[int]:
        return [n for n in self._links.neighbours if self._is_gone(n)]

    def hear_pause(self, neighbour: int, paused: bool) -> None:
        if not paused and neighbour in self._audience():
            del self._members[neighbour]
        self._spent.discard(neighbour)
        (self._paused.add if paused else self._paused.discard)(neighbour)
        self._has_news = True

    def _audience(self) -> set[int]:
        return self._members.keys() & self._paused - self._spent

    def _is_gone(self, neighbour: int) -> bool:
        return super()._is_gone(neighbour) or self._members.get(neighbour) != self._links[neighbour].session

    def _cut(self, topic: _Topic, neighbour: int) -> None:
        super()._cut(topic, neighbour)
        if self._members.pop(neighbour, None):
            self._links.send([neighbour], Message("pause", {"paused": False}))


def readable(values: Values) -> Iterator[tuple[Any, int]]:
    for packed, mask in values.items():
        try:
            yield unpack(packed), mask
        except WireError:
            yield None, mask
