"""Simulated nodes share one pretrained model, one tokenizer and one data set, and must change none."""

import pytest

from decentralized.tasks.saved import SavedModel
from tests.runner.running import hashes

RESTLESS = {
    "model.dropout": True,
    "adapter.embeddings": True,
    "validation.every": 2,
    "replay.samples": 8,
    "faulty": {"nodes": [1], "kind": "labels"},
    "privacy.audit": True,
}


@pytest.mark.parametrize(
    ("kind", "objective", "more"),
    [
        ("bert", "classification", RESTLESS),
        ("gpt", "causal", RESTLESS),
        ("bert", "classification", {"adapter.method": "p-tuning"}),
    ],
    ids=["classes", "causal", "p-tuning"],
)
def test_a_simulation_gives_the_bits_of_processes(kind, objective, more, launched, base, texts, tmp_path):
    run = {"task": "text", "rounds": 3, "data.path": str(tmp_path / "texts.jsonl"), "train.local_steps": 2}
    run |= {"model.name": base(kind), "model.objective": objective, "model.max_length": 16, **more}
    real, simulated = launched(run, out="real"), launched(run, simulated=True)
    assert hashes(simulated) == hashes(real) and simulated["loss"] == real["loss"]


@pytest.mark.parametrize(("kind", "objective"), [("bert", "classification"), ("gpt", "causal")])
def test_evaluate_repeats_the_score_of_a_private_run(kind, objective, launched, base, tiny, texts, tmp_path):
    file = tmp_path / "texts.jsonl"
    run = {"task": "text", "rounds": 1, "data.path": str(file), "data.test": str(file), "privacy.clip": 9}
    run |= {"model.name": base(kind), "model.objective": objective, "model.max_length": 16, "graph.nodes": 2}
    run |= {"data.classes": list(tiny.TOPICS)} if objective == "classification" else {}
    loss = launched(run | {"train.lr": 0.05}, simulated=True)["nodes"][0]["loss"]
    saved = SavedModel.open(tmp_path / "run")
    assert saved.evaluate(file, saved.tables)["loss"] == pytest.approx(loss)
