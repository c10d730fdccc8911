import json
from contextlib import closing

import tomli_w

from decentralized.plots.report.content import MOST_EVENTS, MOST_POINTS, content
from decentralized.records.metrics import MetricsLog
from decentralized.records.read import read_runs
from tests.records.synthetic import write_run


def test_a_long_run_is_bounded_and_a_flood_of_events_hides_no_failure(tmp_path):
    folder = write_run(tmp_path, [0], rounds=1)
    with closing(MetricsLog(folder.node(0).metrics)) as log:
        for round in range(2, 2 * MOST_EVENTS):
            log.write({"round": round, "train_loss": 1 / round})
            log.write({"round": round, "event": "refused"})
        log.write({"round": 2 * MOST_EVENTS, "event": "failed"})
    (run,) = content(read_runs([tmp_path]))["runs"]
    assert len(run["curves"]["train_loss"]["first"]) <= MOST_POINTS
    assert (len(run["events"]), run["eventCount"]) == (MOST_EVENTS, 2 * MOST_EVENTS - 1)
    assert run["events"][-1]["kind"] == "failed"


def test_a_damaged_graph_costs_only_the_edges(tmp_path):
    write_run(tmp_path, rounds=1).graph.write_bytes(b"\x01\x02")
    network = content(read_runs([tmp_path]))["runs"][0]["network"]
    assert (len(network["places"]), network["edges"]) == (4, [])
    assert "graph.edges" in network["note"]


def test_a_diagnostic_is_never_the_score_and_comes_last(tmp_path):
    metrics = write_run(tmp_path, [0], rounds=1).node(0).metrics
    row = {"round": 1, "update_norm": 1, "lr": 0.1, "epsilon": 2, "seconds_mix": 0.1}
    metrics.write_text(json.dumps(row) + "\n")
    assert content(read_runs([tmp_path]))["runs"][0]["scoreMetric"] is None
    metrics.write_text(json.dumps(row | {"f1": 0.5}) + "\n")
    report = content(read_runs([tmp_path]))
    assert report["metrics"][0]["name"] == report["runs"][0]["scoreMetric"] == "f1"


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
    shown = content(read_runs([tmp_path]))["runs"][0]["settings"]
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
