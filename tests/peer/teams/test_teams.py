"""Several ranks as one node, under a real torchrun with gloo."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from safetensors.torch import load_file

import decentralized
from decentralized.records.metrics import read_rows
from tests.peer.teams.training import bits, plain
from tests.runner.test_clusters import TORCHRUN, all_succeed, free_port

KINDS = ("ddp", "fsdp")


def torchrun(ranks, script, *arguments):
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*TORCHRUN, *flags, Path(__file__).with_name(script), *arguments]
    return list(map(str, command)), {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


def seen_in(folder):
    return [json.loads((folder / f"seen{rank}.json").read_text()) for rank in range(4)]


def saved_bits(path):
    plain().load_state_dict(saved := load_file(path))  # the names and the shapes are a plain model's
    return bits(saved)


def test_two_sites_of_two_ranks_train_one_model_and_return(tmp_path, cli):
    ports = free_port(), free_port()
    for began, rounds in ((0, 20), (20, 40)):
        all_succeed(tmp_path, [torchrun(2, "site_script.py", site, rounds, *ports) for site in (0, 1)])
        for kind in KINDS:
            seen = [each[kind] for each in seen_in(tmp_path)]
            assert [each.pop("place") for each in seen] == [[0, 0, 2], [0, 1, 2], [1, 0, 2], [1, 1, 2]]
            assert seen == [seen[0]] * 4
            assert (seen[0]["began"], seen[0]["members"], seen[0]["mine"]) == (
                began,
                [0, 1],
                pytest.approx(2),
            )
            assert began or seen[0]["accuracy"] == 1  # a site alone knows two classes of the four
            for site in (0, 1):
                assert (
                    saved_bits(tmp_path / f"{kind}{site}/nodes/{site}/model.safetensors") == seen[0]["bits"]
                )
    summaries = [json.loads((tmp_path / f"fsdp{site}/summary.json").read_text()) for site in (0, 1)]
    assert {(each["status"], each["run_id"]) for each in summaries} == {("complete", summaries[0]["run_id"])}
    assert "seed = 7" in (tmp_path / "fsdp1/experiment.toml").read_text()
    assert "1 (here)" in cli("status", "fsdp1").stdout
    assert "Removed node 1" in cli("remove", "fsdp0", 1).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"listen": "127.0.0.1:0"}, "go with invite=FILE"),
        ({"invite": "a"}, "invite needs listen"),
        ({"invite": "a", "join": "b"}, "join at the others"),
        ({"join": "b", "graph": "ring"}, "graph is not for sites with an invite"),
        ({"invite": "a", "listen": "127.0.0.1:0", "expires": "7d"}, "expires: should be seconds"),
        ({"invite": "a", "listen": "127.0.0.1:0", "out": ".."}, "neither empty nor"),
        ({"group": "world"}, "should be a process group"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(decentralized.InputError, match=message):
        decentralized.join(plain(), **flags)
    assert not list(tmp_path.iterdir())


def test_four_ranks_as_two_nodes(tmp_path):
    """One start serves all stories, because it takes longer than they do."""
    all_succeed(tmp_path, [torchrun(4, "world_script.py")])
    for kind in KINDS:
        for check in (resume, load, unfreeze, validate, consolidate, errors):
            check([each[kind][check.__name__] for each in seen_in(tmp_path)], tmp_path / kind)
    seen = [[each["compiled"], *each["hsdp"], each["lacks"]] for each in seen_in(tmp_path)]
    assert seen == [[[0], [0], 1, seen[0][3], []]] * 4
    saved_bits(tmp_path / "compiled/nodes/0/model.safetensors")


def resume(seen, out):
    final = saved_bits(f"{out}-whole/nodes/1/model.safetensors")
    for rank, (whole, broken, resumed) in enumerate(seen):
        assert resumed == {"began": 7, "loaded": rank, "bits": final, "id": rank % 2}
        assert whole["bits"] == final != broken["bits"]


def load(seen, out):
    assert seen == [{"joined": seen[0]["joined"], "back": True, "round": 3}] * 4


def unfreeze(seen, out):
    assert seen == [{"began": [0, 100], "moved": out.name == "fsdp", "bits": seen[0]["bits"]}] * 4


def validate(seen, out):
    assert seen[:2] == seen[2:]
    assert seen[0]["round"] == seen[1]["round"] == len(seen[0]["losses"]) < 50
    assert seen[0]["rates"] == [0.005, 0.01, 0.02]
    rows = read_rows(Path(f"{out}-best/nodes/0/metrics.jsonl"))
    assert {row["validation_loss"] for row in rows if "validation_loss" in row} == {(1 * 0 + 3 * 2) / 4}


def consolidate(seen, out):
    assert seen[0]["id"] and seen == [seen[0]] * 4


def errors(seen, out):
    for rank, raised in enumerate(seen):
        assert raised["diverged"].startswith("DivergedError")
        assert raised["one fails"].startswith("ZeroDivisionError" if rank >= 2 else "NodeError: another rank")
        assert "rank 0 has come to sync and rank 1 to average" in raised["other calls"]
        assert "runs at the first rank only" in raised["callback"]
        assert raised["each step"].startswith("InputError: sharing: 'masked' acts on each step")
        assert "these processes are 2" in raised["invite"]


@pytest.mark.skipif(not find_spec("accelerate"), reason="the Trainer needs accelerate")
def test_a_trainer_of_two_ranks_is_one_node(tmp_path):
    all_succeed(tmp_path, [torchrun(2, "trainer_script.py")])
    seen = [line for rank in (0, 1) for line in (tmp_path / f"seen{rank}").read_text().splitlines()]
    assert seen == [f"[0] 2 {bits(load_file(tmp_path / 'whole/nodes/0/model.safetensors'))}"] * 4
