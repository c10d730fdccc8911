"""Resuming an experiment whose data or folder is no longer as it was."""

import errno
import os
from pathlib import Path

import pytest

from decentralized import InputError, read_run
from decentralized.cli.flags import RunFlags
from decentralized.cli.run import _locate
from decentralized.records.checkpoints import Checkpoints
from decentralized.runner.experiment import Experiment
from tests.runner.running import contents, hashes

ROWS = "width,height,label\n" + "".join(f"{n + 2},{n % 7},{['cat', 'dog'][n % 2]}\n" for n in range(40))


@pytest.mark.parametrize("path", ["site{node}.csv", "site1.csv"], ids=["own", "dealt"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cat", "tabby", "the labels: 'cat' is gone, 'tabby' is new"),
        ("width", "depth", "the input columns: 'width' is gone, 'depth' is new"),
        (",3,", ",4,", "the samples' fingerprint"),
    ],
)
def test_changed_data_is_refused(path, old, new, message, launched, tmp_path):
    files, settings = [tmp_path / f"site{node}.csv" for node in range(3)], {"data.path": str(tmp_path / path)}
    for file in files:
        file.write_text(ROWS)
    launched(settings | {"rounds": 2}, simulated=True)
    kept = contents(tmp_path / "run")
    for file in files:
        file.write_text(ROWS.replace(old, new))
    with pytest.raises(InputError, match=message):
        launched(settings | {"rounds": 4}, simulated=True, resume=True)
    assert contents(tmp_path / "run") == kept


def test_a_node_refuses_a_scaling_that_other_sites_have_changed(launched, tmp_path):
    launched({"rounds": 2}, simulated=True)
    files = Checkpoints(tmp_path / "run/nodes/1/checkpoints")
    saved = files.latest()
    saved["task"]["basis"]["scale"] = [3.5]
    files.save(2, saved)
    with pytest.raises(InputError, match=r"node 1 was trained on: scale: \[3.5\] then"):
        launched({"rounds": 4}, simulated=True, resume=True)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        (
            {"task": "text", "model.name": "unread", "data.path": "data.csv"},
            "text,label\n" + "".join(f"word 1 {n},{n % 2}\n" for n in range(20)),
        ),
        (
            {"task": "rl", "env.options.profile": "data.csv"},
            "price,solar,load,outdoor\n" + "0,0,0, 1\n" * 120,
        ),
    ],
    ids=["text", "rl"],
)
def test_texts_and_measurements_have_a_fingerprint(settings, text, tmp_path, monkeypatch):
    def facts(text):
        Path("data.csv").write_text(text)
        return Experiment.read(None, settings | {"graph.nodes": 2}).workload([0, 1]).facts(1)

    pytest.importorskip({"text": "peft", "rl": "gymnasium"}[settings["task"]])
    monkeypatch.chdir(tmp_path)
    assert facts(text) == facts(text + "\n") != facts(text.replace(" 1", " 2"))


def test_a_result_whose_checkpoints_are_damaged_is_left_as_it_is(launched, tmp_path):
    launched({"rounds": 2}, simulated=True)
    for path in tmp_path.glob("run/nodes/*/checkpoints/*"):
        path.write_text("damaged")
    kept = contents(tmp_path / "run")
    with pytest.raises(InputError, match="a result but no checkpoint"):
        launched({"rounds": 4}, simulated=True, resume=True)
    assert contents(tmp_path / "run") == kept


@pytest.mark.parametrize("name", ["summary.json", "experiment.toml", "graph.edges"])
def test_an_empty_file_blocks_no_resume(name, launched, tmp_path):
    launched({"rounds": 2}, simulated=True)
    (tmp_path / "run" / name).write_text("")
    assert read_run(tmp_path / "run").status == "complete"
    resumed = launched({"rounds": 4}, simulated=True, resume=True)
    assert [event.kind for event in read_run(tmp_path / "run").nodes[0].events] == ["resumed"]
    assert hashes(resumed) == hashes(launched({"rounds": 4}, simulated=True, out="unbroken"))


def test_a_kill_while_the_settings_are_first_written_blocks_no_resume(launched, tmp_path):
    (out := tmp_path / "run").joinpath("nodes").mkdir(parents=True)
    (out / ".experiment.toml.0a1b2c3d.tmp").write_text("rou")
    with pytest.raises(InputError, match="has lost its experiment"):
        _locate(RunFlags(out=out, resume=True), None)
    assert launched({"rounds": 2}, simulated=True, resume=True)["rounds"] == 2


def test_a_full_disk_at_the_end_is_named_and_a_resume_writes_the_model(launched, monkeypatch, capfd):
    def replace(draft, target):
        if target.name in ("model.safetensors", "result.json"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        draft.rename(target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        failed = launched({"rounds": 3, "checkpoint.every": 0}, status="failed", start_method="fork")
    assert all("No space left on device" in node["reason"] for node in failed["nodes"])
    assert "a resume writes the model" in capfd.readouterr().err
    resumed = launched({"rounds": 3}, simulated=True, resume=True)
    assert hashes(resumed) == hashes(launched({"rounds": 3}, simulated=True, out="unbroken"))
