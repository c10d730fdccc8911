"""Several launchers in one run: on loopback, and in network namespaces."""

import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from decentralized.errors import InputError
from decentralized.records.read import read_runs
from tests.runner.running import PACED, hashes, running, until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_machines_give_the_result_of_one_and_their_folders_merge(cli, launched, tmp_path):
    far = "[::1]" if socket.has_dualstack_ipv6() else "127.0.0.1"
    lines = [f"localhost:{free_port()} 2 bind=127.0.0.1", f"{far}:{free_port()} 1"]
    (tmp_path / "hosts.txt").write_text("\n".join(lines))
    cli("keys", "--nodes=3")
    common = ["--nodes=3", "--rounds=6", "--hosts=hosts.txt", "--keys=keys"]
    with (
        running(tmp_path, "run", *common, "--machine-id=0", out="a") as first,
        running(tmp_path, "node", *common, "--id=2", out="b") as second,
    ):
        together = hashes(first.end(0)) + hashes(second.end(0))
    assert together == hashes(launched({"rounds": 6}))
    [merged] = read_runs([tmp_path / "a", tmp_path / "b"])
    assert list(merged.nodes) == [0, 1, 2]
    secret = (tmp_path / "keys/0.key").read_text().split()[-1].encode()
    assert not any(secret in path.read_bytes() for path in first.out.rglob("*") if path.is_file())


def test_a_machine_that_reaches_no_other_fails_with_the_cause_and_no_score(launched, tmp_path, capfd):
    (tmp_path / "hosts.txt").write_text(f"127.0.0.1:{free_port()} 2\n127.0.0.1:{(port := free_port())} 1")
    settings, where = {"rounds": 2, "network.start_timeout": 2}, {"hosts": tmp_path / "hosts.txt"}
    with pytest.raises(InputError, match="need keys"):
        launched(settings, machine_id=0, **where)
    summary = launched(settings, status="failed", machine_id=0, insecure=True, **where)
    assert summary["accuracy"] is None and not list(tmp_path.rglob("model.safetensors"))
    assert "never reached another site" in summary["nodes"][0]["reason"]
    assert f"neighbour 2 absent: 127.0.0.1:{port} refuses connections" in capfd.readouterr().err


def test_one_direction_of_dialling_is_enough(cli, launched, tmp_path):
    """Each way round. The other machine has a wrong port for it, as good as a firewall."""
    cli("keys")
    alone = hashes(launched({"graph.nodes": 2, "rounds": 4}, out="alone"))
    for hidden in (0, 1):
        ports = [free_port(), free_port()]
        with ExitStack() as stack:
            runs = []
            for n in (0, 1):
                seen = [free_port() if other == hidden != n else port for other, port in enumerate(ports)]
                (tmp_path / f"hosts{n}.txt").write_text("".join(f"127.0.0.1:{port}\n" for port in seen))
                flags = [
                    "--nodes=2",
                    "--rounds=4",
                    f"--hosts=hosts{n}.txt",
                    "--keys=run.key",
                    f"--machine-id={n}",
                ]
                runs.append(stack.enter_context(running(tmp_path, "run", *flags, out=f"{hidden}-{n}")))
            assert [hashes(run.end(0))[0] for run in runs] == alone


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_a_link_is_cut_and_healed(namespaces, cli, tmp_path):
    (tmp_path / "paced.py").write_text(PACED)
    (tmp_path / "hosts.txt").write_text("10.9.0.1\n10.9.0.2\n10.9.0.3\n")
    cli("keys")
    common = ["--graph=line", "--nodes=3", "--rounds=100000", "--hosts=hosts.txt", "--keys=run.key"]
    common += [
        "--set=model.name=paced.py:model",
        "--set=network.timeout=3",
        "--set=network.start_timeout=100",
    ]
    cut = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }; "
    cut += "add rule ip cut in ip saddr 10.9.0.3 drop"
    with ExitStack() as stack:
        runs = [
            stack.enter_context(
                running(tmp_path, "run", *common, f"--machine-id={n}", out=f"m{n}", prefix=prefix)
            )
            for n, prefix in enumerate(namespaces)
        ]
        until(lambda: runs[1].round(1) >= 5)
        subprocess.run([*namespaces[1], "nft", cut], check=True)
        until(lambda: ("lost", 2) in runs[1].events(1) and ("lost", 1) in runs[2].events(2))
        apart = runs[1].round(1)
        until(lambda: runs[1].round(1) > apart + 10)
        subprocess.run([*namespaces[1], "nft", "flush ruleset"], check=True)

        def healed():
            rows = [row for row in runs[1].rows(1) if row["round"] > apart + 10]
            return [row for row in rows if row.get("neighbours") == 2][20:]

        assert until(healed)[-1]["disagreement"] < 0.15
        assert ("back", 1) in runs[2].events(2)
