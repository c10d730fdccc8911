"""The default method's maths, in compiled loops, in torch on the CPU, and on a stand-in for a GPU."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from analysis.device import DEVICE, Accelerator
from decentralized import Context, Step, WireError
from decentralized.algorithms.flat import Flat
from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.sketch import Sketcher
from decentralized.algorithms.vectors.device import Vectors
from decentralized.sharing import Broadcast


@pytest.fixture(params=["compiled", "torch", "device"])
def path(request):
    with Accelerator() if request.param == "device" else nullcontext():
        yield request.param


def make(path="compiled", node=0, layers=((12, 5),), **settings):
    torch.manual_seed(0)
    module = torch.nn.Sequential(*(torch.nn.Linear(*shape) for shape in layers))
    model = FlatModel(module.to(DEVICE) if path == "device" else module)
    context = Context(node, (), 0, model.weights.segments, size=3, model=model)
    made = Broadcast(
        Broadcast.Settings(**settings), context, model.weights.copy(model.weights.tensors[0].device)
    )
    if path == "torch":
        made.vectors = Vectors(model.weights, made.z, made.accumulator, made.signs)
    return made


def share(sharing, change, weight=1.0, shift=None):
    sharing.vectors.settle()
    sharing.vectors.weights.add(change, 1.0)
    sharing.accumulate(shift, 0.0, 0.5)
    return sharing.share(1, weight, 1.0)[0]


def host(vector):
    return vector.cpu().numpy().copy()


@pytest.mark.parametrize("alpha", [0.05, 0.3, 1.0])
def test_an_update_follows_the_formula(alpha, path):
    sharing, e, k = make(path, alpha=alpha), np.zeros(65), round(alpha * 65)
    for _ in range(3):
        change = torch.randn(65)
        e = 0.88 * e + change.numpy()
        top = np.abs(e) >= np.sort(np.abs(e))[-k]
        q = np.sign(e) * top
        for layer in (slice(60), slice(60, 65)):
            q[layer] *= np.abs(e[layer] * top[layer]).sum() / max(1, top[layer].sum())
        gain = min(2.3, np.linalg.norm(e) / np.linalg.norm(e[top]))
        before, pull = host(sharing.z), torch.zeros_like(sharing.z)
        sharing.receive(0, share(sharing, change, 0.25), (pull, 0.1, 1))
        sent = host(sharing.z) - before
        assert sent == pytest.approx(0.25 * gain * q, rel=2**-8, abs=1e-6)
        assert host(pull) == pytest.approx(0.1 * (0.25 * q - q), rel=2**-7, abs=1e-6)
        e -= sent / (0.25 * gain)
        assert host(sharing.accumulator) == pytest.approx(e, abs=1e-4)
    assert (gain == 1) == (alpha == 1)


@settings(max_examples=12)
@given(
    st.integers(0, 99),
    st.sampled_from([0.001, 0.02, 0.5]),
    st.sampled_from([1.0, 0.01, 0.0001]),
    st.booleans(),
)
def test_both_paths_send_the_same_and_end_with_the_same_bits(seed, alpha, density, ties):
    """Over several buckets, with most changes zero, and with few different ones."""
    one, other = (make(path, layers=((900, 600), (7, 3)), alpha=alpha) for path in ("compiled", "torch"))
    draw, length = torch.Generator().manual_seed(seed), len(one.z)
    change = torch.randn(length, generator=draw) * (torch.rand(length, generator=draw) < density)
    change, shift = change.round() if ties else change, torch.randn(length, generator=draw)
    for sharing in (one, other):
        sharing.z.mul_(1024).round_()  # so that y − x is exact
    shifts = [shift.clone(), shift.clone()]
    ours, theirs = (share(each, change, shift=c) for each, c in zip((one, other), shifts, strict=True))
    assert [ours[part] == theirs[part] for part in ("indices", "signs")] == [True, True]
    assert np.frombuffer(ours["scales"], "<i2") == pytest.approx(
        np.frombuffer(theirs["scales"], "<i2"), abs=1
    )
    for sharing in (one, other):
        sharing.receive(1, ours)
    assert torch.equal(one.z, other.z) and torch.equal(*shifts) and torch.equal(shifts[0], shift / 2)
    assert one.vectors.measure(shift) == pytest.approx(other.vectors.measure(shift), rel=1e-2)


def test_a_change_is_measured_and_weights_that_stand_still_have_none(path):
    sharing, change, shift = make(path, alpha=0.1), torch.randn(65), torch.randn(65)
    share(sharing, torch.randn(65))
    (vectors := sharing.vectors).settle()
    assert vectors.lead and vectors.measure(None).squares == 0
    x = vectors.weights.copy()
    vectors.weights.add(change, 1.0)
    expected = [change.abs().sum(), *(v.square().sum() for v in (change, change - shift, shift, x))]
    assert vectors.measure(shift.to(sharing.z.device)) == pytest.approx(list(map(float, expected)), rel=1e-4)


def test_a_guess_moves_the_start_and_leaves_z_to_the_bit(path):
    sharing, change = make(path, alpha=0.3), torch.randn(65)
    vectors, update, z = sharing.vectors, share(sharing, torch.randn(65)), host(sharing.z)
    vectors.settle()
    plain, u = vectors.weights.copy(), torch.zeros_like(sharing.z)
    vectors.apply(update, [(u, 1.0)])
    vectors.weights.add(change, 1.0)
    with vectors.carrying():
        vectors.ahead = update, 0.7
    assert torch.allclose(vectors.weights.copy(), plain + change + 0.7 * u.cpu(), atol=1e-5)
    assert vectors.unfold() and host(sharing.z).tobytes() == z.tobytes()


def test_adam_steps_are_weighted_as_by_a_common_second_moment(path):
    roots, nodes, updates = [1.0, 4.0, 0.0], [make(path, node) for node in range(3)], []
    for root, sharing in zip(roots, nodes, strict=True):
        weights = sharing.context.model.weights
        optimizer = torch.optim.Adam(weights.tensors)
        optimizer.state[weights.tensors[0]]["exp_avg_sq"] = torch.full((5, 12), root**2).to(sharing.z.device)
        sharing.before_step(Step(weights, optimizer, sharing.z))
        updates.append(share(sharing, torch.zeros(65)))
    for root, sharing in zip(roots, nodes, strict=True):
        for node, update in enumerate(updates):
            sharing.receive(node, update)
        sharing.vectors.weights.add(torch.full((65,), 3.0), 1.0)
        sharing.accumulate(torch.full_like(sharing.z, 2.0), 0.0, 1.0)
        assert host(sharing.accumulator) == pytest.approx(
            [2 + root / np.mean(roots)] * 60 + [3] * 5, abs=1e-5
        )


@pytest.mark.parametrize("part", ["indices", "signs", "scales", "moments"])
def test_a_damaged_update_changes_nothing(part, path):
    sharing, update = make(path), share(make(), torch.randn(65))
    before = host(sharing.z)
    longer = share(make(layers=((12, 5), (5, 5))), torch.randn(95))
    for damaged in (
        {**update, part: bytes(update[part]) + b"\xff" * 9},
        {**update, "scales": b"\xff" * 4},
        longer,
    ):
        with pytest.raises(WireError):
            sharing.receive(1, damaged)
    assert np.array_equal(host(sharing.z), before)


@given(st.lists(st.integers(0, 30_000), min_size=1, max_size=4).filter(any), st.booleans())
def test_sketches_lie_about_as_far_apart_as_the_weights(sizes, alias):
    torch.manual_seed(0)
    weights = Flat([(str(at), torch.zeros(size)) for at, size in enumerate(sizes)], alias=alias)
    sketcher, change = Sketcher(weights), torch.randn(sum(sizes))
    sketcher.look()
    weights.add(change, 1.0)
    error = 0.2 if max(sizes) > 256 else 1e-5
    assert sketcher.look() == pytest.approx(float(change.norm()), rel=error)
    assert not sketcher.look() and sketcher.norm(change) == pytest.approx(float(change.norm()), rel=error)
