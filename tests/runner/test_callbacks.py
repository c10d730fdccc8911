"""Long runs, faulty nodes, personalization and privacy, with real nodes on the digits."""

import json
import math
import pstats

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import decentralized
from decentralized.algorithms.hooks import Update
from decentralized.errors import InputError
from decentralized.peer.validation import Votes, rounds_to_spread
from decentralized.records.read import read_run
from decentralized.runner.callbacks import Sabotage
from decentralized.runner.experiment import Experiment
from decentralized.runner.tables import FaultySettings, ScheduleSettings, rate_by_round
from decentralized.tasks.task import Placement
from decentralized.topology import GraphSettings
from tests.network import Network, Quadratics

LINE = {"graph.spec": "line", "graph.nodes": 3, "model.hidden": [16]}


def hashes(summary):
    return [node["model_sha256"] for node in summary["nodes"]]


def events(folder, kind):
    return [
        [(e.round, e.detail) for e in n.events if e.kind == kind] for n in read_run(folder).nodes.values()
    ]


def forget_the_end(folder):
    """As if the run had crashed just before its last checkpoint."""
    for node in (folder / "nodes").iterdir():
        max((node / "checkpoints").iterdir()).unlink()


@pytest.mark.parametrize(
    ("table", "rates"),
    [
        ({"shape": "linear", "final": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"shape": "cosine", "warmup": 2}, [0.5, 1, 1, 0.5]),
        ({"shape": "step", "every": 1, "final": 0.2}, [1, 0.5, 0.25, 0.2]),
    ],
)
def test_schedules(table, rates):
    assert list(map(rate_by_round(ScheduleSettings.parse(table), 4), range(1, 5))) == pytest.approx(rates)


@pytest.mark.parametrize(("spec", "rounds"), [("line", 7), ("ring", 4), ("complete", 1)])
def test_a_poll_lasts_as_many_rounds_as_the_graph_is_wide(spec, rounds):
    graph = GraphSettings.parse({"spec": spec, "nodes": 8})
    assert rounds_to_spread(graph.make_schedule(graph.build(0), 0)) == rounds


def test_the_schedule_and_gradient_clipping_set_the_length_of_a_step(launched, tmp_path):
    steps = {"train.local_steps": 1, "train.lr": 0.5, "schedule.shape": "linear", "gradient.clip": 0.01}
    launched({**LINE, **steps, "rounds": 4, "correction.method": "none"})
    columns = read_run(tmp_path / "run").nodes[0].columns
    assert columns["lr"] == pytest.approx([0.5, 0.375, 0.25, 0.125])
    assert columns["update_norm"] == pytest.approx(0.01 * columns["lr"], rel=0.01)
    assert (columns["gradient_norm"] > 0.1).all() and (columns["seconds_train"] > 0).all()


@pytest.mark.parametrize(("sharing", "spike"), [("delta", 300), ("full", 1e30)])
def test_falling_back_recovers_from_a_spike_in_the_learning_rate(launched, tmp_path, sharing, spike):
    (tmp_path / "rate.py").write_text(f"def spike(round, rounds): return {spike} if round == 27 else 1")
    run = {**LINE, "rounds": 45, "sharing.method": sharing, "train.lr": 0.2, "validation.every": 5}
    run |= {"schedule.shape": f"{tmp_path}/rate.py:spike", "checkpoint.every": 31, "sharing.guard": 0}
    ruined = launched(run, out="ruined", status="complete" if spike < 1e9 else "failed")
    saved = launched(run | {"validation.fall_back": 0.2})
    assert (ruined["accuracy"] or 0) < 0.5 < 0.85 < saved["accuracy"]
    assert events(tmp_path / "run", "fell back") == [[(32, "to the model of round 25")]] * 3
    forget_the_end(tmp_path / "run")  # the checkpoint that is left was written during the poll
    assert hashes(launched(run | {"validation.fall_back": 0.2}, resume=True)) == hashes(saved)


def test_all_nodes_decay_and_stop_in_the_same_round_and_keep_their_models(launched, tmp_path):
    run = {**LINE, "rounds": 5000, "data.partition": "shards", "checkpoint.keep_every": 10}
    run |= {"sharing.method": "full", "gradient.clip": 1e-2, "train.lr": 50, "train.local_steps": 1}
    run |= {"validation": {"every": 3, "plateau": 1, "factor": 0.1, "stop": 3, "metric": "accuracy"}}
    summary = launched(run | {"eval.every": 7})
    (last,) = {node["rounds"] for node in summary["nodes"]}
    plateaus = events(tmp_path / "run", "plateau")
    assert last < 500 and len(plateaus[0]) >= 3 and plateaus == plateaus[:1] * 3

    node, folder = read_run(tmp_path / "run").nodes[0], tmp_path / "run/nodes/0"
    logged = {name: node.rounds[~np.isnan(column)].tolist() for name, column in node.columns.items()}
    assert logged["validation_loss"] == [*range(3, last, 3), last]
    assert logged["accuracy"] == [*range(7, last, 7), last]
    decays = sum(round < last for round, _ in plateaus[0])
    assert node.columns["update_norm"][[0, -1]] == pytest.approx([0.5, 0.5 * 0.1**decays], rel=0.02)
    assert node.latest("best_round") == node.rounds[np.nanargmax(node.columns["validation_accuracy"])]
    assert sorted(int(kept.parent.name) for kept in folder.glob("rounds/*/model.safetensors")) == [
        *range(10, last + 1, 10)
    ]
    assert (folder / "best/model.safetensors").read_bytes() != (folder / "model.safetensors").read_bytes()
    assert hashes(launched(run, resume=True)) == hashes(summary)


def test_a_neighbour_with_shuffled_labels_gets_little_weight(launched, tmp_path):
    faulty = {"faulty.nodes": 2, "faulty.kind": "labels", "mixing.rule": "loss", "sharing.method": "full"}
    summary = launched({**faulty, "graph.spec": "complete", "rounds": 30, "train.lr": 0.3})
    weights = read_run(tmp_path / "run").nodes[0].weights
    assert weights[2] < 1 / 6 < weights[1]
    assert [node.get("faulty") for node in summary["nodes"]] == [None, None, "labels"]
    assert summary["honest_accuracy"] == pytest.approx(np.mean([n["accuracy"] for n in summary["nodes"][:2]]))


@pytest.mark.parametrize(
    ("kind", "length", "cosine"), [("flip", 1, -1), ("scale", 10, 1), ("noise", 101**0.5, 0.1)]
)
def test_what_a_faulty_node_makes_of_its_update(kind, length, cosine):
    x, shift, honest = torch.randn(3, 20_000, generator=torch.Generator().manual_seed(0))
    sabotage = Sabotage(FaultySettings(nodes=[0], kind=kind), node=0, seed=0)
    spoiled = sabotage.protect(Update(1, x, x + honest + shift, shift)) - x - shift
    assert float(spoiled.norm() / honest.norm()) == pytest.approx(length, rel=0.01)
    assert float(torch.cosine_similarity(spoiled, honest, dim=0)) == pytest.approx(cosine, abs=0.03)


def test_private_layers_stay_home_and_the_personal_model_beats_the_shared_one(launched, tmp_path):
    run = {"graph.spec": "complete", "data.partition": "shards", "rounds": 12, "sharing.method": "full"}
    summary = launched(run | {"personal.method": "apfl"}, out="apfl")
    assert summary["personal_accuracy"] > summary["validation_accuracy"] + 0.03
    assert (
        summary["personal_alpha"] != 0.75 and (tmp_path / "apfl/nodes/0/personal/model.safetensors").is_file()
    )

    *_, head = sorted(load_file(tmp_path / "apfl/nodes/0/model.safetensors"))
    layer = head.rpartition(".")[0]
    assert launched(run | {"personal.layers": layer})["bytes_sent"] < 0.9 * summary["bytes_sent"]
    first, second = (load_file(tmp_path / f"run/nodes/{node}/model.safetensors") for node in (0, 1))
    for name in first:
        assert torch.allclose(first[name], second[name], atol=1e-5) != name.startswith(f"{layer}.")


def test_replay_teaches_a_node_the_classes_that_it_lacks(launched):
    run = {"data.partition": "shards", "sharing.method": "none", "rounds": 15, "train.lr": 0.3}
    replay = {"replay.samples": 100, "replay.steps": 5}
    assert launched(run | replay)["accuracy"] > launched(run, out="plain")["accuracy"] + 0.2


def test_everything_at_once_resumes_bit_for_bit(launched, tmp_path):
    run = {**LINE, "rounds": 14, "checkpoint.every": 7, "data.partition": "dirichlet", "train.momentum": 0.5}
    run |= {
        "mixing": {"rule": "loss", "source": "reported", "weights": "heterogeneity", "agreement": True},
        "correction": {"method": "outer", "warmup": 2},
        "participation": {"count": 2},
        "privacy": {"clip": 0.5},
        "faulty": {"nodes": [1], "kind": "noise", "factor": 1},
        "personal": {"method": "apfl"},
        "validation": {"every": 3, "plateau": 1, "fall_back": 0},
        "schedule": {"shape": "cosine", "warmup": 2},
        "gradient": {"clip": 1},
        "replay": {"steps": 2},
    }
    whole = launched(run)
    personal = (tmp_path / "run/nodes/0/personal/model.safetensors").read_bytes()
    forget_the_end(tmp_path / "run")
    assert hashes(launched(run, resume=True)) == hashes(whole)
    assert (tmp_path / "run/nodes/0/personal/model.safetensors").read_bytes() == personal
    assert events(tmp_path / "run", "resumed")[0] == [(7, "from the checkpoint of round 7")]


def test_the_command_states_epsilon_counts_repeated_rounds_and_writes_a_profile(cli, launched, tmp_path):
    pytest.importorskip("opacus")
    run = {**LINE, "rounds": 8, "checkpoint.every": 5, "privacy.clip": 0.1, "privacy.noise": 20}
    first = launched(run)
    forget_the_end(tmp_path / "run")
    printed = cli("run", "--resume", "--out", "run", "--profile").stdout
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    account = json.loads((tmp_path / "run/nodes/0/privacy.json").read_text())
    assert account["load"] == pytest.approx((8 + 3) * (2 / 20) ** 2) and summary["epsilon"] > first["epsilon"]
    assert f"epsilon {summary['epsilon']:.4g} at delta 1e-05" in printed
    assert (
        "sync" in pstats.Stats(str(tmp_path / "run/nodes/0/profile.pstats")).get_stats_profile().func_profiles
    )

    (tmp_path / "run/nodes/0/privacy.json").write_text("{")
    damaged = launched(run | {"rounds": 9, "network.timeout": 1}, resume=True, status="degraded")
    assert "privacy spent so far is unknown" in damaged["nodes"][0]["reason"]


def test_a_script_gives_its_counts_and_private_layers(launched):
    script = """
        import torch, decentralized
        rank = decentralized.rank()
        model = torch.nn.ModuleDict({"body": torch.nn.Linear(1, 1), "head": torch.nn.Linear(1, 1)})
        for parameter in model.parameters():
            parameter.data.fill_(rank)
        options = dict(sharing="full", mixing={"weights": "samples"}, init="keep")
        with decentralized.join(model, samples=[1, 2, 7][rank], private="head", **options) as peer:
            for _ in range(40):
                peer.sync()
            peer.log(body=model["body"].bias, head=model["head"].bias)
    """
    nodes = launched(script=script)["nodes"]
    assert [node["body"] for node in nodes] == pytest.approx([1.6] * 3, abs=1e-4)
    assert [node["head"] for node in nodes] == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mixing": {"weights": "samples"}}, r"needs join\(..., samples=...\)"),
        ({"mixing": {"weights": "samples"}, "samples": 3}, "join needs the optimizer"),
        ({"mixing": "loss"}, r"needs join\(..., loss=...\)"),
        ({"privacy": {"gate": 1}, "audit": math.hypot}, "join needs the optimizer"),
        ({"class_counts": [1.5]}, "whole numbers"),
        ({"private": ["wieght"]}, "Did you mean 'weight'"),
        ({"private": "*"}, "but private ones"),
    ],
)
def test_join_says_what_it_lacks(options, reason):
    with pytest.raises(InputError, match=reason):
        decentralized.join(torch.nn.Linear(1, 1), **options)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"privacy.audit": True}, "does not measure what an update reveals"),
        ({"faulty.nodes": [8], "faulty.kind": "flip"}, "no node 8"),
        ({"faulty.nodes": 1, "faulty.kind": "reverse", "sharing.method": "full"}, "needs sharing.method"),
        ({"validation.stop": 2, "network.mode": "async"}, "need network.mode = 'sync'"),
        ({"personal.layers": "1", "consolidate": {}}, "consolidate cannot go with private layers"),
        ({"replay.steps": 1, "sharing.method": "masked"}, "holds at zero"),
        ({"mixing.weights": "heterogeneity", "train.loss": "mse"}, "needs classes"),
        ({"schedule.shape": "missing.py:rate"}, "schedule.shape"),
        ({"script.path": "a.py", "schedule.warmup": 1}, "a loop of its own"),
        ({"task": "rl", "replay.steps": 1}, "reads no trusted data"),
    ],
)
def test_what_cannot_work_is_refused_before_the_start(settings, reason):
    with pytest.raises(InputError, match=reason):
        Experiment.read(None, settings).peer_settings()


def test_trusted_data_comes_from_a_file_and_must_have_known_classes(tmp_path):
    for name, labels in {"0": "ab", "1": "bc", "good": "ac", "bad": "az"}.items():
        (tmp_path / f"{name}.csv").write_text(
            "x,label\n" + "".join(f"{i},{labels[i % 2]}\n" for i in range(10))
        )

    def prepare(replay):
        tables = Experiment.read(None, {"data.path": f"{tmp_path}/{{node}}.csv", "replay": replay}).tables
        return tables.prepare(Placement.of([0, 1], 2), 0)

    assert len(prepare({"path": f"{tmp_path}/good.csv"}).recipe.trusted.samples) == 10
    for replay, reason in [
        ({}, "missing"),
        ({"path": f"{tmp_path}/bad.csv"}, "no class 'z'"),
        ({"path": "no.csv"}, "no such"),
    ]:
        with pytest.raises(InputError, match=reason):
            prepare(replay)


def test_a_late_node_neither_holds_up_a_poll_nor_hangs_on_the_means():
    polls, means = {}, {}

    def arguments(node):
        connection = decentralized.connect(network={"start_timeout": 1})
        polls[node] = Votes(connection, silent=False)
        return {"samples": node + 1, "connection": connection}

    def vote(peer):
        if peer.round % 5 == 0:
            polls[peer.rank].open(peer.round, {peer.rank: float(peer.rank)})
        if peer.round % 5 == 3:
            means[peer.rank, peer.round] = polls[peer.rank].close()

    late = {"step_ms": 50, "crashes": [{"node": 3, "at": 0, "restart": 3}]}
    network = Network(4, "line", simulation=late, arguments=arguments, mixing={"weights": "samples"})
    network.train(Quadratics(4), 40, after_round=vote)
    assert network.finished.keys() == {0, 1, 2, 3} and max(network.finished.values()) < 10
    assert [means[node, 8] for node in range(3)] == [1.0] * 3
    assert [means[node, 38] for node in range(4)] == [1.5] * 4
