import json
from contextlib import closing

import pytest
import tomli_w

from decentralized.plots.report.content import MOST_BESTS, MOST_EVENTS, MOST_POINTS
from decentralized.plots.report.page import write_report
from decentralized.plots.report.server import Follower
from decentralized.plots.report.status import status
from decentralized.records.liveness import Watch
from decentralized.records.metrics import MetricsLog
from decentralized.records.read import read_runs
from tests.records.synthetic import write_run


def report(folder):
    return Follower([folder]).content()


def test_a_long_run_is_bounded_and_a_flood_of_events_hides_no_failure(tmp_path):
    folder = write_run(tmp_path, [0], rounds=1)
    with closing(MetricsLog(folder.node(0).metrics)) as log:
        for round in range(2, 2 * MOST_EVENTS):
            log.write({"round": round, "train_loss": 1 / round})
            log.write({"round": round, "event": "refused"})
        log.write({"round": 2 * MOST_EVENTS, "event": "diverging"})
    (group,) = report(tmp_path)["groups"]
    (run,) = group["runs"]
    assert len(group["curves"][0]["first"]) <= MOST_POINTS and len(run["bests"][0]["value"]) <= MOST_BESTS
    assert (len(run["events"]), run["eventCount"]) == (MOST_EVENTS, 2 * MOST_EVENTS - 1)
    assert run["events"][-1]["kind"] == "diverging"


def test_a_damaged_graph_costs_only_the_edges(tmp_path):
    write_run(tmp_path, rounds=1).graph.write_bytes(b"\x01\x02")
    network = report(tmp_path)["groups"][0]["runs"][0]["network"]
    assert (len(network["places"]), network["edges"]) == (4, [])
    assert "graph.edges" in network["note"]


def test_a_diagnostic_is_never_the_score_and_comes_last(tmp_path):
    metrics = write_run(tmp_path, [0], rounds=1).node(0).metrics
    row = {"round": 1, "update_norm": 1, "lr": 0.1, "epsilon": 2, "seconds_mix": 0.1}
    metrics.write_text(json.dumps(row) + "\n")
    assert status(read_runs([tmp_path]), Watch())[0]["scoreMetric"] is None
    metrics.write_text(json.dumps(row | {"f1": 0.5}) + "\n")
    assert report(tmp_path)["metrics"][0]["name"] == "f1"
    assert status(read_runs([tmp_path]), Watch())[0]["scoreMetric"] == "f1"


def test_a_failed_node_stays_out_of_the_means_of_an_interrupted_run(tmp_path):
    folder = write_run(tmp_path, range(2), rounds=10, dies=1)
    summary = folder.read_summary()
    summary["status"] = summary["nodes"][0]["status"] = "interrupted"
    folder.write_summary(summary)
    assert status(read_runs([tmp_path]), Watch())[0]["score"] == pytest.approx(0.3)


def test_secrets_are_hidden_in_any_spelling_and_at_any_depth(tmp_path):
    names = [
        "apikey",
        "apiKey",
        "api-key",
        "accessToken",
        "auth-token",
        "access_key",
        "passwd",
        "private_key",
    ]
    settings = {
        "mine": dict.fromkeys(names, "swordfish"),
        "sites": [{"host": "alpha", "login": {"password": "swordfish"}}],
        "script": {"args": ["--api-key", "swordfish", "--hf-token=swordfish", "--epochs", "3"]},
        "adapter": {"virtual_tokens": 16, "tokenizer": "bytes", "key": "k"},
    }
    write_run(tmp_path, [0], rounds=1).experiment.write_text(tomli_w.dumps(settings))
    shown = dict(report(tmp_path)["groups"][0]["settings"])
    assert {shown[f"mine.{name}"] for name in names} == {"(hidden)"}
    assert json.loads(shown["sites"]) == [{"host": "alpha", "login": {"password": "(hidden)"}}]
    assert json.loads(shown["script.args"]) == [
        "--api-key",
        "(hidden)",
        "--hf-token=(hidden)",
        "--epochs",
        "3",
    ]
    assert [shown[f"adapter.{name}"] for name in settings["adapter"]] == ["16", "bytes", "k"]


def test_a_secret_that_sets_runs_apart_stays_out_of_their_labels(tmp_path):
    for name, key in (("demo", "swordfish"), ("demo-2", "marlin")):
        write_run(tmp_path / name, [0], rounds=1).experiment.write_text(f"script.args = ['--token', '{key}']")
    write_report(read_runs([tmp_path / "demo", tmp_path / "demo-2"]), tmp_path / "report.html")
    assert "swordfish" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("metric", "values", "rounds"),
    [
        ("loss", [3, 4, 2, 5], [1, 3]),
        ("f1", [1, 3, 2, 4], [1, 2, 4]),
        ("errors", [9, 5, 6, 4], [1, 2, 4]),
    ],
)
def test_a_target_is_approached_from_the_right_side(tmp_path, metric, values, rounds):
    rows = (json.dumps({"round": round, metric: value}) + "\n" for round, value in enumerate(values, 1))
    write_run(tmp_path, [0], rounds=1).node(0).metrics.write_text("".join(rows))
    assert report(tmp_path)["groups"][0]["runs"][0]["bests"][0]["rounds"] == rounds


def test_a_followed_sweep_gains_runs_and_labels_and_reads_ended_runs_once(tmp_path):
    write_run(tmp_path / "alpha=0.1,seed=0", [0], rounds=1)
    follower = Follower([tmp_path], ["few", "all"])
    assert follower.content() is follower.content()
    write_run(tmp_path / "alpha=1,seed=0", [0], rounds=1, alpha=1)
    assert [group["label"] for group in follower.content()["groups"]] == ["few", "all"]
