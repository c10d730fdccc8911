import json
import math
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import decentralized
from decentralized.algorithms.model import FlatModel
from decentralized.errors import InputError
from decentralized.records.checkpoints import Checkpoints
from tests.tasks.text.digest import digest

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

METHODS = ["lora", "lora-frozen-a", "ia3", "prefix", "p-tuning"]
IDS = torch.tensor([[3, 4, 12, 20, 7]])
CASES = [
    *((kind, {"adapter": {"method": method}}) for kind in ("bert", "gpt") for method in METHODS),
    ("masked", {}),
    ("masked", {"adapter": {"method": "p-tuning"}}),
    ("headed", {}),
    ("roberta", {}),
    ("llama", {}),  # stored as bfloat16
    ("bert", {"adapter": {"targets": ["word_embeddings"]}}),
    ("distilbert", {"adapter": {"targets": ["q_lin", "v_lin"]}}),
    ("gpt", {"model": {"objective": "classification"}}),
    ("bert", {"adapter": {"embeddings": True}}),
    ("gpt", {"adapter": {"embeddings": True}}),
    ("bert", {"adapter": {"method": "ia3", "targets": ["key"]}}),
    ("bert", {"adapter": {"targets": ["dense"], "options": {"use_dora": True}}}),
    ("bert", {"model": {"dtype": "bfloat16"}}),
]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS, attention_mask=torch.ones_like(IDS)).logits


def plain_peft(folder):
    about = json.loads((folder / "task.json").read_text())
    options = {"dtype": about["dtype"]}
    if about["objective"] == "causal":
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder, **options)
    head = {"num_labels": len(about["classes"]), "pad_token_id": about["pad_token_id"]}
    return peft.AutoPeftModelForSequenceClassification.from_pretrained(
        folder, ignore_mismatched_sizes=True, **head, **options
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "tables"), CASES, ids=str)
def test_an_adapter_learns_alone_and_plain_peft_repeats_it(task, base, tmp_path, kind, tables):
    tuning = task(kind, **tables, data={"test": "texts.jsonl"}, train={"lr": 0.005, "batch_size": 64})
    flat = FlatModel(tuning.model)
    frozen, start, loss = digest(flat.base.values()), flat.weights.read().clone(), tuning.evaluate()["loss"]
    for _ in range(2):
        tuning.train()
    assert tuning.evaluate()["loss"] < loss
    assert all(moved.any() for moved in flat.weights.split(flat.weights.read() != start))
    assert digest(flat.base.values()) == frozen
    assert all("lora_A" in name for name in flat.frozen)
    assert any("embed" in name or "wte" in name for name in flat.base)

    tuning.save(tmp_path)
    loaded = plain_peft(tmp_path / "adapter")
    torch.testing.assert_close(logits(loaded), logits(tuning.model))
    assert load_file(tmp_path / "model.safetensors").keys() == flat.as_joined().keys()
    assert not any("base_layer" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["bert", "gpt"])
def test_scores_are_those_of_transformers_for_one_text_at_a_time(task, tiny, base, tmp_path, kind, method):
    texts = tiny.write_texts(tmp_path / "few.jsonl", count=5)
    tuning = task(kind, adapter={"method": method}, data={"test": "few.jsonl"})
    tuning.train()
    scores = tuning.evaluate()
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(base(kind)), 0.0, 0
    tuning.model.eval()
    for row in texts:
        ids = torch.tensor([tokenizer(row["text"])["input_ids"] + [2] * (kind == "gpt")])
        labels = torch.tensor([["ants", "bees", "cats"].index(row["label"])])
        if kind == "gpt":
            labels = ids.index_fill(1, torch.tensor(0), -100)
        with torch.no_grad():
            loss = tuning.model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).loss
        total, count = total + float(loss) * (labels >= 0).sum(), count + (labels >= 0).sum()
    assert scores["loss"] == pytest.approx(float(total / count), rel=1e-5)
    assert scores.get("perplexity") == (math.exp(scores["loss"]) if kind == "gpt" else None)


def test_a_long_text_is_cut_into_windows_that_miss_no_token(task, tiny, tmp_path, capsys):
    (tmp_path / "long.txt").write_text(" ".join(tiny.WORDS[:40]))
    (tmp_path / "spy.py").write_text(
        "def loss(logits, targets):\n    print(*targets.tolist())\n    return logits.sum()"
    )
    train = {"loss": "spy.py:loss", "batch_size": 1, "local_steps": 3}
    tuning = task("gpt", data={"path": "long.txt"}, train=train)
    capsys.readouterr()
    tuning.train()
    windows = sorted([*map(int, line.split())] for line in capsys.readouterr().out.splitlines())
    assert tuning.samples == 3
    assert [target for window in windows for target in window] == [*range(4, 43), 2]


def test_the_mean_of_adapters_with_a_frozen_a_is_the_mean_of_their_products(prepared):
    def gap(method):
        workload, factors = prepared(nodes=2, adapter={"method": method}), []
        for node in range(2):
            tuning = workload.task(node, None)
            tuning.train()
            layer = tuning.model.bert.encoder.layer[0].attention.self.value
            factors.append((layer.lora_B["default"].weight.detach(), layer.lora_A["default"].weight.detach()))
        (b0, a0), (b1, a1) = factors
        return float(((b0 + b1) / 2 @ (a0 + a1) / 2 - (b0 @ a0 + b1 @ a1) / 2).abs().max())

    assert gap("lora-frozen-a") < 1e-6 < 1e-3 < gap("lora")


def test_nodes_start_alike_on_the_same_memory_with_no_thread_left(prepared):
    threads = threading.active_count()
    workload = prepared(nodes=2)
    first, second = (FlatModel(workload.task(node, None).model) for node in range(2))
    assert torch.equal(first.weights.vector, second.weights.vector)
    pretrained = [name for name in first.base if "classifier" not in name]
    assert pretrained and all(first.base[n].data_ptr() == second.base[n].data_ptr() for n in pretrained)
    assert threading.active_count() <= threads


def test_nodes_on_other_machines_agree_on_the_classes(prepared, tiny, tmp_path):
    for node, names in enumerate([["cats"], ["bees", "ants"]]):
        tiny.write_texts(tmp_path / f"site{node}.jsonl", {name: tiny.TOPICS[name] for name in names})
    machines = [prepared(nodes=2, local=[node], data={"path": "site{node}.jsonl"}) for node in range(2)]
    told = {}
    for _ in range(2):
        tasks = [
            machine.task(node, lambda tag, value, node=node: told.update({node: value}) or told)
            for node, machine in enumerate(machines)
        ]
    assert [tuning.describe()["classes"] for tuning in tasks] == [["ants", "bees", "cats"]] * 2
    assert digest(tasks[0].model.parameters()) == digest(tasks[1].model.parameters())
    assert "w1" not in json.dumps(told)


@pytest.mark.parametrize("dropout", [False, True])
def test_dropout_is_off_unless_asked_for(task, dropout):
    tuning = task(model={"dropout": dropout})
    tuning.evaluate()
    assert torch.equal(tuning.model(IDS).logits, tuning.model(IDS).logits) != dropout


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": {"name": "./absent"}}, "model.name: .*absent is no folder"),
        ({"model": {"max_length": 65}}, "model.max_length: .* room for 64"),
        ({"model": {"max_length": 60}, "adapter": {"method": "prefix"}}, "room for 48"),
        ({"model": {"objective": "causal"}}, "model.objective: .* no causal model"),
        ({"adapter": {"targets": ["qurey"]}}, "adapter: .*adapter.targets, are: .*query"),
        ({"adapter": {"options": {"colour": 1}}}, "adapter: .*colour"),
        ({"adapter": {"method": "prefix", "embeddings": True}}, "adapter.embeddings"),
        ({"adapter": {"method": "qlora"}}, "adapter.method"),
        ({"train": {"loss": "mse"}}, "train.loss"),
        ({"train": {"optimizer": "lbfgs"}}, "train.optimizer"),
        ({"data": {"classes": ["ants"]}}, "one class"),
    ],
    ids=str,
)
def test_a_mistake_shows_before_the_start(task, tables, message):
    with pytest.raises(InputError, match=message):
        task("masked", **tables)


@pytest.mark.parametrize("damage", ["pickled", "index of pickles", "cut", "no tokenizer", "own code"])
def test_a_folder_that_is_no_safe_and_whole_model_is_refused(task, base, tmp_path, damage):
    folder = Path(shutil.copytree(base("bert"), tmp_path / "model"))
    weights = folder / "model.safetensors"
    if damage == "pickled":
        torch.save(load_file(weights), folder / "pytorch_model.bin")
        weights.unlink()
    elif damage == "index of pickles":
        torch.save(load_file(weights), folder / "shard.bin")
        index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(weights), "shard.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        weights.unlink()
    elif damage == "cut":
        weights.write_bytes(weights.read_bytes()[:5000])
    elif damage == "no tokenizer":
        for file in folder.glob("tokenizer*"):
            file.unlink()
    else:
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
        (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"model\.name: .*" + "are pickled" * (damage == "index of pickles")):
        task(model={"name": "model"})
    assert not (tmp_path / "ran").exists()


def test_a_base_with_an_adapter_on_it_is_refused(task, base, tmp_path):
    folder = shutil.copytree(base("bert"), tmp_path / "model")
    task().save(tmp_path)
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"model\.name: .* has an adapter already"):
        task(model={"name": "model"})


def test_a_model_does_not_choose_its_attention_kernel(task, base, tmp_path):
    config = Path(shutil.copytree(base("bert"), tmp_path / "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "own"}))
    with pytest.raises(ValueError, match="own"):
        transformers.AutoModel.from_pretrained(config.parent)
    assert task(model={"name": "model"}).evaluate() == task().evaluate()


def test_a_checkpoint_leaves_out_the_base_and_goes_on_to_the_same_bits(task, tmp_path):
    def life(out, checkpoints=None):
        """Returns the round that it started from, and its last weights."""
        if checkpoints:
            shutil.copytree(checkpoints, out / "nodes/0/checkpoints")
        tuning = task(adapter={"method": "lora-frozen-a"}, model={"dropout": True})
        own = {"auto_sync": False, "checkpoint": {"every": 1}, "stateful": tuning, "save": tuning.save}
        with decentralized.join(tuning.model, tuning.optimizer, **own) as peer:
            start = peer.round
            while peer.round < 2:
                peer.checkpoint()
                peer.sync(tuning.train())
        return start, digest(tuning.model.parameters())

    first, second = tmp_path / "first", tmp_path / "second"
    [(_, unbroken)] = decentralized.simulate(lambda: life(first), 1, out=first)
    checkpoints = first / "nodes/0/checkpoints"
    assert all("default" in name for name in Checkpoints(checkpoints).load(1)["model"])
    assert decentralized.simulate(lambda: life(second, checkpoints), 1, out=second) == [(1, unbroken)]


def test_validation_texts_are_never_trained_on(task):
    tuning = task(train={"local_epochs": 1})
    assert (tuning.samples, tuning.steps, tuning.validate()) == (144, 18, {})
    tuning.hold_out(0.5, most=64)
    assert (tuning.samples, tuning.steps, sum(tuning.class_counts())) == (80, 10, 80)
    loss = tuning.validate()["loss"]
    tuning.train()
    assert tuning.validate()["loss"] < loss


def test_shuffled_labels_keep_their_counts_and_teach_nothing(task):
    def accuracy(shuffled):
        tuning = task(train={"local_steps": 40}, data={"test": "texts.jsonl"})
        if shuffled:
            tuning.shuffle_labels()
        assert tuning.class_counts() == [60] * 3
        tuning.train()
        return tuning.evaluate()["accuracy"]

    assert accuracy(True) < 0.55 < 0.7 < accuracy(False)


def test_shuffled_tokens_teach_no_order(task, tiny, tmp_path):
    (tmp_path / "counting.txt").write_text((" ".join(tiny.WORDS[:8]) + "\n\n") * 40)

    def loss(shuffled):
        tuning = task("gpt", data={"path": "counting.txt"}, train={"local_steps": 30})
        if shuffled:
            tuning.shuffle_labels()
        tuning.train()
        return tuning.evaluate()["loss"]

    assert loss(False) < loss(True) - 0.2


def test_trusted_texts_of_an_unknown_class_show_before_the_start(prepared, tiny, tmp_path):
    tiny.write_texts(tmp_path / "trusted.jsonl", {"dogs": tiny.WORDS})
    with pytest.raises(InputError, match=r"trusted\.jsonl: .* no class 'dogs'"):
        prepared(replay={"path": "trusted.jsonl"})


def test_replay_learns_from_trusted_texts_and_leaves_the_optimizer_alone(task):
    tuning = task(replay={"path": "texts.jsonl", "steps": 30, "lr": 0.1})
    loss = tuning.evaluate()["loss"]
    tuning.replay(1)
    assert tuning.evaluate()["loss"] < loss
    assert not tuning.optimizer.state
