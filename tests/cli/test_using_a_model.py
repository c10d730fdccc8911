"""`export`, `models export`, `evaluate` and `load_model`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from decentralized import InputError, load_model
from decentralized.cli import app
from decentralized.records.model_file import read_description
from decentralized.runner.experiment import Experiment
from decentralized.runner.local import launch
from decentralized.runner.options import Options
from decentralized.tasks.data.digits import read_digits
from decentralized.tasks.models import mlp

OWN = "from torch import nn\n\ndef model(features, classes):\n    return nn.Linear(features, classes)\n"


def pets(count, seed):
    """A cat is red or heavy."""
    random = np.random.default_rng(seed)
    colour, grams = (
        random.choice(["red", "grey", "Black"], count),
        random.choice([2e3, 3e3, 8e3, np.nan], count),
    )
    kind = np.where((colour == "red") | (grams > 5e3), "cat", "rat")
    return pd.DataFrame({"Id": range(count), "Kind": kind, "Colour": colour, "Grams": grams})


def train(folder, out, **keys):
    keys = {"graph.nodes": 3, "rounds": 15, "train.lr": 0.5, "data.label": "kind", **keys}
    keys |= {"data.path": str(folder / "train.csv"), "data.test": str(folder / "test.csv")}
    return launch(Experiment.read(None, keys), Options(folder / out, simulated=True))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    pets(200, 0).to_csv(folder / "train.csv", index=False)
    pets(50, 1).to_csv(folder / "test.csv", index=False)
    train(folder, "run", **{"model.hidden": [8], "consolidate.group_size": 3})
    return folder


@pytest.fixture
def command(trained, tmp_path, monkeypatch):
    """Runs a command in this process, in a copy of the trained folder."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))

    def run(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in line else result.stdout

    return run


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_both_exports_give_one_file_that_predicts_from_raw_rows(command, suffix, caplog):
    command(f"export run -o a{suffix}")
    command(f"models export run -o b{suffix}")
    assert Path(f"a{suffix}").read_bytes() == Path(f"b{suffix}").read_bytes()
    shutil.rmtree("run")
    mlp((5,), 2, [8]).load_state_dict((torch.load if suffix == ".pt" else load_file)(f"b{suffix}"))

    model, rows = load_model(f"b{suffix}"), pets(30, 2)
    assert "no effect" not in caplog.text
    rows[["Grams", "Colour"]].to_csv("new.csv", sep=";", decimal=",")
    for given in (rows, "new.csv", rows.to_dict("records"), rows[["Colour", "Grams"]].to_numpy()):
        assert model.predict(given).tolist() == rows["Kind"].tolist()
    assert model.predict({"colour": "RED", "grams": None}).tolist() == ["cat"]
    given = pd.DataFrame({"colour": ["red", None, "grey"], "grams": [2e3, None, "None"]})
    for rows_of in (given, given.set_index("colour"), given.to_dict(), given.to_records()):
        assert model.inputs(rows_of)[1:].tolist() == [[0, 1, 0, 0, 0], [0, 1, 0, 1, 0]]
    Path("bare.txt").write_text("red 2000\ngrey 2000\n")
    assert [*model.predict("bare.txt"), *model.predict(["red", 2e3]), *model.predict([])] == [
        "cat",
        "rat",
        "cat",
    ]
    np.testing.assert_allclose(model.probabilities(rows).sum(axis=1), 1, atol=1e-6)
    with pytest.raises(InputError, match="lacks the model's input column 'grams'"):
        model.predict({"colour": "red"})
    with pytest.raises(InputError, match="column 'grams' holds 'heavy'"):
        model.predict({"colour": "red", "grams": "heavy"})


def test_evaluate_gives_the_runs_own_score_by_every_name(command):
    summary = json.loads(Path("run/summary.json").read_text())
    command("export run --average -o m.pt")
    for name in (
        "run",
        "run --node 2",
        "m.pt",
        "run/nodes/1/model.safetensors",
        f"{summary['consolidated_id'][:14]} --store run",
    ):
        scores = command(f"evaluate {name} --data test.csv --json")
        assert (scores["samples"], scores["accuracy"]) == (50, summary["consolidated_accuracy"])

    rows = pets(40, 3).rename(columns={"Kind": "truth"}).assign(note="x")
    rows.loc[:9, "truth"] = rows["truth"][:10].map({"cat": "rat", "rat": "cat"})
    rows.to_parquet("other.parquet")
    assert "accuracy  75.0%" in command("evaluate m.pt --data other.parquet --set data.label=truth")


def test_the_store_keeps_a_description_unless_the_models_differ_in_it(command, caplog):
    command("export run -o a.pt")
    id = command("models add a.pt").split()[0]
    command(f"models average {id} run/nodes/1/model.safetensors -o mean.safetensors")
    assert command("evaluate mean.safetensors --data test.csv --json")["accuracy"] == 1

    other = read_description(Path("a.pt")) | {"classes": ["rat", "cat"]}
    state = {name: -tensor for name, tensor in torch.load("a.pt").items()}
    save_file(state, "b.safetensors", {"description": json.dumps(other)})
    command("models average a.pt b.safetensors -o mixed.pt")
    assert "differ in their classes" in caplog.text and read_description(Path("mixed.pt")) is None


def test_a_model_file_makes_no_code_run_and_may_predict_quantities(command):
    Path("own.py").write_text(OWN)
    for name in ("train.csv", "test.csv"):
        pd.read_csv(name).assign(Kind=lambda rows: 25e4 * (rows["Colour"] == "red")).to_csv(name, index=False)
    keys = {"model.name": f"{Path.cwd()}/own.py:model", "train.loss": "mse", "train.lr": 0.2}
    summary = train(Path.cwd(), "own", **keys)
    assert command("evaluate own --data test.csv --json")["loss"] == pytest.approx(
        summary["nodes"][0]["loss"]
    )
    command("export own")
    assert str(Path.cwd()) not in str(read_description(Path("model.pt")))
    with pytest.raises(InputError, match=r"--set model\.name=own\.py:model"):
        command("evaluate model.pt --data test.csv")
    assert "loss" in command("evaluate model.pt --data test.csv --set model.name=own.py:model")
    for model in ("own.py:model", torch.nn.Linear(5, 1)):
        predicted = load_model("model.pt", model).predict({"colour": ["red", "grey"], "grams": [2e3, 8e3]})
        np.testing.assert_allclose(predicted, [25e4, 0], atol=5e3)


def test_a_model_reads_files_as_its_training_file_was_read_unless_they_show_otherwise(command):
    for name in ("train.csv", "test.csv", "new.export"):
        Path(name).write_text("400\t401\n" + "1.125\t0\n3.125\t1\n" * 3)
    train(Path.cwd(), "tabs", **{"data.header": True, "data.decimal": ",", "data.label": "401", "rounds": 1})
    assert command("evaluate tabs --data new.export --json")["samples"] == 6
    model = load_model("tabs")
    Path("points.csv").write_text("400\n1125.0\n2.125\n")
    for rows, expected in (
        ("new.export", [-1, 1]),
        ("points.csv", [-1, -2.123]),
        ({"400": [1.125]}, [-2.124]),
    ):
        np.testing.assert_allclose(model.inputs(rows)[:2, 0], expected, atol=1e-3)


def test_a_run_of_the_first_version_exports_a_model_that_predicts(command):
    run = shutil.copytree(Path(__file__).parents[1] / "golden/v1/run", "old")
    test = read_digits().train.split(359)[1]
    np.savez("digits.npz", x=test.x[test.rows], y=test.y[test.rows])
    command("export old")
    accuracy = json.loads(Path(run, "summary.json").read_text())["nodes"][0]["accuracy"]
    assert command("evaluate model.pt --data digits.npz --json")["accuracy"] == accuracy
    assert np.mean(load_model("model.pt").predict(test.x[test.rows]) == test.y[test.rows]) == accuracy


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere.pt --data test.csv", "nowhere.pt: No such file"),
        ("test.csv --data test.csv", "neither a safetensors file nor a state dict"),
        ("bare.pt --data test.csv", "does not say how to read samples"),
        ("bare.pt --data test.csv --average", "choose from a run folder"),
        ("run --data nowhere.csv", "no such file"),
        ("run --data unlabelled.csv", r"data\.label: .*has no column 'kind'"),
        ("run --data dogs.csv", "has the class 'dog', and the model only cat, rat"),
        ("run --data test.csv --set model.hidden=[9]", "does not fit the model"),
        ("run --data test.csv --set rounds=3", "rounds: has no effect"),
    ],
)
def test_bad_input_is_named(command, line, message):
    torch.save({"weight": torch.ones(1)}, "bare.pt")
    pets(9, 0).drop(columns="Kind").to_csv("unlabelled.csv")
    pets(9, 0).assign(Kind="dog").to_csv("dogs.csv")
    with pytest.raises(InputError, match=message):
        command(f"evaluate {line}")
