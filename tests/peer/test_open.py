"""Members that come and go, networks that split, and what a late node is told. All are simulated."""

import random

import networkx as nx
import pytest
import torch
from safetensors import safe_open

import decentralized
from decentralized.protocol.broadcast import Flood
from decentralized.protocol.relay import Relay
from tests.network import Network, Quadratics, Vector

LINKS = {"timeout": 2, "start_timeout": 5}


def open_network(nodes, listeners, seed=0, faults=None, **tables):
    simulation = {"listeners": list(listeners), "step_ms": 250, **(faults or {})}
    return Network(nodes, None, seed, simulation, **{"network": LINKS, **tables})


def graph_of(peer):
    return peer._connection.config.schedule.graph.subgraph(peer.members).copy()


@pytest.mark.parametrize("seed", range(3))
def test_members_are_replaced_and_all_that_stay_end_with_one_good_model(seed):
    rng, first, rounds = random.Random(seed), 12, 70
    leavers = [0, *rng.sample(range(2, first), 5)]
    crashes = [{"node": node, "at": 3.0 + 4 * (at // 2)} for at, node in enumerate(leavers)]
    crashes += [{"node": first + at, "at": 0, "restart": 3.0 + 4 * (at // 2)} for at in range(6)]
    crashes += [{"node": 1, "at": 16.0, "restart": 18.0}]
    listeners = [0, 1, *rng.sample(range(2, first + 6), 8)]
    problem = Quadratics(first + 6, skew=0.1, seed=seed)
    network = open_network(first + 6, listeners, seed, {"crashes": crashes}).train(problem, rounds, lr=0.1)
    stayers = sorted(set(range(first + 6)) - set(leavers))
    assert sorted(network.finished) == stayers and len(network.weights(stayers).unique(dim=0)) == 1
    assert network.error(problem.optimum(stayers), stayers) < 0.05
    assert not any(notes.about("refused") or notes.about("stalled") for notes in network.notes.values())
    assert network.notes[first + 5].rounds[-1]["neighbours"] == len(stayers) - 1


def test_listeners_form_a_graph_of_bounded_degree_which_heals():
    graphs = {}

    def look(peer):
        if peer.id == 5 and peer.round in (30, 100):
            graphs[peer.round] = graph_of(peer)

    crashes = [{"node": node, "at": 21.0} for node in (0, 1, 2, 3)]
    open_network(20, range(14), faults={"crashes": crashes}).train(Quadratics(20, 4), 100, after_round=look)
    for round, first in ((30, 0), (100, 4)):
        graph, listeners = graphs[round], range(first, 14)
        assert set(graph) == set(range(first, 20)) and nx.node_connectivity(graph) >= 2
        assert max(degree for _, degree in graph.subgraph(listeners).degree) <= 5
        assert [graph.degree(node) for node in range(14, 20)] == [2] * 6


def test_an_open_network_that_splits_for_longer_than_its_links_last_finds_together_again():
    split = {"partitions": [{"nodes": [0, 2, 4], "at": 3.0, "heal": 20.0}]}
    network = open_network(6, range(4), faults=split).train(Quadratics(6), 70)
    assert len(network.weights().unique(dim=0)) == 1 and network.notes[0].rounds[-1]["neighbours"] == 5


def test_nodes_that_average_with_neighbours_can_come_late_too():
    late, problem = {"crashes": [{"node": 4, "at": 0, "restart": 5.0}]}, Quadratics(5, skew=0.0)
    network = open_network(5, [0, 1], faults=late, sharing="full").train(problem, 50, lr=0.1)
    assert network.notes[4].rounds[0]["round"] > 5 and network.error(problem.optimum()) < 0.01


@pytest.mark.parametrize("tables", [{"sharing": "delta"}, {"participation": {"fraction": 0.5}}])
def test_what_needs_fixed_nodes_is_refused(tables):
    with pytest.raises(decentralized.InputError, match="needs a fixed set of nodes"):
        open_network(2, [0], **tables).train(Quadratics(2), 2)


@pytest.mark.parametrize("change", ["values", "origin", "round", "signature"])
def test_a_relay_cannot_forge_or_alter_an_update_and_is_routed_around(change, monkeypatch):
    honest = Relay._serve

    def serve(relay, neighbour, follower, lives):
        """Node 0 tampers with each update of another that it passes on."""
        logs = [chain.log for life, chain in relay.history.chains.items() if life[0] and not relay.life[0]]
        originals = [list(log) for log in logs]
        for log in logs:
            for at, entry in enumerate(list(log)):
                changes = {
                    "values": {"values": entry.values[:-1] + b"\1"},
                    "origin": {"origin": 2 + (entry.origin == 2)},
                    "round": {"round": entry.round + 1},
                    "signature": {"signature": relay.signed(entry).signature},
                }
                log[at] = entry._replace(**changes[change])
        honest(relay, neighbour, follower, lives)
        for log, entries in zip(logs, originals, strict=True):
            log.clear()
            log.extend(entries)

    monkeypatch.setattr(Relay, "_serve", serve)
    problem = Quadratics(6, skew=0.1)
    network = open_network(6, [0, 1], faults={"step_ms": 500}).train(problem, 40, lr=0.1)
    refusals = [event for n in range(1, 6) for event in network.notes[n].events if event.kind == "refused"]
    assert refusals and all(each.neighbour == 0 and "has not signed" in each.detail for each in refusals)
    assert len(network.weights(range(1, 6)).unique(dim=0)) == 1 and network.error(problem.optimum()) < 0.1


@pytest.mark.parametrize("listeners", [None, [0, 1]], ids=["a fixed graph", "an open network"])
def test_a_late_node_gathers_what_the_first_ones_did(listeners):
    def script():
        connection = decentralized.connect(network=LINKS)
        heard = connection.all_gather("classes", f"class {decentralized.rank()}")
        with decentralized.join(Vector(torch.zeros(2)), connection=connection, rounds=20) as peer:
            while not peer.done:
                peer.sync()
        return heard

    late = {"step_ms": 1000, "listeners": listeners, "crashes": [{"node": 2, "at": 0, "restart": 9.0}]}
    first = {0: "class 0", 1: "class 1", 3: "class 3"}
    assert decentralized.simulate(script, 4, simulation=late) == [first] * 4


def test_the_lowest_id_may_be_the_late_one():
    def script():
        connection = decentralized.connect(network=LINKS)
        heard = connection.all_gather("id", decentralized.rank())
        with decentralized.join(Vector(torch.zeros(2)), connection=connection, rounds=20) as peer:
            while not peer.done:
                peer.sync()
        return list(heard)

    late = {"step_ms": 1000, "crashes": [{"node": 0, "at": 0, "restart": 9.0}]}
    assert decentralized.simulate(script, 4, "ring", simulation=late) == [[1, 2, 3]] * 4


@pytest.mark.parametrize("method", ["broadcast", "delta", "full"])
def test_a_network_that_splits_for_good_is_degraded_until_it_trains_again(method, launched):
    settings = {"graph.nodes": 5, "graph.spec": "line", "rounds": 30, "sharing.method": method}
    settings |= {f"network.{key}": value for key, value in LINKS.items()} | {"simulation.step_ms": 100}
    bridge = {"simulation.partitions": [{"nodes": [2], "at": 2.0}]}
    parts = [[0, 1], [2], [3, 4]]
    assert launched(settings | bridge, status="degraded", simulated=True)["parts"] == parts
    assert launched(settings, status="degraded", simulated=True, resume=True)["parts"] == parts
    assert "parts" not in launched(settings | {"rounds": 40}, simulated=True, resume=True)


def test_a_resume_keeps_the_scaling_that_a_late_node_had_no_part_in(launched, tmp_path):
    for node in range(3):
        rows = (f"{(node + 1) * row},{row % 2}\n" for row in range(40))
        (tmp_path / f"site{node}.csv").write_text("x,label\n" + "".join(rows))
    settings = {"data.path": str(tmp_path / "site{node}.csv"), "rounds": 30, "simulation.step_ms": 100}
    settings |= {f"network.{key}": value for key, value in LINKS.items()}

    def scalings():
        files = sorted(tmp_path.glob("run/nodes/*/model.safetensors"))
        return [safe_open(path, "np").metadata() for path in files]

    launched(settings | {"simulation.crashes": [{"node": 2, "at": 0, "restart": 8.0}]}, simulated=True)
    first, *others = scalings()
    launched(settings | {"rounds": 35}, simulated=True, resume=True)
    assert others == [first] * 2 and scalings() == [first] * 3 and "scale" in str(first)


def gatherer(fits=None):
    def script():
        connection = decentralized.connect(network=LINKS)
        heard = connection.all_gather("id", decentralized.rank(), fits)
        if fits and decentralized.rank() not in heard:
            return heard
        with decentralized.join(Vector(torch.zeros(2)), connection=connection, rounds=30) as peer:
            while not peer.done:
                peer.sync()
        return heard

    return script


def test_nodes_that_have_gathered_apart_never_train_together():
    late = {"step_ms": 1000, "crashes": [{"node": 1, "at": 0, "restart": 9.0}]}
    with pytest.raises(decentralized.HandshakeError, match="answers of all_gather"):
        decentralized.simulate(gatherer(), 3, "line", simulation=late)


def test_a_misfit_is_told_at_once_and_the_network_waits_for_one_that_fits():
    late = {"listeners": [0], "crashes": [{"node": 2, "at": 0, "restart": 20.0}]}
    answers = decentralized.simulate(gatherer(lambda first, other: other != 1), 3, simulation=late)
    assert answers == [{0: 0, 2: 2}, {0: 0}, {0: 0, 2: 2}]


def test_a_relay_cannot_alter_what_another_node_averages(monkeypatch):
    honest = Flood.relay

    def relay(flood):
        if (topic := flood._topics.get("meeting 1")) and flood._links.node == 0 and len(topic.values) > 1:
            own = flood._schedule.bit(0)
            topic.values = {v if mask == own else v[:-1] + b"\1": mask for v, mask in topic.values.items()}
        honest(flood)

    def script():
        with decentralized.join(Vector(torch.zeros(2)), network=LINKS | {"patience": 20}) as peer:
            peer.average(score=decentralized.rank())
        return [event.detail for event in peer.events if event.kind == "refused"]

    monkeypatch.setattr(Flood, "relay", relay)
    refusals = decentralized.simulate(script, 3, simulation={"listeners": [0]})
    assert "node 2 has not signed" in refusals[1][0] and "node 1 has not signed" in refusals[2][0]


def test_a_late_node_stops_early_with_the_others():
    late = {"crashes": [{"node": 2, "at": 0, "restart": 17.0}]}
    stop = {"validation": {"every": 1, "stop": 3}, "validate": lambda: {"loss": 1.0}}
    network = open_network(3, [0], faults=late, **stop).train(Quadratics(3), 200)
    first, _, last = (network.peers[node].round for node in range(3))
    assert 0 < network.notes[2].rounds[0]["round"] < first < 200 and last <= first + 1
