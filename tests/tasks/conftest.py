import pytest
import torch

from decentralized.tasks.tables import SupervisedTables
from decentralized.tasks.task import Placement


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty cache, and one thread as in a node."""
    monkeypatch.setenv("DECENTRALIZED_CACHE", str(tmp_path / "cache"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def workload(tmp_path):
    """Prepares the tables of an experiment file that lies in `tmp_path`."""

    def make(data=None, model=None, train=None, eval=None, *, nodes=1, seed=0, local=None, private=False):
        tables = SupervisedTables.parse(
            {"data": data or {}, "model": model or {}, "train": train or {}, "eval": eval or {}}
        )
        placement = Placement.of(local or range(nodes), nodes)._replace(private=private)
        return tables.anchored(tmp_path).prepare(placement, seed)

    return make


@pytest.fixture
def code(tmp_path):
    """Writes the user's own.py."""
    imports = "import numpy as np, torch\nfrom torch import nn\n"
    return lambda source: (tmp_path / "own.py").write_text(imports + source)
