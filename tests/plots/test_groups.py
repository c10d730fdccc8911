from pathlib import Path

import numpy as np
import pytest

from decentralized.plots.groups import group_runs
from decentralized.plots.labels import scores
from decentralized.plots.series import curve
from decentralized.records.folder import RunFolder
from decentralized.records.metrics import MetricsLog
from decentralized.records.read import read_run, read_runs
from decentralized.records.run import Run
from tests.records.synthetic import write_run

FULL, TOPK = {"sharing.method": "full"}, {"sharing.method": "topk", "correction.method": "none"}


def labelled(*settings, names=None):
    names = names or [f"demo-{place}" for place in range(len(settings))]
    runs = [
        Run(name, Path(), "complete", {}, settings=own) for name, own in zip(names, settings, strict=True)
    ]
    return [(group.label, len(group.runs)) for group in group_runs(runs)]


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ([FULL], ["full"]),
        ([FULL | {"correction.method": "drift"}, TOPK], ["full", "topk"]),
        (
            [FULL, TOPK | {"sharing.alpha": 0.1}, TOPK | {"sharing.alpha": 0.3}],
            ["full", "topk, alpha 0.1", "topk, alpha 0.3"],
        ),
        ([FULL, FULL | {"privacy.noise": 1.5}], ["no noise", "noise 1.5"]),
        ([TOPK, TOPK | {"correction.method": "drift"}], ["correction none", "correction drift"]),
    ],
)
def test_seeds_are_grouped_and_labelled_by_what_else_differs(settings, labels):
    found = labelled(*(own | {"seed": seed} for seed in (0, 1) for own in settings))
    assert found == [(label, 2) for label in labels]


def test_the_method_is_named_among_the_runs_of_other_sweeps():
    points = [
        ({"train.lr": 1}, FULL),
        ({"train.lr": 2}, FULL),
        ({"train.lr": 3}, TOPK),
        ({"variant": "Ours"}, TOPK),
    ]
    runs = [Run("seed=0", Path(), "complete", {}, settings=own, point=point) for point, own in points]
    assert [group.label for group in group_runs(runs)] == ["full, lr 1", "full, lr 2", "topk", "Ours"]


def test_a_script_may_take_the_seed_itself():
    arguments = (["--seed", "1", "--lr=1"], ["--seed=2", "--lr=1"], ["--lr=2", "--seed", "1"])
    assert labelled(*({"seed": 0, "script.args": own} for own in arguments)) == [("--lr=1", 2), ("--lr=2", 1)]


def test_what_may_be_another_experiment_stays_apart():
    assert labelled(FULL, FULL) == [("full (demo-0)", 1), ("full (demo-1)", 1)]
    assert labelled({}, {}) == [("demo-0", 1), ("demo-1", 1)]
    assert labelled(FULL, TOPK, names=["theirs", "ours"]) == [("theirs", 1), ("ours", 1)]


def test_a_simulated_run_is_no_seed_of_a_real_one(tmp_path):
    for seed in (0, 1):
        folder = write_run(tmp_path / f"seed={seed}", [0], 1, status="running")
        folder.experiment.write_text(f"seed = {seed}\nrounds = 1")
    folder.heartbeat.touch()  # all that tells a simulation before it ends
    assert [group.label for group in group_runs(read_runs([tmp_path]))] == ["real", "simulated"]


def test_runs_on_different_graph_files_are_no_seeds_of_one_another(tmp_path):
    folders = [write_run(tmp_path / f"seed={seed}", [0], 1, size=3 + seed) for seed in (0, 1)]
    for seed, folder in enumerate(folders):
        folder.experiment.write_text(f"seed = {seed}\ngraph.file = 'graph.edges'")
    assert len(group_runs(read_runs([tmp_path]))) == 2


def test_time_counts_from_the_first_round_on_every_clock(tmp_path):
    folder = RunFolder.create(tmp_path / "run")
    folder.write_summary({"status": "running"})
    for node, (began, first) in enumerate([(7, 1), (90, 1), (-1, 3)]):  # the last joins late
        log = MetricsLog(folder.node(node).metrics)
        for round in range(first, 5):
            time = began + 2 * round
            log.write(
                {"round": round, "time": time, "bytes_sent": 1, "seconds_train": 1.5, "seconds_mix": 0.5}
            )
            log.write({"round": round, "time": time, "loss": 1})
        log.close()
    run = read_run(folder.path)
    assert (curve(run, "loss", 10).x["time"].tolist(), run.seconds) == ([2, 4, 6, 8], 8)


def test_a_stored_run_loses_its_start_up_too():
    run = read_run(Path(__file__).parents[1] / "golden/v1/run")
    times = curve(run, "train_loss", 10).x["time"]
    assert run.summary["startup_seconds"] > 6 and 0 < times[0] < 0.1 and np.all(np.diff(times) > 0)


def test_the_count_of_a_sites_test_samples_is_no_score():
    assert scores(["samples", "f1"]) == ["f1"]
