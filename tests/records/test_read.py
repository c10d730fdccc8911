import json

import numpy as np
import pytest

from decentralized.errors import InputError
from decentralized.records.read import read_run, read_runs
from decentralized.records.run import LoggedEvent
from tests.records.synthetic import write_run


def test_rows_of_a_round_merge_and_events_stand_apart(tmp_path):
    write_run(tmp_path / "a", rounds=10, dies=3)
    run = read_run(tmp_path / "a")
    node = run.nodes[0]
    assert (run.name, run.status, run.settings["sharing.alpha"]) == ("a", "degraded", 0.1)
    assert node.rounds.tolist() == list(range(1, 11))
    np.testing.assert_allclose(node.columns["accuracy"], [np.nan] * 4 + [0.2] + [np.nan] * 4 + [0.3])
    assert node.events == [LoggedEvent(6, "lost", 3, "silent for 10 s")]
    assert node.weights == pytest.approx({1: 1 / 3, 3: 1 / 3})


def test_a_running_run_with_odd_lines_is_read(tmp_path):
    folder = write_run(tmp_path, [0], rounds=2)
    folder.write_summary({"status": "running", "nodes": []})
    with folder.node(0).metrics.open("ab") as file:
        file.write(b'\xff\n[1]\n{"round":"x"}\n{"round":3,"own":7,"text":"a","loss":null}\n{"round":4,"ow')
    node = read_run(tmp_path).nodes[0]
    assert (node.last_round, node.latest("own"), node.latest("text")) == (3, 7, None)


def test_machines_of_one_run_merge_and_copies_do_not(tmp_path):
    for machine, nodes, dies in [("m0", [0, 1], None), ("m1", [2, 3, 4], 4), ("copy", [0, 1], None)]:
        write_run(tmp_path / machine / "run", nodes, 5, size=5, dies=dies, run_id="same")
    write_run(tmp_path / "other", [5], 5, size=6)
    runs = read_runs([tmp_path / name for name in ("m0/run", "other", "m1/run", "copy/run", "other")])
    assert [(list(run.nodes), run.status) for run in runs[:3]] == [
        ([0, 1, 2, 3, 4], "degraded"),
        ([5], "complete"),
        ([0, 1], "complete"),
    ]
    assert len({run.name for run in runs}) == 4


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nowhere", "no such folder"),
        ("a/graph.edges", "not a folder"),
        (".", r"not a run folder.*Did you mean"),
    ],
)
def test_a_wrong_folder_is_named(tmp_path, name, cause):
    write_run(tmp_path / "a", [0], 1)
    with pytest.raises(InputError, match=cause):
        read_run(tmp_path / name)


def test_logs_of_decentralizepy_are_read_in_our_units(reference):
    run = read_run(reference / "logs")
    assert list(run.nodes) == [0, 1, 2, 3]
    assert (run.nodes[0].latest("accuracy"), run.nodes[0].latest("bytes_sent")) == (0.1, 7122)
    shared = run.nodes[0].shared()
    counts, rounds = shared.counts()
    assert rounds == 5
    assert shared.sent.sum(axis=1).tolist() == [49] * 5
    tally = np.bincount(np.concatenate([sent for _, sent in shared.indices()]), minlength=490)
    assert counts.tolist() == tally.tolist()
    assert run.nodes[3].shared().layers == shared.layers


def test_ranks_of_decentralizepy_count_on_across_machines(tmp_path):
    for machine, rank in [(0, 0), (0, 1), (2, 0), (10, 0)]:
        path = tmp_path / f"machine{machine}" / f"{rank}_results.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"test_loss": {"1": machine + rank}}))
    (tmp_path / "machine0" / "config.ini").write_text("[SHARING]\nalpha = 10%\n")
    run = read_run(tmp_path)
    assert {node: history.latest("loss") for node, history in run.nodes.items()} == {0: 0, 1: 1, 2: 2, 3: 10}
    assert run.settings == {"SHARING.alpha": "10%"}


@pytest.mark.parametrize("text", ["[]", '{"test_acc": [1]}', '{"test_acc": {"one": 1}}', "{"])
def test_damaged_logs_of_decentralizepy_are_named(tmp_path, text):
    (tmp_path / "0_results.json").write_text(text)
    with pytest.raises(InputError, match=r"0_results\.json"):
        read_run(tmp_path)


def test_a_mean_weight_counts_the_rounds_without_that_neighbour(tmp_path):
    rounds = enumerate([{1: 0.5}, {2: 0.5}, {1: 0.5}, {}], 1)
    rows = [{"round": round, "weights": weights} for round, weights in rounds] + [{"round": 4, "loss": 1}]
    write_run(tmp_path, [0], 1).node(0).metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert read_run(tmp_path).nodes[0].weights == {1: 0.25, 2: 0.125}
