import json

import numpy as np
import pytest
import torch

pytest.importorskip("opacus")

from decentralized.tasks.dp_sgd import PrivateTraining
from tests.tasks.test_dp_sgd import clipped_sum, summed

pytestmark = pytest.mark.usefixtures("seeded_secrets")


@pytest.mark.parametrize(
    ("kind", "method"),
    [("bert", "lora"), ("gpt", "lora"), ("bert", "ia3"), ("gpt", "prefix"), ("bert", "p-tuning")],
)
def test_each_text_is_clipped_by_itself_under_every_adapter(task, kind, method):
    task, rows = task(kind, adapter={"method": method, "tokens": 4}), np.arange(0, 100, 20)
    parameters = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    expected = clipped_sum(parameters, (task.loss(*task.predict(row)) for row in rows[:, None]), 0.01)
    clipping = PrivateTraining(task, 0.01).clipping
    assert torch.allclose(summed(clipping, parameters, rows), expected, atol=1e-6)
    assert clipping.is_batched or method != "lora"


def test_a_long_text_is_one_example(task, tiny, tmp_path):
    (tmp_path / "long.txt").write_text(" ".join(tiny.WORDS[:100]) + "\n\nw1 w2")
    task = task("gpt", data={"path": "long.txt", "test_fraction": 0}, train={"local_steps": 12})
    training = PrivateTraining(task, 1.0)
    training.train(mean_samples=2)
    assert (task.samples, training.samples) == (8, 2)
    assert {len(rows) for rows in task.drawn} == {2} and len({rows[0] for rows in task.drawn}) > 1


def test_an_adapter_learns_within_its_budget(launched, base, texts, tmp_path):
    run = {"task": "text", "rounds": 8, "graph.nodes": 2, "data.path": str(tmp_path / "texts.jsonl")}
    run |= {"model.name": base("bert"), "model.max_length": 16, "data.classes": ["ants", "bees", "cats"]}
    run |= {"train": {"lr": 0.05, "batch_size": 32}, "adapter.rank": 2}
    summary = launched(run | {"privacy": {"unit": "example", "epsilon": 50, "audit": True}}, simulated=True)
    assert summary["accuracy"] > 0.6 and 49.9 < summary["epsilon"] <= 50
    assert json.loads((tmp_path / "run/nodes/0/adapter/adapter_config.json").read_text())["r"] == 2
