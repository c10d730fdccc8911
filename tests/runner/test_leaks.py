"""All that a node sends must follow from the output of its noise mechanism.

So with that output held fixed, two data sets give the same messages, byte for byte.
"""

import numpy as np
import pytest
import torch

from decentralized.protocol.links import Links

pytest.importorskip("opacus")

MODEL = """
from torch import nn

def model(features, classes, norm):
    middle = nn.BatchNorm1d(8) if norm else nn.LayerNorm(8)
    return nn.Sequential(nn.Linear(features, 8), middle, nn.Linear(8, classes))
"""
RUN = {
    "rounds": 24,
    "data": {"classes": ["no", "yes", "rare"], "categories": {"town": ["a", "b", "c"]}},
    "train": {"optimizer": "adam", "lr": 0.01, "batch_size": 8, "local_steps": 1},
    "network": {"start_timeout": 1, "latency_ms": 300},
    "simulation": {"step_ms": 0, "crashes": [{"node": 2, "at": 0, "restart": 5}]},
}
BY_NODE = {"privacy": {"clip": 1, "noise": 0.01}, "train.local_epochs": 1, "model.options.norm": True}
BY_EXAMPLE = {"privacy": {"unit": "example", "noise": 1}, "model.options.norm": False}


@pytest.fixture
def sent(launched, tmp_path, monkeypatch):
    """The messages of node 0, whose data may have one more row, with a class and a town of its own."""

    def fixed(vector, deviation):
        return vector.copy_(0.01 * torch.arange(len(vector)).cos())

    monkeypatch.setattr("decentralized.algorithms.privacy.noise.add_noise", fixed)
    monkeypatch.setattr("decentralized.algorithms.privacy.examples.add_noise", fixed)
    monkeypatch.setattr("decentralized.algorithms.privacy.examples.secret_normal", lambda _: -1e9)  # counts 0
    messages, send = [], Links.send

    def overhear(links, neighbours, message):
        if links.node == 0:
            messages.append((message.kind, message.encode().data))
        send(links, neighbours, message)

    monkeypatch.setattr(Links, "send", overhear)
    (tmp_path / "mine.py").write_text(MODEL)
    files = {"data.path": str(tmp_path / "{node}.csv"), "data.test": str(tmp_path / "1.csv")}

    def run(settings, outlier):
        for node in range(3):
            ages = np.random.default_rng(node).normal(size=16).round(2)
            rows = [f"{age},{'ab'[at % 2]},{'yes' if age > 0 else 'no'}" for at, age in enumerate(ages)]
            rows += ["900,c,rare"] * (outlier and node == 0)
            (tmp_path / f"{node}.csv").write_text("\n".join(["age,town,label", *rows]))
        messages.clear()
        model = {"model.name": f"{tmp_path}/mine.py:model"}
        launched(RUN | files | model | settings, out=f"run{outlier}", simulated=True)
        return list(messages)

    return run


@pytest.mark.parametrize("method", ["broadcast", "delta"])
@pytest.mark.parametrize("unit", [BY_NODE, BY_EXAMPLE], ids=["node", "example"])
def test_nothing_exact_leaves_a_node(sent, unit, method, tmp_path):
    first, second = (sent(unit | {"sharing.method": method}, outlier) for outlier in (False, True))
    assert first == second
    assert "took a neighbour's model" in (tmp_path / "runTrue/nodes/2/metrics.jsonl").read_text()
    assert "piece" in {kind for kind, _ in first}


def test_without_noise_the_row_shows_before_any_training(sent):
    first, second = (sent({"rounds": 1, "model.options.norm": True, "simulation": {}}, row) for row in (0, 1))
    assert [b"rare" in b"".join(data for _, data in each) for each in (first, second)] == [False, True]
