"""Killing, freezing and interrupting real processes."""

import json
import signal

import pytest

from tests.runner.running import PACED, all_gone, hashes, running, until

EXPERIMENT = """
rounds = 90
graph = { spec = "line", nodes = 3 }
model.name = "paced.py:model"
train = { optimizer = "adam", lr = 0.01 }
checkpoint.every = 10
network.timeout = 3
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "paced.py").write_text(PACED)
    (tmp_path / "paced.toml").write_text(EXPERIMENT)
    return tmp_path


def test_a_run_that_is_broken_in_every_way_resumes_to_the_bits_of_an_unbroken_one(folder, cli):
    with running(folder, "run", "paced.toml") as run:
        until(lambda: run.round(0) >= 3)
        nodes = run.family()
        run.process.send_signal(signal.SIGINT)
        summary = run.end(130)
    [stopped] = {node["rounds"] for node in summary["nodes"]}
    assert summary["status"] == "interrupted" and all_gone(nodes)
    assert (run.out / f"nodes/2/checkpoints/round-{stopped:06}.safetensors").is_file()

    with running(folder, "run", "paced.toml", "--resume") as run:
        until(lambda: run.round(0) >= stopped + 25)
        nodes = run.family()
        run.process.kill()
        assert all_gone(nodes)
    newest = sorted((run.out / "nodes/1/checkpoints").glob("round-*"))[-1]
    newest.write_bytes(newest.read_bytes()[:-9] + b"damaged!!")

    assert (
        "lr = 0.01, not 0.5"
        in cli("run", "paced.toml", "--resume", "--out=run", "--set=train.lr=0.5", code=2).stderr
    )
    assert "is damaged" in cli("run", "--resume", "--out=run").stderr
    cli("run", "paced.toml", "--out=unbroken")
    resumed, unbroken = (
        json.loads((folder / out / "summary.json").read_text()) for out in ("run", "unbroken")
    )
    assert hashes(resumed) == hashes(unbroken)
    assert [row["round"] for row in run.rows(0) if "bytes_sent" in row] == list(range(1, 91))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_no_worker_of_a_script_outlives_the_launcher(number, code, tmp_path):
    (tmp_path / "script.py").write_text(
        "import contextlib, time, torch, decentralized\n"
        "from torch.utils.data import DataLoader\n"
        "with decentralized.join(torch.nn.Linear(2, 2)) as peer, contextlib.suppress(KeyboardInterrupt):\n"
        "    for _ in DataLoader(range(10**5), num_workers=1, multiprocessing_context='fork'):\n"
        "        peer.sync(), time.sleep(0.02)\n"
    )
    with running(tmp_path, "launch", "--nodes=2", "script.py") as run:
        until(lambda: run.round(0) >= 2)
        family = run.family()
        run.process.send_signal(number)
        run.end(code)
        assert len(family) >= 4 and all_gone(family)


def test_a_frozen_node_is_dropped_and_taken_back_and_a_killed_one_restarts(folder):
    with running(folder, "run", "paced.toml", "--rounds=100000", "--restarts=1") as run:
        until(lambda: run.round(1) >= 12)
        run.node(0).suspend()
        until(lambda: ("lost", 0) in run.events(1))
        run.node(0).resume()
        until(lambda: ("back", 0) in run.events(1))
        run.node(2).kill()
        until(lambda: ("joined", None) in run.events(2))
        rejoined = run.round(1)
        until(lambda: any(row["round"] > rejoined and row.get("neighbours") == 2 for row in run.rows(1)))
        run.process.terminate()
        assert run.end(130)["nodes"][2]["restarts"] == 1


def test_a_node_that_stays_suspended_does_not_keep_the_launcher_waiting(folder):
    with running(folder, "run", "paced.toml", "--set=network={timeout=1, start_timeout=2}") as run:
        until(lambda: run.round(0) >= 2)
        frozen = run.node(0)
        frozen.suspend()
        nodes = run.end(3)["nodes"]
    assert [node["status"] for node in nodes] == ["failed", "complete", "complete"]
    assert "still suspended" in nodes[0]["reason"] and all_gone([frozen])
