"""The user's own loop, in real processes."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import decentralized
from decentralized import InputError, read_run

EXAMPLES = Path(__file__).parents[2] / "run"
TRACE = """
import json, sys, torch, decentralized
trace, node = json.load(open(sys.argv[1])), decentralized.rank()
model = torch.nn.ParameterList([torch.tensor(trace["initial"])])
with decentralized.join(model, sharing=trace["sharing"], log={"save_shared": True}) as peer:
    for changes, expected in zip(trace["changes"], trace["expected"]):
        model[0].data += torch.tensor(changes[node])
        peer.sync()
        peer.log(error=(model[0] - torch.tensor(expected[node])).abs().max())
"""


@pytest.mark.parametrize(
    "name", ["full", "topk", "topk_accumulation", "topk_averaging_changes", "topk_wavelet"]
)
def test_the_traces_of_decentralizepy(name, reference, launched, tmp_path):
    path = reference / "traces" / f"{name}.json"
    trace = json.loads(path.read_text())
    (tmp_path / "g.edges").write_text("".join(f"{u} {v}\n" for u, v in trace["edges"]))
    graph = {"graph.file": str(tmp_path / "g.edges"), "graph.nodes": trace["nodes"]}
    launched(graph | {"script.args": [str(path)]}, TRACE)
    for node, history in read_run(tmp_path / "run").nodes.items():
        assert len(history.rounds) == len(trace["changes"]) and history.columns["error"].max() < 1e-4
        if name != "full":
            assert [sent.tolist() for _, sent in history.shared().indices()] == [
                sorted(t[node]) for t in trace["sent"]
            ]


@pytest.mark.parametrize("method", [None, "spawn"])
def test_a_script_with_no_main_guard_and_all_the_trimmings(method, launched, tmp_path):
    script = """
    import torch, decentralized
    from torch.utils.data import DataLoader, TensorDataset
    x = torch.randn(96, 4)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    loader = DataLoader(data, 8, num_workers=1, multiprocessing_context="fork")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Linear(4, 1).to(device)
    compiled = torch.compile(model, backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    scaler = torch.amp.GradScaler(device)
    with decentralized.join(compiled, optimizer, local_steps=3, sharing={"method": "full"}) as peer:
        for epoch in range(3):
            for batch, (inputs, targets) in enumerate(loader, start=1):
                with torch.autocast(device, torch.bfloat16):
                    loss = (compiled(inputs.to(device)) - targets.to(device)).square().mean()
                scaler.scale(loss / 2).backward()
                if batch % 2 == 0:
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            scheduler.step()
    peer.log(accuracy=0.25 * peer.rank, lr=scheduler.get_last_lr()[0])
    open(__file__ + str(peer.rank), "w").write("never closed")
    """
    summary = launched({"graph.nodes": 2}, script, start_method=method)
    assert (summary["rounds"], summary["accuracy"], summary["lr"]) == (6, 0.125, pytest.approx(0.2 * 0.9**3))
    first, second = (load_file(tmp_path / f"run/nodes/{node}/model.safetensors") for node in (0, 1))
    assert torch.allclose(first["weight"], second["weight"]) and torch.allclose(
        first["weight"], torch.ones(1, 4), atol=0.1
    )
    assert (tmp_path / "script.py1").read_text() == "never closed"


def test_set_wins_over_the_script_and_the_folder_repeats_the_run(launched, cli, tmp_path):
    script = """
    import torch, decentralized
    model = torch.nn.Linear(9, 9)
    sharing = decentralized.algorithms.sharing.TopK.Settings(alpha=0.1, accumulation=False)
    with decentralized.join(model, sharing=sharing) as peer:
        model.weight.data += torch.randn(9, 9)
        peer.sync()
    """
    first = launched({"sharing.alpha": 0.5}, script)
    sharing = tomllib.loads((tmp_path / "run/experiment.toml").read_text())["sharing"]
    assert (sharing["method"], sharing["alpha"], sharing["accumulation"]) == ("topk", 0.5, False)
    cli("run", "run/experiment.toml", "--out", "again")
    again = json.loads((tmp_path / "again/summary.json").read_text())
    assert [node["model_sha256"] for node in again["nodes"]] == [
        node["model_sha256"] for node in first["nodes"]
    ]


def test_an_error_in_the_script_is_shown_once(launched, capfd):
    summary = launched(script="def train():\n    return 1 / 0\ntrain()", status="failed")
    said = capfd.readouterr().err
    assert said.count("Traceback") == 1 and "line 2, in train" in said and "runpy" not in said
    assert {node["reason"] for node in summary["nodes"]} == {"ZeroDivisionError: division by zero"}


def test_the_example_learns(cli, tmp_path):
    cli("launch", "--nodes", 3, "--graph", "ring", "--out", "run", EXAMPLES / "own_loop.py", "--epochs", 10)
    assert json.loads((tmp_path / "run/summary.json").read_text())["accuracy"] > 0.85


def test_a_state_from_another_model_is_refused():
    with decentralized.join(torch.nn.Linear(2, 2)) as peer:
        state = peer.state_dict()
    with pytest.raises(InputError, match="model shape"):
        decentralized.join(torch.nn.Linear(2, 3), state=state)


def test_a_script_that_moves_away_and_logs_our_names_loses_nothing(launched, tmp_path, monkeypatch):
    script = """
    import os, torch, decentralized
    os.chdir("/")
    with decentralized.join(torch.nn.Linear(2, 2)) as peer:
        peer.log(epsilon=0.5, rounds=9)
    """
    monkeypatch.chdir(tmp_path)
    summary = launched(script=script)
    assert "epsilon" not in summary and (summary["logged_epsilon"], summary["logged_rounds"]) == (0.5, 9)
    assert (tmp_path / "run/nodes/0/model.safetensors").is_file()


@pytest.mark.parametrize(("key", "message"), [("train.lr", "loop of its own"), ("sharing.methd", "'method'")])
def test_a_setting_that_no_script_takes_starts_nothing(key, message, launched, tmp_path):
    with pytest.raises(InputError, match=message):
        launched({key: 1}, "pass")
    assert not (tmp_path / "run").exists()


def test_join_overwrites_no_folder(tmp_path):
    (tmp_path / "experiment.toml").write_text("mine")
    with pytest.raises(InputError, match="neither empty"):
        decentralized.join(torch.nn.Linear(1, 1), out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
