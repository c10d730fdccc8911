"""Packets, and the two halves of a reliable, ordered stream of messages.

A sender keeps each chunk until it is acknowledged. It resends one only on proof of loss: the
receiver has seen a packet that left later. So a slow link is never sent anything twice.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgpack

from decentralized.codecs.entropy import Buffer
from decentralized.errors import WireError
from decentralized.protocol.message import Body, is_count, unpack_unwalked

VERSION = 3
CHUNK = 2**18  # a broken connection loses at most this of a message
MAX_HELD = 64
_INLINE = 2**14  # a smaller chunk rides in the header: copying it costs less than a frame of its own

# What a packet is, in the `flags` field.
DATA, MORE, ASK = 1, 2, 4
_MOST_AHEAD = 4096


class VersionError(WireError):
    """The sender speaks another version of the wire."""


class Packet(NamedTuple):
    stream: int  # the sender's current stream; later streams have higher numbers
    serial: int  # packets sent on that stream before this one, resent ones too, plus one
    echo: int  # the receiver's stream that the next three fields speak of, or 0
    seen: int  # the highest `serial` received on it
    ack: int  # all its chunks before this number have arrived
    held: list[int]  # and so have these later ones
    flags: int  # DATA: carries a chunk; MORE: not the last of its message; ASK: please answer
    number: int  # of the chunk, within the stream
    chunk: Buffer

    def encode(self) -> list[Buffer]:
        if len(self.chunk) <= _INLINE:
            return [msgpack.packb([VERSION, *self])]
        return [msgpack.packb([VERSION, *self[:-1], b""]), self.chunk]

    @classmethod
    def decode(cls, frames: Sequence[Buffer]) -> "Packet":
        if not 1 <= len(frames) <= 2 or len(frames[0]) > 2 * _INLINE or len(frames[-1]) > CHUNK:
            raise WireError("a packet with too many or too large frames")
        match unpack_unwalked(frames[0]):
            case [int() as version, *_] if version != VERSION:
                raise VersionError(f"wire version: {VERSION} here, {version} there")
            case [
                int(),
                stream,
                serial,
                echo,
                seen,
                ack,
                list() as held,
                flags,
                number,
                bytes() as inline,
            ] if len(held) <= MAX_HELD and all(
                map(is_count, (stream, serial, echo, seen, ack, flags, number, *held))
            ):
                chunk = frames[1] if len(frames) == 2 else inline
                return cls(stream, serial, echo, seen, ack, held, flags, number, chunk)
        raise WireError("a packet header of the wrong shape")


@dataclass(slots=True)
class Chunk:
    number: int
    data: Buffer
    more: bool
    values: int  # how many of its bytes count as values, and as indices
    indices: int
    count: int = 0  # of the packet that last carried it
    on_wire: bool = False


class Outbound:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.count = 0
        self.acknowledged = 0
        self.pending: dict[int, Chunk] = {}
        self.backlog = 0  # bytes

    def add(self, body: Body) -> list[Chunk]:
        view, size = memoryview(body.data), len(body.data)
        chunks = []
        for start in range(0, size, CHUNK):
            end = min(start + CHUNK, size)
            values = body.values * end // size - body.values * start // size
            indices = body.indices * end // size - body.indices * start // size
            number = self.acknowledged + len(self.pending)
            self.pending[number] = Chunk(number, view[start:end], end < size, values, indices)
            chunks.append(self.pending[number])
        self.backlog += size
        return chunks

    def in_flight(self) -> int:
        """How many messages the receiver has not yet acknowledged."""
        return sum(not chunk.more for chunk in self.pending.values())

    def was_forgotten(self, packet: Packet) -> bool:
        """Whether the receiver has lost chunks that it acknowledged, as it does when it restarts."""
        return (packet.ack if packet.echo == self.stream else 0) < self.acknowledged

    def acknowledge(self, packet: Packet) -> list[Chunk]:
        """Let go of what has arrived. Returns the chunks that are known to be lost."""
        if packet.echo != self.stream:
            return []
        while self.acknowledged < packet.ack and self.pending:
            self.backlog -= len(self.pending.pop(self.acknowledged).data)
            self.acknowledged += 1
        known_until = packet.held[-1] if len(packet.held) == MAX_HELD else float("inf")
        return [
            chunk
            for chunk in self.pending.values()
            if chunk.count < packet.seen and chunk.number < known_until and chunk.number not in packet.held
        ]


class Inbound:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.seen = 0
        self.ack = 0
        self._ahead: dict[int, Packet] = {}
        self._ahead_bytes = 0
        self._partial = bytearray()
        self._size = 0

    @property
    def is_midway(self) -> bool:
        """Whether a message has begun to arrive."""
        return bool(self._size)

    @property
    def held(self) -> list[int]:
        return sorted(self._ahead)[:MAX_HELD]

    def accept(self, packet: Packet, limit: int) -> Iterator[Buffer | WireError]:
        """The messages that this chunk completes, in order. One over `limit` bytes is not kept."""
        ahead = packet.number - self.ack
        full = ahead > 0 and self._ahead_bytes + len(packet.chunk) > 2 * limit
        if not 0 <= ahead < _MOST_AHEAD or packet.number in self._ahead or full:
            return
        self._ahead[packet.number] = packet
        self._ahead_bytes += len(packet.chunk)
        while self.ack in self._ahead:
            packet = self._ahead.pop(self.ack)
            self.ack += 1
            self._ahead_bytes -= len(packet.chunk)
            if (message := self._assemble(packet.chunk, bool(packet.flags & MORE), limit)) is not None:
                yield message

    def _assemble(self, chunk: Buffer, more: bool, limit: int) -> Buffer | WireError | None:
        before = self._size
        self._size += len(chunk)
        result: Buffer | WireError | None = None
        if self._size > limit:
            self._partial = bytearray()
            result = WireError(f"a message of more than {limit} bytes") if before <= limit else None
        elif not more and not before:
            result = chunk
        else:
            self._partial += chunk
            result = None if more else self._partial
        if not more:
            self._partial, self._size = bytearray(), 0
        return result
