"""Mixing rules under `broadcast`, in simulations of a user's loop."""

from functools import partial
from pathlib import Path

import msgpack
import pytest
import torch
from torch import nn

from decentralized import Aggregator, InputError, NodeError, join, rank, simulate
from decentralized.peer.connection import Connection
from decentralized.runner.callbacks import Collusion, Reversal
from tests.network import Network, Quadratics
from tests.peer.test_common import accuracy, all_alike, bits, fresh, train

KRUM = f"{Path(__file__).parents[2]}/run/own_aggregator.py:MultiKrum"
RULES = pytest.mark.parametrize("rule", ["screened", "clipped", "median", KRUM])
SPARSE = {"method": "broadcast", "alpha": 0.3}


def one_model(network, nodes=None):
    return len(network.weights(nodes).unique(dim=0)) == 1


def test_a_rule_that_trusts_all_is_the_plain_mean():
    plain, ruled = (
        Network(4, sharing=SPARSE, mixing=mixing).train(Quadratics(4), 6).weights()
        for mixing in ("metropolis", Aggregator)
    )
    assert torch.allclose(plain, ruled, atol=1e-5) and plain.norm() > 1


@RULES
def test_other_timing_and_a_resume_give_the_same_bits(rule):
    problem, states, tables = Quadratics(4), {}, {"sharing": SPARSE, "mixing": rule}
    tables["arguments"] = lambda node: {"callbacks": [Collusion(0.5, [3])] * (node == 3)}

    def save(peer):
        if peer.round == 5:
            states[peer.rank] = peer.state_dict()

    whole = Network(4, "line", **tables).train(problem, 9, after_round=save)
    resumed = Network(4, "line", simulation={"jitter_ms": 30}, **tables).train(problem, 9, states=states)
    assert one_model(whole) and torch.equal(whole.weights(), resumed.weights())
    assert resumed.notes[0].rounds[0]["round"] == 6


@pytest.mark.parametrize(
    "faults",
    [
        {"crashes": [{"node": 4, "at": 0, "restart": 5.0}]},
        {"crashes": [{"node": 4, "at": 0, "restart": 5.0}], "listeners": [0, 1]},
        {"crashes": [{"node": 4, "at": 2.0, "restart": 6.0}]},
        {"partitions": [{"nodes": [4], "at": 2.0, "heal": 6.0}]},
    ],
)
def test_a_node_that_was_away_gets_what_the_rule_knows(faults):
    seen, problem = {}, Quadratics(5, skew=0.1)

    def look(peer):
        state = peer.state_dict()["sharing"]
        seen[peer.rank, peer.round] = [state[name].tolist() for name in ("z", "sums", "notes")]

    graph, links = None if "listeners" in faults else "complete", {"timeout": 1, "start_timeout": 2}
    network = Network(5, graph, simulation=faults | {"step_ms": 100}, network=links, mixing="screened")
    network.train(problem, 50, lr=0.1, after_round=look)
    assert seen[4, 45] == seen[0, 45] and network.notes[0].rounds[-1]["weights"][4] > 0.1
    assert one_model(network) and network.error(problem.optimum()) < 0.05


def test_a_minority_that_goes_on_alone_moves_nothing():
    short, long = (
        Network(5, mixing="screened").train(Quadratics(5), lambda node, more=more: 5 + more * (node > 2))
        for more in (0, 10)
    )
    assert torch.equal(short.weights(), long.weights()) and long.notes[4].about("held back")


def test_a_few_who_stop_cannot_hold_the_others_back():
    network = Network(5, mixing="screened").train(Quadratics(5, skew=5), lambda node: 40 if node else 15)
    assert network.peers[1].state_dict()["damping"]["gone"] == 0


def test_a_member_too_many_is_told_and_harms_nobody():
    network = Network(3, None, simulation={"listeners": [0]}, mixing={"rule": "screened", "members": 2})
    network.train(Quadratics(3), 20)
    assert one_model(network) and sum(bool(notes.about("held back")) for notes in network.notes.values()) == 1


def test_what_a_node_tells_beside_its_change_is_not_believed(monkeypatch):
    send = Connection.send_update

    def lying(connection, round, peers, size, indices, values):
        if rank() == 4 and values:
            _, _, signs, scales, moments, buffers = msgpack.unpackb(values)
            huge = b"\x00\x50" * (len(scales) // 2), moments[:4] + b"\xff" * len(moments[4:])
            values = msgpack.packb([1.0, 255, signs, *huge, buffers[:1] + b"\xd0" * len(buffers[1:])])
        send(connection, round, peers, size, indices, values)

    def script():
        model, _ = fresh(nn.BatchNorm1d(48))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        with join(model, optimizer, mixing="screened") as peer:
            train(model, optimizer, 70)
            skew = peer.state_dict()["sharing"]["skew"]
        assert skew < 0.15 and accuracy(model) > 0.8 and not peer.events
        return bits(model)

    monkeypatch.setattr(Connection, "send_update", lying)
    results = simulate(script, 5, "complete")
    assert all_alike(results) and min(results[0]["1.running_var"]) > 0


@pytest.mark.parametrize(("attack", "factor"), [(Reversal, 1), (Collusion, 2)])
def test_lasting_attacks_on_skewed_data_hurt_the_mean_and_not_screened(attack, factor):
    """The honest hold eight of the ten classes."""

    def script(mixing):
        model, optimizer = fresh(lr=0.2)
        with join(
            model, optimizer, mixing=mixing, callbacks=[attack(factor, [4, 5])] * (rank() in (4, 5))
        ) as peer:
            train(model, optimizer, 200, skewed=True)
            return accuracy(model), peer.metrics["weights"]

    (plain, _), (screened, weights) = (simulate(partial(script, rule), 7)[0] for rule in (None, "screened"))
    assert screened > max(0.65, plain + 0.03) and weights[4] + weights[5] < weights[1] / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sharing": "delta"}, "needs sharing.method = 'broadcast'"),
        ({"network": {"mode": "async"}}, "same updates"),
        ({"network": {"overlap": True}}, "same updates"),
        ({"participation": {"count": 1}}, "same updates"),
        ({"sharing": "broadcast", "mixing": {"rule": "clipped", "weights": "samples"}}, "about neighbours"),
        ({"mixing": type("Stateful", (Aggregator,), {"state": ("pace",)})}, "late node"),
    ],
)
def test_what_a_rule_cannot_do_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        join(*fresh(), **{"mixing": "screened"} | arguments)


@pytest.mark.parametrize("method", ["trust", "combine"])
def test_a_rule_that_answers_wrongly_is_named(method):
    with pytest.raises(NodeError, match=f"Odd.{method} should give"):
        Network(2, mixing=type("Odd", (Aggregator,), {method: lambda *_: [2.0]})).train(Quadratics(2), 1)


def test_a_node_that_a_rule_keeps_out_is_named_once():
    class Unfair(Aggregator):
        def trust(self, heard):
            return [float(node != 2) for node in heard.nodes]

    network = Network(3, sharing=SPARSE, mixing=Unfair).train(Quadratics(3), 45)
    assert [network.notes[node].about("left out") for node in range(3)] == [[2], [2], [None]]


def test_two_nodes_cannot_screen_each_other():
    with pytest.raises(InputError, match="needs 3 nodes"):
        Network(2, mixing="screened").train(Quadratics(2), 1)
