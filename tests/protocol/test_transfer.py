import io
import random
from itertools import accumulate

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decentralized.protocol.transfer import BLOB, MODEL, PIECE
from tests.protocol.wires import Wires, faults

sizes = st.sampled_from([1, PIECE - 1, PIECE, PIECE + 1, 6 * PIECE + 5])


def serve(wires, things):
    """Each node has one thing, or None. Returns the list of requests."""
    requests = []

    def act(node, wanted):
        requests.append(wanted)
        if (thing := things[node]) is None:
            wires[node].transfer.lack(wanted)
        else:
            wires[node].transfer.give(wanted, thing[wanted.start : wanted.stop], len(thing))

    wires.act = act
    return requests


def next_piece(wires, limit=None):
    return wires.run({0: wires[0].transfer.next_piece(limit)})[0]


@given(faults, sizes, sizes)
def test_things_come_whole_from_two_sources_and_no_byte_is_asked_for_twice(faults, first, second):
    wires, draw = Wires(nx.star_graph(2), **faults).meet(), random.Random(0).randbytes
    things, got, open_ = {1: draw(first), 2: draw(second)}, {1: [], 2: []}, {1, 2}
    requests = serve(wires, things)
    for source, thing in things.items():
        wires[0].transfer.fetch(source, BLOB, str(source), len(thing))
    while open_:
        piece = next_piece(wires)
        got[piece.source].append(piece.data)
        open_ -= {piece.source} if piece.last else set()
    for source, pieces in got.items():
        assert b"".join(pieces) == things[source]
        starts = [wanted.start for wanted in requests if wanted.name == str(source)]
        assert starts == [0, *accumulate(map(len, pieces[:-1]))]


@given(faults, sizes)
def test_a_model_goes_from_file_to_file_and_the_peer_is_asked_once(faults, size):
    wires, thing, asked = Wires(nx.path_graph(2), **faults).meet(), random.Random(0).randbytes(size), []
    (lent := io.BytesIO()).write(thing)
    wires.act = lambda node, wanted: (asked.append(wanted), wires[node].transfer.lend(wanted, lent))
    wires[0].transfer.fetch(1, MODEL, "", 2 * size, file := io.BytesIO())
    assert next_piece(wires).last and file.getvalue() == thing and len(asked) == 1 and lent.closed


@pytest.mark.parametrize("how", ["lacks it", "has another size", "dies", "restarts", "is silent"])
@given(faults)
def test_a_download_fails_in_good_time_if_its_source(how, faults):
    wires = Wires(nx.path_graph(2), **faults).meet()
    if how in ("lacks it", "has another size"):
        serve(wires, {1: None if how == "lacks it" else bytes(9)})
    wires[0].transfer.fetch(1, BLOB, "name", 10)
    if how == "dies":
        wires.kill(1)
    if how == "restarts":
        wires.start(1)
    piece = next_piece(wires, limit=1000)
    assert (piece.source, piece.data, piece.last) == (1, None, True)
    assert (wires.now >= 1000) == (how == "is silent")
    assert bool(wires.refusals(0)) == (how == "has another size")


def test_a_node_serves_nothing_until_it_has_a_model():
    wires = Wires(nx.path_graph(2))
    requests = serve(wires, {1: b"model"})
    for node in (0, 1):
        wires[node].introduce({"model": "the same"})
    wires.settle()
    wires[0].transfer.fetch(1, MODEL, "", 5)
    wires.settle()
    assert not requests
    wires[1].membership.announce(8)
    piece = next_piece(wires)
    assert (bytes(piece.data), piece.round) == (b"model", 7)
