"""What the default method promises, in simulations of a user's loop."""

import copy
import math

import pytest
import torch
from torch import nn

import decentralized
from decentralized import InputError, NodeError, join, rank, read_run, simulate
from decentralized.tasks.data.digits import read_digits
from tests.network import Network, Quadratics
from tests.peer import simulation

DIGITS = read_digits().train
X, Y = torch.tensor(DIGITS.x).flatten(1), torch.tensor(DIGITS.y)
GATED = {"privacy": {"clip": 1e-3, "gate": 1.0}, "audit": lambda before, after: {"leakage": 0.0}}
BOTH = pytest.mark.parametrize("method", ["broadcast", "delta"])


def perceptron(*middle):
    return nn.Sequential(nn.Linear(64, 48), *middle, nn.ReLU(), nn.Linear(48, 10))


def accuracy(model):
    return float((copy.deepcopy(model).eval()(X[1500:]).argmax(1) == Y[1500:]).float().mean())


def train(model, optimizer, steps, skewed=False):
    keys = Y[:1500] if skewed else torch.arange(1500)
    mine = (keys % decentralized.size() == rank()).nonzero()[:, 0]
    for _ in range(steps):
        rows = mine[torch.randint(len(mine), (32,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[rows].to(model[0].weight.dtype)), Y[rows]).backward()
        optimizer.step()


def fresh(*middle, lr=0.1):
    model = perceptron(*middle)
    return model, torch.optim.SGD(model.parameters(), lr)


def bits(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def all_alike(results):
    return all(result == results[0] for result in results)


@pytest.mark.parametrize("seed", range(16))
def test_all_end_with_one_model_through_faults(seed):
    simulation.simulate(seed, common=True)


@pytest.mark.parametrize("network", [{}, {"mode": "async"}, {"deadline": 0.03, "loss": 0.1}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_buffers_and_steps_that_fill_no_round_end_alike(network, dtype):
    def script():
        model, optimizer = fresh(nn.BatchNorm1d(48))
        with join(model.to(dtype), optimizer, network=network):
            train(model, optimizer, 22 + 7 * rank())
        return bits(model)

    results = simulate(script, 4, "line", simulation={"step_ms": [10, 3, 25]})
    assert all_alike(results) and 0 < min(results[0]["1.running_var"]) < 0.5


def test_a_seed_gives_the_same_bits_on_any_graph_and_link():
    def script():
        model, optimizer = fresh()
        with join(model, optimizer, sharing={"alpha": 0.02}) as peer:
            for _ in range(2):
                train(model, optimizer, 20 + 5 * rank(), skewed=True)
                peer.average(accuracy=accuracy(model))
        return bits(model)

    rough = {"network": {"loss": 0.2}, "simulation": {"jitter_ms": 40, "step_ms": [1, 30, 7]}}
    assert simulate(script, 5, "complete")[0] == simulate(script, 5, "line", **rough)[3]


def test_each_update_reaches_each_node_once():
    network = Network(8, "regular:3", sharing={"budget": 7000})
    network.train(Quadratics(8, length=20_000), 10)
    rows = [notes.rounds[-1] for notes in network.notes.values()]
    payload = sum(row["bytes_values"] + row["bytes_indices"] for row in rows) / 8 / 10
    assert 0.9 * 7000 < payload < 1.1 * 7000
    assert all(len(row["weights"]) == 7 for row in rows)


def test_a_node_that_was_cut_off_takes_the_model_of_the_many():
    """It runs many more rounds than they do meanwhile."""
    faults = {"step_ms": [1, 20, 20, 20], "partitions": [{"nodes": [0], "at": 0.5, "heal": 3}]}
    network = Network(4, "complete", simulation=faults, network={"timeout": 0.5})
    problem = Quadratics(4)
    network.train(problem, lambda node: 100 if node else 900)
    assert network.error(problem.optimum([1, 2, 3])) < network.error(problem.optimum([0])) / 2
    assert len(network.weights().unique(dim=0)) == 1


@BOTH
@pytest.mark.parametrize("skewed", [True, False])
def test_later_steps_count_on_alike_data_and_do_no_harm_on_skewed(method, skewed):
    first = 300 if skewed else 50

    def script():
        model, optimizer = fresh()
        with join(model, optimizer, sharing=method):
            train(model, optimizer, first, skewed)
            then = accuracy(model)
            train(model, optimizer, 600 * (rank() == 0), skewed)
        return then, accuracy(model)

    then, last = simulate(script, 4)[0]
    assert last > then - 0.02 if skewed else last > then + 0.1


@BOTH
def test_a_restarted_script_does_not_train_on_alone(method):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer, sharing=method, network={"timeout": 1}) as peer:
            train(model, optimizer, 200, skewed=True)
        return peer.round, accuracy(model)

    results = simulate(script, 4, simulation={"crashes": [{"node": 1, "at": 0.8, "restart": 1.3}]})
    assert results[1][0] <= 42 and results[1][1] > results[0][1] - 0.15


def test_a_script_that_restarts_after_the_end_fails(tmp_path):
    network = Network(3, out=tmp_path, simulation={"crashes": [{"node": 1, "at": 0.1, "restart": 500}]})
    with pytest.raises(NodeError, match="no neighbour is left"):
        network.train(Quadratics(3), 20)


@pytest.fixture(scope="module")
def good():
    torch.manual_seed(1)
    model, optimizer = fresh(lr=0.3)
    train(model, optimizer, 200)
    return model


@pytest.mark.parametrize("before", [0, 12])
@pytest.mark.parametrize(
    ("method", "setters"), [("broadcast", [0, 1, 2]), ("broadcast", [2]), ("delta", [0, 1, 2])]
)
def test_weights_that_are_set_stay_set(good, method, setters, before):
    def script():
        model, optimizer = fresh(lr=1e-4)
        with join(model, optimizer, sharing=method):
            train(model, optimizer, before)
            if rank() in setters:
                model.load_state_dict(good.state_dict())
            train(model, optimizer, 30)
        return float((model[0].weight - good[0].weight).detach().abs().max())

    assert max(simulate(script, 3, "line")) < 1e-3


def test_weights_that_are_set_after_the_last_step_reach_all(good):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer):
            train(model, optimizer, 10)
            if rank() == 1:
                model.load_state_dict(good.state_dict())
        return bits(model)

    assert simulate(script, 3) == [bits(good)] * 3


def test_delta_refuses_weights_that_one_node_sets(good):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer, sharing="delta"):
            if rank():
                model.load_state_dict(good.state_dict())
            train(model, optimizer, 200)

    with pytest.raises(NodeError, match="were set between two steps"):
        simulate(script, 2)


def test_a_restarted_script_does_not_set_the_network_back():
    start = perceptron().state_dict()

    def script():
        model, optimizer = fresh()
        with join(model, optimizer, network={"timeout": 1}):
            model.load_state_dict(start)
            train(model, optimizer, 200)
        return accuracy(model)

    assert min(simulate(script, 3, simulation={"crashes": [{"node": 1, "at": 1.6, "restart": 1.8}]})) > 0.75


def test_a_second_optimizer_is_part_of_the_training():
    def script():
        model = perceptron()
        first, second = (
            torch.optim.SGD(model[0].parameters(), 0.01),
            torch.optim.SGD(model[2].parameters(), 0.3),
        )
        with join(model, first) as peer:
            for _ in range(60):
                train(model, first, 1)
                second.step()
                second.zero_grad()
        return len(peer.events)

    assert max(simulate(script, 3)) <= 3  # as weights that were set, each step would cost a whole model


@BOTH
@pytest.mark.parametrize("start", [0, 50])
def test_a_runaway_spoils_nobody_and_is_named(method, start, tmp_path):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer, sharing=method):
            train(model, optimizer, start)
            optimizer.param_groups[0]["lr"] *= 1000 if rank() == 3 else 1
            train(model, optimizer, 300 - start)
        return accuracy(model)

    assert min(simulate(script, 4, out=tmp_path)) > 0.65
    summary = read_run(tmp_path).summary
    assert (summary["status"], summary["runaways"]) == ("degraded", [3])


@BOTH
def test_the_guard_takes_nothing_from_a_clean_run(method):
    def script(guard):
        model, optimizer = fresh(lr=1e-4)
        with join(model, optimizer, sharing={"method": method, "guard": guard}):
            train(model, optimizer, 10, skewed=True)
            optimizer.param_groups[0]["lr"] = 0.3  # at all nodes at once
            train(model, optimizer, 30, skewed=True)
        return bits(model)

    assert simulate(lambda: script(None), 4) == simulate(lambda: script(0), 4)


@pytest.mark.parametrize(
    "tables",
    [
        {"sharing": "broadcast"},
        {"sharing": "delta"},
        *({"sharing": "full", "correction": name} for name in ("drift", "tracking", "momentum", "outer")),
    ],
)
def test_a_lone_node_whose_steps_move_nothing_stands_still(tables):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer, **tables):
            train(model, optimizer, 50, skewed=True)
            before, optimizer.param_groups[0]["lr"] = bits(model), 0
            train(model, optimizer, 33 * rank(), skewed=True)
            return bits(model) == before

    assert simulate(script, 2)[1]


@pytest.mark.parametrize("method", ["broadcast", "delta", "none"])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_average_is_the_same_at_all_nodes_whatever_their_steps(method, mode, tmp_path):
    def script():
        model, optimizer = fresh()
        means = []
        with join(model, optimizer, sharing=method, network={"mode": mode}) as peer:
            for epoch in range(3):
                train(model, optimizer, 7 + 30 * rank())
                means.append(peer.average(samples=1 + rank(), accuracy=rank() / 10 + epoch)["accuracy"])
        return means, peer.seconds < 60

    results = simulate(script, 4, "line", out=tmp_path, network={"loss": 0.1})
    assert all_alike(results) and results[0] == (pytest.approx([0.2, 1.2, 2.2]), True)
    assert read_run(tmp_path).summary["pooled_accuracy"] == pytest.approx(2.2)


def test_an_average_goes_on_without_a_node_that_has_finished():
    def script():
        model, optimizer = fresh()
        with join(model, optimizer) as peer:
            train(model, optimizer, 10 if rank() == 1 else 30)
            return rank() != 1 and peer.average(loss=rank(), odd=math.inf if rank() else 0)

    assert simulate(script, 3, "line") == [{"loss": 1, "odd": math.inf}, False, {"loss": 1, "odd": math.inf}]


def test_a_summary_pools_scores_by_their_samples(tmp_path):
    def script():
        with join(nn.Linear(2, 2)) as peer:
            peer.log(accuracy=rank(), samples=1 + 2 * rank())

    simulate(script, 2, out=tmp_path)
    summary = read_run(tmp_path).summary
    assert (summary["accuracy"], summary["pooled_accuracy"]) == (0.5, 0.75)


@pytest.mark.parametrize(
    ("arguments", "method"),
    [
        ({}, "broadcast"),
        ({"sharing": {"alpha": 0.1}, "correction": "none"}, "broadcast"),
        ({"mixing": "median"}, "delta"),
        ({"mixing": "screened", "correction": {"kappa": 0.2}}, "broadcast"),
        ({"correction": {"kappa": 0.2}}, "delta"),
        ({"participation": {"count": 1}}, "delta"),
        ({"privacy": {"clip": 1.0}}, "delta"),
        ({"init": "keep"}, "delta"),
    ],
)
def test_the_default_gives_way_to_settings_that_need_neighbours(arguments, method):
    with join(*fresh(), **arguments) as peer:
        assert peer.state_dict()["identity"]["sharing.method"] == method


def test_a_state_of_delta_goes_on_with_delta():
    with join(*fresh(), sharing="delta") as peer:
        state = peer.state_dict()
    with join(*fresh(), state=state) as peer:
        assert peer.state_dict()["identity"] == state["identity"]


@pytest.mark.parametrize("arguments", [{"mixing": "loss"}, {"correction": "outer"}, {"init": "keep"}])
def test_broadcast_refuses_what_it_cannot_do(arguments):
    with pytest.raises(InputError, match="Use delta"):
        join(*fresh(), sharing="broadcast", **arguments)


@BOTH
@pytest.mark.parametrize("seed", range(2))
def test_one_early_stop_on_skewed_data_does_no_harm(method, seed):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer, sharing=method):
            train(model, optimizer, 100, skewed=True)
            then = accuracy(model)
            train(model, optimizer, 300 * (rank() < 3), skewed=True)
        return accuracy(model) - then

    assert simulate(script, 4, seed=seed)[0] > -0.02


@BOTH
def test_a_fast_node_in_a_meeting_holds_up_no_slow_one(method):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer, sharing=method, network={"mode": "async"}) as peer:
            train(model, optimizer, 150)
            peer.average(loss=0)
        return peer.seconds

    assert max(simulate(script, 2, simulation={"step_ms": [5, 20]})) < 10


def test_adam_gives_the_same_bits_after_a_meeting_whatever_the_timing():
    def script():
        model = perceptron()
        with join(model, optimizer := torch.optim.Adam(model.parameters())) as peer:
            for _ in range(2):
                train(model, optimizer, 10 + 45 * rank())
                peer.average(loss=0)
        return bits(model)

    rough = {"jitter_ms": 40, "step_ms": [1, 30, 7]}
    assert simulate(script, 3, "line")[0] == simulate(script, 3, "line", simulation=rough)[0]


@pytest.mark.parametrize("runaway", [False, True])
def test_an_optimizer_that_join_was_not_given_trains_and_is_guarded(runaway):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer) as peer:
            for _ in range(40):
                lr = 100 if runaway and rank() == 2 else 0.1
                train(model, torch.optim.SGD(model.parameters(), lr), 5)
                peer.sync()
        return accuracy(model)

    assert min(simulate(script, 4)) > 0.7


def test_a_load_counts_with_no_optimizer(good):
    def script():
        with join(model := perceptron()) as peer:
            peer.sync()
            model.load_state_dict(good.state_dict())
            peer.sync()
        return bits(model)

    assert simulate(script, 3) == [bits(good)] * 3


def test_a_site_that_stops_early_does_not_set_the_others_back():
    def script():
        model, optimizer = fresh()
        with join(model, optimizer):
            first = copy.deepcopy(model.state_dict())
            train(model, optimizer, 200 if rank() else 50)
            if not rank():
                model.load_state_dict(first)
        return accuracy(model)

    assert min(simulate(script, 3)) > 0.75


def test_two_runaways_side_by_side_spoil_nobody():
    def script():
        model, optimizer = fresh(lr=100 if rank() < 2 else 0.1)
        with join(model, optimizer):
            train(model, optimizer, 200)
        return accuracy(model)

    assert min(simulate(script, 6, "ring")) > 0.7


@BOTH
def test_loaded_weights_do_not_pass_by_the_privacy_settings(good, method):
    def script():
        model, optimizer = fresh()
        with join(model, optimizer, sharing=method, **GATED):
            model.load_state_dict(good.state_dict())
            train(model, optimizer, 5)

    with pytest.raises(NodeError, match="no privacy"):
        simulate(script, 2)


def test_a_late_node_gets_no_unprotected_steps_from_a_node_in_a_meeting():
    torch.manual_seed(0)
    start = perceptron()

    def script():
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with join(model, optimizer, network={"start_timeout": 1}, **GATED) as peer:
            gap = float((model[2].bias - start[2].bias).detach().norm())
            train(model, optimizer, 8 * (rank() < 2))
            decentralized.sleep(5 * (rank() == 0))
            peer.average(loss=0)
        return gap

    late = {"crashes": [{"node": 2, "at": 0, "restart": 3}]}
    assert 0 < simulate(script, 3, "line", simulation=late)[2] < 2e-3
