"""How bytes reach a neighbour, and the driver that runs the protocol over them."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from decentralized.codecs.entropy import Buffer
from decentralized.protocol.actions import Contact
from decentralized.protocol.machine import StateMachine

_SHORTEST_NAP, _BUSY_NAP, _LONGEST_NAP = 0.002, 0.02, 0.25  # seconds
_MOST_AT_ONCE = 1024  # packets, so that a flood cannot keep a node from its round


class Arrival(NamedTuple):
    """A packet from an authenticated neighbour. No frames means that it can now be sent to."""

    neighbour: int
    frames: Sequence[Buffer]


class Transport(Protocol):
    """Best effort: a packet may be lost, late or doubled. The protocol makes it reliable."""

    def dial(self, contacts: Mapping[int, Contact]) -> None:
        """From now on, dial just these nodes whenever there is no connection with them. It ends none."""

    def hang_up(self, neighbour: int) -> None: ...

    def send(self, neighbour: int, frames: Sequence[Buffer]) -> int:
        """Never blocks. Returns the bytes put on the wire: 0 if there was no connection to take them."""

    def receive(self, timeout: float) -> Arrival | None:
        """The next arrival. It may return None sooner than `timeout`, when a connection changes."""

    def troubles(self) -> Mapping[int, str]:
        """The neighbours from which nothing can arrive, each with the reason.

        This must not depend on a neighbour's Python code, which may be in a long step.
        """

    def reserve(self, size: int) -> None:
        """Make room for this many unread bytes from each neighbour."""

    def guard(self) -> None:
        """End the connections that have brought more than that. Any thread may call this."""

    def close(self) -> None: ...


class SocketDriver:
    """Packets are read, answered and resent inside `drive`, and by a thread while the node takes its steps.

    A node with no neighbours has no `transport`. `ended` may know sooner than any timeout that a
    neighbour's process is over.
    """

    def __init__(
        self, transport: Transport | None, now: Callable[[], float], ended: Callable[[int], bool]
    ) -> None:
        self.stream = time.time_ns() // 10**6
        self._transport, self._now, self._ended = transport, now, ended
        self._chores: Callable[[], None] = lambda: None
        self._wishes: Mapping[int, Contact] | None = None
        self._error: Exception | None = None  # the thread's, for the next `drive` to raise
        self._driven_at, self._away = now(), 0.0  # and how long the steps between two drives take
        self._closed = threading.Event()

    def attend(self, machine: StateMachine, lock: Any, chores: Callable[[], None]) -> None:
        self._chores = chores
        if self._transport:
            arguments = self._transport, machine, lock
            threading.Thread(target=self._attend, args=arguments, daemon=True, name="network").start()

    def drive(self, machine: StateMachine) -> None:
        if error := self._error:
            self._error = None
            raise error
        self._away = max(self._away / 2, self._now() - self._driven_at)
        self._catch_up(machine)
        while not machine.needs_peer:
            soon = machine.links.settings.grace / 2  # to notice a signal, or that a neighbour has ended
            self._receive(machine, max(0.0, min(machine.wake_at - self._now(), soon)))
            self._tick(machine)
        self._driven_at = self._now()

    def flush(self, machine: StateMachine) -> None:
        if not (transport := self._transport):
            return
        while machine.outbox:
            send = machine.outbox.popleft()
            machine.sent(send, transport.send(send.neighbour, send.frames))
        while machine.links.hung_up:
            transport.hang_up(machine.links.hung_up.popleft())
        if machine.overlay and machine.links.wishes is not self._wishes:
            self._wishes = machine.links.wishes
            transport.dial(self._wishes)

    def troubles(self) -> Mapping[int, str]:
        return self._transport.troubles() if self._transport else {}

    def reserve(self, size: int) -> None:
        if self._transport:
            self._transport.reserve(size)

    def close(self) -> None:
        self._closed.set()
        if self._transport:
            self._transport.close()

    def _attend(self, transport: Transport, machine: StateMachine, lock: Any) -> None:
        guarded_at = -math.inf
        while not self._closed.wait(nap := self._nap(machine)):
            if (now := self._now()) >= guarded_at + _LONGEST_NAP / 2:
                transport.guard()
                guarded_at = now
            if now - self._driven_at > nap and lock.acquire(blocking=False):
                try:
                    if not (self._closed.is_set() or self._error or len(machine.actions) > _MOST_AT_ONCE):
                        self._catch_up(machine)
                except Exception as error:
                    self._error = error
                finally:
                    lock.release()

    def _nap(self, machine: StateMachine) -> float:
        """Each look costs the steps a little. With overlap, it looks more often the shorter they are."""
        if machine.links.settings.overlap:
            return min(max(self._away / 16, _SHORTEST_NAP), _BUSY_NAP)
        return _BUSY_NAP if machine.transfer.is_busy else _LONGEST_NAP

    def _catch_up(self, machine: StateMachine) -> None:
        for _ in range(_MOST_AT_ONCE):  # what has arrived counts before any timeout
            if not self._receive(machine, 0.0):
                break
        self._tick(machine)

    def _tick(self, machine: StateMachine) -> None:
        machine.tick(self._now(), self.troubles(), self._ended)
        self.flush(machine)
        self._chores()

    def _receive(self, machine: StateMachine, timeout: float) -> bool:
        if arrival := self._transport and self._transport.receive(timeout):
            machine.receive(self._now(), *arrival)
        return bool(arrival)
