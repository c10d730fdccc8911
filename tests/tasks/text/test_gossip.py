"""Text tasks behind real peers, in one process."""

from statistics import fmean

import pytest

from decentralized import rank
from decentralized.algorithms import sharing
from decentralized.algorithms.model import FlatModel
from decentralized.errors import HandshakeError
from tests.network import Network
from tests.tasks.text.digest import digest


def gossip(tasks, rounds, **tables):
    network = Network(len(tasks), "complete", **tables)

    def program():
        task = tasks[rank()]
        own = {"local_steps": max(1, task.steps), "auto_sync": False, "rounds": rounds, "audit": task.audit}
        with network.join(task.model, task.optimizer, **own) as peer:
            for _ in range(rounds):
                task.train()
                peer.sync()

    return network.run(program)


@pytest.mark.parametrize("method", sorted(sharing.REGISTRY.parts.keys() - {"none"}))
def test_every_sharing_method_carries_adapters_and_spares_the_base(prepared, method):
    workload = prepared(nodes=2, data={"partition": "fractions", "fractions": [1, 0]})
    tasks = [workload.task(node, None) for node in range(2)]
    base, loss = digest(FlatModel(tasks[0].model).base.values()), tasks[1].evaluate()["loss"]
    network = gossip(tasks, 8, sharing=method)
    assert tasks[1].samples == 0 and tasks[1].evaluate()["loss"] < loss
    assert digest(FlatModel(tasks[1].model).base.values()) == base
    assert network.peers[0].bytes_sent < 8 * 4 * 1003 * 16 / 10  # a tenth of the embedding alone


@pytest.mark.parametrize("method", ["lora", "lora-frozen-a", "ia3", "prefix", "p-tuning"])
def test_nodes_with_different_bases_refuse_each_other(task, base, method):
    tasks = [task(model={"name": base("bert", seed)}, adapter={"method": method}) for seed in range(2)]
    with pytest.raises(HandshakeError, match="the base model's hash"):
        gossip(tasks, 1)


def test_privacy_noise_takes_token_recovery_down_to_chance(prepared, tiny, tmp_path):
    pytest.importorskip("opacus")
    tiny.write_texts(tmp_path / "wide.jsonl", {"a": tiny.WORDS[:500], "b": tiny.WORDS[500:]})
    train = {"optimizer": "sgd", "local_steps": 3}
    workload = prepared(nodes=2, data={"path": "wide.jsonl"}, adapter={"embeddings": True}, train=train)

    def recovery(**privacy):
        tasks = [workload.task(node, None) for node in range(2)]
        network = gossip(tasks, 6, sharing="full", privacy={"audit": True, **privacy})
        rows = [row for notes in network.notes.values() for row in notes.rounds]
        return [fmean(row[name] for row in rows) for name in ("token_recovery", "chance_recovery")]

    assert recovery()[0] == 1
    found, chance = recovery(clip=0.1, noise=1.0)
    assert found == pytest.approx(chance, abs=0.05)  # the noise has no seed: this is six standard errors


@pytest.mark.parametrize("kind", ["LoraConfig", "PrefixTuningConfig"])
def test_peft_models_with_heads_drawn_apart_adopt_one_and_not_the_base(base, kind):
    import peft
    import transformers

    options = {"num_virtual_tokens": 2} if "Prefix" in kind else {}
    models = [
        peft.get_peft_model(
            transformers.AutoModelForSequenceClassification.from_pretrained(base("bert")),
            getattr(peft, kind)(task_type="SEQ_CLS", **options),
        )
        for _ in range(2)
    ]
    network = Network(2, "complete")
    network.run(lambda: network.join(models[rank()]).close())
    first, second = map(FlatModel, models)
    assert digest(first.tensors().values()) == digest(second.tensors().values())
    assert first.base and not first.frozen
