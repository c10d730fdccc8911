"""Bringing each node's updates to every other node once, along shortest paths.

A node follows each origin at the neighbour that leads there, and says how many updates it has. So when a
route changes, the new neighbour sends just what is missing. Origins that cannot be reached are followed at
all neighbours: what has reached one living node reaches all.

A neighbour that cannot fill a gap says so, with the rank of its history. The lower of the two then fetches
the other's model.

On a tree, a node can hold updates back until it has the round's last one for a neighbour. Then each link
carries one message a round each way, which saves much CPU where all nodes share a machine.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import msgpack

from decentralized.errors import WireError
from decentralized.protocol.history import Base, Entry, History, Life, read_counts
from decentralized.protocol.links import Links
from decentralized.protocol.message import Message, is_count, unpack
from decentralized.protocol.roster import Forgery, Roster
from decentralized.protocol.routes import Routes
from decentralized.protocol.streams import CHUNK
from decentralized.topology import Schedule

_MOST_IN_A_MESSAGE = 256
_LONGEST_HOLD = 1.0  # seconds. While routes change, nodes could hold updates for each other.
_MOST_LIVES = 4096  # of each node, on average


@dataclass
class _Follower:
    base: Base
    life: Life  # its own, which needs no relaying back
    origins: set[int]
    counts: dict[Life, int]  # what it has, or has been sent
    gaps: set[Life] = field(default_factory=set)
    held: set[Life] = field(default_factory=set)  # those with updates that it has yet to be sent
    held_since: float = math.inf
    told: Any = None  # the rank that it has last been told


class Relay:
    history: History  # from `begin` on

    def __init__(self, links: Links, routes: Routes, nodes: Schedule, roster: Roster | None) -> None:
        self.largest = 0  # bytes in one update
        self.life: Life = (links.node, 0)
        self.offers: dict[int, tuple[list[Any], Base]] = {}  # the ranks of neighbours with another history
        self._links, self._routes, self._nodes, self._roster = links, routes, nodes, roster
        self._followers: dict[int, _Follower] = {}
        self._followed: dict[int, Any] = {}  # what each neighbour has last been asked for, in which session
        self._news: set[Life] = set()

    def begin(self, history: History, life: int) -> None:
        """Go on from another history."""
        self.history, self.life = history, (self._links.node, life)
        self.follow_anew()
        self._news = set(history.chains)
        for follower in self._followers.values():
            follower.gaps.clear()
            follower.held.clear()

    def follow_anew(self) -> None:
        self._followed.clear()

    def signed(self, entry: Entry) -> Entry:
        if not self._roster:
            return entry
        return entry._replace(signature=self._roster.sign("update", self.history.base[:2], entry[:-1]))

    def verify(self, entries: Iterable[Entry], base: Base) -> None:
        if roster := self._roster:
            for entry in entries:
                if not roster.has_signed(entry.origin, entry.signature, "update", base[:2], entry[:-1]):
                    raise Forgery(f"an update that node {entry.origin} has not signed")

    def forget(self, neighbour: int) -> None:
        self._followers.pop(neighbour, None)

    def add(self, entry: Entry) -> bool:
        if added := self.history.add(entry):
            self._news.add(entry[:2])
        return added

    def tick(self, rerouted: bool, digest: bytes, is_due: Callable[[int, set[int]], bool]) -> float:
        """`digest` ranks histories that are alike in all else. With one, every neighbour is told the rank.

        `is_due` says whether an update of a round is still to come from any of some origins. Returns when
        updates that are held must go.
        """
        links, listeners, wake_at = self._links, self._routes.listeners(), math.inf
        self._followed = {n: followed for n, followed in self._followed.items() if n in listeners}
        for neighbour in listeners:
            is_new = self._followed.get(neighbour, [None])[0] != links[neighbour].session
            if is_new or rerouted:
                self._follow(neighbour)
            if follower := self._followers.get(neighbour):
                if follower.base[:2] == self.history.base[:2]:
                    lives = self.history.chains if is_new else self._news
                    follower.held.update(life for life in lives if life[0] in follower.origins)
                    if follower.held and (until := self._hold(follower, is_due)) <= links.now:
                        self._serve(neighbour, follower, follower.held)
                        follower.held, follower.held_since = set(), math.inf
                    elif follower.held:
                        wake_at = min(wake_at, until)
                differs = digest and self._routes[neighbour].digest not in (b"", digest)
                if differs or follower.gaps or follower.base[:2] != self.history.base[:2]:
                    self._offer(neighbour, follower, [*self.history.rank(), digest])
        self._news.clear()
        return wake_at

    def hear_follow(self, neighbour: int, message: Message) -> None:
        match unpack(message.parts["news"]):
            case [base, life, list() as origins, counts] if all(map(is_count, [life, *origins])):
                had = {(origin, life): count for origin, life, count in read_counts(counts, 3, self._nodes)}
                self._followers[neighbour] = _Follower(Base.read(base), (neighbour, life), set(origins), had)
                self._news |= self.history.chains.keys() if self.largest else set()
            case _:
                raise WireError("a request for updates of the wrong shape")

    def hear_offer(self, neighbour: int, message: Message) -> None:
        match message.fields.get("rank"):
            case [int(), bytes(), int(), bytes(), bytes()] as rank:
                self.offers[neighbour] = rank, Base.read(message.fields.get("base"))
            case _:
                raise WireError("an offer of the wrong shape")

    def hear_updates(self, neighbour: int, message: Message) -> list[Entry]:
        """Returns those that were new."""
        if not self.largest or message.get("base", bytes) != _tag(self.history.base):
            return []
        heads = message.get("heads", list)
        if not all(
            isinstance(head, list) and len(head) in (8, 9) and all(map(is_count, head[6:8])) for head in heads
        ):
            raise WireError("updates of the wrong shape")
        indices, values = (
            _cut(message.parts[name], heads, at) for name, at in (("indices", 6), ("values", 7))
        )
        entries = [
            Entry.read([*head[:6], *parts, *(head[8:] or [b""])], self._nodes, self.largest)
            for head, *parts in zip(heads, indices, values, strict=True)
        ]
        if len(self.history.chains.keys() | {entry[:2] for entry in entries}) > _MOST_LIVES * len(
            self._nodes.graph
        ):
            raise WireError("updates from too many lives")
        self.verify(entries, self.history.base)
        if follower := self._followers.get(neighbour):  # so that they are not sent back
            follower.counts |= {e[:2]: max(e.number, follower.counts.get(e[:2], 0)) for e in entries}
        return [entry for entry in entries if entry[:2] != self.life and self.add(entry)]

    def _follow(self, neighbour: int) -> None:
        via, history = self._routes.via, self.history
        origins = [node for node in sorted(self._nodes.graph) if via.get(node, neighbour) == neighbour]
        if self._followed.get(neighbour) != (asked := [self._links[neighbour].session, origins]):
            self._followed[neighbour], wanted = asked, set(origins)
            counts = [[*life, chain.count] for life, chain in history.chains.items() if life[0] in wanted]
            news = msgpack.packb([history.base, self.life[1], origins, counts])
            self._links.send([neighbour], Message("follow", {}, {"news": news}))

    def _hold(self, follower: _Follower, is_due: Callable[[int, set[int]], bool]) -> float:
        follower.held_since = min(follower.held_since, self._links.now)
        latest = self.history.latest
        round = min((latest[node].round for node, _ in follower.held if node in latest), default=0)
        waits = self._routes.on_tree and is_due(round, follower.origins - {follower.life[0]})
        return follower.held_since + _LONGEST_HOLD if waits else -math.inf

    def _serve(self, neighbour: int, follower: _Follower, lives: Iterable[Life]) -> None:
        batch: list[Entry] = []
        for life in sorted(lives):
            if life != follower.life:
                entries = self.history.chains[life].since(follower.counts.get(life, 0))
                (follower.gaps.add if entries is None else follower.gaps.discard)(life)
                batch += entries or ()
                follower.counts |= {life: entries[-1].number} if entries else {}
        most = max(1, min(_MOST_IN_A_MESSAGE, CHUNK // self.largest))
        for some in (batch[start : start + most] for start in range(0, len(batch), most)):
            heads = [[*e[:6], len(e.indices), len(e.values), *filter(None, [e.signature])] for e in some]
            parts = {"indices": b"".join(e.indices for e in some), "values": b"".join(e.values for e in some)}
            self._links.send(
                [neighbour], Message("updates", {"base": _tag(self.history.base), "heads": heads}, parts)
            )

    def _offer(self, neighbour: int, follower: _Follower, rank: list[Any]) -> None:
        if follower.told != rank:
            follower.told = rank
            self._links.send([neighbour], Message("offer", {"rank": rank, "base": self.history.base}))


def _tag(base: Base) -> bytes:
    return base.digest[:3] + bytes([base.generation % 256])


def _cut(part: Any, heads: list[list[Any]], at: int) -> list[bytes]:
    ends = list(accumulate((head[at] for head in heads), initial=0))
    if ends[-1] != len(part):
        raise WireError("updates whose sizes do not add up")
    return [bytes(part[start:end]) for start, end in pairwise(ends)]
