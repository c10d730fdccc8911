"""Sites that join by invite, as real commands over real sockets."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors import safe_open

from analysis.internet import PUBLIC, Internet
from decentralized.records.read import read_runs
from tests.runner.running import hashes, running, until

# It trains for as long as the file `end` is missing, and ends in the same round as the others.
LOOP = """
import os, sys, time, torch, decentralized

torch.manual_seed(0)
model = torch.nn.Linear(4, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
connection = decentralized.connect(network={"timeout": 4})
print("first were", sorted(connection.all_gather("name", sys.argv[1]).values()), flush=True)
with decentralized.join(model, optimizer, local_steps=1, connection=connection, checkpoint={}) as peer:
    print("rank", peer.rank, "of", peer.size, flush=True)
    while not os.path.exists("end"):
        optimizer.zero_grad()
        (model.weight - 1).square().sum().backward()
        optimizer.step()
        peer.checkpoint()
        time.sleep(0.02)
"""


@pytest.fixture
def site(tmp_path):
    """Starts a site in the background, with the loop above unless it is given a verb."""
    (tmp_path / "loop.py").write_text(LOOP)
    with ExitStack() as stack:

        def start(name, *flags, verb="launch", prefix=()):
            script = ["loop.py", name] * (verb == "launch")
            run = stack.enter_context(running(tmp_path, verb, *flags, *script, out=name, prefix=prefix))
            until(lambda: list(run.out.glob("private/site.json")) or run.process.poll() is not None)
            assert run.process.poll() is None, run.process.stdout.read()
            until(lambda: (tmp_path / "invite").exists() and list(run.out.glob("nodes/*/node.log")))
            run.id = min(int(path.name) for path in run.out.glob("nodes/*"))
            return run

        yield start


FOUND = ("--listen=127.0.0.1:0", "--invite=invite")


def trains_with(run, others):
    """Waits until a round from now on has had just these nodes' updates."""
    seen = len(run.rows(run.id))
    return until(
        lambda: any(set(map(int, row.get("weights", [-1]))) == others for row in run.rows(run.id)[seen:])
    )


def table(path, labels, scale, seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(labels, 200)
    x = scale * (np.array([[ord(label) - 97, 0] for label in y]) + rng.normal(0, 0.1, (200, 2)))
    path.write_text("u,v,kind\n" + "".join(f"{u},{v},{label}\n" for (u, v), label in zip(x, y, strict=True)))


def described(run):
    with safe_open(run.out / f"nodes/{run.id}/model.safetensors", "np") as file:
        return file.metadata()


def test_one_file_and_one_command_and_a_late_site_takes_the_scaling_and_classes(site, cli, tmp_path):
    for name, labels, scale in (("a", "ab", 1), ("b", "bc", 1), ("c", "c", 3), ("odd", "az", 1)):
        table(tmp_path / f"{name}.csv", list(labels), scale, ord(name[0]))
    settings = ["--rounds=150", "--set=train.lr=0.2", "--set=data.label=kind", "--set=network.latency_ms=20"]
    a = site("a", *FOUND, "--wait-for=3", "--set=data.path=a.csv", *settings, verb="run")
    assert "data.path" in cli("run", "--join=invite", code=2).stderr
    b = site("b", "--join=invite", "--nodes=2", "--set=data.path=b.csv", verb="run")
    until(lambda: a.round(0) > 3)
    b.node(b.id).suspend()  # so that the run is not over before the late ones are there
    assert "class 'z'" in cli("run", "--join=invite", "--set=data.path=odd.csv", "-o", "c", code=1).stderr
    c = site("c", "--join=invite", "--set=data.path=c.csv", verb="run")
    until(lambda: ("joined", None) in c.events(c.id))
    b.node(b.id).resume()
    summaries = [run.end(0) for run in (a, b, c)]
    assert len({found for summary in summaries for found in hashes(summary)}) == 1
    assert described(a) == described(c) and '["a", "b", "c"]' in str(described(c))
    assert [summary["rounds"] for summary in summaries] == [150] * 3
    assert list(read_runs([run.out for run in (a, b, c)])[0].nodes) == [0, 1, 2, 3]
    secrets = [tmp_path / "invite", *tmp_path.glob("*/private"), *tmp_path.glob("*/private/*")]
    assert {path.stat().st_mode & 0o77 for path in secrets} == {0}


def test_sites_leave_and_return_and_the_first_may_die_for_good(site, cli, tmp_path):
    a = site("a", *FOUND, "--wait-for=3")
    b, c = site("b", "--join=invite", "--listen=127.0.0.1:0"), site("c", "--join=invite")
    trains_with(a, {1, 2})
    assert not [each for each in c.node(2).net_connections() if each.status == "LISTEN"]
    until(lambda: re.search(r"\n2 +training +\d+ +[\d.]+ +- +0 1", cli("status", "b").stdout))

    c.process.send_signal(signal.SIGINT)
    c.end(130)
    trains_with(a, {1})
    a.process.kill()
    c = site("c", "--resume")
    trains_with(b, {2})
    d = site("d", "--join=invite")
    trains_with(b, {2, d.id})
    until(lambda: re.search(r"\n0 +lost", cli("status", "d").stdout))
    assert "could be reached" not in cli("withdraw", "a").stdout  # and the member that it never met stays
    trains_with(b, {2, d.id})
    (tmp_path / "end").touch()
    assert len({hashes(run.end(3 if run is b else run.process.wait(100)))[0] for run in (b, c, d)}) == 1
    assert "first were ['a', 'b', 'c']" in d.said and "rank 0 of 1" in d.said
    assert json.loads((b.out / "summary.json").read_text())["missing"] == [0]
    cli("report", "b", "c", "d", "-o", "report.html")


def test_invites_expire_and_are_withdrawn_and_a_member_is_removed(site, cli, tmp_path):
    def refusal(invite):
        return cli("launch", f"--join={invite}", "loop.py", "x", code=2).stderr

    a = site("a", *FOUND)
    cli("invite", "a", "-o", "brief", "--expires=0s")
    cli("invite", "a", "-o", "second")
    b, c = site("b", "--join=invite"), site("c", "--join=second")
    assert "has expired" in refusal("brief")
    cli("withdraw", "a", "invite")
    assert "has been withdrawn" in refusal("invite")
    trains_with(a, {1, 2})
    assert "only the first site" in cli("remove", "b", "2", code=2).stderr
    cli("remove", "a", "2")
    assert "node 2 has been removed" in c.end(1)["nodes"][0]["reason"]
    assert "has been withdrawn" in refusal("second")
    trains_with(a, {1})
    (tmp_path / "end").touch()
    assert hashes(a.end(0)) == hashes(b.end(0))
    said = cli("launch", "--join=invite", "--set=network.start_timeout=1", "loop.py", "x", code=1).stderr
    assert "reached no member" in said and "refuses connections" in said and not (tmp_path / "runs").exists()


def test_a_site_that_is_left_alone_waits_and_is_degraded(site, cli, tmp_path):
    a = site("a", *FOUND, "--set=network.start_timeout=5")
    b = site("b", "--join=invite")
    trains_with(b, {0})
    a.process.send_signal(signal.SIGINT)
    until(lambda: ("alone", None) in b.events(1))
    (tmp_path / "end").touch()
    assert b.end(3)["missing"] == [0]

    a.end(130)
    cli("invite", "a", "-o", "brief", "--expires=0s")
    before = (tmp_path / "invite").read_text()
    a = site("a", "--invite=invite", "--resume")
    assert "Wrote invite" in a.process.stdout.readline() and (tmp_path / "invite").read_text() == before


@pytest.mark.skipif(os.geteuid() or not shutil.which("nft"), reason="needs root, iproute2 and nftables")
def test_four_sites_behind_address_translation(site, cli, tmp_path):
    with Internet(4) as internet:
        a = site(
            "a",
            f"--listen={PUBLIC}:29600",
            "--invite=invite",
            "--wait-for=3",
            prefix=internet.prefix("site0"),
        )
        b, c = (
            site(name, "--join=invite", "--set=network.start_timeout=100", prefix=internet.prefix(f"site{n}"))
            for n, name in ((1, "b"), (2, "c"))
        )
        trains_with(a, {1, 2})
        internet.cut(2)
        trains_with(a, {1})
        stopped_at = c.round(2)
        d = site("d", "--join=invite", prefix=internet.prefix("site3"))
        trains_with(a, {1, 3})
        assert c.round(2) <= stopped_at + 1
        address = internet.restore(2)
        trains_with(a, {1, 2, 3})
        listing = subprocess.run([*internet.prefix("site0"), "ss", "-tn"], capture_output=True, text=True)
        assert address in listing.stdout and "192.168" not in listing.stdout
        (tmp_path / "end").touch()
        assert len({hashes(run.end(0))[0] for run in (a, b, c, d)}) == 1

        drop = "add table ip wall; add chain ip wall in { type filter hook input priority 0; }; "
        internet.run("site0", "nft", drop + "add rule ip wall in tcp dport 29600 drop")
        command = [
            sys.executable,
            "-m",
            "decentralized",
            "launch",
            "--join=invite",
            "--set=network.start_timeout=1",
        ]
        walled = subprocess.run(
            [*internet.prefix("site1"), *command, "loop.py"], cwd=tmp_path, capture_output=True, text=True
        )
        assert walled.returncode == 1 and "a firewall drops the connection" in walled.stderr


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--invite=i"], "needs --listen"),
        (["--listen=127.0.0.1:0"], "go with --invite"),
        (["--invite=i", "--listen=0.0.0.0:5"], "as the other sites reach it"),
        (["--invite=i", "--listen=alpha"], "should be HOST:PORT"),
        (["--invite=i", "--listen=127.0.0.1:0", "--graph=ring"], "--graph is not for sites with an invite"),
        (["--invite=notes.txt", "--listen=127.0.0.1:0"], "is not an invite"),
        (["--join=notes.txt"], "not an invite"),
        (["--nodes=100000"], "--engine simulate"),
    ],
)
def test_a_wrong_flag_is_refused_and_nothing_is_written(flags, reason, cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert reason in cli("run", *flags, code=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_too_few_open_files_are_refused_and_the_number_that_it_names_is_enough(cli):
    import resource

    def limit(files):
        return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))

    said = cli("run", "--rounds=2", code=2, preexec_fn=limit(40)).stderr
    assert "--engine simulate" in said
    cli("run", "--rounds=2", preexec_fn=limit(int(re.search(r"need (\d+) open files", said)[1])))
