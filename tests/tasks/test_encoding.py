"""Categories, missing values and ids are encoded alike at every site, and under privacy from no row."""

import json

import numpy as np
import pytest

from decentralized.errors import InputError, NodeError
from decentralized.peer.invitation import to_offer
from decentralized.runner.experiment import Experiment

SITES = {"path": "site{node}.csv", "test_fraction": 0}
DECLARED = {
    "classes": ["Yes", "No"],
    "categories": {"Colour": ["red", "green", "blue"]},
    "ranges": {"age": [0, 100]},
}


@pytest.fixture
def write(tmp_path):
    return lambda *texts: [(tmp_path / f"site{node}.csv").write_text(text) for node, text in enumerate(texts)]


@pytest.fixture(autouse=True)
def sites(write):
    write(
        "id,age,colour,label\n7,20,red,yes\n8,?,Blue,no\n9,40,,no\n",
        "label,colour,age\nyes.,green,90\nno,red.,50\n",
        "age,colour,label\n,pink,yes\n60,blue,no\n",
    )


def tasks(workload, data, founders=(0, 1), late=(), **options):
    """Each node is on a machine of its own."""
    machines = {n: workload(data, nodes=3, local=[n], **options) for n in (*founders, *late)}
    heard = {node: machines[node].sites[node].summary.model_dump() for node in founders}
    return [machine.task(node, lambda *_: heard) for node, machine in machines.items()]


def batch(task):
    return [part.numpy() for part in task.batch(task.data.train, task.data.train.rows)]


def test_sites_and_a_late_one_encode_as_if_the_founders_rows_were_pooled(workload, caplog):
    first, second, late = tasks(workload, SITES, late=[2])
    assert first.describe() == second.describe() == late.describe()
    assert first.describe()["classes"] == ["no", "yes"]
    unit = np.std([20, 40, 90, 50])
    # age, whether it is missing, blue, green, red
    expected = [[-30 / unit, 0, 0, 0, 1], [0, 1, 1, 0, 0], [-10 / unit, 0, 0, 0, 0]]
    np.testing.assert_allclose(batch(first)[0], expected, atol=1e-6)
    np.testing.assert_allclose(batch(second)[0], [[40 / unit, 0, 0, 1, 0], [0, 0, 0, 0, 1]], atol=1e-6)
    np.testing.assert_allclose(batch(late)[0], [[0, 1, 0, 0, 0], [10 / unit, 0, 1, 0, 0]], atol=1e-6)
    assert batch(second)[1].tolist() == [1, 0]
    assert "Left out of the inputs: 'id' (an id)" in caplog.text and "not trained on 'pink'" in caplog.text


def people(rows, start):
    lines = (f"{start + n},Ann {start + n},town {n % 12},{n % 2}\n" for n in range(rows))
    return "n,name,town,label\n" + "".join(lines)


def test_free_text_is_not_told_and_a_small_site_costs_no_category(workload, write):
    write(people(60, 1), people(15, 61))
    prepared = workload(SITES, nodes=2)
    assert (prepared.example.encoding.columns, prepared.example.encoding.shape) == (["town"], (12,))
    assert all("ann" not in str(site.summary.model_dump()) for site in prepared.sites.values())


def test_text_at_one_site_and_numbers_at_another_need_a_word(workload, write):
    write("kids,label\n0,a\n3+,b\n3+,a\n", "kids,label\n0,a\n1,b\n")
    with pytest.raises(InputError, match=r"'kids' holds text at .*site0.*data\.categorical"):
        workload(SITES, nodes=2)
    assert workload(SITES | {"categorical": "kids"}, nodes=2).example.encoding.categories == {
        "kids": ["0", "1", "3+"]
    }
    test = workload({"path": "site0.csv", "test": "site1.csv"}).whole
    assert test.encoding.inputs(test.test.x).tolist() == [[1, 0], [0, 0]]


def test_labels_that_differ_by_a_mark_between_sites_are_refused(workload, write):
    write("a,label\n1,cat\n2,dog\n", "a,label\n1,cat*\n2,dog\n")
    with pytest.raises(InputError, match=r"'cat' and 'cat\*' differ only by a mark"):
        workload(SITES, nodes=2)


def test_under_privacy_neither_what_is_told_nor_the_encoding_depends_on_a_row(workload, write):
    def seen(rows):
        write("id,age,weight,colour,label\n" + rows)
        prepared = workload(SITES | DECLARED, nodes=2, local=[0], private=True)
        told = []
        task = prepared.task(0, lambda _, own: told.append(own) or {0: own})
        return told, task.description(), batch(task)

    some, other, none = (
        seen("1,75,3,red,no\n2,?,4,blue,yes\n"),
        seen("5,75,3,red,no\n" + "6,1,900,green,no\n" * 30),
        seen(""),
    )
    assert some[:2] == other[:2] == none[:2]
    assert some[2][0].tolist() == [[0.5, 3, 1, 0, 0], [0, 4, 0, 0, 1]] and some[2][1].tolist() == [1, 0]
    assert other[2][0][0].tolist() == some[2][0][0].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classes": None}, r"data\.classes: missing"),
        ({"classes": ["yes", "maybe"]}, r"has the class 'no'.*data\.classes"),
        ({"categories": None}, r"data\.categories\.colour: missing"),
        ({"categories": {"colour": ["red"]}}, r"'blue', which data\.categories\.colour lacks"),
        ({"ranges": {"aeg": [0, 1]}}, r"data\.ranges: .*Did you mean 'age'"),
        ({"ranges": {"age": [1, 1]}}, "from low to high"),
        ({"numeric": "colour"}, "as categories and as numbers"),
    ],
)
def test_under_privacy_what_is_not_declared_is_an_error_with_its_key(workload, change, message):
    with pytest.raises(InputError, match=message):
        workload({"path": "site0.csv"} | DECLARED | change, private=True)


def test_under_privacy_no_column_is_dropped_or_scaled_by_its_values(workload, write, tmp_path):
    write(people(20, 1))
    with pytest.raises(InputError, match=r"'n' looks like a row number.*data\.ignore"):
        workload({"path": "site0.csv", "classes": 2}, private=True)
    with pytest.raises(InputError, match=r"data\.scale: under privacy"):
        workload({"scale": "standard"}, private=True)
    assert workload(private=True).whole.encoding.describe() == workload().whole.encoding.describe()


def test_clipping_makes_an_experiment_private_and_an_invite_brings_the_declarations(tmp_path):
    keys = {"data.path": str(tmp_path / "site0.csv"), "graph.nodes": 2}
    assert Experiment.read(None, keys).workload([0]).sites[0].summary.count == 3
    keys |= {"privacy.clip": 1} | {f"data.{key}": value for key, value in DECLARED.items()}
    assert Experiment.read(None, keys).workload([0]).sites[0].summary.count == 0
    assert DECLARED.items() <= to_offer(Experiment.read(None, keys).resolved())[0]["data"].items()


def test_sites_must_declare_the_same(workload):
    first = workload(SITES | {"classes": ["yes", "no"]}, nodes=2, local=[0])
    second = workload(SITES | {"classes": ["no", "yes"]}, nodes=2, local=[1])
    with pytest.raises(NodeError, match=r"node 1 and node 0 differ in data\.classes"):
        first.task(0, lambda _, own: {0: own, 1: second.sites[1].summary.model_dump()})


def test_an_encoding_can_be_taken_from_a_model_or_written_by_hand(workload, tmp_path):
    first, _ = tasks(workload, SITES)
    first.save(tmp_path)
    _, second = tasks(workload, SITES | {"encoding": "model.safetensors"}, private=True)
    assert second.describe() == first.describe()

    by_hand = {"columns": ["age"], "classes": ["no", "yes"], "mean": [30], "scale": [10], "flagged": ["age"]}
    (tmp_path / "e.json").write_text(json.dumps(by_hand))
    (task,) = tasks(workload, SITES | {"encoding": "e.json"}, founders=[0], private=True)
    assert batch(task)[0].tolist() == [[-1, 0], [0, 1], [1, 0]]
    (tmp_path / "e.json").write_text(json.dumps(by_hand | {"scale": [0]}))
    with pytest.raises(InputError, match=r"data\.encoding: .*e\.json.*scale: should be greater than 0"):
        workload(SITES | {"encoding": "e.json"})


def test_plain_numbers_are_told_as_earlier_versions_stored_them_so_that_their_runs_resume(workload):
    stored = {"shape": [1], "columns": ["age"], "labels": ["no", "yes."], "only_train": []}
    stored |= {"only_test": [], "outputs": 1, "count": 2, "mean": [70.0], "variance": [400.0]}
    told = []
    workload(SITES | {"ignore": ["colour"]}, nodes=3, local=[1]).task(
        1, lambda _, own: told.append(own) or {}
    )
    assert repr(told) == repr([stored])
