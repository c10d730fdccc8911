"""What node 1 sends is malformed. Node 0 refuses it, and goes on."""

import msgpack
import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decentralized import HandshakeError
from decentralized.protocol.broadcast import LARGEST_VALUE
from decentralized.protocol.history import Base, History
from decentralized.protocol.message import Message
from decentralized.protocol.streams import VERSION
from decentralized.protocol.transfer import BLOB, PIECE, REPLICA
from tests.protocol.wires import Wires

THING = {"kind": BLOB, "name": "name"}
BASE = [0, b"abc", 0]
NEWS = {"news": msgpack.packb([[[b"\x07", 1, b"\x01"]], []])}
SOUND = {
    "hello": Message("hello", {"next": 1, "running": True, "knows": True}),
    "round": Message("round", {"round": 1}),
    "broadcast": Message("broadcast", {"topic": "topic"}, NEWS),
    "group": Message("group", {"topic": "topic"}, NEWS),
    "pause": Message("pause", {"paused": True}),
    "want": Message("want", {**THING, "start": 0, "stop": 4}),
    "piece": Message("piece", {**THING, "start": 0, "size": 4, "round": 0}, {"values": bytes(4)}),
    "lack": Message("lack", THING),
    "bye": Message("bye", {"reason": ""}),
    "size": Message("size", {"round": 1, "size": 1.0, "asks": True}),
    "status": Message("status", {}, {"news": msgpack.packb([[1, 1, [], False, 0, [], b""]])}),
    "follow": Message("follow", {}, {"news": msgpack.packb([BASE, 7, [0], [[0, 7, 1]]])}),
    "offer": Message("offer", {"rank": [0, b"", 0, b"", b""], "base": BASE}),
    "updates": Message(
        "updates",
        {"base": b"abc\0", "heads": [[1, 7, 1, 1, 2, 1.0, 1, 1]]},
        {"indices": b"i", "values": b"v"},
    ),
}
BAD_NEWS = {
    "no msgpack": b"\xc1",
    "no pair": msgpack.packb([[]]),
    "unknown node": msgpack.packb([[[b"", 2, b"\x01"]], []]),
    "negative node": msgpack.packb([[[b"", -1, b"\x01"]], []]),
    "huge value": msgpack.packb([[[bytes(LARGEST_VALUE + 1), 1, b"\x01"]], []]),
    "unknown link": msgpack.packb([[], [[0, 7]]]),
}


def changed(kind, parts=None, /, **fields):
    return Message(kind, {**SOUND[kind].fields, **fields}, SOUND[kind].parts if parts is None else parts)


MALFORMED = {
    **{
        f"{kind}: {field} is {value}": changed(kind, **{field: value})
        for kind, message in SOUND.items()
        for field in message.fields
        for value in (None, -1)
    },
    **{
        f"{kind}: no parts": changed(kind, {})
        for kind in ("broadcast", "group", "piece", "status", "follow", "updates")
    },
    **{
        f"{kind}: {name}": changed(kind, {"news": news})
        for kind in ("broadcast", "group")
        for name, news in BAD_NEWS.items()
    },
    "hello: no msgpack": changed("hello", {"identity": b"\xc1"}),
    "hello: no table": changed("hello", {"identity": b"\x01"}),
    "hello: of another model": changed("hello", {"identity": msgpack.packb({"model": "other"})}),
    "round: replayed": changed("round", round=0),
    "round: oversized": changed("round", {"values": bytes(2**24)}),
    "want: unknown kind": changed("want", kind="keys"),
    "want: too much": changed("want", stop=PIECE + 1),
    "piece: short": changed("piece", {"values": bytes(3)}),
    "piece: a replica of no round": Message("piece", {"kind": REPLICA}),
    "updates: too large": changed(
        "updates", {"indices": bytes(200), "values": b""}, heads=[[1, 7, 1, 1, 2, 1.0, 200, 0]]
    ),
    "updates: unknown origin": changed("updates", heads=[[2, 7, 1, 1, 2, 1.0, 1, 1]]),
    "unknown kind": Message("gossip"),
}

plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=8,
)


def listening():
    """Node 0 is in a group and has a download open, so that it reads messages of every kind."""
    wires = Wires(nx.path_graph(2)).meet()
    wires.run({node: wires[node].group.enter() for node in (0, 1)})
    wires[0].transfer.fetch(1, BLOB, "name", 4)
    wires[0].common.relay.largest = 100
    wires[0].common.start(History(Base(*BASE), 4), late=False)
    wires.settle()
    return wires


def tell(message):
    wires = listening()
    wires[1].links.send([0], message)
    wires.settle()
    return wires


def gathers(wires):
    heard = wires.run({node: wires[node].broadcast.all_gather("afterwards", node) for node in (0, 1)})
    return wires[0].broadcast.by_node(heard[0]) == {0: 0, 1: 1}


@pytest.mark.parametrize("kind", SOUND)
def test_the_messages_that_the_others_are_made_from_are_sound(kind):
    assert not tell(SOUND[kind]).events[0]


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_message_is_refused(name):
    wires = tell(MALFORMED[name])
    assert [(event.kind, event.neighbour) for event in wires.events[0]] == [("refused", 1)]
    assert gathers(wires)


@pytest.mark.parametrize("kind", sorted(SOUND.keys() - {"bye"}))
@given(st.data())
def test_no_field_or_part_can_crash_a_node(kind, data):
    fields = data.draw(
        st.dictionaries(st.sampled_from(sorted(SOUND[kind].fields) or ["none"]), plain, max_size=2)
    )
    part = (plain | st.tuples(st.lists(plain), st.lists(plain))).map(msgpack.packb) | st.binary(max_size=9)
    parts = data.draw(st.dictionaries(st.sampled_from(["news", "identity", "values"]), part))
    assert gathers(tell(Message(kind, {**SOUND[kind].fields, **fields}, {**SOUND[kind].parts, **parts})))


@settings(max_examples=100)
@given(st.lists(st.binary(max_size=30) | plain.map(lambda rest: msgpack.packb([VERSION, rest])), min_size=1))
def test_frames_that_are_no_packet_are_refused(frames):
    wires = listening()
    wires[0].receive(wires.now, 1, frames)
    assert gathers(wires) and len(wires.refusals(0)) == 1


def test_a_flood_of_refusals_is_reported_ever_more_rarely():
    wires = listening()
    for _ in range(1000):
        wires[0].receive(wires.now, 1, [b"\xc1"])
    assert gathers(wires) and len(wires.refusals(0)) == 10 and "512 refused" in wires.refusals(0)[-1]


@pytest.mark.parametrize("version", [VERSION - 1, VERSION + 1])
def test_a_newcomer_that_meets_another_wire_version_answers_and_stops(version):
    machine = Wires(nx.path_graph(2))[0]
    machine.outbox.clear()
    with pytest.raises(
        HandshakeError, match=f"0 and node 1 differ in wire version: {VERSION} here, {version}"
    ):
        machine.receive(0.0, 1, [msgpack.packb([version, "in any form"])])
    assert [msgpack.unpackb(send.frames[0])[0] for send in machine.outbox] == [VERSION]


def test_a_running_node_refuses_another_wire_version_and_goes_on():
    wires = listening()
    wires[0].receive(wires.now, 1, [msgpack.packb([1])])
    assert gathers(wires) and wires.refusals(0) == [f"wire version: {VERSION} here, 1 there"]
