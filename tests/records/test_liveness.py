import shutil
import time

import pytest

from decentralized import simulate
from decentralized.records import heartbeat, liveness
from decentralized.records.earlier import has_result, retire_result
from decentralized.records.folder import read_versioned, write_versioned
from decentralized.records.liveness import Watch, run_state
from decentralized.records.read import read_run
from decentralized.records.summary import note_failure
from tests.records.synthetic import write_run
from tests.runner.running import until


@pytest.fixture
def folder(tmp_path):
    folder = write_run(tmp_path / "run", range(3), rounds=5)
    folder.write_summary({"status": "running"})
    for node in range(3):
        beat(folder, node)
    return folder


def beat(folder, node, age=0, busy=0):
    write_versioned(folder.node(node).heartbeat, {"date": time.time() - age, "round": 5, "busy": busy})


def states(folder, watch=None):
    return {node: state.state for node, state in (watch or Watch()).states(read_run(folder.path)).items()}


def test_silence_and_a_stall_are_told_of_the_node_itself(folder):
    beat(folder, 1, age=60)
    beat(folder, 2, busy=60)
    assert states(folder) == {0: "running", 1: "silent", 2: "stalled"}
    with folder.node(1).metrics.open("a") as metrics:
        metrics.write('{"round": 9, "time": 2}\n')  # after its last beat
    assert Watch().states(read_run(folder.path))[1].round == 9
    retire_result(folder.node(1))  # it starts again
    assert states(folder)[1] == "running"


def test_a_round_that_is_as_slow_as_an_earlier_one_is_no_stall(folder):
    with folder.node(2).metrics.open("a") as metrics:
        metrics.write('{"round": 6, "time": 50}\n')
    beat(folder, 2, busy=60)
    assert states(folder)[2] == "running"


def test_a_long_first_evaluation_is_no_stall(folder):
    beat(folder, 2, busy=60)
    for every, rounds, state in [(5, 20, "running"), (10, 5, "running"), (10, 20, "stalled")]:
        folder.experiment.write_text(f"rounds = {rounds}\n[eval]\nevery = {every}")
        assert states(folder)[2] == state


def test_a_simulation_whose_process_was_killed_is_silent(tmp_path):
    def script():
        until((tmp_path / "run/heartbeat.json").exists)
        shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=shutil.ignore_patterns(".*"))

    simulate(script, 1, out=tmp_path / "run")
    assert not (tmp_path / "run/heartbeat.json").exists()
    run = read_run(tmp_path / "killed")
    for age, state in [(0, "running"), (60, "silent")]:
        write_versioned(tmp_path / "killed/heartbeat.json", {"date": time.time() - age})
        assert run_state(run, Watch().states(run)) == state


def test_a_node_whose_clock_is_wrong_is_judged_by_ours(folder, monkeypatch):
    watch = Watch()
    for _ in range(2):
        beat(folder, 0, age=3600)
        beat(folder, 1, age=-3600)
        found = states(folder, watch)
    assert found[0] == found[1] == "running"
    monkeypatch.setattr(liveness, "SILENT_AFTER", 0)
    assert states(folder, watch)[1] == "silent"


def test_a_run_that_nobody_could_end_is_not_running(folder):
    beat(folder, 2, age=60)
    run = read_run(folder.path)
    assert run_state(run, Watch().states(run)) == "running"
    for node in (0, 1):
        write_versioned(folder.node(node).result, {"status": "complete"})
    assert run_state(run, Watch().states(run)) == "degraded"


def test_a_node_elsewhere_is_lost_once_no_node_here_reaches_it(folder):
    def view(node, state):
        members = [{"id": 7, "state": state, "round": 4}, {"id": 2, "state": "lost"}]
        write_versioned(folder.node(node).status, {"members": members})

    view(0, "lost")
    view(1, "training")
    assert 7 not in states(folder)
    view(1, "lost")
    assert states(folder) == {0: "running", 1: "running", 2: "running", 7: "lost"}


def test_a_node_that_is_killed_after_it_has_finished_keeps_its_result(folder):
    write_versioned(folder.node(0).result, {"status": "complete", "rounds": 5})
    note_failure(folder.node(0), {"status": "failed", "rounds": 5}, restarts=False)
    assert has_result(folder.node(0))


def test_a_heartbeat_counts_own_work_but_not_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "EVERY", 0.01)
    path, look = tmp_path / "heartbeat.json", [3, False]
    heart = heartbeat.Heartbeat(path, lambda: tuple(look))
    try:
        until(lambda: path.exists() and read_versioned(path)["busy"] > 0.05)
        look[1] = True
        until(lambda: read_versioned(path)["busy"] == 0)
    finally:
        heart.stop()
    until(lambda: not path.exists())
