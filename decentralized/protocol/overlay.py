"""How the members of an open network learn of each other, and choose their links.

All members are placed on two rings, by hashes of their ids. On each ring a member dials the next one that
listens. So listeners form two random cycles, with at most four links each, and a member that only dials
hangs on two of them. When a listener goes, the next on the ring takes its place.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache

import msgpack

from decentralized.errors import NodeError
from decentralized.protocol.actions import Procedure
from decentralized.protocol.links import Links
from decentralized.protocol.membership import Membership
from decentralized.protocol.message import Message, unpack
from decentralized.protocol.roster import Roster
from decentralized.topology import OpenGraph, Schedule

RINGS = 2
_MOST_TRIED = 4  # listeners at a time: on each ring, and of those that cannot be reached
_TURN = 5.0  # seconds that a listener gets to answer before others are tried, and that a spare link stays
_GAP = 0.02  # seconds in which changes gather into one message


class Overlay:
    def __init__(
        self, links: Links, membership: Membership, roster: Roster, graph: Schedule, stream: int
    ) -> None:
        assert isinstance(graph, OpenGraph)
        self.roster, self.wake_at = roster, math.inf
        self._links, self._membership, self._graph = links, membership, graph
        self._untold: dict[int, set[int]] = defaultdict(set)
        self._wanted_since: dict[int, float] = {}  # while there is no link
        self._dialled: set[int] = set()  # the neighbours whose links it has asked for
        self._spare_since: dict[int, float] = {}
        self._plan_at = self._tell_at = -math.inf
        roster.tell(version=stream, links=(), trains=False, left=False)
        roster.news |= roster.cards.keys()
        self._take_news()

    def is_training(self) -> bool:
        """Whether some other member that can be reached is past its start."""
        others = self._graph.part(self._links.node) - {self._links.node}
        return any(self.roster.notices[node].trains for node in others)

    def is_member(self, node: int) -> bool:
        """Whether it has neither left nor been removed."""
        notice = self.roster.notices.get(node)
        return not ((notice and notice.left) or self.roster.objection(self.roster.cards[node]))

    def present(self) -> frozenset[int]:
        """The members that can be reached, this one included."""
        return self._graph.part(self._links.node)

    def wait_until(self, is_ready: Callable[[], bool]) -> Procedure[bool]:
        """Or until the others are at work. A node that only dials gives up sooner, if it reaches nobody."""
        links, settings = self._links, self._links.settings
        began = linked_at = links.now
        remind_at = began + settings.time_to_start
        while not (ready := is_ready() or self.is_training()) and not links.hurried:
            if self.roster.notices[links.node].host or any(map(links.alive, links.neighbours)):
                linked_at = links.now
            if links.now >= (end := min(began + settings.patience, linked_at + settings.time_to_start)):
                break
            if links.now >= remind_at:
                links.report(
                    "waiting", None, f"for more sites. Nodes {sorted(self.present())[:20]} are there."
                )
                remind_at += 2 * (links.now - began)
            yield min(end, links.now + settings.grace)
        return ready

    def leave(self) -> None:
        self.roster.tell(left=True)
        self._take_news()
        self._relay()

    def retell(self, neighbour: int) -> None:
        self._untold[neighbour] |= self.roster.cards.keys()
        self._tell_at = -math.inf

    def hear(self, neighbour: int, message: Message) -> None:
        self._take_news(neighbour, self.roster.hear(unpack(message.parts["news"])))

    def tick(self) -> list[int]:
        """Returns the neighbours whose links are to be closed."""
        links, roster = self._links, self.roster
        if links.leaving:
            self.wake_at = math.inf
            return []
        if objection := roster.objection(roster.card):
            raise NodeError(objection)
        over = {n: self._over_at(n) for n in links.neighbours}
        linked = sorted(n for n, at in over.items() if at == math.inf and links[n].answered)
        roster.tell(links=tuple(linked), trains=self._membership.running)
        self._take_news()
        if links.now >= self._tell_at:
            self._relay()
        if links.now >= self._plan_at:
            self._plan()
        later = (at for at in over.values() if at > links.now)
        self.wake_at = min(self._plan_at, self._tell_at if self._untold else math.inf, *later)
        return [neighbour for neighbour, at in over.items() if at <= links.now]

    def _is_linked(self, node: int) -> bool:
        return self._links[node].answered and self._links.alive(node)

    def _over_at(self, neighbour: int) -> float:
        """A lost link is kept for a while, so that a long message goes on where it broke off."""
        link, settings = self._links[neighbour], self._links.settings
        if self.roster.objection(self.roster.cards[neighbour]):
            return -math.inf
        if not link.gone:
            return math.inf
        return link.gone_at + (settings.time_to_start if link.gone == "lost" else settings.grace)

    def _take_news(self, source: int | None = None, has: Mapping[int, int] = {}) -> None:
        """`has` are the versions that the news' `source` is known to have."""
        roster = self.roster
        for node in roster.news:
            self._plan_at = min(self._plan_at, self._links.now + _GAP)
            if node not in self._graph:  # its card must not arrive after what it says
                self._tell_at = -math.inf
            notice = roster.notices.get(node)
            self._graph.report(node, frozenset(notice.links if notice else ()))
            for neighbour in self._links.neighbours:
                if neighbour != source or has.get(node, -2) < (notice.version if notice else -1):
                    self._untold[neighbour].add(node)
        roster.news.clear()

    def _relay(self) -> None:
        links, roster = self._links, self.roster
        for neighbour, untold in self._untold.items():
            if neighbour in links.neighbours:
                news = msgpack.packb(roster.papers(sorted(untold)))
                links.send([neighbour], Message("members", {}, {"news": news}))
            self._tell_at = links.now + _GAP
        self._untold.clear()

    def _plan(self) -> None:
        """Dial the listeners that it should have links with, and give up the links that are left over."""
        links, roster, now = self._links, self.roster, self._links.now
        roster.present = self._graph.part(links.node)
        listeners = set(roster.listeners()) - {links.node}
        wanted = self._next_on_rings(listeners & roster.present)
        self._wanted_since = {n: self._wanted_since.get(n, now) for n in wanted if not self._is_linked(n)}
        self._dialled = {n for n in (*self._dialled, *links.wishes) if links.alive(n)}
        spare = sorted(n for n in self._dialled if n not in wanted and self._is_linked(n))
        self._spare_since = {n: self._spare_since.get(n, now) for n in spare}
        is_settled = sum(map(self._is_linked, wanted)) >= min(RINGS, len(wanted)) and self._membership.running
        for neighbour, since in self._spare_since.items():
            if is_settled and now >= since + _TURN and not links[neighbour].is_busy:
                links.send([neighbour], Message("bye", {"reason": ""}))
                links.give_up(links[neighbour], "left", "")
        links.wishes = {n: roster.contact(n) for n in (*wanted, *self._sought(listeners - roster.present))}
        self._plan_at = now + _TURN / 2

    def _next_on_rings(self, listeners: set[int]) -> list[int]:
        """One that does not answer is tried further, and the one after it stands in."""
        now, chosen = self._links.now, list[int]()
        for ring in range(RINGS):
            for node in self._in_order(listeners - set(chosen), ring)[:_MOST_TRIED]:
                chosen.append(node)
                if self._is_linked(node) or now < self._wanted_since.get(node, now) + _TURN:
                    break
        return chosen

    def _sought(self, lost: set[int]) -> list[int]:
        """Listeners that cannot be reached may be in another part of the network. They are tried in turns."""
        order = self._in_order(lost, 0)
        first = int(self._links.now / _TURN) * _MOST_TRIED % len(order) if len(order) > _MOST_TRIED else 0
        return (order[first:] + order[:first])[:_MOST_TRIED]

    def _in_order(self, nodes: set[int], ring: int) -> list[int]:
        own = _place(self._links.node, ring)
        return sorted(nodes, key=lambda node: (_place(node, ring) - own) % 2**64)


@lru_cache(2**14)
def _place(node: int, ring: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{ring} {node}".encode()).digest()[:8])
