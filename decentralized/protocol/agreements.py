"""What nodes gather before they have a model, such as their classes. All must get the very same answer.

One node settles it, and the answer spreads from neighbour to neighbour. A node that comes late, or starts
again, asks its neighbours first, and so takes the answer that the model was built on.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import msgpack

from decentralized.errors import WireError
from decentralized.protocol.actions import Procedure
from decentralized.protocol.broadcast import Flood
from decentralized.protocol.links import Links
from decentralized.protocol.message import Message, is_count, unpack
from decentralized.protocol.overlay import Overlay
from decentralized.topology.open import FOUNDER

Fits = Callable[[Any, Any], bool]
"""Whether another node's value goes with the first node's."""


class Agreements:
    def __init__(self, links: Links, flood: Flood, overlay: Overlay | None) -> None:
        self.settled: dict[str, bytes] = {}  # each as `read` takes it
        self._links, self._flood, self._overlay = links, flood, overlay
        self._open: str | None = None
        self._without: set[int] = set()  # the neighbours that have said that they have no answer to it

    def digest(self) -> str | None:
        """Nodes that have settled apart from each other must not train together."""
        return hashlib.sha256(msgpack.packb(self.settled)).hexdigest()[:12] if self.settled else None

    def agree(
        self, name: str, value: Any, earlier: bytes | None, least: int, fits: Fits | None
    ) -> Procedure[dict[int, Any] | None]:
        """`earlier` is the answer before a resume. It stands, unless just its nodes are here again.

        A new open network waits for its founder, and that for `least` values that fit its own. A node whose
        own does not gets just the founder's. Returns None if it has waited in vain.
        """
        links, self._open, self._without = self._links, name, set()
        for neighbour in links.neighbours:
            self.ask_again(neighbour)
        yield from self._unless_settled(
            name, self._flood.all_gather(f"user {name}", [earlier is None, value])
        )
        if self._overlay and not earlier:
            yield from self._unless_settled(name, self._await_founding(name, least, fits))
            if name not in self.settled and not self._overlay.is_training():
                values = self._values(name, fits)
                if links.node != FOUNDER or len(values) < least:
                    return values if values and links.node not in values else None
        said = self._said(name)
        if links.node == min(said, key=lambda node: (bool(said[node][0]), node), default=links.node):
            waiting = links.wait(lambda: set(links.neighbours) - self._without)
        else:
            waiting = links.wait(lambda: links.neighbours, 2 * links.settings.time_to_start)
        yield from self._unless_settled(name, waiting)
        if name not in self.settled:
            values = self._values(name, fits)
            self._settle(
                name, earlier if earlier and read(earlier).keys() != values.keys() else _pack(values)
            )
        self._open = None
        return read(self.settled[name])

    def _await_founding(self, name: str, least: int, fits: Fits | None) -> Procedure[None]:
        assert self._overlay

        def is_decided() -> bool:
            values = self._values(name, fits)
            if self._links.node == FOUNDER:
                return len(values) >= least
            return FOUNDER in values and self._links.node not in values

        yield from self._overlay.wait_until(is_decided)

    def _said(self, name: str) -> dict[int, list[Any]]:
        said = self._flood.by_node(self._flood.heard(f"user {name}"))
        there = self._overlay.present() if self._overlay else said
        return {
            n: pair for n, pair in said.items() if n in there and isinstance(pair, list) and len(pair) == 2
        }

    def _values(self, name: str, fits: Fits | None) -> dict[int, Any]:
        values = {node: pair[1] for node, pair in self._said(name).items()}
        first = min(values, default=None)
        return {
            n: v
            for n, v in values.items()
            if first is None or n == first or not fits or fits(values[first], v)
        }

    def ask_again(self, neighbour: int) -> None:
        if self._open is not None and self._open not in self.settled:
            self._links.send([neighbour], Message("agreed", {"name": self._open, "asks": True}))

    def hear(self, neighbour: int, message: Message) -> None:
        name = message.get("name", str)
        if message.get("asks", bool):
            self._tell([neighbour], name)
        elif name == self._open and name not in self.settled and "answer" in message.parts:
            read(answer := bytes(message.parts["answer"]))
            self._settle(name, answer, told=neighbour)
        elif name == self._open:
            self._without.add(neighbour)

    def _unless_settled(self, name: str, procedure: Iterator[float]) -> Procedure[None]:
        for until in procedure:
            if name in self.settled:
                return
            yield until

    def _settle(self, name: str, answer: bytes, told: int | None = None) -> None:
        self.settled[name] = answer
        self._tell([n for n in self._links.neighbours if n != told], name)

    def _tell(self, neighbours: list[int], name: str) -> None:
        parts = {"answer": self.settled[name]} if name in self.settled else {}
        self._links.send(neighbours, Message("agreed", {"name": name, "asks": False}, parts))


def read(answer: bytes) -> dict[int, Any]:
    """By node, in the order of the ids."""
    match unpack(answer):
        case [*rows] if all(map(_is_row, rows)):
            pairs = [(node, unpack(value)) for value, *nodes in rows for node in nodes]
            return dict(sorted(pairs, key=lambda pair: pair[0]))
    raise WireError("an agreement of the wrong shape")


def _is_row(row: Any) -> bool:
    return isinstance(row, list) and bool(row) and isinstance(row[0], bytes) and all(map(is_count, row[1:]))


def _pack(values: dict[int, Any]) -> bytes:
    """Equal values travel once."""
    rows: dict[bytes, list[int]] = {}
    for node, value in values.items():
        rows.setdefault(msgpack.packb(value), []).append(node)
    return msgpack.packb([[value, *nodes] for value, nodes in rows.items()])
