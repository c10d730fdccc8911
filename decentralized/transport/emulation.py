"""Slow, late and lossy links on top of a fast transport, with no need for root."""

import heapq
import itertools
import random
import struct
import time
from collections.abc import Mapping, Sequence

from decentralized.codecs.entropy import Buffer
from decentralized.protocol.settings import NetworkSettings
from decentralized.protocol.streams import CHUNK
from decentralized.transport.transport import Arrival, Transport

_STAMP, _MARK = struct.Struct("<B?d"), 0xC1  # no msgpack, and so no packet, begins with that byte
_MOST_HELD = 8192


class LinkModel:
    """The bandwidth, latency and loss of one node's links, each in the direction away from it."""

    def __init__(self, settings: NetworkSettings, seed: int) -> None:
        self._settings, self._random = settings, random.Random(seed)
        self.free_at: dict[int, float] = {}

    def carry(self, neighbour: int, frames: Sequence[Buffer], now: float) -> tuple[float, bool]:
        """When a packet that is sent now is due, and whether it is lost."""
        rate = self._settings.bandwidth_mbit
        takes = 8e-6 * sum(map(len, frames)) / rate if rate else 0.0
        self.free_at[neighbour] = left = max(now, self.free_at.get(neighbour, 0.0)) + takes
        return left + self._settings.latency_ms / 1000, self._random.random() < self._settings.loss


class EmulatedTransport:
    """The sender stamps each packet with the time at which it is due, and the receiver holds it till then.

    So a packet travels while both ends train. The stamp is wall-clock time: several machines need
    synchronized clocks. It is left out of the byte counts, and lost packets are in them. Every node reads
    stamps, so one site can slow its own links down.
    """

    def __init__(self, inner: Transport, settings: NetworkSettings, seed: int) -> None:
        self._inner, self._settings, self._model = inner, settings, LinkModel(settings, seed)
        self._held: list[tuple[float, int, Arrival]] = []
        self._order = itertools.count()
        self.dial, self.hang_up, self.guard = inner.dial, inner.hang_up, inner.guard
        self.reserve, self.close = inner.reserve, inner.close

    def send(self, neighbour: int, frames: Sequence[Buffer]) -> int:
        if not self._settings.emulated:
            return self._inner.send(neighbour, frames)
        free_at = self._model.free_at.get(neighbour, 0.0)
        due, lost = self._model.carry(neighbour, frames, time.time())
        sent = self._inner.send(neighbour, [_STAMP.pack(_MARK, lost, due) + frames[0], *frames[1:]])
        if not sent:
            self._model.free_at[neighbour] = free_at  # it took none of the link's time
        return sent and sent - _STAMP.size

    def receive(self, timeout: float) -> Arrival | None:
        end = time.time() + timeout
        while len(self._held) < _MOST_HELD and not (self._held and self._held[0][0] <= time.time()):
            until = min(end, self._held[0][0]) if self._held else end
            arrival = self._inner.receive(max(0.0, until - time.time()))
            if arrival and not self._hold(arrival):
                return arrival
            if not arrival and (time.time() >= end or not self._held):
                return None
        return heapq.heappop(self._held)[-1]

    def troubles(self) -> Mapping[int, str]:
        if not (troubles := self._inner.troubles()):
            return troubles
        in_flight = {arrival.neighbour for *_, arrival in self._held}
        return {neighbour: why for neighbour, why in troubles.items() if neighbour not in in_flight}

    def _hold(self, arrival: Arrival) -> bool:
        """Whether the packet had a stamp. A link that is not emulated at its other end sends none."""
        if not arrival.frames or len(first := arrival.frames[0]) < _STAMP.size or first[0] != _MARK:
            return False
        _, lost, due = _STAMP.unpack(first[: _STAMP.size])
        if (
            not lost
            and sum(map(len, arrival.frames)) <= 2 * CHUNK
            and due < time.time() + self._settings.patience
        ):
            bare = Arrival(arrival.neighbour, [first[_STAMP.size :], *arrival.frames[1:]])
            heapq.heappush(self._held, (due, next(self._order), bare))
        return True
