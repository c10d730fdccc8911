import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from decentralized.algorithms.flat import Segment
from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.parts import Context
from decentralized.algorithms.sharing.delta import BETA, RATE, Delta
from decentralized.codecs.indices import encode_indices
from decentralized.codecs.values import encode_values
from decentralized.errors import InputError, WireError
from decentralized.peer.settings import PeerSettings
from decentralized.protocol.message import Parts
from tests.network import Network, Quadratics


def make(sizes, node=0, neighbours=(1,), model=None, **keys):
    segments = [Segment(f"layer{n}", (size,)) for n, size in enumerate(sizes)]
    context = Context(node=node, neighbours=neighbours, seed=0, segments=segments, model=model)
    return Delta(Delta.Settings.parse(keys), context, torch.zeros(sum(sizes)))


def share(delta, y):
    return delta.share(y, torch.empty_like(y), 1)


def size(payload):
    return sum(len(part) for name, part in payload.items() if name != "tag")


def test_the_rule_is_the_one_in_the_docstring():
    sizes, k, generator = [30, 0, 1, 19], 10, torch.manual_seed(0)
    delta, layers = make(sizes, alpha=0.2), np.repeat(range(4), sizes)
    public, mean = torch.zeros(50), torch.zeros(50)
    for _ in range(8):
        y, pull = torch.randn(2, 50, generator=generator)
        v, q = y - public + BETA * mean, torch.zeros(50)
        top = sorted(v.abs().topk(k).indices.tolist())
        for i in top:
            q[i] = v[i].sign() * v[[j for j in top if layers[j] == layers[i]]].abs().mean().bfloat16()
        public, mean = public + q, (1 - RATE) * mean + RATE * (v - q)

        shared = share(delta, y)
        assert shared.indices.tolist() == top
        assert torch.allclose(delta.accumulator, mean, atol=1e-6)
        assert torch.allclose(delta.settle(shared.own, pull, y), public + pull, atol=1e-6)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(0, 400), min_size=1, max_size=5).filter(sum),
    knob=st.sampled_from([{}, {"alpha": 1e-9}, {"alpha": 0.1}, {"budget": 32}, {"budget": 150}]),
    scale=st.sampled_from([0, 1e-42, 1, 1e19]),
)
def test_a_replica_has_the_bits_of_the_public_copy_which_nears_the_model(sizes, knob, scale):
    sender, receiver = make(sizes, **knob), make(sizes, node=1, neighbours=(0,), **knob)
    y = scale * torch.randn(sum(sizes), generator=torch.manual_seed(0))
    for _ in range(3):
        replica = receiver.receive(0, share(sender, y).payload).values
        assert torch.equal(replica, sender.replicas.own)
    assert (y - replica).double().norm() <= y.double().norm()


def test_a_small_steady_change_gets_past_larger_noise():
    delta, generator = make([200], alpha=0.1), torch.manual_seed(0)
    for _ in range(300):
        change = torch.cat([torch.randn(100, generator=generator), torch.full((100,), 0.8)])
        share(delta, delta.replicas.own + change)
    assert delta.replicas.own[100:].min() > 10  # top-k of the change alone would never pick these


def test_coordinates_that_did_not_change_are_not_sent():
    delta, y = make([100], alpha=1), torch.zeros(100)
    assert share(delta, y).indices.tolist() == []
    y[[3, 70]] = torch.tensor([2.0, -2.0])
    assert share(delta, y).indices.tolist() == [3, 70]
    assert torch.equal(delta.replicas.own, y)


@pytest.mark.parametrize(("length", "k"), [(50, 50), (10_000, 3000), (200_000, 9000)])
def test_a_small_model_shares_a_larger_part(length, k):
    assert len(share(make([length]), torch.randn(length)).indices) == k


@pytest.mark.parametrize("budget", [400, 4000, 20_000])
def test_a_budget_is_never_exceeded_and_nearly_used(budget):
    delta, generator = (
        make([60_000, 40_000, 10], neighbours=(1, 2, 3, 4), budget=budget),
        torch.manual_seed(0),
    )
    for width in (100_010, 0, 5000, 100_010):  # indices that lie close together are cheaper
        for _ in range(5):
            y = delta.replicas.own.clone()
            y[:width] += torch.randn(width, generator=generator)
            assert (sent := 4 * size(share(delta, y).payload)) <= budget
    assert sent > 0.85 * budget


def test_a_budget_pays_for_the_buffers_too():
    model = FlatModel(torch.nn.BatchNorm1d(1000))
    assert size(share(make([1000, 1000], model=model, budget=8100), torch.randn(2000)).payload) <= 100
    with pytest.raises(InputError, match=r"sharing\.budget: a node needs at least 8032 bytes"):
        make([1000, 1000], model=model, budget=8000)
    local = FlatModel(torch.nn.BatchNorm1d(1000), private_buffers=True)
    assert make([1000, 1000], model=local, budget=8000).room == 8000


def test_alpha_and_budget_exclude_each_other():
    with pytest.raises(InputError, match="sharing: alpha and budget"):
        PeerSettings.parse(sharing={"alpha": 0.1, "budget": 1000})


@pytest.mark.parametrize(
    "damage",
    [
        {"indices": None},
        {"signs": None},
        {"scales": None},
        {"indices": b"not zstd"},
        {"indices": encode_indices(np.arange(31, 41))},
        {"signs": b"\0"},
        {"scales": encode_values(np.ones(3), "bf16")},
        {"scales": encode_values(np.array([1, np.inf]), "bf16")},
        {"scales": encode_values(np.array([1, -1]), "bf16")},
    ],
)
def test_an_unsound_message_is_refused_and_changes_nothing(damage):
    sender, receiver = make([20, 20], alpha=0.25), make([20, 20], node=1, neighbours=(0,))
    payload = share(sender, torch.linspace(-1, 1, 40)).payload
    with pytest.raises(WireError):
        receiver.receive(0, Parts({name: part for name, part in (payload | damage).items() if part}))
    assert torch.equal(receiver.receive(0, payload).values, sender.replicas.own)


def test_a_restored_node_sends_the_same_bytes_and_a_restarted_one_forgets():
    first, second = make([5000], budget=300), make([5000], budget=300)
    ys = torch.randn(4, 5000, generator=torch.manual_seed(0))
    for y in ys[:3]:
        share(first, y)
    second.load_state_dict(first.state_dict())
    assert share(second, ys[3]).payload == share(first, ys[3]).payload
    first.restart(ys[0])
    assert share(first, ys[0]).indices.tolist() == []


@pytest.mark.parametrize(("length", "alpha"), [(1, None), (2, None), (50, None), (50, 0.1)])
def test_tiny_quadratics_converge(length, alpha):
    problem = Quadratics(4, length=length)
    network = Network(4, sharing={"alpha": alpha}, correction={"leak": 0.0}).train(problem, 150, lr=0.1)
    assert network.error(problem.optimum()) < 0.01


def test_a_node_with_no_data_follows_the_others():
    problem = Quadratics(4, length=20)
    problem.a[0] = 0
    network = Network(4, correction={"leak": 0.0}).train(problem, 150, lr=0.1)
    assert network.error(problem.optimum(), nodes=[0]) < 0.01
