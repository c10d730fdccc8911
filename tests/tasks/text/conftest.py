import functools
import os

import pytest

from decentralized.tasks.task import Placement
from decentralized.tasks.text.tables import TextTables

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"  # nodes are forked from this process


@pytest.fixture(scope="session")
def tiny():
    pytest.importorskip("peft")
    return pytest.importorskip("tests.tasks.text.tiny")


@pytest.fixture(scope="session")
def base(tiny, tmp_path_factory):
    """The folder of a tiny model, by its kind."""
    return functools.cache(
        lambda kind, seed=0: str(tiny.save_base(kind, tmp_path_factory.mktemp(kind), seed))
    )


@pytest.fixture
def texts(tiny, tmp_path):
    return tiny.write_texts(tmp_path / "texts.jsonl")


@pytest.fixture
def prepared(base, texts, tmp_path):
    """A checked workload on `texts`. A `gpt` is causal unless told otherwise."""

    def make(kind="bert", *, nodes=1, local=None, **given):
        objective = "causal" if kind == "gpt" else "classification"
        tables = {
            "data": {"path": "texts.jsonl"},
            "model": {"name": base(kind), "objective": objective, "max_length": 16},
            "train": {"lr": 0.02},
        }
        tables |= {name: tables.get(name, {}) | table for name, table in given.items()}
        workload = (
            TextTables.parse(tables).anchored(tmp_path).prepare(Placement.of(local or range(nodes), nodes), 0)
        )
        workload.check()
        return workload

    return make


@pytest.fixture
def task(prepared):
    return lambda *kind, **tables: prepared(*kind, **tables).task(0, lambda tag, value: {0: value})
