"""A script's common checkpoints, in real processes."""

import signal
from contextlib import suppress

import torch

import decentralized
from tests.runner.running import all_gone, hashes, running, until

# Its bits depend on the optimizer, the buffers, the random state, the gossip and both stateful objects.
SCRIPT = """
import sys, time, torch, decentralized
from torch import nn

class Batches:
    position = 0
    def state_dict(self): return {"position": self.position}
    def load_state_dict(self, state): self.position = state["position"]

x, batches = torch.randn(56, 4), Batches()
model = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
own = {"batches": batches, "scheduler": scheduler}
with decentralized.join(model, optimizer, local_steps=3, checkpoint={"every": 4}, stateful=own) as peer:
    while batches.position < 150:
        inputs = x.view(7, 8, 4)[batches.position % 7]
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        batches.position += 1
        if batches.position % 5 == 0:  # mostly in the middle of a round
            peer.checkpoint()
        if peer.round >= int(sys.argv[1]):  # slow enough to break into
            time.sleep(0.1)
"""


def test_ctrl_c_stops_all_in_one_round_and_resumes_give_the_bits_of_an_unbroken_run(launched, tmp_path):
    flags, at_full_speed = ["--nodes=3", "--graph=line"], {"graph.spec": "line", "script.args": ["99"]}
    unbroken = launched(at_full_speed, SCRIPT, out="unbroken")

    with running(tmp_path, "launch", *flags, "script.py", 0) as run:
        until(lambda: all(run.round(node) for node in range(3)))
        run.process.send_signal(signal.SIGINT)
        summary = run.end(130)
    [stopped] = {node["rounds"] for node in summary["nodes"]}
    assert {node["status"] for node in summary["nodes"]} == {"interrupted"}
    assert len(list(run.out.glob(f"nodes/*/checkpoints/round-{stopped:06}.safetensors"))) == 3

    with running(tmp_path, "launch", *flags, "--resume", "script.py", 20) as run:
        until(lambda: run.round(0) >= 21)
        nodes = run.family()
        run.process.kill()
        assert all_gone(nodes)

    resumed = launched(at_full_speed, SCRIPT, resume=True)
    assert hashes(resumed) == hashes(unbroken) and ("resumed", None) in run.events(2)
    assert [row["round"] for row in run.rows(0) if "bytes_sent" in row] == list(range(1, 51))


def test_ctrl_c_gives_a_script_that_asks_for_no_checkpoints_a_common_one(tmp_path):
    (tmp_path / "script.py").write_text(
        "import time, torch, decentralized\n"
        "with decentralized.join(torch.nn.Linear(2, 2)) as peer:\n"
        "    while True:\n"
        "        peer.sync(), time.sleep(0.02)\n"
    )
    with running(tmp_path, "launch", "--nodes=2", "script.py") as run:
        until(lambda: run.round(0) and run.round(1))
        run.process.send_signal(signal.SIGINT)
        [stopped] = {node["rounds"] for node in run.end(130)["nodes"]}
    assert len(list(run.out.glob(f"nodes/*/checkpoints/round-{stopped:06}.safetensors"))) == 2
    assert "--resume" in run.said, run.said


def test_a_state_that_names_its_layers_as_under_ddp_loads():
    with decentralized.join(model := torch.nn.Linear(3, 1), sharing="delta") as peer:
        peer.sync()
        state = peer.state_dict()
    state["identity"]["model"] = [f"module.{layer}" for layer in state["identity"]["model"]]
    assert decentralized.join(model, sharing="delta", state=state).round == 1


def test_ctrl_c_between_rounds_loses_none_of_them(tmp_path):
    def run(steps):
        torch.manual_seed(steps)
        optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), 0.1)
        with suppress(KeyboardInterrupt), decentralized.join(model, optimizer, out=tmp_path / "run") as peer:
            for _ in range(steps):
                model(torch.ones(2)).backward()
                optimizer.step()
            raise KeyboardInterrupt
        return peer.round, model.weight.tolist()

    assert run(17) == run(0)
