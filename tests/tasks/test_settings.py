import subprocess
import sys
import tomllib

import pytest
import tomli_w

from decentralized.errors import InputError
from decentralized.tasks.data.settings import DataSettings
from decentralized.tasks.settings import EvalSettings, ModelSettings, TrainSettings


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        (DataSettings, {}),
        (DataSettings, {"Path": "site{node}.TSV", "label": 3, "ignore": "id"}),
        (DataSettings, {"name": "Fashion_MNIST", "fractions": [0.5, 0.5]}),
        (ModelSettings, {"name": "own.py:net", "options": {"depth": 2}}),
        (TrainSettings, {"optimizer": "AdamW", "Betas": [0.8, 0.9], "options": {"eps": 1e-6}}),
        (TrainSettings, {"local_epochs": 2, "loss": "own.py:loss"}),
        (EvalSettings, {"metric": "own.py:f1", "samples": 100}),
    ],
)
def test_settings_survive_toml(tmp_path, kind, table):
    settings = kind.parse(table).anchored(tmp_path)
    again = kind.parse(tomllib.loads(tomli_w.dumps(settings.model_dump(exclude_none=True))))
    assert again.anchored(tmp_path / "elsewhere").model_dump() == settings.model_dump()


def test_the_format_and_the_partition_follow_from_the_rest():
    assert (DataSettings().name, DataSettings().partition) == ("digits", "iid")
    assert DataSettings(path="a.TSV").name == "csv"
    assert DataSettings(path="a.json").partition == "users"
    assert DataSettings(fractions=[1]).partition == "fractions"
    assert DataSettings(path="s{node:02}/{node}.npz").for_node(7).path == "s07/7.npz"


@pytest.mark.parametrize(
    ("kind", "table", "message"),
    [
        (DataSettings, {"name": "fashon-mnist"}, "Did you mean 'fashion-mnist'"),
        (DataSettings, {"name": "cifar10"}, "data.path: missing"),
        (DataSettings, {"path": "{node}.csv", "partition": "shards"}, "nothing to partition"),
        (ModelSettings, {"hidden": [0]}, "hidden"),
        (TrainSettings, {"bach_size": 3}, "Did you mean 'batch_size'"),
        (TrainSettings, {"momentum": 0.5, "options": {"momentum": 0.9}}, "give it once"),
        (TrainSettings, {"device": "gpu"}, "should be cpu, cuda"),
    ],
)
def test_bad_settings_are_explained(kind, table, message):
    with pytest.raises(InputError, match=message):
        kind.parse(table)


@pytest.mark.parametrize(
    ("table", "idle"),
    [
        ({"alpha": 0.5}, ["alpha"]),
        ({"shards": 1}, ["shards"]),
        ({"partition": "shards", "shards": 1, "alpha": 0.1}, ["alpha"]),
        ({"partition": "iid", "fractions": [1]}, ["fractions"]),
        ({"path": "d.npz", "label": "y", "ignore": "id"}, ["label", "ignore"]),
        ({"path": "d.csv", "label": "y", "partition": "quantity", "alpha": 2}, []),
        (DataSettings().model_dump(exclude_none=True), []),
    ],
)
def test_a_data_setting_with_no_effect_gets_a_warning(caplog, table, idle):
    DataSettings.parse(table)
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == [
        f"data.{key}" for key in idle
    ]


def test_preparing_imports_neither_torch_nor_sklearn():
    script = (
        "import sys; from decentralized.tasks.tables import SupervisedTables\n"
        "from decentralized.tasks.task import Placement\n"
        "SupervisedTables().prepare(Placement.of([0], 2), 0)\n"
        "assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
