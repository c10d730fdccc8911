import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from decentralized import Callback, rank
from decentralized.algorithms import mixing
from decentralized.algorithms.flat import Segment
from decentralized.algorithms.parts import Context, Local, View
from decentralized.errors import InputError
from decentralized.peer.settings import PeerSettings
from tests.network import Network, Quadratics, Vector


def rule(length=7, local=None, **table):
    settings = mixing.REGISTRY.parse(table, {"rule": "metropolis"})
    context = Context(
        node=0, neighbours=(), seed=0, segments=[Segment("x", (length,))], local=local or Local()
    )
    return settings.part(settings, context, torch.zeros(length))


def mix(rule, own, views):
    weights = rule.check(own, views, rule.weights(len(views), dict.fromkeys(views, len(views))))
    return own + rule.pull(own, views, weights), weights


def rows_and_views(count, seed):
    rows = torch.from_numpy(np.random.default_rng(seed).normal(size=(count, 7))).float()
    return rows, {n: View(rows[n].clone()) for n in range(1, count)}


@given(st.integers(1, 9), st.integers(0, 99))
def test_median_is_numpys(count, seed):
    rows, views = rows_and_views(count, seed)
    mixed, _ = mix(rule(rule="median"), rows[0], views)
    assert np.allclose(mixed, np.median(rows, axis=0), atol=1e-6)
    assert all(torch.equal(view.values, rows[n]) for n, view in views.items())


@given(st.integers(5, 9), st.integers(1, 2), st.integers(0, 99))
def test_trimmed_is_the_mean_of_the_sorted_middle_however_far_the_outlier(count, trim, seed):
    rows, views = rows_and_views(count, seed)
    rows[1] = views[1].values.fill_(3e38)
    mixed, weights = mix(rule(rule="trimmed", trim=trim), rows[0], views)
    assert np.allclose(mixed, np.sort(rows, axis=0)[trim:-trim].mean(0), atol=1e-6)
    assert weights[1] == 0 < sum(weights.values()) <= 1 + 1e-6


@given(st.floats(0.1, 6), st.integers(0, 99))
def test_clipped_follows_its_formula_on_whole_and_partial_views(radius, seed):
    rows, views = rows_and_views(4, seed)
    gaps = (rows[1:] - rows[0]).numpy()
    views[3], gaps[2, 3:] = View(rows[3, :3], torch.arange(3)), 0
    clipped = [gap * min(1, radius / np.linalg.norm(gap)) for gap in gaps]
    mixed, _ = mix(rule(rule="clipped", radius=radius), rows[0], views)
    assert np.allclose(mixed, rows[0].numpy() + sum(clipped) / 4, atol=1e-5)


def test_the_adaptive_radius_is_an_honest_distance_and_the_cutoff_drops_the_rest():
    views = {n: View(torch.full((7,), float(size))) for n, size in enumerate([1, 2, 3, 50, 3e38], start=1)}
    _, weights = mix(rule(rule="clipped", cutoff=2), torch.zeros(7), views)
    assert list(weights.values()) == pytest.approx([1 / 6, 1 / 6, 1 / 6 * 2 / 3, 0, 0])


def test_loss_follows_its_formula_and_shuns_what_is_no_finite_number():
    part = rule(local=Local(train_loss=lambda: 1.0), rule="loss", source="reported", beta=2)
    rows, views = rows_and_views(7, 0)
    assert part.note(rows[0]) == {"loss": 1.0}
    part.hear(
        {
            1: {"loss": 0.5},
            2: {"loss": 3.0},
            3: {"loss": None},
            4: {"loss": -math.inf},
            5: {"loss": "0"},
            6: {},
        }
    )
    trust = np.exp(-2 * np.array([1.0, 0.5, 3.0, 3.0]))
    mixed, weights = mix(part, rows[0], views)
    assert list(weights.values()) == pytest.approx([*(trust / trust.sum())[1:], 0, 0, 0])
    assert np.allclose(mixed, trust @ rows[:4].numpy() / trust.sum(), atol=1e-5)


class Push(Callback):
    def protect(self, update):
        return update.y + 3


ROBUST = [
    ("full", {"rule": "median"}),
    ("full", {"rule": "trimmed"}),
    ("full", {"rule": "clipped"}),
    ("full", {"rule": "loss"}),
    ("choco", {"rule": "trimmed"}),
    ("topk", {"rule": "clipped"}),
    ("delta", {"rule": "clipped", "cutoff": 2}),
    ("delta", {"rule": "loss"}),
]


@pytest.mark.parametrize(("sharing", "table"), ROBUST, ids=str)
def test_honest_nodes_reach_the_optimum_beside_one_that_ruins_plain_mixing(sharing, table):
    problem = Quadratics(5, skew=0)

    def error(table):
        network = Network(
            5,
            "complete",
            sharing={"method": sharing, "guard": 0},  # an attacker would not hold itself back
            mixing=table,
            correction="none",
            arguments=lambda n: {
                "loss": lambda: (network.models[n].x - problem.b[n]).square().mean(),
                "callbacks": [Push()] * (n == 4),
            },
        )
        return network.train(problem, 90 if sharing == "delta" else 40, lr=0.1).error(
            problem.optimum(), nodes=[0, 1, 2, 3]
        )

    assert error(table) < 0.05 < 0.5 < error(None)


COUNTS = [[90, 10, 0], [10, 10, 10], [0, 20, 40], [5, 0, 5]]
SAMPLES = np.sum(COUNTS, axis=1)
WEIGHTS = [
    ({"weights": "samples"}, SAMPLES),
    ({"weights": "heterogeneity"}, SAMPLES / (1 + np.std(COUNTS, axis=1) ** 0.8)),
    (
        {"weights": "heterogeneity", "proportions": True, "power": 0.5},
        SAMPLES / (1 + np.std(COUNTS / SAMPLES[:, None], axis=1) ** 0.5),
    ),
]


def described(node):
    return {"samples": int(SAMPLES[node]), "class_counts": COUNTS[node]}


@pytest.mark.parametrize(("table", "weights"), WEIGHTS, ids=["samples", "counts", "proportions"])
def test_weighted_gossip_ends_at_the_weighted_mean_on_an_irregular_graph(table, weights):
    starts = np.random.default_rng(0).normal(size=(4, 3))
    network = Network(4, "star", arguments=described, sharing="full", mixing=table, init="keep")

    def gossip():
        with network.join(Vector(starts[rank()])) as peer:
            for _ in range(80):
                peer.sync()

    assert network.run(gossip).error(torch.tensor(weights @ starts / weights.sum())) < 1e-4


@pytest.mark.parametrize("correction", ["drift", "tracking"])
@pytest.mark.parametrize(("table", "weights"), WEIGHTS[:2], ids=["samples", "counts"])
def test_with_a_drift_correction_the_weighted_optimum_is_reached_exactly(table, weights, correction):
    problem = Quadratics(4)
    a = problem.a * torch.tensor(weights)[:, None]
    optimum = (a * problem.b).sum(0) / a.sum(0)
    network = Network(
        4,
        "star",
        arguments=described,
        sharing="full",
        mixing=table,
        correction={"method": correction, "leak": 0},
    )
    network.train(problem, 120, lr=0.05)
    assert network.error(optimum) < 1e-3 < 0.1 < network.error(problem.optimum())


def test_agreement_is_the_cosine_between_neighbours_updates():
    updates = np.random.default_rng(0).normal(size=(3, 5000))
    updates[1] += 2 * updates[0]
    updates[2] -= updates[1]
    network = Network(3, "line", sharing="topk", mixing={"agreement": True})

    def program():
        with network.join(model := Vector(np.zeros(5000))) as peer:
            model.x.data += torch.tensor(updates[rank()])
            peer.sync()

    network.run(program)
    units = updates / np.linalg.norm(updates, axis=1, keepdims=True)
    for node in (0, 2):
        metrics = network.notes[node].rounds[0]
        assert metrics["agreement"] == pytest.approx(units[node] @ units[1], abs=0.05)
        assert metrics["update_norm"] == pytest.approx(np.linalg.norm(updates[node]), rel=1e-4)


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"sharing": "topk", "mixing": "median"}, "drop as an outlier"),
        ({"sharing": "jwins", "mixing": "loss"}, "whole model"),
        ({"sharing": "masked", "mixing": "clipped"}, "its own averaging"),
        ({"sharing": "full", "mixing": "clipped", "correction": "tracking"}, "second vector"),
        ({"mixing": "clipped", "network": {"mode": "async"}}, "pass the rule by"),
        ({"mixing": "trimmed", "correction": {"leak": 0}}, "leak above 0"),
    ],
)
def test_an_unsound_combination_is_refused_with_the_reason(tables, reason):
    with pytest.raises(InputError, match=reason):
        PeerSettings.parse(**tables)


def test_a_neighbour_that_stays_close_does_not_cut_a_ring():
    clipped, views = rule(rule="clipped"), {1: View(torch.full((7,), 1e-6)), 2: View(torch.ones(7))}
    clipped.note(torch.ones(7))
    assert mix(clipped, torch.zeros(7), views)[1] == pytest.approx({1: 1 / 3, 2: 1 / 3})


@pytest.mark.parametrize("name", ["clipped", "loss"])
def test_spoilt_buffers_are_left_out_although_the_weights_pass(name):
    views = {n: View(torch.full((7,), value)) for n, value in {1: 2.0, 2: 3.0, 3: -1e30}.items()}
    assert (
        rule(rule=name).pull_buffers(torch.ones(7), views, dict.fromkeys(views, 0.25)).tolist() == [0.75] * 7
    )
