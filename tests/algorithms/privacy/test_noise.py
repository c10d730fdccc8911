import json
import math
import random
import shutil

import numpy as np
import pytest
import torch
from scipy import optimize, stats

from decentralized import rank, read_run, sleep
from decentralized.errors import InputError
from decentralized.peer.settings import PeerSettings
from decentralized.runner.basis import WithBasis
from decentralized.runner.experiment import Experiment
from tests.network import Network, Quadratics, Vector

pytest.importorskip("opacus")

ACCOUNT = "nodes/0/privacy.json"


def renyi_epsilon(noises, delta):
    """The Gaussian's divergence at sensitivity 2C, converted as by Canonne, Kamath and Steinke."""
    order = 1 + np.geomspace(0.01, 2000, 20_000)
    divergence = order * sum(2**2 / (2 * noise**2) for noise in noises)
    return np.min(divergence + np.log1p(-1 / order) - np.log(delta * order) / (order - 1))


def exact_epsilon(noises, delta):
    """Gaussians compose into one, whose (ε, δ) curve has a closed form."""
    mu = math.sqrt(sum((2 / noise) ** 2 for noise in noises))
    cdf = stats.norm.cdf
    return optimize.brentq(
        lambda e: cdf(mu / 2 - e / mu) - math.exp(e) * cdf(-mu / 2 - e / mu) - delta, 0, 200
    )


def noises(network, node=0):
    return [row["noise"] for row in network.notes[node].rounds if "noise" in row]


def life(out, privacy, rounds, account=None, **options):
    """Of a lone node. `account` is the run folder whose privacy account it finds in its own."""
    network = Network(1, out=out, privacy=privacy)

    def script():
        if account:
            shutil.copy(account / ACCOUNT, out / ACCOUNT)
        network.trainer(Quadratics(1), rounds, **options)()

    return network.run(script)


@pytest.mark.parametrize(
    "table", [{"noise": 4}, {"noise": 30, "delta": 1e-8}, {"epsilon": 1}, {"epsilon": 8}], ids=str
)
def test_epsilon_agrees_with_two_independent_calculations(table):
    network = Network(1, privacy={"clip": 0.1, **table}).train(Quadratics(1), 20)
    spent, used, delta = network.peers[0].epsilon, noises(network), table.get("delta", 1e-5)
    assert len(used) == 20 and max(used) == pytest.approx(min(used))
    assert spent == pytest.approx(renyi_epsilon(used, delta), rel=2e-3)
    assert exact_epsilon(used, delta) < spent < 1.15 * exact_epsilon(used, delta)
    assert 0.999 * table.get("epsilon", spent) < spent <= table.get("epsilon", spent)


def released(privacy, update):
    """What one node makes of an update, with every seed set."""
    network = Network(1, privacy=privacy)

    def program():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with network.join(model := Vector(torch.ones(len(update)))) as peer:
            model.x.data += update
            peer.sync()

    return network.run(program).weights()[0] - 1


def test_an_update_is_clipped_and_gets_gaussian_noise_that_no_seed_repeats():
    update = torch.full((100_000,), 5.0)
    assert torch.allclose(released({"clip": 30}, update), 30 * update / update.norm(), atol=1e-6)
    assert torch.allclose(released({"clip": 30}, update / 100), update / 100, atol=1e-6)
    first, second = (
        released({"clip": 30, "noise": 0.01}, update) - 30 * update / update.norm() for _ in "12"
    )
    assert stats.kstest(first / 0.3, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.025


def test_an_update_that_is_not_finite_looks_like_any_other():
    assert float(released({"clip": 1, "noise": 1}, torch.full((10_000,), math.nan)).std()) == pytest.approx(
        1, abs=0.06
    )


def test_selection_sees_only_the_noisy_model(tmp_path):
    network = Network(
        2, sharing={"method": "topk", "alpha": 0.01}, privacy={"clip": 1, "noise": 5}, out=tmp_path / "run"
    )

    def program():
        with network.join(model := Vector(torch.zeros(10_000))) as peer:
            for _ in range(3):
                model.x.data[:100] += 1000
                peer.sync()

    network.run(program)
    sent = np.concatenate([indices for _, indices in read_run(tmp_path / "run").nodes[0].shared().indices()])
    assert len(sent) == 300 and int((sent < 100).sum()) < 30  # chance gives 3, and no noise 300


def test_clipping_spares_the_drift_correction():
    problem = Quadratics(3, length=5)
    network = Network(3, sharing="full", correction={"method": "drift", "leak": 0}, privacy={"clip": 100})
    assert network.train(problem, 80, lr=0.1).error(problem.optimum()) < 1e-4


def test_repeated_rounds_count_and_a_target_is_never_passed(tmp_path):
    privacy, states = {"clip": 1, "epsilon": 2}, {}

    def crash(peer):
        states[peer.round] = {0: peer.state_dict()}
        if peer.round == 6:
            raise SystemExit

    first = life(tmp_path / "first", privacy, 10, after_round=crash)
    second = life(tmp_path / "second", privacy, 10, tmp_path / "first", states=states[2])
    used = noises(first) + noises(second)
    assert len(used) == 6 + 8 and used[-1] == pytest.approx(used[0] * math.sqrt(8 / 4))
    assert renyi_epsilon(used, 1e-5) <= second.peers[0].epsilon <= 2

    third = life(tmp_path / "third", privacy, 10, tmp_path / "second", states=states[2])
    assert not noises(third) and torch.equal(third.weights()[0], states[2][0]["x"])


def test_a_newcomer_gets_no_unprotected_steps_buffers_or_private_layers():
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))

    network, states = Network(2, privacy={"clip": 0.01, "noise": 0.01}, private=["2"]), {}

    def steps(model):
        model(torch.randn(8, 3) + 50)
        for parameter in model.parameters():
            parameter.data += 9

    def first_life():
        with network.join(model := build()) as peer:
            steps(model), peer.sync(), steps(model)
            states[rank()] = peer.state_dict()  # in the middle of a round

    network.run(first_life)
    trained, fresh = network.models[0], build()
    before = {name: value.clone() for name, value in trained.state_dict().items()}
    network = Network(2, **network.tables)
    network.run(lambda: (network.join(fresh) if rank() else network.join(trained, state=states[0])).close())

    assert network.notes[1].about("joined") and network.peers[1].round == 1
    for name, value in build().state_dict().items():
        assert torch.allclose(fresh.state_dict()[name], value, atol=0.01), name
        assert torch.equal(trained.state_dict()[name], before[name])


def test_a_newcomer_gets_frozen_layers_as_they_were_at_the_start():
    tables = {"sharing": "full", "privacy": {"clip": 1, "noise": 1}, "network": {"start_timeout": 1}}
    network = Network(2, simulation={"crashes": [{"node": 1, "at": 0, "restart": 3}]}, **tables)

    def program():
        model = Vector(torch.zeros(3))
        model.frozen = torch.nn.Parameter(torch.full((3,), 1.0 + rank()), requires_grad=False)
        with network.join(model) as peer:
            if rank() == 0:
                model.frozen.data += 9  # as if it had been unfrozen, and had learnt
            while peer.round < 20:
                sleep(0.25)
                peer.sync()

    network.run(program)
    assert network.notes[1].about("joined")
    assert [network.models[node].frozen.tolist() for node in (0, 1)] == [[10] * 3, [1] * 3]


@pytest.mark.parametrize("kept", [True, False])
def test_a_resume_says_when_the_account_on_disk_was_lost(caplog, tmp_path, kept):
    privacy, first, second = {"clip": 1, "noise": 2}, tmp_path / "first", tmp_path / "second"
    state = life(first, privacy, 3).peers[0].state_dict()
    life(second, privacy, 5, first if kept else None, states={0: state})
    assert json.loads((second / ACCOUNT).read_text())["load"] == 5
    assert ("privacy.json is missing" in caplog.text) != kept


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"privacy": {"noise": 1}}, "privacy.clip: missing"),
        ({"privacy": {"clip": 1, "noise": 1, "epsilon": 1}}, "not both"),
        ({"privacy": {"clip": 1, "noise": 1, "gate": 1}}, "void the guarantee"),
        ({"mixing": "loss"}, "void the guarantee"),
        ({"mixing": {"weights": "samples"}}, "void the guarantee"),
        ({"correction": {"method": "proximal", "scale": "heterogeneity"}}, "void the guarantee"),
        ({"sharing": "masked"}, "raw gradients"),
    ],
)
def test_what_would_leak_is_refused(tables, reason):
    with pytest.raises(InputError, match=reason):
        PeerSettings.parse(**{"privacy": {"clip": 1, "noise": 1}, **tables})


def test_a_table_of_the_first_release_does_not_resume_on_another_scale(launched, tmp_path, monkeypatch):
    (table := tmp_path / "table.csv").write_text("age,ill\n" + "31,no\n74,yes\n" * 20)
    run = {"data.path": str(table), "data.classes": ["no", "yes"], "graph.nodes": 1, "checkpoint.every": 1}
    run |= {"privacy.clip": 1, "privacy.noise": 4}
    launched(run | {"rounds": 1}, simulated=True)
    monkeypatch.setattr(WithBasis, "state_dict", lambda self: {"step": 0})  # as that release wrote it
    launched(run | {"rounds": 2}, simulated=True, resume=True)
    with pytest.raises(InputError, match=r"--set data\.encoding=.*model\.safetensors"):
        launched(run | {"rounds": 3}, simulated=True, resume=True)


def test_replay_under_noise_needs_public_data():
    settings = {"privacy.clip": 1, "privacy.noise": 1, "replay.steps": 1}
    assert Experiment.read(None, settings | {"replay.path": "public.npz"}).peer_settings().privacy.noisy
    with pytest.raises(InputError, match="void the guarantee"):
        Experiment.read(None, settings).peer_settings()
