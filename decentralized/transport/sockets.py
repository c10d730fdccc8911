"""The ZeroMQ transport.

A link is one duplex connection, which either end may dial: a DEALER at one end, and the ROUTER of the other.
It opens with a greeting and its answer. ZeroMQ's own thread answers heartbeats, which is what tells a slow
neighbour from a frozen one.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import zmq

from decentralized.codecs.entropy import Buffer
from decentralized.errors import NodeError, WireError
from decentralized.protocol.actions import Contact, Gate
from decentralized.transport.dialling import Call, read_answer
from decentralized.transport.framing import LARGEST_FRAME, joined, slice_size, sliced, wire_size
from decentralized.transport.hosts import Address
from decentralized.transport.listener import Caller, Listener
from decentralized.transport.meter import Meter
from decentralized.transport.transport import Arrival

_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)  # as enums they are slow to combine
_SPARE = 2**24  # bytes beyond a link's window, for headers, heartbeats and the kernel's buffer
_FIRST_PAUSE, _DIAGNOSED_FROM, _LONGEST_PAUSE = 0.025, 0.2, 2.0  # seconds between attempts


@dataclass
class _Wish:
    contact: Contact
    call: Call | None = None
    is_through: bool = False
    holds: bool = True  # if not, it is kept only as long as its call is through
    due: float = 0.0
    pause: float = _FIRST_PAUSE


class ZmqTransport:
    """With no `address` it opens no port. With no `secret` the links are plain text."""

    def __init__(self, address: Address | None, secret: bytes | None, gate: Gate, timeout: float) -> None:
        self._secret, self._gate, self._timeout, self._slice = secret, gate, timeout, slice_size(timeout)
        self._context, self._poller = zmq.Context(), zmq.Poller()
        self._context.set(zmq.MAX_SOCKETS, 2**14)
        self._wishes: dict[int, _Wish] = {}
        self._owners: dict[zmq.Socket, int] = {}  # of the calls' sockets and monitors
        self._ways: dict[int, list[Call | Caller]] = {}  # the connections that are up; the newest is used
        self._troubles: dict[int, str] = {}
        self._arrived: deque[Arrival] = deque()
        self._room, self._due = 2**24, 0.0
        try:
            self._listener = address and Listener(self._context, address, secret, gate, timeout)
        except NodeError:
            self._context.destroy(linger=0)
            raise
        if listener := self._listener:
            for socket in (listener.socket, listener.monitor, listener.zap):
                self._poller.register(socket, zmq.POLLIN)

    def dial(self, contacts: Mapping[int, Contact]) -> None:
        for node, wish in list(self._wishes.items()):
            wish.holds = contacts.get(node) == wish.contact
            if not (wish.holds or wish.is_through):
                self._end_call(node, "this node has hung up")
                del self._wishes[node]
        for node in contacts.keys() - self._wishes.keys():
            self._wishes[node], self._due = _Wish(contacts[node]), 0.0
            if node not in self._ways:
                self._troubles.setdefault(node, f"no answer from {Address(*contacts[node][:2])}")

    def hang_up(self, neighbour: int) -> None:
        self._end_call(neighbour, "this node has hung up")
        for way in list(self._ways.get(neighbour, ())):
            assert isinstance(way, Caller) and self._listener
            way.meter.end()
            self._listener.callers.pop(way.route, None)
            self._lose(neighbour, way, "this node has hung up")

    def send(self, neighbour: int, frames: Sequence[Buffer]) -> int:
        if neighbour not in self._ways:
            return 0
        way, frames = self._ways[neighbour][-1], sliced(frames, self._slice)
        try:
            if isinstance(way, Call):
                socket = way.socket
            else:
                assert self._listener
                (socket := self._listener.socket).send(way.route, _MORE)
            for frame in frames[:-1]:
                socket.send(frame, _MORE)
            socket.send(frames[-1], _LAST)
        except zmq.ZMQError:  # no longer connected, or its queue is full
            return 0
        return wire_size(frames, encrypted=self._secret is not None)

    def receive(self, timeout: float) -> Arrival | None:
        if not self._arrived:
            if time.monotonic() >= self._due:
                self._redial()
            timeout = max(0.0, min(timeout, self._due - time.monotonic()))
            for socket, _ in self._poller.poll(math.ceil(1000 * timeout)):
                self._serve(socket)
        return self._arrived.popleft() if self._arrived else None

    def troubles(self) -> Mapping[int, str]:
        if not (self._arrived and self._troubles):
            return self._troubles
        unread = {arrival.neighbour for arrival in self._arrived}
        return {node: why for node, why in self._troubles.items() if node not in unread}

    def reserve(self, size: int) -> None:
        self._room = max(self._room, size)

    def guard(self) -> None:
        calls = (wish.call for wish in list(self._wishes.values()))
        meters: Iterable[Meter | None] = [
            *(call.meter for call in calls if call),
            *(list(self._listener.meters.values()) if self._listener else ()),
        ]
        for meter in filter(None, meters):
            meter.limit(self._room + _SPARE if meter.is_admitted else 4 * LARGEST_FRAME)

    def close(self) -> None:
        for wish in self._wishes.values():
            if wish.call:
                wish.call.socket.linger = 500 * wish.is_through
                wish.call.close()
        if listener := self._listener:
            listener.socket.monitor(None, 0)
            listener.socket.close(linger=500)
        self._wishes.clear()
        self._context.destroy(linger=0)

    def _serve(self, socket: zmq.Socket) -> None:
        if (node := self._owners.get(socket)) is not None:
            call = self._wishes[node].call
            assert call
            self._read_call(node, call) if socket is call.socket else self._follow_call(node, call)
        elif (listener := self._listener) and socket is listener.socket:
            self._read_caller(listener)
        elif listener and (socket is listener.monitor or socket is listener.zap):
            self._follow_callers(listener)
            listener.vouch()

    def _read_caller(self, listener: Listener) -> bool:
        """Returns whether a packet was waiting."""
        if not (frames := _next_packet(listener.socket)):
            return False
        route, *frames = frames
        if caller := listener.callers.get(route.bytes):
            self._take(caller.node, frames, caller.meter)
        elif caller := listener.greet(route.bytes, frames[0]):
            for earlier in self._ways.get(caller.node, ()):
                if isinstance(earlier, Caller):  # it has come back, perhaps from another address
                    earlier.meter.end()
            self._gain(caller.node, caller)
        return True

    def _follow_callers(self, listener: Listener) -> None:
        ended = listener.follow()
        gone = [caller for caller in listener.callers.values() if caller.meter in ended] if ended else []
        for _ in range(1024 * bool(gone)):  # its last words come first
            if not self._read_caller(listener):
                break
        for caller in gone:
            del listener.callers[caller.route]
            self._lose(
                caller.node, caller, f"the connection from {caller.meter.far_end} closed or fell silent"
            )

    def _read_call(self, node: int, call: Call) -> bool:
        if not (frames := _next_packet(call.socket)):
            return False
        if not (wish := self._wishes[node]).is_through:
            call.follow()
            self._hear_answer(node, wish, call, frames[0])
        elif call.meter:
            self._take(node, frames, call.meter)
        return wish.call is call

    def _hear_answer(self, node: int, wish: _Wish, call: Call, frame: zmq.Frame) -> None:
        try:
            refusal, payload = read_answer(frame.buffer)
            self._gate.hear_answer(payload)
        except WireError as error:
            refusal = f"it sent {error}"
        if refusal or not call.meter or call.over:
            wish.pause = _LONGEST_PAUSE if refusal else wish.pause
            where = Address(*wish.contact[:2])
            self._end_call(node, f"{where} refuses this node: {refusal}" if refusal else call.cause)
        else:
            wish.is_through, wish.pause, call.meter.is_admitted = True, _FIRST_PAUSE, True
            self._gain(node, call)

    def _follow_call(self, node: int, call: Call) -> None:
        call.follow()
        while call.over and self._read_call(node, call):
            pass
        if call.over and (wish := self._wishes[node]).call is call:
            if call.was_refused and wish.pause in (_DIAGNOSED_FROM, _LONGEST_PAUSE):
                call.diagnose()
            elif call.was_refused and wish.pause > _DIAGNOSED_FROM:
                call.cause = self._troubles.get(node, call.cause)
            self._end_call(node, call.cause)

    def _redial(self) -> None:
        now = time.monotonic()
        self._due = now + 1.0
        if self._listener:
            self._follow_callers(self._listener)
        for node, wish in self._wishes.items():
            if wish.call and not wish.is_through and now > wish.call.began + 1.0:
                if node not in self._ways and not self._troubles.get(node, "").startswith("no route"):
                    self._troubles[node] = wish.call.cause
                if now > wish.call.began + (max(self._timeout, 30.0) if wish.call.meter else 5.0):
                    self._end_call(node, wish.call.cause)
            if wish.holds and not wish.call and node not in self._ways:
                if now >= wish.due:
                    self._call(node, wish)
                else:
                    self._due = min(self._due, wish.due)

    def _call(self, node: int, wish: _Wish) -> None:
        try:
            call = Call(self._context, wish.contact, self._secret, self._gate.greeting(), self._timeout)
        except OSError as error:
            self._troubles[node] = f"cannot look up {wish.contact.host}: {error.strerror}"
            wish.due = time.monotonic() + 5.0
            return
        wish.call = call
        for socket in (call.socket, call.monitor):
            self._owners[socket] = node
            self._poller.register(socket, zmq.POLLIN)

    def _end_call(self, node: int, cause: str) -> None:
        if not ((wish := self._wishes.get(node)) and (call := wish.call)):
            return
        for socket in (call.socket, call.monitor):
            self._poller.unregister(socket)
            del self._owners[socket]
        wish.call, wish.is_through = None, False
        wish.due, wish.pause = time.monotonic() + wish.pause, min(2 * wish.pause, _LONGEST_PAUSE)
        call.close()
        self._lose(node, call, cause)

    def _take(self, node: int, frames: list[zmq.Frame], meter: Meter) -> None:
        buffers = [frame.buffer for frame in frames]
        meter.read += wire_size(buffers, encrypted=self._secret is not None)
        self._arrived.append(Arrival(node, joined(buffers)))

    def _gain(self, node: int, way: Call | Caller) -> None:
        self._ways.setdefault(node, []).append(way)
        self._troubles.pop(node, None)
        self._arrived.append(Arrival(node, []))

    def _lose(self, node: int, way: Call | Caller, cause: str) -> None:
        ways = self._ways.pop(node, [])
        if others := [each for each in ways if each is not way]:
            self._ways[node] = others
            if ways[-1] is way:  # so that what it has swallowed is sent again
                self._arrived.append(Arrival(node, []))
        else:
            is_flooded = way.meter and way.meter.overflowed
            self._troubles[node] = "it sent more than a link may hold" if is_flooded else cause
            self._due = 0.0


def _next_packet(socket: zmq.Socket) -> list[zmq.Frame]:
    try:
        frames = [socket.recv(zmq.DONTWAIT, copy=False)]
    except zmq.Again:
        return []
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames
