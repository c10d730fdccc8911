"""What every sharing method and correction must do, on real peers in one process."""

import contextlib
import io
from pathlib import Path

import pytest
import torch

from decentralized import rank, read_run
from decentralized.algorithms import corrections, sharing
from decentralized.errors import InputError
from decentralized.peer.settings import PeerSettings
from tests.network import ONE_WAY, Network, Quadratics, Vector

OWN = f"{Path(__file__).parents[3] / 'run' / 'own_sharing.py'}:RoundRobin"
CASES = {
    "full": {"sharing": "full"},
    "full bf16": {"sharing": {"method": "full", "precision": "bf16"}},
    "topk": {"sharing": {"method": "topk", "alpha": 0.3}},
    "topk fft": {"sharing": {"method": "topk", "alpha": 0.3, "transform": "fft"}},
    "topk own transform": {
        "sharing": {"method": "topk", "alpha": 0.3, "transform": torch.neg, "inverse": torch.neg}
    },
    "jwins": {"sharing": "jwins"},
    "random": {"sharing": {"method": "random", "alpha": 0.3}},
    **{
        f"choco {name}": {"sharing": {"method": "choco", "compressor": name, "alpha": 0.3, "quantile": 0.7}}
        for name in ("topk", "random", "sign", "threshold")
    },
    "broadcast": {},
    "broadcast sparse": {"sharing": {"alpha": 0.25}},
    "delta": {"sharing": "delta"},
    "delta sparse": {"sharing": {"method": "delta", "alpha": 0.25}},
    "masked": {"sharing": {"method": "masked", "sparsity": 0.25}},
    "own": {"sharing": {"method": OWN, "pieces": 3}},
    **{
        name: {"sharing": "full", "correction": name} for name in corrections.REGISTRY.parts if name != "none"
    },
    **{
        name: {"sharing": "full", "graph": {"spec": "complete", "schedule": name, "degree": 2}}
        for name in ("one-peer", "matching", "random-regular")
    },
}
every_case = pytest.mark.parametrize("case", CASES)


def test_no_method_is_left_out():
    tested = {PeerSettings.parse(sharing=tables.get("sharing")).sharing.part for tables in CASES.values()}
    assert tested >= {part for part in sharing.REGISTRY.parts.values() if not part.silent}


@every_case
def test_nodes_come_much_nearer_the_common_optimum_than_alone(case):
    problem = Quadratics(4, length=20)
    together = Network(4, **CASES[case]).train(problem, 120, lr=0.02, steps=1)
    alone = (problem.b - problem.optimum()).square().mean().sqrt()
    assert together.error(problem.optimum()) < 0.4 * alone


def allowed_pairs():
    for case in ("topk", "jwins", "random", "choco topk", "choco sign", "delta sparse", "masked"):
        for correction in corrections.REGISTRY.parts:
            with contextlib.suppress(InputError):
                PeerSettings.parse(**CASES[case], correction=correction)
                yield case, correction


@pytest.mark.parametrize(("case", "correction"), list(allowed_pairs()))
def test_every_pair_that_is_not_refused_does_better_than_alone(case, correction):
    problem = Quadratics(4, length=20)
    together = Network(4, **CASES[case], correction=correction).train(problem, 150, lr=0.02, steps=1)
    alone = (problem.b - problem.optimum()).square().mean().sqrt()
    assert together.error(problem.optimum()) < 0.5 * alone


def test_the_strongest_drift_that_one_way_links_may_have_is_stable_on_many_nodes():
    problem, graph = Quadratics(32, length=2), {"spec": "complete", "schedule": "one-peer"}
    with pytest.raises(InputError, match=r"kappa = 0\.1 or less"):
        PeerSettings.parse(sharing="full", correction={"method": "drift", "kappa": 0.1001}, schedule=ONE_WAY)
    network = Network(32, graph, sharing="full", correction={"method": "drift", "kappa": 0.1})
    assert network.train(problem, 100, lr=0.05, steps=1).error(problem.optimum()) < 0.05


@pytest.mark.parametrize("case", ["delta", "drift", "tracking"])
def test_a_drift_correction_without_leak_finds_the_optimum_itself(case):
    problem = Quadratics(5, length=20)
    correction = {"leak": 0.0, **({} if case == "delta" else {"method": case})}
    corrected = Network(5, **CASES[case] | {"correction": correction}).train(problem, 100, lr=0.1)
    plain = Network(5, sharing="full").train(problem, 40, lr=0.1)
    assert corrected.error(problem.optimum()) < 0.01 < 0.1 < plain.error(problem.optimum())
    shifts = torch.stack([peer.state_dict()["correction"]["shift"] for peer in corrected.peers.values()])
    assert shifts.sum(0).abs().max() < 1e-4 * shifts.abs().max()


@every_case
def test_nodes_that_agree_and_do_not_train_stay_where_they_are(case):
    start = torch.arange(-8.0, 8.0)
    network = Network(3, **CASES[case])

    def program():
        model = Vector(start)
        with network.join(model) as peer:
            for _ in range(4):
                peer.sync()

    if (
        PeerSettings.parse(
            **{k: v for k, v in CASES[case].items() if k != "graph"}
        ).correction.part.needs_optimizer
        or case == "masked"
    ):
        network.train(Quadratics(3, length=16), 4, lr=0)
        assert not network.weights().any()
    else:
        assert torch.allclose(network.run(program).weights(), start.expand(3, -1), atol=1e-4)


@pytest.mark.parametrize(
    "case", ["full", "choco topk", "choco sign", "drift", "tracking", "one-peer", "matching"]
)
def test_mixing_keeps_the_mean(case):
    tables = {"graph": "star", **CASES[case]}
    network, starts = Network(4, init="keep", **tables), torch.randn(4, 16, generator=torch.manual_seed(0))

    def program():
        with network.join(Vector(starts[rank()])) as peer:
            for _ in range(12):
                peer.sync()

    ends = network.run(program).weights()
    assert torch.allclose(ends.mean(0), starts.mean(0), atol=1e-5)
    assert ends.std(0).mean() < 0.7 * starts.std(0).mean()


@every_case
def test_a_restored_run_on_bad_links_has_the_bits_of_an_unbroken_one(case):
    problem, states = Quadratics(3, length=20), {}

    def save(peer):
        if peer.round == 5:
            torch.save(peer.state_dict(), file := io.BytesIO())
            states[peer.rank] = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    unbroken = Network(3, **CASES[case]).train(problem, 12, after_round=save)
    faults = {"network": {"loss": 0.2}, "simulation": {"duplication": 0.2, "jitter_ms": 100}}
    restored = Network(3, **faults, **CASES[case])
    restored.train(problem, 12, states=states)
    assert [row["round"] for row in restored.notes[0].rounds] == list(range(6, 13))
    assert torch.equal(restored.weights(), unbroken.weights())


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"sharing": "delta", "schedule": ONE_WAY}, "needs graph.schedule = 'static'"),
        ({"sharing": "full", "correction": "drift", "schedule": ONE_WAY}, "kappa = 0.1 or less"),
        ({"sharing": "choco", "correction": "drift"}, "diverges"),
        ({"sharing": "topk", "correction": "drift"}, "does not converge"),
        ({"sharing": "full", "correction": "tracking", "network": {"mode": "async"}}, "needs network.mode"),
        ({"sharing": {"method": "topk", "alhpa": 0.1}}, "sharing.alhpa: unknown key. Did you mean 'alpha'"),
        ({"sharing": "detla"}, "Did you mean 'delta'"),
        ({"sharing": {"method": "topk", "alpha": 2}}, "sharing.alpha"),
    ],
)
def test_what_is_unsound_is_refused_with_the_reason(tables, reason):
    with pytest.raises(InputError, match=reason):
        PeerSettings.parse(**tables)


def test_a_node_that_sits_a_round_out_logs_that_it_shared_nothing(tmp_path):
    graph = {"spec": "line", "schedule": "matching"}
    network = Network(3, graph, sharing="full", out=tmp_path / "run").train(Quadratics(3, length=4), 12)
    alone = [not row["weights"] for row in network.notes[0].rounds]
    assert 0 < sum(alone) < 12
    shared = read_run(tmp_path / "run").nodes[0].shared().indices()
    assert [indices is not None and not len(indices) for _, indices in shared] == alone
