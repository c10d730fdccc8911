"""The port on which a node takes connections."""

import time
from typing import NamedTuple

import msgpack
import zmq

from decentralized.errors import NodeError, WireError
from decentralized.protocol.actions import Answer, Gate
from decentralized.protocol.message import unpack
from decentralized.transport.dialling import events_of, monitor_of, new_socket
from decentralized.transport.hosts import Address
from decentralized.transport.meter import Meter

_MOST_STRANGERS = 256  # connections that have not been admitted
_TO_GREET = 30.0  # seconds


class Caller(NamedTuple):
    node: int
    route: bytes
    meter: Meter


class Listener:
    """A ROUTER. Anyone who knows its public key may greet it, and `gate` decides who stays."""

    def __init__(
        self, context: zmq.Context, address: Address, secret: bytes | None, gate: Gate, timeout: float
    ) -> None:
        self.meters: dict[int, Meter] = {}  # by descriptor
        self.callers: dict[bytes, Caller] = {}  # by route
        self._strangers: dict[Meter, float] = {}  # the oldest first
        self._gate, self._is_secure = gate, secret is not None
        try:
            address = address.listening()
            self.zap = context.socket(zmq.REP)
            self.zap.linger = 0
            self.zap.bind("inproc://zeromq.zap.01")
            self.socket = new_socket(context, zmq.ROUTER, address.host, timeout)
            self.socket.router_mandatory, self.socket.zap_domain = True, b"decentralized"
            if secret:
                self.socket.curve_server, self.socket.curve_secretkey = True, secret
            self.monitor = monitor_of(self.socket, zmq.EVENT_ACCEPTED)
            self.socket.bind(f"tcp://{address}")
        except (zmq.ZMQError, OSError) as error:
            raise NodeError(f"cannot listen on {address}: {error.strerror}") from None

    def vouch(self) -> None:
        """Answer ZeroMQ's authentication requests (ZAP), so that each frame says which key it came from."""
        while self.zap.poll(0):
            version, request, _, _, _, _, *key = self.zap.recv_multipart()
            self.zap.send_multipart([version, request, b"200", b"", b"".join(key).hex().encode(), b""])

    def follow(self) -> list[Meter]:
        """Returns the connections that have ended."""
        ended, now = [], time.monotonic()
        for event, descriptor in events_of(self.monitor):
            if meter := self.meters.pop(descriptor, None):
                self._strangers.pop(meter, None)
                ended.append(meter)
            if event == zmq.EVENT_ACCEPTED:
                self.meters[descriptor] = meter = Meter(descriptor)
                self._strangers[meter] = now
        for meter, since in list(self._strangers.items()):
            if len(self._strangers) > _MOST_STRANGERS or now > since + _TO_GREET:
                del self._strangers[meter]
                meter.end()
        return ended

    def greet(self, route: bytes, greeting: zmq.Frame) -> Caller | None:
        """Returns the caller, if it is admitted."""
        meter = self.meters.get(int(greeting.get(zmq.SRCFD)))
        if not meter or meter.is_admitted:  # from a connection that has ended
            return None
        if meter not in self._strangers or meter.read:  # it has had its one answer
            meter.end()
            return None
        meter.read = len(greeting) or 1
        key = bytes.fromhex(str(greeting.get("User-Id"))) if self._is_secure else None
        try:
            answer = self._gate.answer(key, unpack(greeting.buffer), time.time())
        except WireError as error:
            answer = Answer(None, f"it got {error}")
        try:
            self.socket.send_multipart([route, msgpack.packb(answer[1:])], zmq.DONTWAIT)
        except zmq.ZMQError:  # it has hung up
            return None
        if answer.node is None:
            return None
        del self._strangers[meter]
        meter.is_admitted, self.callers[route] = True, Caller(answer.node, route, meter)
        return self.callers[route]
