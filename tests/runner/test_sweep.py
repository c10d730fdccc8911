from dataclasses import replace

import pytest

from decentralized.errors import InputError
from decentralized.plots.groups import group_runs
from decentralized.records.read import read_runs
from decentralized.runner.sweep import Sweep
from decentralized.runner.variants import read_variants

VARIANTS = """
["Slow / 5 ms"]
network.latency_ms = 5
graph.file = "cities.csv"

[Demo]
"""


def sweep_of(tmp_path, text, **changes):
    (tmp_path / "cities.csv").write_text("from,to\nOslo,Rome")
    (tmp_path / "variants.toml").write_text(text)
    variants, fixed = read_variants(tmp_path / "variants.toml"), {"rounds": 2, "graph.nodes": 2}
    return replace(Sweep(None, fixed, variants, {}, [0, 1], tmp_path / "sweep", "simulate"), **changes)


def test_simulated_variants_are_read_back_by_name_and_in_order(tmp_path, launched):
    sweep = sweep_of(tmp_path, VARIANTS)
    *_, (_, last) = sweep.run(sweep.plan())
    slow, demo = group_runs(read_runs([sweep.out]))
    assert [(group.label, len(group.runs)) for group in (slow, demo)] == [("Slow / 5 ms", 2), ("Demo", 2)]
    assert (slow.runs[0].names, slow.runs[0].settings["graph.file"]) == (["Oslo", "Rome"], "cities.csv")
    assert slow.runs[0].seconds > demo.runs[0].seconds and demo.runs[0].node_name(1) == "1"
    alone = launched({"rounds": 2, "graph.nodes": 2, "seed": 1}, simulated=True)
    assert last["nodes"][0]["model_sha256"] == alone["nodes"][0]["model_sha256"]

    with pytest.raises(InputError, match=r"latency_ms = 5\.0, not 50"):
        sweep_of(tmp_path, VARIANTS.replace("= 5", "= 50")).plan()
    with pytest.raises(InputError, match="was simulated"):
        replace(sweep, engine="local").plan()


def test_an_empty_table_in_a_variant_counts(tmp_path):
    trial, _ = sweep_of(tmp_path, "[Validated]\nvalidation = {}").plan()
    assert trial.experiment.run.validation is not None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no variants"),
        ("rounds = 3", "'rounds' is no variant"),
        ("[[variant]]\nname = 'a'", "'variant' is no variant"),
        ("[a]\n[A]", "two variants are called"),
        ("[a]\nseed = 1", "Use --seeds"),
        ("[lr0.1]\nrounds = 1", r'as in \["lr0.1"\]'),
        ("[a]\n[b]\ntrain.lrr = 1", "variant 'b': .*Did you mean 'lr'"),
        ("[a]\neval.every = 1", "the variant 'a' sets it too"),
    ],
)
def test_a_mistake_in_the_variants_shows_before_any_run(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        sweep_of(tmp_path, text, grid={"eval.every": [2]}).plan()
    assert not (tmp_path / "sweep").exists()
