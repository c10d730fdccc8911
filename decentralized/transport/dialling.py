"""One outgoing connection, and the reason why it fails."""

import errno
import os
import secrets
import socket
import struct
import time
from typing import Any

import msgpack
import zmq

from decentralized.errors import WireError
from decentralized.protocol.actions import Contact
from decentralized.protocol.message import unpack
from decentralized.transport.framing import LARGEST_FRAME
from decentralized.transport.hosts import Address
from decentralized.transport.keys import public_key
from decentralized.transport.meter import Meter

_EVENT = struct.Struct("=Hi")
_FAILED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_FAILED |= zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_OUTCOMES = zmq.EVENT_CONNECTED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_HANDSHAKE_SUCCEEDED | _FAILED


def new_socket(context: zmq.Context, kind: int, host: str, timeout: float) -> zmq.Socket:
    made = context.socket(kind)
    made.linger, made.ipv6, made.maxmsgsize = 0, ":" in host, LARGEST_FRAME
    made.rcvhwm, made.sndhwm = 0, 2**16  # a Meter bounds what comes in
    made.heartbeat_ivl = max(1, int(150 * timeout))  # milliseconds, so 0.15 and 0.5 timeouts
    made.heartbeat_timeout = int(500 * timeout)
    return made


def monitor_of(watched: zmq.Socket, events: int) -> zmq.Socket:
    monitor, address = watched.context.socket(zmq.PAIR), f"inproc://events-{secrets.token_hex(8)}"
    monitor.linger, monitor.rcvhwm = 0, 2**20  # if it filled up, ZeroMQ's thread would block
    watched.monitor(address, events | zmq.EVENT_DISCONNECTED)
    monitor.connect(address)
    return monitor


def events_of(monitor: zmq.Socket) -> list[tuple[int, int]]:
    """Those that are waiting, each with its value."""
    events = []
    while monitor.poll(0):
        events.append(_EVENT.unpack(monitor.recv_multipart()[0]))
    return events


def read_answer(frame: Any) -> tuple[str, Any]:
    """The refusal, which is empty if there is none, and the payload."""
    match unpack(frame):
        case [str() as refusal, payload] if len(refusal) < 300 and refusal.isprintable():
            return refusal, payload
    raise WireError("an answer of the wrong shape")


class Call:
    """A DEALER that connects once, and sends its greeting. Raises OSError if the host is unknown.

    `cause` says why it is not through yet, or why it is `over`.
    """

    def __init__(
        self, context: zmq.Context, contact: Contact, secret: bytes | None, greeting: Any, timeout: float
    ) -> None:
        self._named = Address(contact.host, contact.port)
        self._address = self._named.resolved()
        self.meter: Meter | None = None  # once TCP is through
        self.over = self.was_refused = self._is_secured = False
        self.began = time.monotonic()
        self.cause = f"no answer from {self._named}: a firewall drops the connection, or the machine is off"
        self.socket = new_socket(context, zmq.DEALER, self._address.host, timeout)
        self.socket.reconnect_ivl = 2**30  # never, yet it keeps what has arrived
        if secret:
            self.socket.curve_secretkey, self.socket.curve_publickey = secret, public_key(secret)
            self.socket.curve_serverkey = contact.key
        self.monitor = monitor_of(self.socket, _OUTCOMES)
        self.socket.connect(f"tcp://{self._address}")
        self.socket.send(msgpack.packb(greeting))

    def follow(self) -> None:
        for event, value in events_of(self.monitor):
            if self.over:
                break
            self.over = event not in (zmq.EVENT_CONNECTED, zmq.EVENT_HANDSHAKE_SUCCEEDED)
            if event == zmq.EVENT_CONNECTED:
                self.meter, self.cause = (
                    Meter(value),
                    f"something at {self._named} connects, but says nothing",
                )
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._is_secured, self.cause = True, f"{self._named} does not answer. Is it an older version?"
            elif event == zmq.EVENT_CONNECT_RETRIED:
                self.was_refused, self.cause = True, f"cannot connect to {self._named}"
            elif self._is_secured:
                self.cause = f"the connection to {self._named} closed or fell silent"
            elif value == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
                self.cause = f"only one of this node and {self._named} runs with --insecure"
            else:
                self.cause = f"what listens at {self._named} has another key: it belongs to another run"

    def diagnose(self) -> None:
        """ZeroMQ does not say why a connection failed. One that has failed at once does so again."""
        with socket.socket(socket.AF_INET6 if ":" in self._address.host else socket.AF_INET) as probe:
            probe.settimeout(min(0.5, 0.01 + 2 * (time.monotonic() - self.began)))
            code = probe.connect_ex(self._address[:2])
        if code == errno.ECONNREFUSED:
            self.cause = (
                f"{self._named} refuses connections: nothing listens there, or a firewall rejects them"
            )
        elif code in (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EAGAIN):
            self.cause = f"no route to {self._named}: check the address, and the firewalls on the way"
        elif code:
            self.cause += f": {os.strerror(code)}"

    def close(self) -> None:
        self.socket.monitor(None, 0)
        self.socket.close()
        self.monitor.close()


def visit(contact: Contact, secret: bytes, greeting: Any, timeout: float) -> tuple[str, Any]:
    """Ask a listener one question. Raises ConnectionError, with the cause, if no answer comes."""
    with zmq.Context() as context:
        try:
            call = Call(context, contact, secret, greeting, 4 * timeout)
        except OSError as error:
            raise ConnectionError(f"cannot look up {contact.host}: {error.strerror}") from None
        try:
            while not call.socket.poll(20):
                if call.over or time.monotonic() > call.began + timeout * (4 if call.meter else 1):
                    if call.was_refused:
                        call.diagnose()
                    raise ConnectionError(call.cause)
                call.follow()
                if call.meter:
                    call.meter.limit(4 * LARGEST_FRAME)
            return read_answer(call.socket.recv())
        finally:
            call.close()
