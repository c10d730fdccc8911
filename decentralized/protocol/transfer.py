"""The one way to fetch something large from a neighbour.

    want ─► piece ─► want, want, ... ─► piece, piece, ...        or        want ─► lack

A thing that changes from round to round goes as one piece. A stored one goes in many.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from decentralized.codecs.entropy import Buffer
from decentralized.errors import WireError
from decentralized.protocol.actions import Procedure, Wanted
from decentralized.protocol.links import Links
from decentralized.protocol.membership import Membership
from decentralized.protocol.message import Message

MODEL, REPLICA, BLOB = "model", "replica", "blob"  # the live model, a public copy, and a file of the store
COMMON = "common"  # the common model, with its history
PIECE = 2**20 - 2**10  # with its head, it fills whole packets
_WINDOW = 4  # pieces asked of one neighbour at a time


class Piece(NamedTuple):
    source: int
    data: Buffer | None  # None if the download has failed
    last: bool
    round: int = 0  # the last one that the source had sent


@dataclass
class _Download:
    thing: tuple[str, str]  # its kind and name
    size: int
    piece: int
    session: tuple[int, int]
    asked: int = 0  # bytes, like the next
    received: int = 0
    arrived: deque[Piece] = field(default_factory=deque)


class Transfer:
    """It fetches one thing at a time from each neighbour. A node serves nothing until it has a model."""

    def __init__(self, links: Links, membership: Membership) -> None:
        self._links, self._membership = links, membership
        self._downloads: dict[int, _Download] = {}
        self._too_early: deque[Wanted] = deque(maxlen=max(256, 2 * len(links.neighbours)))
        self._given: dict[tuple[int, str], tuple[int, tuple[int, int]]] = {}  # in which round and session

    def fetch(self, source: int, kind: str, name: str, size: int) -> None:
        """Start a download. Take its pieces from `next_piece`."""
        piece = PIECE if kind == BLOB else size
        self._downloads[source] = _Download((kind, name), size, piece, self._links[source].session)
        self._ask_more(source, pieces=1)  # the source may not have it yet

    def want(self, source: int, kind: str, name: str, start: int = 0, stop: int = 0) -> None:
        fields = {"kind": kind, "name": name, "start": start, "stop": stop}
        self._links.send([source], Message("want", fields))

    def next_piece(self, limit: float | None = None) -> Procedure[Piece]:
        """Of any download. One fails if its source goes, restarts, or sends nothing for `limit` seconds."""
        links, downloads = self._links, self._downloads

        def stirring() -> list[int]:
            return [
                n for n, d in downloads.items() if d.arrived or links[n].gone or links[n].session != d.session
            ]

        yield from links.wait(lambda: () if stirring() else downloads, limit)
        source = next(iter(stirring() or downloads))
        arrived = downloads[source].arrived
        piece = arrived.popleft() if arrived else Piece(source, None, True)
        if piece.last:
            del downloads[source]
        else:
            self._ask_more(source, pieces=_WINDOW - len(arrived))
        return piece

    def give(self, wanted: Wanted, data: Buffer, size: int) -> None:
        """`data` is the wanted part of a thing of `size` bytes."""
        fields = {**_about(wanted), "start": wanted.start, "size": size, "round": self._membership.next - 1}
        self._given[wanted.neighbour, wanted.kind] = self._moment(wanted.neighbour)
        self._links.send([wanted.neighbour], Message("piece", fields, {"values": data}))

    def give_parts(self, wanted: Wanted, parts: Mapping[str, Buffer]) -> None:
        """All of a thing whose size the neighbour cannot know."""
        self._links.send([wanted.neighbour], Message("piece", _about(wanted), parts))

    def lack(self, wanted: Wanted) -> None:
        self._links.send([wanted.neighbour], Message("lack", _about(wanted)))

    def repeats(self, wanted: Wanted) -> bool:
        """Whether the neighbour has had a thing of this kind in this round already."""
        return self._given.get((wanted.neighbour, wanted.kind)) == self._moment(wanted.neighbour)

    def tick(self) -> None:
        while self._too_early and self._membership.next:
            self._links.actions.append(self._too_early.popleft())

    def hear_want(self, neighbour: int, message: Message) -> None:
        kind, name = _thing_in(message)
        wanted = Wanted(neighbour, kind, name, message.get("start", int), message.get("stop", int))
        if kind not in (MODEL, REPLICA, BLOB, COMMON) or (
            kind == BLOB and not 0 < wanted.stop - wanted.start <= PIECE
        ):
            raise WireError("a request for nothing that a node serves")
        (self._links.actions if self._membership.next else self._too_early).append(wanted)

    def hear_piece(self, neighbour: int, message: Message) -> None:
        download = self._downloads.get(neighbour)
        if not download or download.thing != _thing_in(message):
            return  # of a download that was given up
        start, data = message.get("start", int), message.parts["values"]
        if start != download.received or start >= download.asked:
            return
        size, round = message.get("size", int), message.get("round", int)
        download.received += download.piece
        if size != download.size or len(data) != min(download.piece, size - start):
            download.arrived.append(Piece(neighbour, None, True))
            raise WireError(f"a model of {size} bytes, not {download.size}: do the dtypes differ?")
        download.arrived.append(Piece(neighbour, data, download.received >= size, round))

    def hear_lack(self, neighbour: int, message: Message) -> None:
        download = self._downloads.get(neighbour)
        if download and download.thing == _thing_in(message) and len(download.arrived) <= _WINDOW:
            download.arrived.append(Piece(neighbour, None, True))

    def _ask_more(self, source: int, pieces: int) -> None:
        download = self._downloads[source]
        while download.asked < min(download.size, download.received + pieces * download.piece):
            self.want(source, *download.thing, download.asked, download.asked + download.piece)
            download.asked += download.piece

    def _moment(self, neighbour: int) -> tuple[int, tuple[int, int]]:
        return self._membership.next, self._links[neighbour].session


def _about(wanted: Wanted) -> dict[str, str]:
    return {"kind": wanted.kind, "name": wanted.name}


def _thing_in(message: Message) -> tuple[str, str]:
    return message.get("kind", str), message.get("name", str)[:100]
