"""The handshake: who the neighbours are, and which round each will send next."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import msgpack

from decentralized.errors import HandshakeError, WireError
from decentralized.protocol.actions import Procedure
from decentralized.protocol.links import Links
from decentralized.protocol.message import Message, unpack

_LARGEST_SIZE = 1e30


@dataclass
class NeighbourState:
    next: int  # the first round that it has not yet sent; 0 while it has no model to start from
    running: bool  # past its start, so whoever starts now is late
    knows_me: bool
    excused: bool = False  # not waited for, until it next sends something sound
    size: tuple[int, float] | None = None  # its latest round, and how far that round's steps have moved it


class Membership:
    """Each stream opens with a hello. A neighbour has a state here once its hello has been accepted."""

    def __init__(self, links: Links, is_open: bool) -> None:
        self.next = 0
        self.running = False
        self.size = 0, 0.0  # as in a neighbour's state
        self.identity = b""  # what all nodes must have in common; empty until the node has a peer
        self.states: dict[int, NeighbourState] = {}
        self._links, self._is_open = links, is_open

    def introduce(self, identity: dict[str, Any]) -> None:
        self.identity = msgpack.packb(identity)
        self.greet(self._links.neighbours, introduce=True)

    def announce(self, next_round: int) -> None:
        """The node has its model."""
        self.next = next_round
        self.greet(self._links.neighbours)

    def greet(self, neighbours: Iterable[int], *, introduce: bool = False) -> None:
        parts = {"identity": self.identity} if introduce else {}
        for neighbour in neighbours if self.identity else ():
            fields = {"next": self.next, "running": self.running, "knows": neighbour in self.states}
            self._links.send([neighbour], Message("hello", fields, parts))

    def ready(self, neighbours: Iterable[int]) -> list[int]:
        """Those of `neighbours` that take part in rounds."""
        return [n for n in neighbours if n in self.states and self.states[n].next]

    def slowest_round(self) -> int:
        """The lowest round that a living neighbour has last sent; 0 if there is none."""
        living = filter(self._links.alive, self.ready(self._links.neighbours))
        return min((self.states[neighbour].next - 1 for neighbour in living), default=0)

    def excuse(self, neighbour: int, excused: bool = True) -> None:
        if neighbour in self.states:
            self.states[neighbour].excused = excused

    def sizes(self) -> list[float]:
        return [state.size[1] for n, state in self.states.items() if state.size and self._links.alive(n)]

    def hear_size(self, neighbour: int, round: int, size: Any) -> None:
        if neighbour in self.states and isinstance(size, float) and size < _LARGEST_SIZE:
            self.states[neighbour].size = round, size

    def hear_question(self, neighbour: int, message: Message) -> None:
        """A size by itself. The one that this node has sent with its round may have missed a newcomer."""
        self.hear_size(neighbour, round := message.get("round", int), message.get("size", float))
        if message.get("asks", bool) and self.size[0] >= round:
            self._tell_size([neighbour], asks=False)

    def compare_sizes(
        self, round: int, size: float, partners: Callable[[], tuple[list[int], list[int]]]
    ) -> Procedure[list[int]]:
        """Tell some neighbours a size ahead of the round's message, and wait for fresh ones from others."""
        links, settings = self._links, self._links.settings
        self.size = round, size
        asked = {n: links[n].session for n in {*partners()[0], *partners()[1]}}
        self._tell_size(asked, asks=True)
        before = {n: state.size for n, state in self.states.items()}

        def is_stale(neighbour: int) -> bool:
            if asked.get(neighbour) != links[neighbour].session:  # it has not heard the question
                return False
            theirs = self.states[neighbour].size
            return not theirs or (
                theirs[0] < round and (settings.mode == "sync" or theirs == before.get(neighbour))
            )

        limit = settings.deadline if settings.mode == "sync" else settings.timeout
        return links.wait(lambda: filter(is_stale, self.ready(partners()[1])), limit)

    def await_handshakes(self) -> Procedure[list[int]]:
        links, states = self._links, self.states
        return links.wait(lambda: [n for n in links.neighbours if n not in states or not states[n].knows_me])

    def await_models(self) -> Procedure[None]:
        """The end of the start. No neighbour may find this node running when all started together."""
        yield from self._links.wait(lambda: [n for n, state in self.states.items() if not state.next])
        self.running = True

    def find_source(self, tried: Collection[int]) -> Procedure[int | None]:
        """A neighbour that has a model to start from: of several, the one that is furthest behind."""
        links = self._links

        def untried() -> list[int]:
            return sorted(n for n in links.neighbours if n not in tried)

        def sources() -> list[int]:
            return list(filter(links.alive, self.ready(untried())))

        def all_there() -> bool:
            return not tried and all(n in self.states and links.alive(n) for n in links.neighbours)

        # The model may take long to come hop by hop. If it never will, some node has lost a neighbour:
        # that one gives up soon, and serves its own.
        yield from links.wait(lambda: untried() if all_there() and not sources() else [])
        yield from links.wait(
            lambda: [] if sources() else [n for n in untried() if self._is_open or n in self.states],
            links.settings.time_to_start,
        )
        return min(sources(), key=lambda neighbour: self.states[neighbour].next, default=None)

    def hear_hello(self, neighbour: int, hello: Message) -> None:
        state = NeighbourState(hello.get("next", int), hello.get("running", bool), hello.get("knows", bool))
        before, introduced = self.states.get(neighbour), "identity" in hello.parts
        if introduced and hello.parts["identity"] != self.identity:
            self._compare(neighbour, unpack(hello.parts["identity"]), state.running)
        elif not introduced and before is None:
            return
        self.states[neighbour] = state
        # It was sent no rounds while it had no state or no model, and must not wait for those.
        if introduced or (before and state.next and not before.next):
            self.greet([neighbour])

    def _tell_size(self, neighbours: Iterable[int], asks: bool) -> None:
        self._links.send(
            sorted(neighbours), Message("size", {"round": self.size[0], "size": self.size[1], "asks": asks})
        )

    def _compare(self, neighbour: int, theirs: Any, is_running: bool) -> None:
        if not isinstance(theirs, dict):
            raise WireError("a hello of the wrong shape")
        if found := differences(unpack(self.identity), theirs):
            problem = f"node {self._links.node} and node {neighbour} differ in {found}"
            self.states.pop(neighbour, None)
            # A newcomer's mistake must not stop a network that is already at work, nor an earlier member.
            is_newer = is_running or neighbour < min([self._links.node, *self.states])
            stays = self.running or (self._is_open and not is_newer)
            raise WireError(problem) if stays else HandshakeError(problem)


def differences(mine: dict[str, Any], theirs: dict[Any, Any]) -> str:
    """Of two identities: a phrase such as "sharing.alpha: 0.1 here, 0.2 there", or nothing."""
    return "; ".join(list(_differences(mine, theirs))[:3])


def _differences(mine: dict[str, Any], theirs: dict[Any, Any]) -> Iterator[str]:
    for key in dict.fromkeys([*mine, *theirs]):
        here, there = mine.get(key), theirs.get(key)
        if here == there:
            continue
        if key == "model" and isinstance(here, list) and isinstance(there, list):
            key = "model shape"
            here, there = next(
                pair for pair in zip_longest(here, there, fillvalue="no layer") if pair[0] != pair[1]
            )
        name = key if key in mine or key == "model shape" else f"{key!r:.60}"
        yield f"{name}: {here!r:.120} here, {there!r:.120} there"
