"""The one way to fetch something large from a neighbour.

    want ─► piece ─► want, want, ... ─► piece, piece, ...        or        want ─► lack

A model goes from one file to another, so that neither end holds it twice, and both can train meanwhile.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import IO, NamedTuple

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
    size: int  # with a `file`, at most, until the first piece tells
    session: tuple[int, int]
    file: IO[bytes] | None
    asked: int = 0  # bytes, like the next
    received: int = 0
    arrived: deque[Piece] = field(default_factory=deque)


class _Loan(NamedTuple):
    file: IO[bytes]
    size: int
    round: int
    session: tuple[int, int]


class Transfer:
    """It fetches one thing at a time from each neighbour, besides the common model.
    A node serves nothing until it has a model."""

    def __init__(self, links: Links, membership: Membership) -> None:
        self._links, self._membership = links, membership
        self._downloads: dict[tuple[int, str], _Download] = {}  # by source and kind
        self._loans: dict[tuple[int, str], _Loan] = {}
        self._too_early: deque[Wanted] = deque(maxlen=max(256, 2 * len(links.neighbours)))
        self._given: dict[tuple[int, str], tuple[int, tuple[int, int]]] = {}  # in which round and session

    @property
    def is_busy(self) -> bool:
        return bool(self._downloads or self._loans)

    def fetch(self, source: int, kind: str, name: str, size: int, file: IO[bytes] | None = None) -> None:
        """Start a download. Take its pieces from `next_piece`. Into a `file`, only the last comes, empty."""
        download = _Download((kind, name), size, self._links[source].session, file)
        self._downloads[source, kind] = download
        self._ask_more(source, download, pieces=1)  # the source may not have it yet

    def outcome(self, source: int, kind: str) -> Piece | None:
        """Of a download into a file, once it has one. It waits out a broken connection."""
        download = self._downloads[source, kind]
        if download.arrived or self._links[source].session != download.session:
            del self._downloads[source, kind]
            return download.arrived[0] if download.arrived else Piece(source, None, True)
        return None

    def drop(self, source: int, kind: str) -> None:
        self._downloads.pop((source, kind), None)

    def want(self, source: int, kind: str, name: str, start: int = 0, stop: int = 0) -> None:
        fields = {"kind": kind, "name": name, "start": start, "stop": stop}
        self._links.send([source], Message("want", fields))

    def next_piece(self, limit: float | None = None) -> Procedure[Piece]:
        """Of any download. One fails if its source goes, restarts, or sends nothing for `limit` seconds."""
        links = self._links
        downloads = {source: each for (source, kind), each in self._downloads.items() if kind != COMMON}

        def stirring() -> list[int]:
            return [
                n for n, d in downloads.items() if d.arrived or links[n].gone or links[n].session != d.session
            ]

        yield from links.wait(lambda: () if stirring() else downloads, limit)
        download = downloads[source := next(iter(stirring() or downloads))]
        piece = download.arrived.popleft() if download.arrived else Piece(source, None, True)
        if piece.last:
            self.drop(source, download.thing[0])
        else:
            self._ask_more(source, download, pieces=_WINDOW - len(download.arrived))
        return piece

    def give(self, wanted: Wanted, data: Buffer, size: int, round: int | None = None) -> None:
        """`data` is the wanted part of a thing of `size` bytes."""
        round = self._membership.next - 1 if round is None else round
        fields = {**_about(wanted), "start": wanted.start, "size": size, "round": round}
        self._given[wanted.neighbour, wanted.kind] = self._moment(wanted.neighbour)
        self._links.send([wanted.neighbour], Message("piece", fields, {"values": data}))

    def lend(self, wanted: Wanted, file: IO[bytes]) -> None:
        """The thing is all that has been written to `file`. Further pieces are served without the peer."""
        loan = _Loan(file, file.tell(), self._membership.next - 1, self._links[wanted.neighbour].session)
        self._loans[wanted.neighbour, wanted.kind] = loan
        self._serve(wanted, loan)

    def lack(self, wanted: Wanted) -> None:
        self._links.send([wanted.neighbour], Message("lack", _about(wanted)))

    def repeats(self, wanted: Wanted) -> bool:
        """Whether the neighbour has had a thing of this kind in this round already."""
        return self._given.get((wanted.neighbour, wanted.kind)) == self._moment(wanted.neighbour)

    def tick(self) -> None:
        while self._too_early and self._membership.next:
            self._links.actions.append(self._too_early.popleft())
        for key, loan in list(self._loans.items()):
            if (link := self._links[key[0]]).session != loan.session or link.gone == "left":
                self._loans.pop(key).file.close()

    def hear_want(self, neighbour: int, message: Message) -> None:
        kind, name = _thing_in(message)
        wanted = Wanted(neighbour, kind, name, message.get("start", int), message.get("stop", int))
        if kind not in (MODEL, REPLICA, BLOB, COMMON) or (
            kind != REPLICA and not 0 < wanted.stop - wanted.start <= PIECE
        ):
            raise WireError("a request for nothing that a node serves")
        if kind in (MODEL, COMMON) and wanted.start:
            self._serve(wanted, loan) if (loan := self._loans.get((neighbour, kind))) else self.lack(wanted)
        else:
            (self._links.actions if self._membership.next else self._too_early).append(wanted)

    def hear_piece(self, neighbour: int, message: Message) -> None:
        if not (download := self._download_of(neighbour, message)):
            return
        start, data = message.get("start", int), message.parts["values"]
        if start != download.received or start >= download.asked:
            return
        size, round = message.get("size", int), message.get("round", int)
        download.size = min(size, download.size) if download.file and not start else download.size
        download.received += PIECE
        if size != download.size or len(data) != min(PIECE, size - start):
            download.arrived.append(Piece(neighbour, None, True))
            raise WireError(f"a model of {size} bytes, not {download.size}: do the dtypes differ?")
        if download.file:
            download.file.write(data)
            self._ask_more(neighbour, download, _WINDOW)
        if (last := download.received >= size) or not download.file:
            download.arrived.append(Piece(neighbour, b"" if download.file else data, last, round))

    def hear_lack(self, neighbour: int, message: Message) -> None:
        if (download := self._download_of(neighbour, message)) and len(download.arrived) <= _WINDOW:
            download.arrived.append(Piece(neighbour, None, True))

    def _download_of(self, neighbour: int, message: Message) -> _Download | None:
        """None if it was given up."""
        download = self._downloads.get((neighbour, (thing := _thing_in(message))[0]))
        return download if download and download.thing == thing else None

    def _serve(self, wanted: Wanted, loan: _Loan) -> None:
        loan.file.seek(min(wanted.start, loan.size))
        self.give(wanted, loan.file.read(PIECE), loan.size, loan.round)
        if wanted.start + PIECE >= loan.size:
            self._loans.pop((wanted.neighbour, wanted.kind)).file.close()

    def _ask_more(self, source: int, download: _Download, pieces: int) -> None:
        while download.asked < min(download.size, download.received + pieces * PIECE):
            self.want(source, *download.thing, download.asked, download.asked + PIECE)
            download.asked += PIECE

    def _moment(self, neighbour: int) -> tuple[int, tuple[int, int]]:
        return self._membership.next, self._links[neighbour].session


def _about(wanted: Wanted) -> dict[str, str]:
    return {"kind": wanted.kind, "name": wanted.name}


def _thing_in(message: Message) -> tuple[str, str]:
    return message.get("kind", str), message.get("name", str)[:100]
