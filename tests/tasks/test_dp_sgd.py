import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from decentralized.errors import InputError
from decentralized.runner.experiment import Experiment
from decentralized.tasks.models import lenet

DPOptimizer = pytest.importorskip("opacus.optimizers").DPOptimizer

from decentralized.tasks.clipping import Clipping  # noqa: E402

pytestmark = pytest.mark.usefixtures("seeded_secrets")

PRIVATE = {"privacy.unit": "example", "privacy.epsilon": 8, "model.hidden": [], "train.lr": 1}


def clipped_sum(parameters, losses, clip):
    """By the definition. Each loss comes from a pass of its own."""
    total = 0
    for loss in losses:
        parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        total += gradient * min(1, clip / gradient.norm()) if gradient.isfinite().all() else 0
    return total


def summed(clipping, parameters, rows):
    clipping.start()
    clipping.add(rows[:2]), clipping.add(rows[2:])
    return torch.cat([parameter.summed_grad.flatten() for parameter in parameters])


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward((x - 0.5 * x.mean(0)).flatten(1))


class Folded(nn.Sequential):
    def forward(self, x):
        return super().forward(x.reshape(-1, 8)).view(len(x), 8, -1).sum(1)


@pytest.mark.parametrize(
    ("make", "is_batched"),
    [
        (lambda: lenet((1, 8, 8), 3), True),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.ReLU(True), nn.Linear(5, 3)), True),
        (lambda: Centred(64, 3), False),
        (lambda: Folded(nn.Linear(8, 3)), False),
    ],
    ids=["lenet", "in place", "mixes the batch", "folds the batch"],
)
def test_each_example_is_clipped_by_itself_whatever_the_model(make, is_batched):
    torch.manual_seed(0)
    model, x, y, rows = make(), torch.randn(7, 1, 8, 8), torch.arange(7) % 3, np.arange(7)
    x[6] = math.inf

    def losses(rows):
        return functional.cross_entropy(model(x[rows]), y[rows], reduction="none")

    expected = clipped_sum(parameters := list(model.parameters()), map(losses, rows[:, None]), 0.1)
    optimizer = DPOptimizer(
        torch.optim.SGD(parameters), noise_multiplier=1, max_grad_norm=0.1, expected_batch_size=7
    )
    clipping = Clipping(model, optimizer, losses, rows[:4])
    assert clipping.is_batched == is_batched
    assert torch.allclose(summed(clipping, parameters, rows), expected, atol=1e-6)


def test_a_loss_that_weighs_the_batch_cannot_pass_one_example_to_the_others(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\ndef loss(*pair): return torch.nn.functional.cross_entropy(*pair, torch.arange(1., 11))"
    )
    experiment = Experiment.read(None, {"train.loss": f"{tmp_path}/mine.py:loss"})
    task = experiment.workload(range(experiment.nodes)).task(0, None)
    rows = task.data.train.rows[:6]
    assert torch.allclose(task.losses(rows), torch.cat([task.losses(row) for row in rows[:, None]]))


def test_nodes_of_any_size_learn_one_model_with_the_same_noise(launched, tmp_path):
    run = {"rounds": 12, "train.batch_size": 120, "data.fractions": [0.7, 0.3, 0], "personal.method": "apfl"}
    summary = launched(PRIVATE | run, simulated=True)
    assert summary["accuracy"] > 0.7 and 7.99 < summary["epsilon"] <= 8
    assert len({node["model_sha256"] for node in summary["nodes"]}) == 1
    accounts = [json.loads(path.read_text()) for path in tmp_path.glob("run/nodes/*/privacy.json")]
    rate = 120 / np.mean([account["samples"] for account in accounts])
    assert [account["steps"] for account in accounts] == [accounts[0]["steps"]] * 3
    assert accounts[0]["steps"][0][::2] == [pytest.approx(rate), 12 * 5]


def test_a_resume_counts_repeated_steps_and_never_passes_the_target(launched, tmp_path):
    run = PRIVATE | {"rounds": 4, "checkpoint.every": 2, "graph.nodes": 2}
    launched(run, simulated=True)
    account = (tmp_path / "run/nodes/0/privacy.json").read_text()
    for path in tmp_path.glob("run/nodes/*/checkpoints/round-000004*"):
        path.unlink()
    assert launched(run, simulated=True, resume=True)["epsilon"] <= 8
    assert (tmp_path / "run/nodes/0/privacy.json").read_text() == account


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"privacy.epsilon": None}, "privacy.epsilon: missing"),
        ({"train.local_epochs": 1}, "would show how many examples"),
        ({"model.name": "cnn"}, r"layer bn1 \(BatchNorm2d\).*GroupNorm"),
        ({"mixing.weights": "samples", "sharing.method": "full"}, "void the guarantee"),
    ],
)
def test_what_would_leak_is_refused_before_any_node_starts(launched, settings, reason):
    with pytest.raises(InputError, match=reason):
        launched(PRIVATE | settings, simulated=True)
