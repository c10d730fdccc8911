import csv

from decentralized.plots.table import write_table
from decentralized.records.sweep import SweepFolder
from tests.records.synthetic import write_run


def test_the_table_covers_every_run_of_the_folder_and_mixes_no_settings(tmp_path):
    folder = SweepFolder(tmp_path)
    runs = [("a", 0, 1, 0.25), ("b", 0, 1, 0.5), ("a", 1, 1, 0.75), ("b", 1, 2, 1.0)]
    for variant, seed, lr, accuracy in runs:  # each is added by a --resume of its own
        folder.add_points({(name := f"{variant},seed={seed}"): {"variant": variant}})
        run = write_run(tmp_path / name, [0], 1, accuracy=accuracy)
        run.experiment.write_text(f"seed = {seed}\ntrain.lr = {lr}")
    folder.add_points({"a,seed=2": {"variant": "a"}})
    assert "2/3" in write_table(folder)
    rows = csv.DictReader(folder.table.read_text().splitlines())
    assert [(row["variant"], row["differs"], row["accuracy_mean"]) for row in rows] == [
        ("a", "", "0.5"),
        ("b", "lr 1", "0.5"),
        ("b", "lr 2", "1.0"),
    ]
