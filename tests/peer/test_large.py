"""Other devices, coarse weights, overlap, and models that travel in pieces. All are simulated."""

import tracemalloc

import pytest
import torch
from torch import nn

import decentralized
from analysis.device import DEVICE, Accelerator
from tests.network import Network, Quadratics, Vector

SLOW = {"latency_ms": 20}  # as long as a round's two steps


def classifier(device="cpu", rounds=8, **arguments):
    """Returns a node's final weights, and the bytes that crossed in its later rounds, over the model's."""
    with Accelerator() as accelerator:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 600), nn.BatchNorm1d(600), nn.ReLU(), nn.Linear(600, 200)).to(
            device
        )
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        torch.manual_seed(decentralized.rank())
        x, y = torch.randn(16, 300).to(device), torch.randn(16, 200).to(device)
        with decentralized.join(model, optimizer, local_steps=2, rounds=rounds, **arguments) as peer:
            counts = {}
            while not peer.done:
                counts.setdefault(peer.round, accelerator.crossed)
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
            crossed = (accelerator.crossed - counts[4]) / (rounds - 4)
        weights = torch.cat([parameter.detach().cpu().reshape(-1) for parameter in model.parameters()])
        return weights, crossed / weights.nbytes, float((model(x) - y).detach().square().mean())


@pytest.mark.parametrize("overlap", [False, True])
def test_a_device_trains_as_the_cpu_does_and_little_crosses(overlap):
    def script():
        return classifier(DEVICE if decentralized.rank() else "cpu")

    mixed = decentralized.simulate(script, 2, network={"overlap": overlap})
    plain = decentralized.simulate(classifier, 2, network={"overlap": overlap})
    assert torch.equal(mixed[0][0], mixed[1][0]) and 0 < mixed[1][1] < 0.1
    assert mixed[1][2] == pytest.approx(plain[1][2], rel=0.05)


@pytest.mark.parametrize("tables", [{"sharing": "delta"}, {"correction": "momentum", "sharing": "broadcast"}])
def test_what_needs_main_memory_works_with_a_model_on_a_device(tables):
    on_device = decentralized.simulate(lambda: classifier(DEVICE, 5, **tables), 2)
    assert on_device[0][2] == pytest.approx(
        decentralized.simulate(lambda: classifier("cpu", 5, **tables), 2)[0][2], rel=0.05
    )


@pytest.mark.parametrize(
    "tables",
    [
        *(
            {"sharing": name}
            for name in ("broadcast", "delta", "full", "none", "topk", "jwins", "random", "choco")
        ),
        {"sharing": "masked"},
        {"sharing": "delta", "network": {"mode": "async"}},
        {"sharing": "full", "correction": "outer", "mixing": "median"},
        {"privacy": {"clip": 1, "noise": 1e-6}},
        {"network": {"overlap": 1}},
    ],
    ids=str,
)
def test_the_default_device_changes_nothing(tables, tmp_path):
    problem = Quadratics(3, length=64)

    def script(default):
        model = Vector(torch.ones(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with (
            torch.device(default),
            decentralized.join(
                model, optimizer, local_steps=2, rounds=4, checkpoint={"every": 2}, **tables
            ) as peer,
        ):
            while not peer.done:
                model.x.grad = problem.gradient(peer.rank, model.x.view(-1)).view(8, 8)
                optimizer.step()
                peer.checkpoint()
            peer.state_dict()
        return model.x.detach()

    usual, other = (
        decentralized.simulate(lambda d=d: script(d), 3, out=tmp_path / d) for d in ("cpu", "meta")
    )
    assert torch.allclose(torch.stack(usual), torch.stack(other), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_below_the_weights_precision_add_up(dtype):
    """One node of eight moves a weight, by the least that it can, so each update is an eighth of that."""
    least = torch.finfo(dtype).eps

    def script():
        model = Vector(torch.ones(50)).to(dtype)
        with decentralized.join(
            model, correction="none", sharing={"method": "broadcast", "guard": 0}
        ) as peer:
            for _ in range(40):
                model.x.data[peer.rank :: 8] += least
                peer.sync()
        return model.x.float()

    for weights in decentralized.simulate(script, 8):
        assert torch.equal(weights, torch.full((50,), 1 + 5 * least))


def test_the_drift_correction_of_coarse_weights_is_not_rounded_away():
    problem, errors = Quadratics(4), []
    for correction in ({"method": "none"}, {"method": "drift", "kappa": 0.1, "leak": 0.02}):

        def script(correction=correction):
            model = Vector(torch.zeros(40)).bfloat16()
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            sharing = {"method": "broadcast", "alpha": 0.2}
            with decentralized.join(model, optimizer, sharing=sharing, correction=correction) as peer:
                for _ in range(600):
                    model.x.grad = problem.gradient(peer.rank, model.x).bfloat16()
                    optimizer.step()
            return float((model.x.detach() - problem.optimum()).square().mean().sqrt())

        errors.append(decentralized.simulate(script, 4)[0])
    assert errors[1] < errors[0] / 2


def test_steps_that_touch_few_weights_count():
    def script():
        torch.manual_seed(0)
        model = nn.Embedding(50_000, 4, sparse=True)
        optimizer, row = torch.optim.SGD(model.parameters(), 0.1), torch.tensor([777 + decentralized.rank()])
        with decentralized.join(model, optimizer, local_steps=2):
            for _ in range(200):
                optimizer.zero_grad()
                (model(row) - 3).square().sum().backward()
                optimizer.step()
        return model.weight.detach()[777:779]

    assert torch.allclose(decentralized.simulate(script, 2)[0], torch.tensor(3.0), atol=0.1)


@pytest.mark.parametrize("overlap", [True, 1])
def test_overlap_gives_the_same_bits_on_any_links_and_finds_the_optimum(overlap):
    problem = Quadratics(5, skew=0.3)
    runs = [
        Network(5, simulation=faults, network={"overlap": overlap, **links}).train(problem, 150)
        for faults, links in (({}, {}), ({"jitter_ms": 80, "step_ms": [1, 30]}, {"loss": 0.1, **SLOW}))
    ]
    assert len(torch.cat([run.weights() for run in runs]).unique(dim=0)) == 1
    assert runs[0].error(problem.optimum()) < 0.05


def test_with_overlap_a_round_takes_as_long_as_its_steps_although_nodes_relay():
    def seconds(overlap):
        links = {"latency_ms": 6, "overlap": overlap}  # three hops take nearly as long as two steps
        rounds = Network(4, "line", network=links).train(Quadratics(4), 60).notes[0].rounds
        return (rounds[-1]["time"] - rounds[9]["time"]) / 50

    assert seconds(True) == pytest.approx(0.02, rel=0.01) and seconds(False) > 0.035


@pytest.mark.parametrize("overlap", [True, 1])
def test_a_resume_in_the_midst_of_overlap_gives_the_bits_of_an_unbroken_run(overlap):
    problem, states, tables = (
        Quadratics(3),
        {},
        {"network": {"overlap": overlap, **SLOW}, "sharing": {"alpha": 0.3}},
    )

    def keep(peer):
        if peer.round == 5:
            states[peer.rank] = peer.state_dict()

    unbroken = Network(3, **tables).train(problem, 12, after_round=keep)
    assert torch.equal(unbroken.weights(), Network(3, **tables).train(problem, 12).weights())
    assert torch.equal(unbroken.weights(), Network(3, **tables).train(problem, 12, states=states).weights())


def test_overlap_is_refused_where_nodes_average_with_neighbours():
    with pytest.raises(decentralized.InputError, match="overlap needs"):
        Network(2, sharing="delta", network={"overlap": True}).train(Quadratics(2), 2)


def test_a_model_is_fetched_and_saved_without_a_copy_in_memory(tmp_path):
    """Python's and NumPy's memory is traced, which holds all that is sent, received or written."""
    size = 2**22

    def script(side):
        model = nn.ParameterList([torch.full((side, side), float(decentralized.rank()))])
        sharing = {"method": "broadcast", "alpha": 1e-5}
        late = {"checkpoint": {"every": 10}, "network": {"timeout": 2, "start_timeout": 3}, "rounds": 25}
        with decentralized.join(model, sharing=sharing, **late) as peer:
            while not peer.done:
                model[0].data[peer.round] += 1
                peer.sync()
                peer.checkpoint()
        joined = [event.detail for event in peer.events if event.kind == "joined"]
        return model[0].detach(), joined, tracemalloc.get_traced_memory()[1]

    faults = {"step_ms": 1000, "crashes": [{"node": 1, "at": 0, "restart": 14.0}]}
    decentralized.simulate(lambda: script(2**8), 2, simulation=faults, out=tmp_path / "all is imported")
    tracemalloc.start()
    try:
        first, second = decentralized.simulate(
            lambda: script(2**11), 2, simulation=faults, out=tmp_path / "run"
        )
    finally:
        tracemalloc.stop()
    assert torch.equal(first[0], second[0]) and any("common model" in detail for detail in second[1])
    assert max(first[2], second[2]) < 2 * size + 4 * size  # each node's counts of what it shared, and a model


def descend(model, optimizer, problem, steps):
    for _ in range(steps):
        model.x.grad = problem.gradient(decentralized.rank(), model.x)
        optimizer.step()


@pytest.mark.parametrize("overlap", [False, True, 1])
def test_buffers_see_every_step(overlap):
    problem, network = Quadratics(3), Network(3, network={"overlap": overlap})

    def script():
        model = Vector(torch.zeros(problem.length))
        model.register_buffer("seen", torch.zeros(1))
        with network.join(model, optimizer := torch.optim.SGD(model.parameters(), 0.02)):
            for _ in range(40):
                model.seen += decentralized.rank()
                descend(model, optimizer, problem, 1)
        return float(model.seen)

    assert network.run(script).results == [pytest.approx(40)] * 3


def test_with_overlap_a_node_that_has_waited_for_the_others_goes_on_unharmed():
    problem, network = Quadratics(3, skew=0), Network(3, network={"overlap": True}, sharing={"alpha": 0.2})

    def script():
        model = Vector(torch.zeros(problem.length))
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with network.join(model, optimizer, local_steps=2) as peer:
            descend(model, optimizer, problem, 200 if peer.rank else 4)
            peer.average(loss=0)
            descend(model, optimizer, problem, 10)

    assert network.run(script).error(problem.optimum()) < 0.03


@pytest.mark.parametrize("overlap", [True, 1])
def test_with_overlap_weights_that_all_load_give_the_same_bits_at_any_speeds(overlap):
    def train(simulation):
        problem, network = Quadratics(3), Network(3, simulation=simulation, network={"overlap": overlap})

        def script():
            model = Vector(torch.zeros(problem.length))
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            with network.join(model, optimizer, local_steps=2):
                descend(model, optimizer, problem, 10)
                model.load_state_dict({"x": torch.ones(problem.length)})
                descend(model, optimizer, problem, 10)

        network.run(script)
        assert not any(notes.about("joined") for notes in network.notes.values())
        return network.weights()

    assert torch.equal(train({}), train({"step_ms": [1, 30, 5], "jitter_ms": 15}))


def test_a_resume_just_after_a_round_has_landed_gives_the_bits_of_an_unbroken_run():
    problem, states = Quadratics(3), {}

    def train():
        network = Network(3, network={"overlap": 1}, sharing={"alpha": 0.2})

        def script():
            model, saved = Vector(torch.zeros(problem.length)), states.get(decentralized.rank())
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            with network.join(model, optimizer, local_steps=4, state=saved) as peer:
                if not saved:
                    descend(model, optimizer, problem, 22)
                    states[peer.rank] = peer.state_dict()
                descend(model, optimizer, problem, 26)

        return network.run(script).weights()

    assert torch.equal(train(), train())
