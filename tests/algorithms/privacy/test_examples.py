import itertools
import json
from operator import itemgetter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from torch import nn

import decentralized
from decentralized import join, simulate
from decentralized.errors import InputError, NodeError
from decentralized.peer.settings import PeerSettings

pytest.importorskip("opacus")

from opacus.utils.batch_memory_manager import BatchMemoryManager

from analysis.canaries import audit
from tests.algorithms.privacy.loops import BATCHES, epoch, plain, weights, wrapped

pytestmark = [
    pytest.mark.filterwarnings("ignore:Full backward hook"),
    pytest.mark.usefixtures("seeded_secrets"),
]

PER_LAYER = {"clipping": "per_layer", "max_grad_norm": [1, 1]}


def alone(script, **options):
    return simulate(script, 1, **options)[0]


def steps_in(out, node=0):
    return json.loads((out / f"nodes/{node}/privacy.json").read_text())["steps"]


@pytest.mark.parametrize("options", [{}, {"grad_sample_mode": "ghost"}, PER_LAYER], ids=str)
def test_a_wrapped_loop_is_private_without_asking_and_ends_with_one_model(options, tmp_path):
    def script():
        model, optimizer, *loss, loader = wrapped(**options)
        with join(model, optimizer, local_steps=2) as peer:
            for _ in range(5):
                epoch(model, optimizer, loader, *loss)
        x, y = loader.dataset.tensors
        return weights(model), float((model(x).argmax(1) == y).float().mean()), peer.epsilon

    (first, accuracy, epsilon), (second, *_) = simulate(script, 2, out=(out := tmp_path / "run"))
    assert torch.equal(first, second) and accuracy > 0.8
    assert steps_in(out) == [[1 / BATCHES, 1.0, 5 * BATCHES]]
    summary = decentralized.read_run(out).summary
    assert (summary["epsilon"], summary["privacy_unit"]) == (epsilon, "example")
    assert load_file(out / "nodes/0/model.safetensors").keys() == {"0.weight", "0.bias"}


def test_no_seed_repeats_the_noise_or_the_batches():
    def script():
        model, optimizer, loader = wrapped(nn.Linear(4, 5000), noise_multiplier=3.0, max_grad_norm=0.1)
        before = weights(model)
        with join(model, optimizer):
            torch.manual_seed(0)
            x, _ = next(iter(loader))
            (0 * model(x).sum()).backward()
            torch.manual_seed(0)
            optimizer.step()
        return (weights(model) - before) / (0.5 * 3 * 0.1 / 50), x  # lr · s · C / B

    (first, batch), (second, other) = alone(script), alone(script)
    assert stats.kstest(first, "norm").pvalue > 1e-9 and abs(np.corrcoef(first, second)[0, 1]) < 0.045
    assert not torch.equal(batch, other) and stats.binomtest(len(batch), 200, 0.25).pvalue > 1e-9


@pytest.mark.parametrize("options", [{"grad_sample_mode": "ghost"}, PER_LAYER], ids=str)
def test_the_noise_follows_the_clip_that_was_used(options):
    def script():
        model, optimizer, *loss, loader = wrapped(nn.Linear(4, 5000), noise_multiplier=100.0, **options)
        before, clip = weights(model), optimizer.max_grad_norm
        with join(model, optimizer):
            optimizer.max_grad_norm /= 10  # as a scheduler of Opacus does, with no effect on these modes
            epoch(model, optimizer, itertools.islice(loader, 1), *loss)
        return (weights(model) - before).std() / (0.5 * 100 * clip / 50)

    assert alone(script) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("options", [{}, PER_LAYER], ids=str)
def test_no_example_makes_the_node_fail(options):
    def script():
        model, optimizer, loader = wrapped(**options)
        loader.dataset.tensors[0][:20, 0] = torch.tensor([torch.nan, torch.inf]).repeat(10)
        with join(model, optimizer):
            for _ in range(5):
                epoch(model, optimizer, loader)
        x, y = (each[20:] for each in loader.dataset.tensors)
        return (model(x).argmax(1) == y).float().mean()

    assert alone(script) > 0.8


@pytest.mark.parametrize("options", [{}, {"grad_sample_mode": "ghost"}, PER_LAYER], ids=str)
def test_an_empty_batch_is_a_step_like_any_other(options):
    def script():
        model, optimizer, *loss, loader = wrapped(**options)
        loader.batch_sampler.sample_rate, before = 1e-12, weights(model)
        with join(model, optimizer, local_steps=BATCHES) as peer:
            epoch(model, optimizer, loader, *loss)
        return peer.round, weights(model) - before

    rounds, change = alone(script)
    assert rounds == 1 and change.isfinite().all() and change.all()


def test_a_loop_may_read_ahead_and_pass_over_batches(tmp_path):
    def script():
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).requires_grad_(False)
        model, optimizer, loader = wrapped(nn.Sequential(layer, nn.Linear(4, 2)))  # its buffers may change
        with join(model, optimizer):
            for _ in range(5):
                epoch(model, optimizer, list(loader)[2:])

    alone(script, out=tmp_path / "run")
    assert steps_in(tmp_path / "run") == [[0.25, 1.0, 10]]


def test_the_parts_of_a_batch_count_as_one_step(tmp_path):
    def script():
        model, optimizer, loader = wrapped()
        parts = BatchMemoryManager(data_loader=loader, max_physical_batch_size=16, optimizer=optimizer)
        with join(model, optimizer, local_steps=2) as peer, parts as small:
            epoch(model, optimizer, small)
        return peer.round

    assert alone(script, out=tmp_path / "run") == 2 and steps_in(tmp_path / "run") == [[0.25, 1.0, BATCHES]]


@pytest.mark.parametrize("rounds", [3, None])
def test_steps_stop_counting_when_the_target_is_spent(rounds, caplog):
    def script():
        model, optimizer, loader = wrapped(noise_multiplier=2.0)
        optimizer.param_groups[0] |= {"momentum": 0.9, "weight_decay": 0.1}
        seen = []
        with join(model, optimizer, local_steps=BATCHES, rounds=rounds, privacy={"epsilon": 2}) as peer:
            for _ in range(5):
                epoch(model, optimizer, loader)
                seen.append(weights(model))
        return peer.epsilon, seen

    epsilon, seen = alone(script)
    assert (1.999 if rounds else 1.8) < epsilon <= 2
    assert not torch.equal(seen[0], seen[1]) and torch.equal(seen[2], seen[4])
    assert caplog.text.count("has spent privacy.epsilon") == 1


def test_an_account_that_is_over_the_target_from_the_start_allows_no_step(tmp_path):
    def script():
        (tmp_path / "run/nodes/0/privacy.json").write_text('{"format": 1, "load": 9}')
        model, optimizer, loader = wrapped()
        before = weights(model)
        with join(model, optimizer, rounds=1, privacy={"epsilon": 2}):
            epoch(model, optimizer, loader)
        return torch.equal(before, weights(model))

    assert alone(script, out=tmp_path / "run")


def test_a_rewind_and_an_older_state_leave_the_account_as_it_is():
    def first():
        model, optimizer, loader = wrapped()
        with join(model, optimizer, local_steps=2) as peer:
            epoch(model, optimizer, loader)
            early, snapshot, state = peer.epsilon, peer.snapshot(), peer.state_dict()
            epoch(model, optimizer, loader)
            late = peer.epsilon
            peer.rewind(snapshot)
            peer.load_state_dict(state)
            assert early < late == peer.epsilon
        return early, state

    early, state = alone(first)
    assert alone(lambda: join(*wrapped()[:2], state=state).epsilon) == early


@pytest.mark.parametrize("checkpoint", [None, {"every": 1}], ids=["automatic", "asked for"])
def test_every_step_of_every_life_is_in_the_account(checkpoint, tmp_path):
    taken, counts = [], []

    def script():
        model, optimizer, loader = wrapped()
        optimizer.original_optimizer.register_step_post_hook(lambda *_: taken.append(decentralized.rank()))
        with join(model, optimizer, local_steps=2, rounds=12, checkpoint=checkpoint, samples=200) as peer:
            counts.append(peer.mean_samples)
            while not peer.done:
                epoch(model, optimizer, loader)
                decentralized.sleep(1)
                peer.checkpoint()

    simulate(
        script, 2, out=tmp_path / "run", simulation={"crashes": [{"node": 1, "at": 2.5, "restart": 3.5}]}
    )
    assert [steps_in(tmp_path / "run", node)[0][2] for node in (0, 1)] == [taken.count(0), taken.count(1)]
    assert len(counts) == 3 and len(set(counts)) == 1 and 0 < abs(counts[0] - 200) < 100


def reused(model, optimizer, loader):
    epoch(model, optimizer, itertools.islice(itertools.cycle(loader), BATCHES + 1))


def inner(model, optimizer, loader):
    epoch(model, optimizer, loader)
    optimizer.original_optimizer.step()


def augmented(model, optimizer, loader):
    epoch(model, optimizer, ((torch.cat([x, -x]), torch.cat([y, 1 - y])) for x, y in loader))


def accumulated(model, optimizer, loader):
    for _ in range(BATCHES - 1):
        optimizer.signal_skip_step()
    epoch(model, optimizer, loader)


def unfrozen():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    model, optimizer, loss, loader = wrapped(model, grad_sample_mode="ghost")
    return model.requires_grad_(True), optimizer, loader, loss


class Folded(nn.Sequential):
    def forward(self, x):
        return super().forward(x.reshape(-1, 1)).view(len(x), 4, 2).sum(1)


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        centred = x - self.centre
        self.centre.data.lerp_(x.mean(0), 0.1)
        return centred


def normalized():
    return nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2, affine=False))


@pytest.mark.parametrize(
    ("make", "loop", "reason"),
    [
        (plain, epoch, "Before join, call model, optimizer, loader = opacus"),
        (lambda: wrapped(poisson_sampling=False), epoch, "no new batch from Opacus's Poisson sampler"),
        (lambda: (*wrapped()[:2], plain()[2]), epoch, "no new batch"),
        (wrapped, reused, "no new batch"),
        (wrapped, inner, "has passed Opacus by"),
        (wrapped, lambda m, _, data: epoch(m, torch.optim.Adam(m.parameters()), data), "Adam has passed"),
        (wrapped, augmented, "more gradients than this step's batch has examples"),
        (wrapped, accumulated, "more gradients than"),
        (lambda: wrapped(Folded(nn.Linear(1, 2))), epoch, "more gradients than"),
        (lambda: wrapped(nn.Sequential(Centring(), nn.Linear(4, 2))), epoch, "its buffer centre changes"),
        (unfrozen, epoch, "unfreeze no layer"),
        (lambda: wrapped(noise_multiplier=0.0), epoch, "there is no guarantee"),
        (lambda: wrapped(normalized()), epoch, r"layer 1 \(BatchNorm1d\): it mixes the examples"),
        (lambda: itemgetter(0, 1, 3)(wrapped(grad_sample_mode="ghost")), epoch, "were not clipped"),
        (lambda: wrapped(max_grad_norm=2.0), epoch, "Opacus clips to max_grad_norm = 2"),
    ],
)
def test_what_would_make_epsilon_false_is_refused(make, loop, reason):
    def script():
        model, optimizer, loader, *loss = make()
        with join(model, optimizer, privacy={"unit": "example", "clip": 1}):
            loop(model, optimizer, loader, *loss)

    with pytest.raises((InputError, NodeError), match=reason):
        alone(script)


@pytest.mark.parametrize("privacy", [None, {"unit": "node", "clip": 1, "noise": 1}], ids=["example", "node"])
def test_scores_are_pooled_only_if_they_are_declared_public(privacy):
    def script():
        with join(*wrapped()[:2], privacy=privacy) as peer:
            with pytest.raises(InputError, match="public=True"):
                peer.average(accuracy=peer.id)
            return peer.average(accuracy=peer.id, public=True)

    assert simulate(script, 2) == [{"accuracy": 0.5}] * 2


def test_canaries_prove_less_than_the_claim_and_more_without_the_noise():
    noisy, bare = (audit(privacy, 20_000, seed=0) for privacy in ({"epsilon": 3}, {"noise": 1e-6}))
    assert 0.2 < noisy["proved"] < noisy["claimed"] <= 3 < bare["proved"]


def test_a_site_of_an_open_network_keeps_its_own_noise(launched):
    script = """
        import decentralized
        from tests.algorithms.privacy.loops import wrapped

        decentralized.join(*wrapped()[:2], privacy={"epsilon": 3})
    """
    others = {"graph.nodes": 1, "privacy.epsilon": 1000, "simulation.listeners": [0]}
    (node,) = launched(others, script, status="failed", simulated=True)["nodes"]
    assert "epsilon: 3.0 here, 1000.0 there" in node["reason"]


@pytest.mark.parametrize(
    "layer",
    [nn.InstanceNorm1d(2, track_running_stats=True), nn.Embedding(2, 2, max_norm=1), nn.BatchNorm1d(2)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_frozen_layer_that_leaks_is_refused_too(layer):
    settings, model = PeerSettings.parse(privacy={"unit": "example"}), nn.Sequential(nn.Linear(2, 2))
    settings.check_model(model.append(nn.BatchNorm1d(2).eval()), 1, 2)
    with pytest.raises(InputError, match=f"the layer 2 .{type(layer).__name__}"):
        settings.check_model(model.append(layer.requires_grad_(False)), 1, 2)
