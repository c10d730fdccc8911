"""Consolidation as the last act of experiments of each kind."""

import json

import pytest
import torch
from safetensors.torch import load_file

from decentralized import rank
from decentralized.records.store.files import find_manifest, open_store
from decentralized.records.store.manifest import verify
from decentralized.tasks.supervised import Supervised
from tests.store.nodes import assert_same


def inputs_of(run, summary):
    """The nodes' own models, once it is checked that every node's file holds their weighted mean."""
    store = open_store(run)
    manifest = find_manifest(store, summary["manifest_id"])
    assert verify(store, manifest, summary["consolidated_id"]) is None
    given = [(load_file(store.reader(model.id).path), model.weight) for model in manifest.result.given()]
    assert len({model.id for model in manifest.result.given()}) == len(summary["nodes"])
    for node in summary["nodes"]:
        saved = load_file(run / f"nodes/{node['id']}/model.safetensors")
        assert_same(saved, load_file(store.reader(manifest.result.id).path))
    for name, tensor in saved.items():
        mean = sum(weight * state[name].double() for state, weight in given) / manifest.result.weight
        torch.testing.assert_close(tensor.double(), mean, atol=1e-6, rtol=0)
    return [state for state, _ in given]


def test_the_result_for_text_is_an_adapter_that_peft_loads(cli, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    tiny = pytest.importorskip("tests.tasks.text.tiny")
    base, texts = tiny.save_base("bert", tmp_path / "base"), tiny.write_texts(tmp_path / "texts.jsonl")
    (tmp_path / "own.toml").write_text(
        "task = 'text'\nrounds = 3\ngraph.nodes = 3\nmodel = {name = 'base', max_length = 16}\n"
        "data = {path = 'texts.jsonl', test = 'texts.jsonl'}\ntrain.lr = 0.05\nconsolidate.threshold = 0.1\n"
        "sharing.method = 'none'\n"
    )
    cli("run", "own.toml", "--out", "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert all("lora_" in name or "classifier" in name for name in inputs_of(tmp_path / "run", summary)[0])

    folder = tmp_path / "run/nodes/2/adapter"
    classes = json.loads((folder / "task.json").read_text())["classes"]
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=len(classes))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    logits = model(**tokenizer([row["text"] for row in texts], padding=True, return_tensors="pt")).logits
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([classes.index(r["label"]) for r in texts]))
    assert loss.item() == pytest.approx(summary["consolidated_loss"], rel=1e-4)
    assert loss.item() != pytest.approx(summary["nodes"][2]["loss"], rel=1e-4)


def test_agents_end_with_one_policy(launched, tmp_path):
    pytest.importorskip("gymnasium")
    settings = {"task": "rl", "rounds": 3, "env.name": "CartPole-v1", "sharing.method": "delta"}
    summary = launched(settings | {"consolidate.threshold": 5})
    inputs_of(tmp_path / "run", summary)
    assert summary["consolidated_reward"] > 5


def test_the_mean_of_sparse_models_holds_the_union_of_their_masks(launched, tmp_path):
    sharing = {"sharing.method": "masked", "sharing.every": 2, "sharing.masks": "own"}
    summary = launched({"rounds": 8, "consolidate.group_size": 3, **sharing})
    own = inputs_of(tmp_path / "run", summary)
    mean = load_file(tmp_path / "run/nodes/0/model.safetensors")
    name = max(mean, key=lambda name: mean[name].numel())
    masks = torch.stack([state[name] != 0 for state in own])
    assert torch.equal(mean[name] != 0, masks.any(0)) and masks.any(0).sum() > masks[0].sum()


def test_a_threshold_is_a_ceiling_for_a_loss_and_a_node_without_test_data_abstains(
    launched, tmp_path, monkeypatch
):
    def bias(task):
        return [*task.model.parameters()][-1].data

    def train(task):
        bias(task).fill_(rank())
        return {}

    monkeypatch.setattr(Supervised, "train", train)
    monkeypatch.setattr(Supervised, "evaluate", lambda task: {"loss": float(bias(task)[0])} if rank() else {})
    settings = {"graph.nodes": 4, "rounds": 1, "sharing.method": "none", "consolidate.threshold": 2.5}
    summary = launched(settings, simulated=True)
    manifest = find_manifest(open_store(tmp_path / "run"), summary["manifest_id"])
    assert manifest.left_out.keys() == {3} and manifest.threshold == 2.5
    assert summary["nodes"][3]["consolidated_loss"] == pytest.approx(1, abs=0.01)
