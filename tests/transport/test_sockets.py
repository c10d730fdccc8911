"""The ZeroMQ transport and its keys, on loopback."""

import socket
import struct
import sys
import threading
import time
from contextlib import ExitStack, suppress

import networkx as nx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decentralized.errors import HandshakeError, InputError
from decentralized.protocol.actions import Contact
from decentralized.protocol.machine import StateMachine
from decentralized.protocol.settings import NetworkSettings
from decentralized.protocol.streams import CHUNK, VERSION
from decentralized.topology import Static
from decentralized.transport.emulation import EmulatedTransport
from decentralized.transport.framing import joined, sliced
from decentralized.transport.hosts import LOOPBACK, Address, reserve
from decentralized.transport.keys import KeyGate, Keyring, write_key_pairs, write_shared_secret
from decentralized.transport.sockets import ZmqTransport
from decentralized.transport.transport import SocketDriver

SECRET = b"s" * 32
TEXT = b"a model that nobody else may read"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def address(stack):
    found, holder = reserve(Address(LOOPBACK, 0))
    stack.enter_context(holder)
    return found


def keyring(node, secret=SECRET):
    return secret and Keyring.derive(secret, node, [0, 1, 2])


def listener(stack, address, keys, neighbours=(1, 2), timeout=60):
    """Node 0."""
    made = ZmqTransport(address, keys and keys.secret, KeyGate(0, neighbours, keys), timeout)
    stack.callback(made.close)
    return made


def dialler(stack, address, keys, node=1, timeout=60):
    made = ZmqTransport(None, keys and keys.secret, KeyGate(node, [0], keys), timeout)
    stack.callback(made.close)
    made.dial({0: Contact(*address[:2], keys and keys.public[0])})
    return made


def pair(stack, address, secret=SECRET):
    return listener(stack, address, keyring(0, secret)), dialler(stack, address, keyring(1, secret))


def delivers(sender, to, receiver, frames=(TEXT,), seconds=30):
    """The size that the sender reports, once the receiver has the frames; None if it never does."""
    end, sent = time.monotonic() + seconds, 0
    while time.monotonic() < end:
        sender.receive(0.005)
        sent = sent or sender.send(to, frames)
        if (arrival := receiver.receive(0.005)) and arrival.frames:
            assert list(map(bytes, arrival.frames)) == list(frames)
            return sent
    return None


def comes_to_say(text, transport, *others):
    end = time.monotonic() + 30
    while not any(text in trouble for trouble in transport.troubles().values()):
        assert time.monotonic() < end, transport.troubles()
        for each in (transport, *others):
            each.receive(0.005)
    return True


class Tap:
    """A proxy for any number of connections, which keeps what the listener sends, and may slow it down."""

    def __init__(self, stack, target, rate=None):
        self._server, self._target, self._rate = socket.create_server((LOOPBACK, 0)), target, rate
        self.address, self.seen, self.connections = Address(*self._server.getsockname()), bytearray(), 0
        stack.enter_context(self._server)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._server.accept()[0], socket.create_connection(self._target[:2])
                self.connections += 1
                for route in ((near, far, bytearray()), (far, near, self.seen)):
                    threading.Thread(target=self._carry, args=route, daemon=True).start()

    def _carry(self, source, target, record):
        with source, suppress(OSError):
            while data := source.recv(2**10 if self._rate else 2**16):
                record += data
                target.sendall(data)
                time.sleep(len(data) / self._rate if self._rate else 0)


@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1, max_size=2), st.integers(1, 50))
def test_slices_are_small_and_join_again(parts, size):
    frames = sliced(parts, size)
    assert max(map(len, frames)) <= size and list(map(bytes, joined(frames))) == parts


@pytest.mark.parametrize("secret", [SECRET, None])
def test_the_count_is_what_crosses_the_socket_and_only_plain_text_can_be_read(secret, stack, address):
    sender, tap = listener(stack, address, keyring(0, secret)), Tap(stack, address)
    receiver = dialler(stack, tap.address, keyring(1, secret))
    assert delivers(sender, 1, receiver)
    before = len(tap.seen)
    assert delivers(sender, 1, receiver, [TEXT, bytes(100_000)]) == len(tap.seen) - before
    assert (TEXT in tap.seen) == (not secret)


def test_a_node_that_only_dials_opens_no_port_and_is_heard_and_answered(stack, address):
    def ports():
        return {c.laddr.port for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    before = ports()
    first, second = pair(stack, address)
    assert delivers(first, 1, second) and delivers(second, 0, first)
    assert ports() - before == {address.port}


def test_a_packet_that_takes_several_timeouts_crosses_a_slow_link_once(stack, address):
    sender, tap = listener(stack, address, keyring(0), timeout=4), Tap(stack, address, rate=40_000)
    receiver = dialler(stack, tap.address, keyring(1), timeout=4)
    assert delivers(sender, 1, receiver, [TEXT, bytes(CHUNK)], seconds=100)
    assert tap.connections == 1 and len(tap.seen) < 1.05 * CHUNK


@pytest.mark.parametrize(
    ("keys", "node", "cause"),
    [
        (None, 1, "runs with --insecure"),
        (keyring(1, b"t" * 32), 1, "has another key"),
        (keyring(3), 3, "node 3 is no neighbour of node 0"),
        (Keyring(keyring(2).secret, keyring(2).public), 1, "another public key for node 1"),
    ],
)
def test_a_node_that_is_shut_out_is_told_why(keys, node, cause, stack, address):
    ours, other = listener(stack, address, keyring(0)), dialler(stack, address, keys, node)
    assert comes_to_say(cause, other, ours) and str(address) in other.troubles()[0]
    assert not delivers(ours, node, other, seconds=0.3) and not delivers(other, 0, ours, seconds=0.3)
    assert delivers(dialler(stack, address, keyring(2), 2), 0, ours)


def test_a_connection_that_fails_names_its_cause(stack, address):
    assert comes_to_say("refuses connections: nothing listens", dialler(stack, address, keyring(1)))
    mute = Address(*stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname())
    assert comes_to_say("connects, but says nothing", dialler(stack, mute, keyring(1)))


def test_garbage_on_the_port_does_no_harm(stack, address):
    first, second = pair(stack, address)
    with socket.create_connection(address[:2]) as stranger, suppress(OSError):
        stranger.sendall(bytes(range(256)) * 100)
    assert delivers(first, 1, second) and delivers(second, 0, first)


def speak_zmtp(address, ours, greeting):
    """A plain-text DEALER by hand, which can send what ZeroMQ's own never would."""
    raw = socket.create_connection(address[:2], timeout=30)
    ready = b"\x05READY\x0bSocket-Type" + struct.pack(">I", 6) + b"DEALER"
    raw.sendall(
        b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0") + bytes([4, len(ready)]) + ready
    )
    raw.sendall(b"\x00\x01\x01" * greeting)
    for _ in range(50):
        ours.receive(0.01)
    return raw


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel's count is Linux's")
@pytest.mark.parametrize("greeting", [True, False], ids=["a neighbour", "a stranger"])
@pytest.mark.parametrize("flags", [3, 2], ids=["one endless packet", "packets that nobody reads"])
def test_a_flood_ends_its_connection_and_nothing_else(flags, greeting, stack, address):
    ours = listener(stack, address, None, timeout=0.5)
    ping = b"\x04\x07\x04PING\x00\x01"  # it sets one of libzmq's timers
    frame, sent = bytes([flags]) + struct.pack(">Q", 2**16) + bytes(2**16), 0
    with speak_zmtp(address, ours, greeting) as raw, pytest.raises(ConnectionError):
        while sent < 2**29:
            raw.sendall(frame + ping * (flags == 2))
            sent += len(frame)
            ours.guard()
    assert sent < (2**26 if greeting else 2**24)
    while ours.receive(0.2):
        pass
    assert delivers(dialler(stack, address, None, 2, timeout=0.5), 0, ours)


def test_the_handshake_names_another_version(stack, address):
    first, second = pair(stack, address)
    driver = SocketDriver(first, time.monotonic, ended=lambda node: False)
    machine = StateMachine(0, Static(nx.path_graph(2)), NetworkSettings(), time.monotonic(), driver.stream)
    with pytest.raises(HandshakeError, match=f"wire version: {VERSION} here, 1 there"):
        for _ in range(1000):
            second.receive(0.01)
            second.send(0, [b"\x91\x01"])
            driver.drive(machine)


def test_an_emulated_link_is_no_faster_than_its_bandwidth_and_latency(stack, address):
    settings = NetworkSettings(bandwidth_mbit=8, latency_ms=200)
    ends = zip(pair(stack, address), (settings, NetworkSettings()), strict=True)
    first, second = (EmulatedTransport(inner, own, 0) for inner, own in ends)
    assert delivers(first, 1, second)
    start = time.monotonic()
    assert delivers(first, 1, second, [bytes(300_000)])
    assert time.monotonic() - start >= 0.499


def test_key_files_are_private_bound_to_ids_and_never_overwritten(tmp_path):
    write_key_pairs(tmp_path, [0, 1])
    write_shared_secret(tmp_path / "run.key")
    assert {(tmp_path / name).stat().st_mode & 0o77 for name in ("0.key", "run.key")} == {0}
    for path in (tmp_path, tmp_path / "run.key"):
        first, second = Keyring.read(path, 0, [1]), Keyring.read(path, 1, [0])
        assert first.public == second.public and first.secret != second.secret
        assert repr(first.secret) not in repr(first)
    with pytest.raises(InputError, match="never overwritten"):
        write_key_pairs(tmp_path, [1, 2])
    with pytest.raises(InputError, match=r"2\.pub"):
        Keyring.read(tmp_path, 0, [2])
    with pytest.raises(InputError, match="not a shared key"):
        Keyring.read(tmp_path / "0.pub", 0, [1])
