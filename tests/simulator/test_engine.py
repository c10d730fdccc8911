"""`--engine simulate`. That it gives the bits of processes is checked in tests/golden."""

import signal
import sys

import pytest

from decentralized import InputError, read_run
from decentralized.simulator.scheduler import Scheduler
from tests.runner.running import PACED, hashes, running, until

SCRIPT = """
import sys, torch, decentralized
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with decentralized.join(model, optimizer, local_steps=1, checkpoint={"every": 2}) as peer:
    while peer.round < int(sys.argv[1]):
        optimizer.zero_grad()
        (model(torch.randn(4, 2)) - decentralized.rank()).square().mean().backward()
        optimizer.step()
        peer.checkpoint()
"""


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def events(folder, node):
    return [(event.kind, event.neighbour) for event in read_run(folder).nodes[node].events]


def test_the_run_folder_is_that_of_processes(launched, tmp_path):
    run = {"rounds": 6, "checkpoint.every": 3, "validation.every": 2, "consolidate": {}}
    summary, simulated = launched(run, out="real"), launched(run, simulated=True)
    real, folder = tmp_path / "real", tmp_path / "run"
    assert files(folder) == {path for path in files(real) if path.name != "status.json"}
    for name in ("experiment.toml", "graph.edges", "nodes/1/best/model.safetensors"):
        assert (folder / name).read_bytes() == (real / name).read_bytes()
    assert simulated.keys() == summary.keys() | {"real_seconds"}
    assert simulated["nodes"][0].keys() == summary["nodes"][0].keys()
    assert read_run(folder).nodes[0].columns.keys() == read_run(real).nodes[0].columns.keys()


def test_a_script_is_launched_and_resumed_to_the_bits_of_processes(cli, launched, tmp_path):
    argv = list(sys.argv)
    unbroken = launched({"script.args": ["9"]}, SCRIPT, out="real")
    launched({"script.args": ["5"]}, SCRIPT, simulated=True)
    assert sys.argv == argv
    said = cli("launch", "--engine=simulate", "--nodes=3", "--out=run", "--resume", "script.py", 9).stdout
    assert "Complete: 3 nodes, 9 rounds" in said and "on the virtual clock" in said
    assert hashes(read_run(tmp_path / "run").summary) == hashes(unbroken)
    assert events(tmp_path / "run", 0) == [("resumed", None)]


def test_either_engine_resumes_the_run_of_the_other(launched):
    launched({"rounds": 3}, simulated=True)
    launched({"rounds": 6}, resume=True)
    resumed = launched({"rounds": 9}, resume=True, simulated=True)
    assert hashes(resumed) == hashes(launched({"rounds": 9}, out="unbroken", simulated=True))


def test_ctrl_c_stops_all_nodes_at_one_checkpoint(launched, tmp_path):
    (tmp_path / "paced.py").write_text(PACED)
    flags = ["--engine=simulate", "--nodes=3", "--rounds=100000", "--set=model.name=paced.py:model"]
    with running(tmp_path, "run", *flags) as run:
        until(lambda: run.round(0) >= 3)
        run.process.send_signal(signal.SIGINT)
        summary = run.end(130)
    [stopped] = {node["rounds"] for node in summary["nodes"]}
    assert summary["status"] == "interrupted" and "Traceback" not in run.said
    assert len(list(run.out.glob(f"nodes/*/checkpoints/round-{stopped:06}.safetensors"))) == 3

    longer = {"rounds": stopped + 3, "model.name": f"{tmp_path}/paced.py:model"}
    assert hashes(launched(longer, resume=True, simulated=True)) == hashes(launched(longer, out="unbroken"))


@pytest.mark.parametrize("nodes", [1, 3])
def test_ctrl_c_stops_a_script_that_keeps_its_own_checkpoints(launched, monkeypatch, nodes):
    """One node never waits. Of three, the launcher finds one that has just been woken."""
    wake = Scheduler.wake
    monkeypatch.setattr(Scheduler, "wake", lambda self, thread: (wake(self, thread), self.pause()))
    script = """
    import os, signal, torch, decentralized
    with decentralized.join(torch.nn.Linear(1, 1)) as peer:
        while True:
            peer.sync(), peer.state_dict()
            if (peer.rank, peer.round) == (0, 3):
                os.kill(os.getpid(), signal.SIGINT)
    """
    summary = launched({"graph.nodes": nodes}, script, simulated=True, status="interrupted")
    assert [node["status"] for node in summary["nodes"]] == ["interrupted"] * nodes


def test_a_failed_node_shows_its_traceback_and_restarts(launched, tmp_path, capfd):
    script = """
    import torch, decentralized
    with decentralized.join(torch.nn.Linear(1, 1), rounds=30) as peer:
        first_life = peer.round == 0
        while not peer.done:
            peer.sync()
            assert not (first_life and (peer.rank, peer.round) == (1, 3)), "no such batch"
    """
    summary = launched(script=script, simulated=True, restarts=1)
    assert [node.get("restarts") for node in summary["nodes"]] == [None, 1, None]
    said = capfd.readouterr().err
    assert "Node 1 failed, and restarts" in said and 'script.py", line 7' in said
    assert "no such batch" in (tmp_path / "run/nodes/1/node.log").read_text()


def test_planned_crashes_show_in_the_summary_and_the_logs(launched, tmp_path):
    crashes = [{"node": 1, "at": 0.6, "restart": 1.5}, {"node": 2, "at": 3}]
    run = {"rounds": 80, "checkpoint.every": 5, "network.timeout": 1, "simulation.crashes": crashes}
    summary = launched(run, simulated=True, status="degraded")
    assert [node["status"] for node in summary["nodes"]] == ["complete", "complete", "failed"]
    assert events(tmp_path / "run", 0) == [("lost", 1), ("back", 1), ("lost", 2)]
    assert ("joined", None) in events(tmp_path / "run", 1)


def test_there_may_be_more_nodes_than_open_files(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    limit = ["sh", "-c", 'ulimit -n 150 && exec "$@"', "sh"]
    flags = ["--engine=simulate", "--nodes=160", "--graph=regular:4"]
    with running(tmp_path, "launch", *flags, "script.py", 2, prefix=limit) as run:
        summary = run.end(0)
    assert len(hashes(summary)) == 160 and "warning" not in run.said
    assert {run.round(node) for node in range(160)} == {2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"simulation.step": 1}, "simulation.step: unknown key. Did you mean 'step_ms'"),
        ({"simulation.crashes": [{"node": 3, "at": 1}]}, "simulation.crashes: there is no node 3"),
        ({"profile": True}, "--profile needs processes"),
    ],
)
def test_a_mistake_starts_nothing(settings, message, launched, tmp_path):
    with pytest.raises(InputError, match=message):
        launched(settings, simulated=True)
    assert not any(tmp_path.iterdir())


def test_the_table_and_the_flags_of_another_engine_are_pointed_out(cli, launched, caplog):
    [line] = cli("run", "--engine=simulate", "--port=29600", code=2).stderr.splitlines()
    assert "leave out --hosts, --machine-id, --port" in line
    launched({"rounds": 1, "simulation.step_ms": 5})
    assert "[simulation] has no effect without --engine simulate" in caplog.text
