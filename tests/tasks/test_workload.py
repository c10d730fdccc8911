import msgpack
import numpy as np
import pytest

from decentralized.errors import InputError, NodeError

SITES = {"path": "site{node}.csv", "test_fraction": 0}


@pytest.fixture
def sites(tmp_path):
    (tmp_path / "site0.csv").write_text("a,b,c,label\n1,10,7,cat\n2,20,7,dog\n")
    (tmp_path / "site1.csv").write_text("Label;C;B;A\nEmu;7;30;3\nDog;7;40;4\nemu;7;80;5\n")
    (tmp_path / "site2.csv").write_text("a,b,c,label\n")


def told(prepared, node):
    """What `node` would send to the others."""
    sent = []
    prepared.task(node, lambda tag, value: sent.append(msgpack.packb(value)) or {})
    return msgpack.unpackb(sent[0])


def test_nodes_agree_as_if_their_rows_were_pooled(workload, sites):
    machines = [workload(SITES, nodes=3, local=[node]) for node in range(3)]
    heard = {node: machine.sites[node].summary.model_dump() for node, machine in enumerate(machines)}
    tasks = [machine.task(node, lambda *_: heard) for node, machine in enumerate(machines)]

    pooled = np.array([[1, 10], [2, 20], [3, 30], [4, 40], [5, 80]])
    agreed = tasks[0].describe()
    assert all(task.describe() == agreed for task in tasks)
    assert (agreed["classes"], agreed["columns"]) == (["cat", "dog", "emu"], ["a", "b", "c"])
    assert agreed["mean"] == pytest.approx([*pooled.mean(0), 7])
    assert agreed["scale"] == pytest.approx([*pooled.std(0), 1])
    assert [task.samples for task in tasks] == [2, 3, 0]

    share = tasks[1].data
    inputs, targets = tasks[1].batch(share.train, share.train.rows)
    assert targets.tolist() == [2, 1, 2]
    np.testing.assert_allclose(inputs[:, :2], (pooled[2:] - pooled.mean(0)) / pooled.std(0), atol=1e-6)


def test_a_node_with_no_rows_may_hear_nobody(workload, sites):
    assert workload(SITES, nodes=3, local=[2]).task(2, lambda *_: {}).train() == {}


def test_local_files_are_checked_before_the_start(workload, sites, tmp_path):
    with pytest.raises(InputError, match=r"no such file.*site3\.csv"):
        workload(SITES, nodes=4)
    (tmp_path / "site1.csv").write_text("a,b,label\n1,2,cat\n")
    with pytest.raises(InputError, match=r"site1\.csv lacks the input column 'c'"):
        workload(SITES, nodes=3)


@pytest.mark.parametrize(
    "change",
    [
        {"mean": [float("nan")] * 3},
        {"variance": [1.0]},
        {"count": -1},
        {"labels": 3},
        {"missing": {"a": 99}},
        {"categories": {"x": ["y"]}},
        {"columns": list("abx")},
    ],
)
def test_a_bad_summary_stops_the_node_and_names_its_sender(workload, sites, change):
    prepared = workload(SITES, nodes=2)
    heard = {0: told(prepared, 0), 1: told(prepared, 1) | change}
    with pytest.raises(NodeError, match="node 1"):
        prepared.task(0, lambda *_: heard)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [([0, 3], ["0", "1", "2", "3"]), ([10, 9], ["9", "10"]), ([1.0, -1.0], ["-1", "1"])],
)
def test_labels_become_classes(workload, tmp_path, labels, classes):
    np.savez(tmp_path / "d.npz", x=np.eye(2), y=labels)
    assert workload({"path": "d.npz"}).task(0, None).describe()["classes"] == classes


@pytest.fixture
def labelled(tmp_path):
    def write(**files):
        for name, labels in files.items():
            (tmp_path / f"{name}.csv").write_text("a,label\n" + "".join(f"5,{label}\n" for label in labels))

    return write


def test_classes_that_teach_nothing_are_refused(workload, labelled):
    labelled(one=[3, 3], train=["<=50K", ">50K"], test=["low", "high"])
    with pytest.raises(InputError, match=r"one\.csv: has only one class, '3'"):
        workload({"path": "one.csv"})
    with pytest.raises(InputError, match=r"no test label \('high', 'low'\) is among"):
        workload({"path": "train.csv", "test": "test.csv"})
    assert workload({"path": "one.csv"}, train={"loss": "mse"}).whole.encoding.classes is None


def test_classes_are_judged_only_once_all_sites_are_pooled(workload, labelled):
    labelled(site0="aa", site1="aa", site2="bb", test="bb")
    assert workload(SITES | {"test": "test.csv"}, nodes=3).example.encoding.classes == ["a", "b"]
    assert (
        workload(SITES | {"test": "test.csv"}, nodes=3, local=[0, 1]).task(0, lambda _, own: {0: own}).samples
        == 2
    )
    with pytest.raises(InputError, match="all nodes: has only one class"):
        workload(SITES, nodes=2)
    first, second = (workload(SITES, nodes=2, local=[node]) for node in range(2))
    with pytest.raises(NodeError, match="all nodes: has only one class"):
        first.task(0, lambda _, own: {0: own, 1: told(second, 1)})


def test_a_class_for_each_row_gets_a_warning(workload, labelled, caplog):
    labelled(prices=range(1000, 1040), kinds=[*range(20)] * 3)
    workload({"path": "kinds.csv"})
    assert not caplog.messages
    workload({"path": "prices.csv"})
    assert "40 classes for 32 training samples" in caplog.text


@pytest.mark.parametrize("labels", [["01", "02"], ["false", "true"], ["1.0", "2.0"]])
def test_a_label_is_one_class_with_or_without_text_beside_it(workload, labelled, labels):
    labelled(site0=[*labels, "x", "y"], site1=labels)
    prepared = workload(SITES, nodes=2)
    share = prepared.task(1, lambda *_: {0: told(prepared, 0)}).data
    assert (share.encoding.classes, share.train.y.tolist()) == ([*labels, "x", "y"], [0, 1])


def test_codes_that_one_file_tells_apart_stay_apart(workload, labelled):
    labelled(codes=["01", "1", "x", "y"])
    assert workload({"path": "codes.csv"}).whole.train.y.tolist() == [0, 1, 2, 3]


def test_fractional_labels_are_no_classes(workload, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.eye(2), y=[0.5, 1])
    with pytest.raises(InputError, match=r"0\.5 is not a class"):
        workload({"path": "d.npz"})


def test_a_test_file_may_order_its_columns_differently(workload, sites):
    test = workload({"path": "site0.csv", "test": "site1.csv"}).whole.test
    assert (test.x[0].tolist(), test.y.tolist()) == ([3, 30, 7], [2, 1, 2])


def test_bytes_are_scaled_by_batch_and_never_copied(workload, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.full((10, 8, 8), 51, np.uint8), y=np.arange(10))
    prepared = workload({"path": "d.npz"}, nodes=2)
    first, second = prepared.parts
    assert first.x is second.x and first.x.dtype == np.uint8
    assert (prepared.task(0, None).batch(first, first.rows)[0] == 0.2).all()
