import copy
from contextlib import closing

import numpy as np
import pytest

from decentralized.errors import InputError
from decentralized.records.folder import NodeFolder
from decentralized.records.read import read_shared
from decentralized.records.shared import LogSettings, ShareCounts, SharedLog

LAYERS = [("weight", (2, 2)), ("empty", (0,)), ("scale", ()), ("bias", (2,))]
SENT = [np.array([0, 3, 4]), None, np.array([], np.int64), np.array([3, 6])]
EVERYTHING = LogSettings(save_shared=True, save_accumulated=True)


def record(log, rounds):
    for round in rounds:
        log.record(round, SENT[round - 1], np.full(7, round, np.float32))


@pytest.fixture
def folder(tmp_path):
    folder = NodeFolder(tmp_path / "whole")
    with closing(SharedLog(folder, 0, LAYERS, EVERYTHING)) as log:
        record(log, [1, 2, 3, 4])
    return folder


def test_what_was_recorded_is_read_back(folder):
    history = read_shared(folder)
    counts, rounds = history.counts()
    assert history.layers == LAYERS
    assert (counts.tolist(), rounds) == ([2, 1, 1, 3, 2, 1, 2], 4)
    assert history.sent.tolist() == [[2, 0, 1, 0], [4, 0, 1, 2], [0, 0, 0, 0], [1, 0, 0, 1]]
    np.testing.assert_equal(list(history.indices()), list(enumerate(SENT, 1)))
    np.testing.assert_equal(dict(history.accumulated()), {round: np.full(7, round) for round in (1, 2, 3, 4)})


def test_logs_can_be_read_during_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("decentralized.records.shared.SAVE_SECONDS", 0)
    with closing(SharedLog(NodeFolder(tmp_path), 0, LAYERS, LogSettings())) as log:
        assert read_shared(NodeFolder(tmp_path)).counts() is None
        record(log, [1])
        history = read_shared(NodeFolder(tmp_path))
        assert history.counts()[0].tolist() == [1, 0, 0, 1, 1, 0, 0]
        assert history.rounds.tolist() == [1]


@pytest.mark.parametrize("debris", [b"\x04\x00\x00", bytes(40)])
def test_a_resumed_log_equals_an_unbroken_one(folder, tmp_path, debris):
    broken = NodeFolder(tmp_path / "broken")
    with closing(SharedLog(broken, 0, LAYERS, EVERYTHING)) as log:
        record(log, [1, 2])
        state = copy.deepcopy(log.state_dict())
        record(log, [3, 4])
    for path in broken.shared.glob("*.bin"):
        path.write_bytes(path.read_bytes() + debris)
    assert read_shared(broken).rounds.tolist() == [1, 2, 3, 4]
    with closing(SharedLog(broken, 0, LAYERS, EVERYTHING, keep_rounds=2)) as log:
        log.load_state_dict(state)
        record(log, [3, 4])
    for path in folder.shared.glob("*.bin"):
        assert path.read_bytes() == (broken.shared / path.name).read_bytes()
    np.testing.assert_equal(read_shared(broken).counts(), read_shared(folder).counts())


def test_counts_widen_only_when_they_must():
    counts = ShareCounts(1000)
    for _ in range(300):
        counts.add(None)
    assert counts.state_dict()["counts"].nbytes == 0
    for round in range(1000):
        counts.add(np.array([round]))
    assert counts.state_dict()["counts"].nbytes == 1000
    for _ in range(66_000):
        counts.add(np.array([7]))
    assert counts.state_dict()["counts"][6:8].tolist() == [1, 66_001]


@pytest.mark.parametrize(("node", "files"), [(1, {"indices.bin", "layers.bin"}), (2, {"layers.bin"})])
def test_by_default_two_nodes_log_their_indices(tmp_path, node, files):
    SharedLog(NodeFolder(tmp_path), node, LAYERS, LogSettings()).close()
    assert {path.name for path in tmp_path.glob("shared/*.bin")} == files


@pytest.mark.parametrize("nodes", [1, [-1], "all", [True]])
def test_an_unclear_choice_of_nodes_is_refused(nodes):
    with pytest.raises(InputError, match=r"log\.save_shared: should be true, false or a list"):
        LogSettings.parse({"save_shared": nodes}, "log")


def test_pickled_counts_are_refused(folder):
    np.savez(folder.shared / "counts.npz", counts=np.array([{}]), rounds=np.array([1, 0]))
    with pytest.raises(InputError, match=r"counts\.npz: damaged"):
        read_shared(folder).counts()
