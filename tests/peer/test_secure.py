"""Secure aggregation in whole networks."""

import json

import msgpack
import pytest
import torch
from torch import nn

import decentralized
from decentralized import InputError, NodeError, rank, simulate
from decentralized.protocol.common import CommonRounds
from tests.network import Network, Quadratics, Vector

SECURE = {"secure": True}


def secure(nodes=5, **options):
    return Network(nodes, **{"privacy": SECURE, "network": {"timeout": 1}, **options})


def contributors(network, node=0):
    return [row["contributors"] for row in network.notes[node].rounds]


def assert_one_model(network, nodes=None):
    assert len(network.weights(nodes).unique(dim=0)) == 1


@pytest.fixture
def sent(monkeypatch):
    """Each update, as a relay sees it: its node, round and size, and its four parts."""
    updates, send = [], CommonRounds.send

    def record(self, round, peers, size, indices, values):
        updates.extend([(rank(), round, size, *msgpack.unpackb(values))] if peers else [])
        assert not indices
        send(self, round, peers, size, indices, values)

    monkeypatch.setattr(CommonRounds, "send", record)
    return updates


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_skewed_nodes_reach_the_optimum_at_any_scale(scale):
    problem = Quadratics(5)
    problem.b *= scale
    network = secure().train(problem, 80, lr=0.04)
    assert_one_model(network)
    assert network.error(problem.optimum()) < 0.02 * scale and set(contributors(network)) == {5}


def test_a_model_that_does_not_fit_the_budget_converges_within_it():
    problem = Quadratics(4, length=5000, skew=0.3)
    network = secure(4, sharing={"budget": 4500}).train(problem, 120, lr=0.04)
    assert network.error(problem.optimum()) < 0.05
    assert sum(peer.bytes_sent for peer in network.peers.values()) < 4 * 120 * 1.2 * 4500


def test_what_travels_is_the_same_size_at_all_and_other_bits_in_each_run(sent):
    first, second = (secure(3).train(Quadratics(3), 4).weights() for _ in range(2))
    assert torch.equal(first, second)
    masked = [update[-1] for update in sent]
    assert len(set(masked)) == len(masked) == 24 and len(set(map(len, masked))) == 1
    assert {update[2] for update in sent} == {1.0}
    ones = sum(int.from_bytes(each).bit_count() for each in masked) / sum(8 * len(each) for each in masked)
    assert ones == pytest.approx(0.5, abs=0.07)  # the fields' padding is zero


@pytest.mark.parametrize("at", [0.11, 0.125, 0.14])
def test_a_node_that_drops_out_costs_one_round_and_no_update_is_sent_twice(at, sent):
    problem, crash = Quadratics(5), {"crashes": [{"node": 2, "at": at}]}
    network = secure(simulation=crash, network={"timeout": 1, "latency_ms": 5}).train(problem, 100, lr=0.05)
    assert_one_model(network, others := [0, 1, 3, 4])
    assert network.error(problem.optimum(others), others) < 0.05
    assert contributors(network).count(0) == 1 and contributors(network)[-1] == 4
    assert len({update[:2] for update in sent}) == len(sent)


@pytest.mark.parametrize(
    "faults",
    [
        {"crashes": [{"node": 1, "at": 0.5, "restart": 0.6}]},
        {"crashes": [{"node": 0, "at": 0.5, "restart": 3}]},
        {"partitions": [{"nodes": [0, 1, 2], "at": 0.5, "heal": 1.7}]},
        {"partitions": [{"nodes": [0, 1, 2], "at": 0.5, "heal": 3}]},
        {"partitions": [{"nodes": [4], "at": 0.5, "heal": 1.6}], "jitter_ms": 5},
        {"listeners": [0, 1], "crashes": [{"node": 5, "at": 0, "restart": 2}]},
    ],
    ids=["restart", "return", "short split", "long split", "cut off", "invite"],
)
def test_all_come_together_again(faults):
    problem = Quadratics(6)
    network = secure(
        6, simulation=faults | {"step_ms": 35}, graph=None if "listeners" in faults else "ring"
    ).train(problem, 90, lr=0.05)
    assert_one_model(network)
    assert network.error(problem.optimum()) < 0.05 and contributors(network)[-1] == 6


def test_two_that_are_left_send_nothing_and_say_so(sent):
    network = secure(3).train(Quadratics(3), lambda node: 30 if node else 10)
    assert contributors(network, 1) == [3] * 10 + [0] * 20 and network.notes[1].about("unshared")
    assert max(round for _, round, *_, masked in sent if masked) == 11
    assert_one_model(network)


def test_a_node_that_does_not_train_is_no_contributor():
    problem = Quadratics(4)
    problem.a[3] = 0
    network = secure(4).train(problem, 10)
    assert contributors(network) == [0] + [3] * 9


def test_a_late_update_completes_no_sum_that_is_sent_again():
    """Node 3 is too late for round 5. The others take four large steps and small ones, but not that one."""

    def script():
        optimizer = torch.optim.SGD((model := Vector(torch.zeros(8))).parameters(), 1.0)
        with decentralized.join(model, optimizer, local_steps=1, privacy=SECURE, correction="none"):
            for round in range(1, 7):
                decentralized.sleep(5 * (round == 5 and rank() == 3))
                model.x.grad = torch.full((8,), -0.01 if round <= 5 else -1e-4)
                optimizer.step()
            return model.x.mean().item()

    assert simulate(script, 4, "complete", network={"timeout": 1, "patience": 2})[0] == pytest.approx(
        0.04, abs=0.002
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_nodes_that_have_finished_do_not_fill_up_a_group(dtype):
    def script(extra):
        model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with decentralized.join(model, optimizer, local_steps=1, privacy=SECURE):
            for _ in range(5 + extra * (rank() == 0)):
                optimizer.zero_grad()
                model(torch.randn(16, 2, dtype=dtype)).square().mean().backward()
                optimizer.step()
            model(torch.randn(16, 2, dtype=dtype) + 100)
        return model[1].weight.tolist(), model[0].running_mean.tolist()

    even, uneven = (simulate(lambda extra=extra: script(extra), 3) for extra in (0, 1))
    assert even == [even[0]] * 3 and even[0][1] == pytest.approx([10, 10], abs=0.5)
    assert uneven[0][0] == even[0][0]


def test_all_go_on_together_after_a_meeting():
    problem, network = Quadratics(4), secure(4)

    def script():
        optimizer = torch.optim.SGD((model := Vector(torch.zeros(40))).parameters(), 0.05)
        with network.join(model, optimizer, local_steps=1) as peer:
            for _ in range(3):
                for _ in range(1 + bool(rank())):
                    model.x.grad = problem.gradient(rank(), model.x)
                    optimizer.step()
                peer.average(public=True)

    assert contributors(network.run(script), 1) == [4, 0] * 3


def test_a_jump_of_the_learning_rate_at_all_nodes_stops_nobody():
    problem = Quadratics(4, skew=0)
    problem.a *= 1e-3
    network = secure(4).train(
        problem, 40, lr=0.1, after_round=lambda peer: peer.round == 3 and problem.a[peer.id].mul_(1e3)
    )
    assert network.error(problem.optimum()) < 0.02


def test_a_layer_that_one_node_trains_is_not_clipped_away():
    def script():
        optimizer = torch.optim.SGD((model := Vector(torch.zeros(8))).parameters(), 0.1)
        with decentralized.join(
            model, optimizer, local_steps=1, privacy=SECURE, correction="none", sharing={"guard": 0}
        ):
            for _ in range(20):
                model.x.grad = torch.full((8,), -1e-6 if rank() else -1.0)
                optimizer.step()
        return model.x.mean().item()

    assert simulate(script, 4)[0] == pytest.approx(20 * 0.1 / 4, rel=0.1)


def test_a_runaway_is_left_out():
    problem, network = Quadratics(5, skew=0), secure()
    spoil = lambda peer: peer.round == 20 and problem.b[peer.id].mul_(1 + 1e5 * (peer.id == 2))  # noqa: E731
    network.train(problem, 70, lr=0.05, after_round=spoil)
    assert network.error(problem.b[0]) < 0.02 and network.notes[0].about("runaway") == [2]


def resumable(problem, network, rounds):
    states = {}

    def script():
        optimizer = torch.optim.SGD((model := Vector(torch.zeros(problem.length))).parameters(), 0.05)
        with network.join(model, optimizer, local_steps=1, rounds=rounds) as peer:
            while not peer.done:
                model.x.grad = problem.gradient(rank(), model.x)
                optimizer.step()
                states.setdefault(peer.round, {})[rank()] = peer.state_dict()

    network.run(script)
    return states


def test_a_resume_gives_the_bits_of_an_unbroken_run():
    problem, whole = Quadratics(3), secure(3)
    states = resumable(problem, whole, 12)[5]
    resumable(problem, resumed := secure(3, arguments=lambda node: {"state": states[node]}), 12)
    assert torch.equal(resumed.weights(), whole.weights())


def test_no_round_is_repeated_with_another_group(launched, tmp_path, sent):
    """Or the difference of the two sums would be the missing node's update."""
    settings = {"graph.nodes": 4, "privacy.secure": True, "checkpoint.every": 4, "network.timeout": 1}
    launched(settings | {"rounds": 8}, simulated=True)
    for path in tmp_path.glob("run/nodes/*/checkpoints/round-000008.safetensors"):
        path.unlink()
    for path in tmp_path.glob("run/nodes/*/model.safetensors"):
        path.unlink()
    sent.clear()
    settings |= {"rounds": 10, "simulation.crashes": [{"node": 3, "at": 0}]}
    launched(settings, status="degraded", simulated=True, resume=True)
    assert {round for _, round, *_ in sent} == set(range(5, 11))
    assert {round for _, round, *_, masked in sent if masked} == {9, 10}


def test_adam_follows_the_pooled_gradient_and_not_the_majority():
    """One node needs the weights a thousand times more than the two that pull the other way."""

    def script():
        optimizer = torch.optim.Adam((model := Vector(torch.zeros(2, 2))).parameters(), 0.01)
        with decentralized.join(model, optimizer, local_steps=1, privacy=SECURE, correction="none"):
            for _ in range(20):
                model.x.grad = torch.full((2, 2), 1e-3 if rank() else -1.0)
                optimizer.step()
        return model.x.mean().item()

    assert simulate(script, 3)[0] == pytest.approx(0.18, abs=0.03)


def test_under_adam_a_late_node_gets_no_part_of_an_accumulator():
    problem, seen = Quadratics(4, length=5000, skew=0), {}

    def script():
        optimizer = torch.optim.Adam((model := Vector(torch.zeros(5000))).parameters(), 0.002)
        with decentralized.join(
            model, optimizer, privacy=SECURE, sharing={"budget": 1000}, rounds=30
        ) as peer:
            first = peer.round, model.x.detach().clone()
            while not peer.done:
                model.x.grad = problem.gradient(rank(), model.x)
                optimizer.step()
                if not rank():
                    seen[peer.round] = peer.state_dict()["sharing"]
        return first

    faults = {"crashes": [{"node": 3, "at": 0.2, "restart": 1.8}]}
    round, weights = simulate(script, 4, simulation=faults, network={"timeout": 1})[3]
    assert seen[round]["lead"] > 0 and torch.equal(weights, seen[round]["z"])


def test_buffers_are_summed_and_a_constant_one_costs_nothing(sent):
    def script():
        model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
        model.register_buffer("constant", torch.ones(1000))
        model.register_buffer("once", torch.zeros(1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with decentralized.join(model, optimizer, privacy=SECURE):
            model.once += rank()
            for _ in range(98):
                optimizer.zero_grad()
                model(torch.randn(64, 2) * 1e-3 + 3 * rank()).square().mean().backward()
                optimizer.step()
        return [*model[0].running_mean.tolist(), *model[0].running_var.tolist(), model.once.item()]

    first, *others = simulate(script, 3)
    assert others == [first] * 2 and first == pytest.approx([3, 3, 3.4e-5, 3.4e-5, 1], rel=0.1)
    assert max(len(update[-1]) for update in sent) < 300


def test_a_late_node_gets_nothing_but_the_common_model():
    """The others' own steps, of which they are in the middle, are far from it."""

    def script():
        model = Vector(torch.zeros(1))
        model.register_buffer("seen", torch.zeros(1))
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with decentralized.join(model, optimizer, local_steps=2, privacy=SECURE, rounds=130) as peer:
            first = peer.round, model.x.item(), model.seen.item()
            while not peer.done:
                model.x.grad = torch.tensor([[-1.0, -1.0, 2.0, 0.0][rank()]])
                model.seen += model.x.grad
                optimizer.step()
        return first

    faults = {"crashes": [{"node": 3, "at": 0.01, "restart": 2}]}
    round, *first = simulate(script, 4, simulation=faults, network={"timeout": 1})[3]
    assert round and first == pytest.approx([0, 0], abs=0.2)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"nodes": 2}, "needs 3 nodes"),
        ({"privacy": SECURE | {"contributors": 6}}, "needs 6 nodes"),
        ({"privacy": SECURE | {"contributors": 2}}, "privacy.contributors"),
        ({"sharing": "delta"}, "needs sharing.method = 'broadcast'"),
        ({"mixing": "median"}, "needs single updates"),
        ({"network": {"mode": "async"}}, "no deadline and no overlap"),
        ({"participation": {"count": 3}}, "changing groups"),
    ],
)
def test_what_would_show_single_updates_is_refused(tables, message):
    with pytest.raises(InputError, match=message):
        secure(**tables).train(Quadratics(5), 2)


def test_weights_and_scores_do_not_leave_in_other_ways():
    def load(peer):
        network.models[peer.id].load_state_dict({"x": torch.ones(40)})

    with pytest.raises(NodeError, match="loaded after join"):
        (network := secure(3)).train(Quadratics(3), 3, after_round=load)
    with pytest.raises(InputError, match=r"privacy\.secure"):
        secure(3).train(Quadratics(3), 3, after_round=lambda peer: peer.consolidate())
    with pytest.raises(InputError, match="guarantee of secure aggregation"):
        secure(3).train(Quadratics(3), 3, after_round=lambda peer: peer.average(loss=1))


def test_real_processes_end_with_one_good_model(launched, tmp_path):
    summary = launched({"privacy.secure": True, "rounds": 30})
    assert summary["accuracy"] > 0.85 and len({node["model_sha256"] for node in summary["nodes"]}) == 1
    assert json.loads((tmp_path / "run/nodes/0/groups.json").read_text())["groups"] == [[1, 30, [0, 1, 2]]]
