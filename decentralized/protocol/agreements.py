"""What nodes gather before they have a model, such as their classes. All must get the very same answer.

One node settles it, and the answer spreads from neighbour to neighbour. A node that comes late, or starts
again, asks its neighbours first, and so takes the answer that the model was built on.
"""

from collections.abc import Iterator
from typing import Any

import msgpack

from decentralized.errors import WireError
from decentralized.protocol.actions import Procedure
from decentralized.protocol.broadcast import Flood
from decentralized.protocol.links import Links
from decentralized.protocol.message import Message, is_count, unpack


class Agreements:
    def __init__(self, links: Links, flood: Flood) -> None:
        self.settled: dict[str, bytes] = {}  # each as `read` takes it
        self._links, self._flood = links, flood
        self._open: str | None = None
        self._without: set[int] = set()  # the neighbours that have said that they have no answer to it

    def agree(self, name: str, value: Any, earlier: bytes | None) -> Procedure[dict[int, Any]]:
        """`earlier` is the answer before a resume. It stands, unless just its nodes are here again."""
        links, self._open, self._without = self._links, name, set()
        for neighbour in links.neighbours:
            self.ask_again(neighbour)
        topic = f"user {name}"
        yield from self._unless_settled(name, self._flood.all_gather(topic, [earlier is None, value]))
        said = self._flood.by_node(self._flood.heard(topic))
        heard = {node: pair for node, pair in said.items() if isinstance(pair, list) and len(pair) == 2}
        if links.node == min(heard, key=lambda node: (bool(heard[node][0]), node), default=links.node):
            waiting = links.wait(lambda: set(links.neighbours) - self._without)
        else:
            waiting = links.wait(lambda: links.neighbours, 2 * links.settings.time_to_start)
        yield from self._unless_settled(name, waiting)
        if name not in self.settled:
            fresh = _pack({node: pair[1] for node, pair in heard.items()})
            self._settle(name, earlier if earlier and read(earlier).keys() != heard.keys() else fresh)
        self._open = None
        return read(self.settled[name])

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
