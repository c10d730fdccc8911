"""The plug-in interface as its manual shows it, through public names alone."""

import io
import re
import shlex
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

import decentralized
from decentralized import Callback, Correction, InputError, Share, read_run
from decentralized.sharing import Full
from tests.network import Network, Quadratics, Vector
from tests.runner.running import hashes

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/plug-ins.md").read_text(encoding="utf-8")
NOLOCO = f"{ROOT}/run/noloco.py:NoLoCo"
NEAREST = f"{ROOT}/run/own_mixing.py:Nearest"
ANTICIPATE = f"{ROOT}/run/own_correction.py:Anticipate"
PER_LINK = f"{ROOT}/run/own_sharing.py:PerLink"
PAIRS = {"spec": "complete", "schedule": "matching"}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def after_mixing(starts, rounds=1, **tables):
    network = Network(len(starts), init="keep", **tables)

    def script():
        with network.join(Vector(starts[decentralized.rank()])) as peer:
            for _ in range(rounds):
                peer.sync()

    return network.run(script).weights()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_the_manual_shows_the_files_as_they_are_and_its_script_runs(monkeypatch):
    *classes, script = blocks("python")
    files = [path.read_text(encoding="utf-8") for path in ROOT.glob("run/*.py")]
    assert len(classes) == 6
    for shown in classes:
        assert any(shown in file for file in files), shown
    monkeypatch.chdir(ROOT)
    exec(script, {})


@pytest.mark.parametrize(
    "line", [line for block in blocks("sh") for line in block.splitlines() if "--set" in line]
)
def test_the_commands_of_the_manual_learn(line, launched, monkeypatch):
    monkeypatch.chdir(ROOT)
    settings = dict(word.split("=") for word in shlex.split(line) if "=" in word)
    assert launched(settings | {"rounds": 30}, simulated=True)["accuracy"] > 0.8


@pytest.mark.parametrize("nodes", [4, 5])  # of five, one has no partner in each round
def test_noloco_equals_its_formula_with_both_means_taken_apart(nodes):
    alpha, beta, gamma, lr, steps = 0.4, 0.6, 0.9, 0.05, 3
    problem = Quadratics(nodes, length=6)
    sharing = {"method": NOLOCO, "momentum": alpha, "lr": beta, "gamma": gamma}
    network = Network(nodes, PAIRS, sharing=sharing).train(problem, 10, lr=lr, steps=steps)

    a, b = problem.a.double().numpy(), problem.b.double().numpy()
    slow, delta, met = np.zeros_like(b), np.zeros_like(b), set()
    for round in range(10):
        progress = (b - slow) * (1 - (1 - lr * a) ** steps)
        for node in range(nodes):
            pair = [node, *network.notes[node].rounds[round]["weights"]]
            met.add(frozenset(pair))
            apart = slow[node] - slow[pair].mean(0)
            delta[node] = alpha * delta[node] + beta * progress[pair].mean(0) - gamma * apart
        slow += delta
    assert max(map(len, met)) == 2 and len(met) > nodes
    np.testing.assert_allclose(network.weights(), slow, atol=1e-5)


def test_noloco_has_the_same_bits_in_processes_simulated_and_resumed(cli, launched, tmp_path):
    cli("run", ROOT / "run/noloco.toml", "--out=simulated", "--rounds=20", "--engine=simulate")
    same = {
        "graph.nodes": 4,
        "graph.spec": "complete",
        "graph.schedule": "matching",
        "sharing.method": NOLOCO,
    }
    launched(same | {"rounds": 8})
    launched(same | {"rounds": 20}, resume=True)
    simulated, resumed = read_run(tmp_path / "simulated"), read_run(tmp_path / "run")
    assert "resumed" in [event.kind for event in resumed.nodes[0].events]
    assert hashes(resumed.summary) == hashes(simulated.summary)
    assert resumed.summary["accuracy"] > 0.8


@pytest.mark.parametrize(
    "tables",
    [
        {"sharing": NOLOCO, "graph": PAIRS},
        {"sharing": PER_LINK},
        {"mixing": {"rule": NEAREST, "keep": 1}},
        {"correction": ANTICIPATE},
        {"correction": {"method": ANTICIPATE, "warmup": 2}},
    ],
)
def test_each_example_resumes_to_the_same_bits(tables):
    problem, states = Quadratics(4, length=12), {}

    def save(peer):
        if peer.round == 4:
            states[peer.rank] = peer.state_dict()

    unbroken = Network(4, **tables).train(problem, 9, after_round=save)
    resumed = Network(4, **tables).train(problem, 9, states=through_a_file(states))
    assert len(resumed.notes[0].rounds) == 5
    assert torch.equal(resumed.weights(), unbroken.weights())


def test_each_neighbour_gets_its_own_payload():
    starts = torch.tensor([[0.0] * 4, [3.0] * 4, [6.0] * 4])
    ends = after_mixing(starts, sharing=PER_LINK)  # in round 1, the link i-j has the coordinate 1 + i + j
    torch.testing.assert_close(ends, torch.tensor([[0.0, 0, 1, 2], [4, 3, 2, 3], [5, 6, 6, 4]]))


def test_the_own_rule_ignores_the_furthest_neighbour():
    starts = torch.tensor([[0.0], [3.0], [90.0]])
    ends = after_mixing(starts, sharing="full", mixing={"rule": NEAREST, "keep": 1})
    torch.testing.assert_close(ends, torch.tensor([[1.0], [2.0], [61.0]]))


def test_the_own_correction_equals_a_drift_that_forgets_as_fast_as_it_learns():
    problem = Quadratics(4, length=6)
    own, built_in = (
        Network(4, sharing="full", correction=correction).train(problem, 15)
        for correction in (
            {"method": ANTICIPATE, "rate": 0.2},
            {"method": "drift", "kappa": 0.2, "leak": 0.2},
        )
    )
    torch.testing.assert_close(own.weights(), built_in.weights())
    assert own.notes[0].rounds[-1]["shift_norm"] > 0


class Halving(Correction):
    def steer(self, before, mixed):
        return (before + mixed) / 2


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"sharing": "topk", "mixing": NEAREST}, "compares whole models"),
        ({"sharing": "full", "mixing": NEAREST, "correction": "tracking"}, "does not judge"),
        ({"sharing": "topk", "correction": ANTICIPATE}, "does not converge"),
        ({"sharing": "masked", "correction": Halving}, "holds at zero"),
    ],
)
def test_own_parts_have_the_limits_of_the_built_in_ones(tables, reason):
    with pytest.raises(InputError, match=reason):
        after_mixing(torch.zeros(3, 4), **tables)


def test_a_part_knows_its_node_and_its_hooks_run_in_the_order_of_the_manual():
    listed = re.findall(r"^\| `(\w+)\(", MANUAL.partition("## Hooks")[2].partition("###")[0], re.MULTILINE)
    calls, contexts = defaultdict(list), {}

    def spy(name):
        def hook(self, *arguments):
            contexts[self.context.node] = self.context
            calls[self.context.node].append(name)
            return getattr(Correction, name)(self, *arguments)

        return hook

    watching = type("Watching", (Correction,), {name: spy(name) for name in listed})
    Network(4, seed=7, correction=watching, samples=5).train(Quadratics(4, length=3), 1, steps=1)
    assert calls[1] == [*listed, "begin"]
    context = contexts[1]
    assert (context.node, context.size, context.neighbours, context.seed) == (1, 4, (0, 2), 7)
    assert (context.segments, context.rounds, context.local.samples) == ([("x", (3,))], 1, 5)
    assert all(f"`{field}`" in MANUAL.partition("## What a part knows")[2] for field in vars(context))


class Keeper(Callback):
    state = ("kept",)

    def __init__(self, kept=None):
        self.kept = kept


def test_nested_state_is_copied_when_saved_and_when_loaded():
    def nested():
        return {"past": [torch.ones(2), (np.ones(2),)], 3: [np.float64(0.5), b"", b"\xff", None]}

    def spoil(kept):
        kept["past"][0].zero_()
        kept["past"][1][0].fill(0)
        kept[3].clear()

    keeper = Keeper(nested())
    saved = keeper.state_dict()
    spoil(keeper.kept)
    saved = through_a_file(saved)
    for _ in range(2):
        keeper.load_state_dict(saved)
        assert repr(keeper.kept) == repr(nested()).replace("np.float64(0.5)", "0.5")
        spoil(keeper.kept)


def test_nested_state_comes_back_from_a_checkpoint(tmp_path):
    kept = {1: [torch.ones(2), np.arange(3)], "pair": (b"", 0.5)}

    def script(keeper):
        with decentralized.join(
            Vector([0.0]), checkpoint={"every": 1}, callbacks=[keeper], out=tmp_path
        ) as peer:
            peer.sync()
            peer.checkpoint()
        return keeper.kept

    script(Keeper(kept))
    assert repr(script(Keeper())) == repr(kept)


def test_the_state_of_an_object_is_copied_too():
    layer = torch.nn.Linear(1, 1)
    keeper, before = Keeper(layer), layer.bias.item()
    saved = keeper.state_dict()
    layer.bias.detach().add_(1)
    keeper.load_state_dict(saved)
    assert keeper.kept is layer and layer.bias.item() == before


@pytest.mark.parametrize("value", [{1}, deque(), defaultdict(int), np.random.default_rng(0), np.array(["a"])])
def test_state_that_cannot_be_saved_is_refused_by_name(value):
    class Odd(Correction):
        state = ("memory",)

        def __init__(self, settings, context, x):
            super().__init__(settings, context, x)
            self.memory = {"past": [value]}

    with pytest.raises(InputError, match=rf"Odd.memory\['past'\]\[0\]: .* {type(value).__name__}\."):
        after_mixing(torch.zeros(2, 1), rounds=0, correction=Odd)
    keeper = Keeper()
    keeper.kept = value
    with pytest.raises(InputError, match=r"Keeper\.kept: "):
        keeper.state_dict()


@pytest.mark.parametrize(("state", "message"), [("shift", "a tuple of names"), (("shfit",), "names 'shfit'")])
def test_a_wrong_list_of_state_is_refused_at_the_start(state, message):
    with pytest.raises(InputError, match=message):
        after_mixing(torch.zeros(2, 1), rounds=0, correction=type("Odd", (Correction,), {"state": state}))


@pytest.mark.parametrize("wrap", [lambda y: {"values": y.numpy()}, lambda y: lambda neighbour: {"values": y}])
def test_a_payload_that_is_not_bytes_is_refused_at_the_sender(wrap):
    class Raw(Full):
        def share(self, y, change, round):
            return Share(wrap(y), y)

    with pytest.raises(InputError, match=r"payload\['values'\] should be bytes"):
        after_mixing(torch.zeros(2, 3), sharing=Raw)


def test_settings_must_have_a_base_and_may_be_borrowed():
    with pytest.raises(InputError, match=r"should subclass Full\.Settings"):
        type("Odd", (Full,), {"Settings": type("Settings", (), {})})
    type("Borrower", (Full,), {"Settings": Full.Settings, "share": None})
    assert after_mixing(torch.tensor([[0.0], [2.0]]), sharing=Full.Settings()).tolist() == [[1.0], [1.0]]
