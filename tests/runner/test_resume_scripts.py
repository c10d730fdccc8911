"""Resuming a script that asks for no checkpoints."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import decentralized
from decentralized import InputError, NodeError
from decentralized.records.checkpoints import Checkpoints, read_state, write_state
from tests.runner.running import contents, hashes

# Its first argument is the number of steps. It logs what it starts from, and what it ends with.
SCRIPT = """
import os, sys, torch, decentralized
from torch import nn
rank, steps = decentralized.rank(), int(sys.argv[1])
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
x = torch.randn(64, 4)
def loss(): return (model(x) - x.sum(1, keepdim=True)).square().mean()
options = {}
# before
with decentralized.join(model, optimizer, local_steps=3, **options) as peer:
    # inside
    taken = sum(state["step"] for state in optimizer.state.values()) / 4
    peer.log(first_round=peer.round, first_loss=loss(), first_lr=optimizer.param_groups[0]["lr"], taken=taken)
    for step in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        scheduler.step()
        # step
    peer.finish()
    peer.log(loss=loss())
"""


@pytest.fixture
def launch(launched):
    def run(steps, settings=None, before="", inside="", step="", **options):
        script = SCRIPT.replace("# before", before).replace("# inside", inside).replace("# step", step)
        settings = {"script.args": [str(steps)], **(settings or {})}
        return launched(settings, script, **{"simulated": True} | options)

    return run


def rounds(out):
    rows = map(json.loads, (out / "nodes/0/metrics.jsonl").read_text().splitlines())
    return [row["round"] for row in rows if "bytes_sent" in row]


@pytest.mark.parametrize(("method", "simulated"), [("broadcast", False), ("delta", True), ("full", True)])
def test_the_loop_runs_again_on_the_finished_model(method, simulated, launch, tmp_path):
    launch = partial(launch, settings={"sharing.method": method}, simulated=simulated)
    first, second = launch(31), launch(30, resume=True)  # the first ends inside a round
    assert (second["first_round"], second["taken"], second["first_lr"]) == (10, 31, pytest.approx(0.05))
    assert second["first_loss"] == first["loss"] < first["first_loss"] / 5
    assert second["loss"] < first["loss"] and rounds(tmp_path / "run") == list(range(1, 21))
    assert hashes(launch(0, resume=True)) == hashes(second)


def test_nodes_that_took_unequal_steps_go_on_together(launch):
    first = launch(12, before="steps += 10 * rank")
    second = launch(30, resume=True)
    assert second["first_loss"] == first["loss"] > second["loss"]
    assert second["first_round"] == 10 and len(set(hashes(second))) == 1


def test_a_crash_of_all_loses_only_the_rounds_since_the_last_checkpoint(launch):
    launch(30, {"checkpoint.every": 3}, step="assert peer.round < 8", status="failed")
    assert launch(3, resume=True)["first_round"] == 6


def test_a_restarted_node_ends_with_the_others(launch):
    crash = "assert not (rank == 1 and peer.round == step // 3 == 20)"
    summary = launch(120, {"checkpoint.every": 5}, step=crash, restarts=1)
    assert summary["nodes"][1]["restarts"] == 1 and summary["nodes"][1]["taken"] == 60
    assert summary["rounds"] < 45 and len(set(hashes(summary))) == 1


def test_an_optimizer_that_no_checkpoint_can_hold_starts_anew(launch):
    odd = "optimizer.param_groups[0]['schedule'] = print"
    first = launch(12, {"checkpoint.every": 2}, before=odd)
    second = launch(3, before=odd, resume=True)
    assert (second["first_round"], second["first_loss"], second["taken"]) == (4, first["loss"], 0)


@pytest.mark.parametrize("released", [False, True])
def test_a_script_may_load_its_own_state_after_join(released, launch, tmp_path):
    path = f"f'{tmp_path}/own{{rank}}'"
    save = f"if step == 11: torch.save([optimizer.state_dict(), peer.state_dict()], {path})"
    first = launch(30, {"checkpoint.every": 2}, step=save)
    for folder in tmp_path.glob("run/nodes/*/checkpoints") if released else ():
        shutil.rmtree(folder)
    with pytest.raises(InputError, match="a fresh start" if released else "has loaded none"):
        launch(30, resume=True)
    load = f"saved = torch.load({path}); optimizer.load_state_dict(saved[0]); scheduler.last_epoch = 12"
    second = launch(30, before=f"{load}; steps = 18", inside="peer.load_state_dict(saved[1])", resume=True)
    assert hashes(second) == hashes(first) and rounds(tmp_path / "run") == list(range(1, 11))


@pytest.mark.parametrize(
    ("before", "simulated"),
    [
        ("", False),
        ("options['checkpoint'] = {}", True),
        ("options['save'] = lambda folder: torch.save(model.state_dict(), folder / 'mine.pt')", True),
    ],
)
def test_a_result_with_no_checkpoint_is_left_as_it_is(before, simulated, launch, tmp_path):
    launch(6, {"checkpoint.every": 0}, before=before)
    kept = contents(tmp_path / "run")
    with pytest.raises(InputError, match="a result but no checkpoint"):
        launch(6, before=before, resume=True, simulated=simulated)
    assert contents(tmp_path / "run") == kept


def test_another_model_is_refused(launch, tmp_path):
    launch(6)
    kept = contents(tmp_path / "run")
    with pytest.raises(InputError, match="differ in model shape"):
        launch(6, before="model.append(nn.Linear(1, 1))", resume=True)
    assert contents(tmp_path / "run") == kept


def test_other_answers_of_all_gather_are_refused(launch):
    gather = (
        "options['connection'] = decentralized.connect(); options['connection'].all_gather('classes', {})"
    )
    launch(6, before=gather.format(["cat", "dog"]))
    with pytest.raises(InputError, match=r"all_gather\('classes'\).*'cat'.*'tabby'"):
        launch(6, before=gather.format(["dog", "tabby"]), resume=True)
    assert launch(6, before=gather.format(["cat", "dog"]), resume=True)["first_round"] == 2


def test_frozen_weights_that_a_node_has_adopted_come_back(launch, tmp_path):
    frozen = "model[0].requires_grad_(False)"
    first = launch(12, {"checkpoint.every": 1}, before=frozen)
    second = launch(0, before=f"{frozen}; nn.init.normal_(model[0].weight)", resume=True)
    assert second["first_loss"] == first["loss"] and hashes(second) == hashes(first)
    folder = tmp_path / "run/nodes/1/checkpoints"
    [once] = folder.glob("frozen-*")
    assert set(Checkpoints(folder).latest()["model"]) == {"1.weight", "1.bias"}
    once.write_bytes(b"")
    with pytest.raises(InputError, match=f"{once.name} is missing or damaged"):
        launch(0, before=frozen, resume=True)


def test_frozen_weights_go_with_the_last_checkpoint_that_needs_them(tmp_path):
    files = Checkpoints(tmp_path)
    for round, value in enumerate([0.0, 1.0, 1.0, 2.0]):
        files.save(round, {}, {"weight": torch.tensor([value])})
    files.keep([2, 3])
    assert len(list(tmp_path.glob("frozen-*"))) == 2
    assert [files.frozen(files.load(round)["frozen"])["weight"].item() for round in (2, 3)] == [1, 2]


def test_a_checkpoint_holds_the_momentum_of_a_sparse_embedding(tmp_path):
    write_state(tmp_path / "state", [momentum := torch.eye(3).to_sparse(1)])
    [back] = read_state(tmp_path / "state")
    assert back.is_sparse and torch.equal(back.to_dense(), momentum.to_dense())


def test_a_script_by_itself_goes_on_until_it_has_its_result(tmp_path):
    def life(value=None, **options):
        model = torch.nn.Linear(1, 1)
        with decentralized.join(model, out=tmp_path, **options) as peer:
            if value:
                torch.nn.init.constant_(model.weight, value)
                peer.sync()

    def full(_):
        raise OSError(28, "No space left on device")

    with pytest.raises(NodeError, match=r"No space left on device\. The checkpoints are kept"):
        life(7, save=full)
    life()
    assert load_file(tmp_path / "nodes/0/model.safetensors")["weight"].item() == 7
    with pytest.raises(InputError, match="exists"):
        life(8)
    for path in tmp_path.glob("nodes/0/checkpoints/*"):
        path.write_text("damaged")
    with pytest.raises(InputError, match="a result but no checkpoint"):
        life(8, checkpoint={})
