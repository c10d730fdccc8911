import pytest
import torch

from decentralized import rank, read_run
from decentralized.algorithms.flat import Segment
from decentralized.algorithms.hooks import Step
from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.parts import Context
from decentralized.algorithms.sharing.masked import Masked
from decentralized.algorithms.sharing.replicas import OutOfStep
from decentralized.codecs.indices import encode_indices
from decentralized.errors import InputError, WireError
from decentralized.peer.settings import PeerSettings
from tests.network import ONE_WAY, Network, Quadratics, Vector

START = torch.tensor([1.0, 1, 0, 0])
SPARSE = {"method": "masked", "sparsity": 0.7, "every": 3}
LINKS = {"timeout": 2, "start_timeout": 3}


def node(id, start=START, rounds=None, **settings):
    neighbours, segments = tuple({0, 1, 2} - {id}), [Segment("x", (len(start),))]
    context = Context(node=id, neighbours=neighbours, seed=0, segments=segments, rounds=rounds, size=3)
    return Masked(Masked.Settings(**{"sparsity": 0.5, **settings}), context, start)


def send(part, y, round=1):
    return part.share(y, torch.zeros_like(y), round).payload


def followed(part, model, optimizer):
    step = Step(FlatModel(model).weights, optimizer, START)
    optimizer.register_step_pre_hook(lambda *_: part.on_gradients(step))
    optimizer.register_step_post_hook(lambda *_: part.after_step(step))


def mix(ys, **settings):
    """Three nodes, each of which holds the weights that are not zero in its row."""
    parts = [node(id, **settings) for id in range(3)]
    for part, y in zip(parts, ys, strict=True):
        part.mask = (y != 0).float()
    payloads = [send(part, y) for part, y in zip(parts, ys, strict=True)]
    mixed = []
    for part, y in zip(parts, ys.clone(), strict=True):
        views = {other: part.receive(other, payloads[other]) for other in part.context.neighbours}
        mixed.append(part.settle(y, part.pull(y, views, {}, None), y).tolist())
    return parts, mixed


def test_each_weight_is_averaged_over_the_nodes_that_hold_it():
    parts, mixed = mix(torch.tensor([[2.0, 4, 0, 0], [5, 0, 7, 0], [8, 0, 1, 0]]), masks="own")
    assert mixed == [[5, 4, 0, 0], [5, 0, 4, 0], [5, 0, 4, 0]]
    assert [part.metrics()["mask_overlap"] for part in parts] == [0.5, 0.75, 0.75]


@pytest.mark.parametrize(("lone", "agreed"), [(6, [5, 0, 4, 0]), (-9, [5, -9, 0, 0])])
def test_nodes_agree_on_the_weights_with_the_largest_sum(lone, agreed):
    parts, mixed = mix(torch.tensor([[2.0, lone, 0, 0], [5, 0, 7, 0], [8, 0, 1, 0]]))
    assert mixed == [agreed] * 3
    assert all(part.mask.tolist() == [weight != 0 for weight in agreed] for part in parts)


def test_only_active_values_travel_and_the_mask_only_when_it_changed():
    part = node(0)
    assert {name: len(data) for name, data in send(part, START).items()} == {
        "indices": 0,
        "tag": 4,
        "values": 8,
    }
    part.mask = torch.tensor([0.0, 1, 1, 0])
    assert len(send(part, START)["indices"]) and not len(send(part, START)["indices"])


@pytest.mark.parametrize(
    ("round", "settings", "flipped"),
    [
        (10, {"rounds": 30}, 225),  # 0.15 (1 + cos 60°)
        (20, {"rounds": 30}, 75),
        (30, {"rounds": 30}, 0),
        (11, {"rounds": 30}, 0),
        (20, {"rounds": 900, "until": 30}, 75),
        (50, {"rounds": 900, "until": 30}, 0),
        (10, {}, 150),
    ],
)
def test_the_share_that_is_dropped_follows_a_cosine(round, settings, flipped):
    y = torch.arange(2000.0)
    part = node(0, y, **settings)
    part.begin(round)
    part.share(y, torch.arange(2000.0) + 1, round)  # with no optimizer, the change stands for the gradient
    x = part.settle(y, torch.zeros(2000), y)
    assert part.mask.nonzero()[:, 0].tolist() == [*range(1000 - flipped, 1000), *range(1000 + flipped, 2000)]
    assert not x[: 1000 + flipped].any() and x[1000 + flipped :].all()


def test_inactive_weights_and_their_moments_are_zero_after_every_step_and_their_gradients_regrow():
    model, part = Vector([1, 0.5, 0, 0]), node(0, every=1, drop=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    followed(part, model, optimizer)
    for gradient in ([1.0, 1, 5, 2], [1.0, 1, -4, 2]):  # the third is the steeper only step by step
        model.x.grad = torch.tensor(gradient)
        optimizer.step()
        for held in (model.x, optimizer.state[model.x]["exp_avg"], optimizer.state[model.x]["exp_avg_sq"]):
            assert (held != 0).tolist() == [True, True, False, False]
    y = model.x.detach()
    send(part, y)
    assert part.settle(y, torch.zeros(4), y).tolist() == pytest.approx([0.98, 0, 0, 0])
    assert part.mask.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(("boost", "after"), [(1, 0.8), (0, 0.9)])
def test_half_the_weights_take_twice_the_step(boost, after):
    model = Vector(START)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    followed(node(0, boost=boost), model, optimizer)
    model.x.grad = torch.ones(4)
    optimizer.step()
    assert model.x.tolist() == pytest.approx([after, after, 0, 0])


@pytest.mark.parametrize(
    "damage",
    [
        {"values": bytes(12)},
        {"values": torch.tensor([1, torch.nan]).numpy().tobytes()},
        {"indices": encode_indices(torch.tensor([3]).numpy())},
        {"indices": encode_indices(torch.tensor([0, 4]).numpy())},
        {"indices": b"rubbish"},
    ],
)
def test_a_damaged_message_is_refused_and_leaves_no_trace(damage):
    sender, receiver = node(0), node(1)
    sender.mask = torch.tensor([0.0, 1, 0, 1])
    payload = send(sender, START)
    with pytest.raises(WireError):
        receiver.receive(0, {**payload, **damage})
    assert receiver.receive(0, payload).indices.tolist() == [1, 3]


def test_only_a_lost_change_of_mask_needs_a_snapshot():
    sender, receiver = node(0), node(1)
    send(sender, START)
    assert receiver.receive(0, send(sender, START)).indices.tolist() == [0, 1]
    sender.mask = torch.tensor([0.0, 1, 0, 1])
    send(sender, START)
    with pytest.raises(OutOfStep):
        receiver.receive(0, send(sender, START))
    receiver.replicas.restore(0, sender.replicas.snapshot())
    assert receiver.receive(0, send(sender, START)).indices.tolist() == [1, 3]


def test_a_snapshot_with_too_many_weights_is_never_mixed_in():
    sender, receiver = node(0), node(1)
    tag = sender.replicas.snapshot()[:4]
    receiver.replicas.restore(0, tag + torch.ones(4).numpy().tobytes())
    with pytest.raises(WireError, match="a mask of 4 weights"):
        receiver.receive(0, send(sender, START))


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"correction": "drift"}, "sum to zero"),
        ({"correction": "tracking"}, "sum to zero"),
        ({"correction": "outer"}, "holds at zero"),
        ({"mixing": "median"}, "its own averaging"),
        ({"mixing": "clipped"}, "its own averaging"),
        ({"mixing": "loss"}, "its own averaging"),
        ({"mixing": {"weights": "samples"}}, "its own averaging"),
        ({"mixing": {"weights": "heterogeneity"}}, "its own averaging"),
        ({"privacy": {"clip": 1, "noise": 1}}, "raw gradients"),
        ({"schedule": ONE_WAY}, "static"),
    ],
)
def test_unsound_combinations_are_refused(tables, reason):
    with pytest.raises(InputError, match=reason):
        PeerSettings.parse(sharing="masked", **tables)


def sparse_problem(nodes):
    """Only 8 of the 40 coordinates matter."""
    problem = Quadratics(nodes, skew=0)
    problem.b[:] = 0
    problem.b[:, ::5] = 2
    return problem


def test_a_network_finds_the_weights_that_matter(tmp_path):
    problem = sparse_problem(4)
    network = Network(4, sharing=SPARSE, out=tmp_path / "run").train(problem, 60)
    assert network.error(problem.optimum()) < 0.01
    assert {len(indices) for _, indices in read_run(tmp_path / "run").nodes[0].shared().indices()} == {12}


def test_it_works_with_no_optimizer():
    problem, network = sparse_problem(3), Network(3, sharing=SPARSE)

    def program():
        model = Vector(torch.zeros(40))
        with network.join(model) as peer:
            for _ in range(60):
                model.x.detach().sub_(0.2 * problem.gradient(rank(), model.x))
                peer.sync()
                assert model.x.count_nonzero() <= 12

    assert network.run(program).error(problem.optimum()) < 0.01


def test_a_state_from_before_there_was_a_choice_of_masks_loads():
    network = Network(2, sharing=SPARSE)

    def program():
        with network.join(Vector(torch.arange(40.0))) as peer:
            state = peer.state_dict()
            state["identity"]["sharing.masks"] = "own"
            with pytest.raises(InputError, match=r"sharing\.masks"):
                peer.load_state_dict(state)
            del state["identity"]["sharing.masks"]
            peer.load_state_dict(state)
            peer.sync()
            loaded.append(peer.round)

    loaded = []
    network.run(program)
    assert loaded == [1, 1]


def test_a_late_node_learns_the_masks_and_is_heard():
    late = {"step_ms": 50, "crashes": [{"node": 0, "at": 0, "restart": 8.5}]}
    problem = sparse_problem(3)
    network = Network(3, sharing=SPARSE, network=LINKS, simulation=late).train(problem, 70, lr=0.05)
    assert network.notes[0].rounds[0]["round"] > 50
    assert all(
        len(notes.rounds[-1]["weights"]) == 2 and not notes.about("refused")
        for notes in network.notes.values()
    )
    assert network.error(problem.optimum()) < 0.01
