"""What the state machine asks of the world around it."""

from collections.abc import Generator, Sequence
from typing import IO, Any, NamedTuple, Protocol, TypeVar

from decentralized.codecs.entropy import Buffer
from decentralized.protocol.message import Message
from decentralized.protocol.streams import Chunk

T = TypeVar("T")

Procedure = Generator[float, None, T]
"""Something that takes several messages. To wait, it yields the latest time at which to look again."""


class Send(NamedTuple):
    """For the driver: put this packet on the wire, and tell `StateMachine.sent` what that took."""

    neighbour: int
    frames: Sequence[Buffer]
    chunk: Chunk | None


class Contact(NamedTuple):
    """For the driver: where a node listens, and the public CURVE key that it must have there."""

    host: str
    port: int
    key: bytes | None


class Answer(NamedTuple):
    """What a listening node says to the greeting that opens a connection."""

    node: int | None  # whose connection it is; None for a visitor, which only wants this answer
    refusal: str = ""
    payload: Any = None


class Gate(Protocol):
    """Decides who may connect. Greetings and payloads are plain values from the network."""

    def greeting(self) -> Any: ...

    def answer(self, key: bytes | None, greeting: Any, date: float) -> Answer:
        """The caller is proven to hold `key`. `date` is on the wall clock."""

    def hear_answer(self, payload: Any) -> None: ...


class Event(NamedTuple):
    """Something that belongs on a run's timeline, such as a lost neighbour."""

    kind: str
    neighbour: int | None = None
    detail: str = ""


class Deliver(NamedTuple):
    """For the peer: read this round message or replica snapshot now."""

    neighbour: int
    message: Message


class Fetched(NamedTuple):
    """For the peer: a neighbour's common model has arrived in this file."""

    neighbour: int
    file: IO[bytes]


class Wanted(NamedTuple):
    """For the peer: a neighbour asks for these bytes. Answer with `give`, `lend` or `lack` of `Transfer`."""

    neighbour: int
    kind: str
    name: str
    start: int
    stop: int


class Backlog(NamedTuple):
    """For the peer: updates are piling up, so add those up to this round to the common model now."""

    until: float


Request = Deliver | Fetched | Wanted | Backlog
Action = Event | Request
