"""From `init` to a sweep and an exported model."""

import csv
import json
import os
import statistics
import subprocess
import sys

import pytest

from decentralized.errors import InputError
from decentralized.runner.sweep import parse_axes, parse_seeds

LOAD = """
import sys, torch, mine
x, y = mine.data()
model = mine.model(20, 5, 64)
model.load_state_dict(torch.load("model.pt", weights_only=True))
assert (model(x).argmax(1) == y).float().mean() > 0.8 and "decentralized" not in sys.modules
"""


def test_the_starter_runs_and_its_model_loads_in_plain_torch(cli, tmp_path):
    cli("init")
    assert "exists" in cli("init", code=2).stderr
    cli("run", "experiment.toml", "--nodes=2", "--rounds=30", env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert json.loads((tmp_path / "runs/experiment/summary.json").read_text())["worst_recall"] > 0.5
    assert "no node 9" in cli("export", "runs/experiment", "--node=9", code=2).stderr
    cli("export", "runs/experiment", "--average")
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)


def test_an_error_in_the_users_model_shows_once(cli, tmp_path):
    (tmp_path / "bad.py").write_text("def model():\n    return {}['layer']\n")
    said = cli("run", "--set=model.name=bad.py:model", code=1).stderr
    assert said.count("KeyError: 'layer'") == 1 and "typer" not in said and not (tmp_path / "runs").exists()


def test_a_sweep_ends_in_a_table_and_resumes(cli, tmp_path):
    common = ["sweep", "--nodes=2", "--rounds=3", "--out=grid", "--grid=sharing.method=none,full"]
    cli(*common, "--seeds=0")
    first = (tmp_path / "grid/sharing.method=full,seed=0/summary.json").read_text()
    assert "--resume" in cli(*common, code=2).stderr
    assert "±" in cli(*common, "--seeds=0-1", "--resume").stdout
    runs = [(tmp_path / f"grid/sharing.method=full,seed={seed}/summary.json").read_text() for seed in (0, 1)]
    accuracies = [json.loads(text)["accuracy"] for text in runs]
    _, row = csv.DictReader((tmp_path / "grid/sweep.csv").open())
    assert runs[0] == first and (row["sharing.method"], row["runs"]) == ("full", "2")
    assert float(row["accuracy_mean"]) == pytest.approx(statistics.mean(accuracies))
    assert float(row["accuracy_std"]) == pytest.approx(statistics.stdev(accuracies))
    assert "2 seeds" in cli("plot", "curves", "grid", "--label=Alone", "--label=Dense", "-ogrid.svg").stdout
    assert ">Dense<" in (tmp_path / "grid.svg").read_text()


def test_a_grid_as_it_is_typed():
    assert parse_axes(["model.hidden=[8],[8,4]", "train.lr=0,1"]) == {
        "model.hidden": [[8], [8, 4]],
        "train.lr": [0, 1],
    }
    assert parse_seeds("7,0-2,12345-12346") == [7, 0, 1, 2, 12345, 12346]
    with pytest.raises(InputError, match="5-3 names no seed"):
        parse_seeds("1,5-3")
    with pytest.raises(InputError, match="should look like"):
        parse_axes(["train.lr"])
