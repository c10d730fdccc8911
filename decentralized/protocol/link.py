"""One node's end of its link with one neighbour."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from decentralized.codecs.entropy import Buffer
from decentralized.errors import WireError
from decentralized.protocol.actions import Send
from decentralized.protocol.message import Body
from decentralized.protocol.streams import ASK, CHUNK, DATA, MORE, Chunk, Inbound, Outbound, Packet

WINDOW = 64  # packets that may be unread at the other end, beyond those of the largest messages
ACK_EVERY = 3  # chunks; in a lockstep run the next round's message does it sooner, for free
_FIRST_ASK = 1.0  # seconds until a sender asks about an unacknowledged chunk
_FIRST_ASK_IF_LOSSY = 0.03


@dataclass
class Traffic:
    """Bytes that went onto the wire. Overhead is headers, framing, encryption and acknowledgements."""

    sent: int = 0
    values: int = 0
    indices: int = 0

    def metrics(self) -> dict[str, int]:
        split = {
            "values": self.values,
            "indices": self.indices,
            "overhead": self.sent - self.values - self.indices,
        }
        return {f"bytes_{name}": count for name, count in {"sent": self.sent, **split}.items()}


class Link:
    """Messages arrive whole, once and in order, for as long as a stream lasts.

    A stream ends when its receiver restarts or falls too far behind. The sender then drops what was
    waiting and opens a new one.
    """

    def __init__(self, neighbour: int, outbox: deque[Send], stream: int, now: float) -> None:
        self.neighbour = neighbour
        self.outbound, self.inbound = Outbound(stream), Inbound(0)
        self.answered = False  # whether anything has ever gone there and back
        self.ask_at = 0.0
        self.window, self.unread = WINDOW, 0
        self.gone: str | None = None  # "absent" if it never answered, "lost" while it is down, or "left"
        self.failed = False  # gone for another reason than having finished
        self.down_since: float | None = None
        self.opened_at = self.gone_at = now
        self.moved_at = -math.inf  # when a part of a long message last got through, either way
        self.sent = self.received = 0  # bytes
        self._outbox = outbox
        self._first_ask = self._ask_after = _FIRST_ASK
        self._unacknowledged = 0
        self._stirred = now  # when a packet last arrived, or a chunk left

    @property
    def session(self) -> tuple[int, int]:
        """Once this changes, a question or its answer may have been dropped."""
        return self.outbound.stream, self.inbound.stream

    @property
    def is_busy(self) -> bool:
        """Whether a long message is on its way."""
        return self.inbound.is_midway or self.outbound.backlog > CHUNK

    def send(self, body: Body, now: float, *, urgent: bool = False) -> None:
        for chunk in self.outbound.add(body):
            self._transmit(now, ASK if urgent else 0, chunk)

    def reopen(self) -> None:
        self.outbound = Outbound(self.outbound.stream + 1)

    def ask(self, now: float) -> None:
        """Ask what has arrived. The answer shows a loss that no later packet would reveal."""
        # Ever more rarely in the end, or the questions would fill the queue of a neighbour in a long step.
        self._ask_after = max(min(2 * self._ask_after, _FIRST_ASK), (now - self._stirred) / 16)
        self._transmit(now, ASK)

    def receive(self, frames: Sequence[Buffer], limit: int, now: float) -> list[Buffer | WireError]:
        """The messages that a packet completes. It may change the `session`.

        A stream with a lower number is stale, unless the neighbour was gone: then a clock was set back.
        """
        packet, self._stirred = Packet.decode(frames), now
        if packet.stream != self.inbound.stream:
            if packet.stream < self.inbound.stream and not self.gone:
                return []
            self.inbound = Inbound(packet.stream)
            self.gone = "lost" if self.gone == "left" else self.gone
        gap, newest = packet.serial > self.inbound.seen + 1, packet.serial > self.inbound.seen
        self.inbound.seen = max(self.inbound.seen, packet.serial)
        before = self.inbound.ack, self.outbound.acknowledged
        was_busy, self.received = self.is_busy, self.received + sum(map(len, frames))
        messages = list(self.inbound.accept(packet, limit)) if packet.flags & DATA else []
        self._unacknowledged += bool(packet.flags & DATA)
        queued = len(self._outbox)
        if newest:
            self._take_acknowledgement(packet, now)
        if (was_busy or self.is_busy) and before != (self.inbound.ack, self.outbound.acknowledged):
            self.moved_at = now
        replied = len(self._outbox) > queued
        if not replied and (gap or packet.flags & ASK or self._unacknowledged >= ACK_EVERY):
            self._transmit(now, 0)
        return messages

    def _take_acknowledgement(self, packet: Packet, now: float) -> None:
        current = packet.echo == self.outbound.stream
        self.answered |= current
        self.unread = min(self.unread, self.outbound.count - packet.seen if current else 0)
        if self.outbound.was_forgotten(packet):
            self.reopen()
            return
        for chunk in self.outbound.acknowledge(packet):
            if chunk.on_wire:
                self._first_ask = _FIRST_ASK_IF_LOSSY
            self._transmit(now, 0, chunk)

    def _transmit(self, now: float, flags: int, chunk: Chunk | None = None) -> None:
        out, back = self.outbound, self.inbound
        out.count += 1
        if chunk:
            chunk.count = out.count
            if self.unread >= self.window:  # as good as lost, so it goes when the neighbour reads again
                return
            flags |= DATA | (MORE if chunk.more else 0)
            self._ask_after, self._stirred = self._first_ask, now
        if flags:
            self.ask_at = now + self._ask_after
        number, data = (chunk.number, chunk.data) if chunk else (0, b"")
        packet = Packet(
            out.stream, out.count, back.stream, back.seen, back.ack, back.held, flags, number, data
        )
        self._unacknowledged = 0
        self.unread += 1
        self._outbox.append(Send(self.neighbour, packet.encode(), chunk))
