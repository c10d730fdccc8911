"""Runs that Slurm, torchrun or Ray has started."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import decentralized
from decentralized.records.folder import RunFolder, write_versioned
from decentralized.runner.ray_engine import merge
from decentralized.runner.supervisor import STOP_SIGNALS, StopRequests
from tests.runner.running import hashes, running, until

# As Slurm 22.05 sets them, without their "SLURM_", in a job of three tasks.
JOB = "JOB_ID=5 JOB_NODELIST=n1 NNODES=1 NODELIST=n1 NTASKS=3"
BATCH = f"{JOB} LOCALID=0 NODEID=0 PROCID=0"
STEP = f"{BATCH} STEP_NODELIST=n1 STEP_NUM_NODES=1"
SLURM = {
    "sbatch": BATCH,
    "salloc with a command": JOB,
    "salloc": f"{STEP} STEPID=4294967290 STEP_ID=4294967290 STEP_NUM_TASKS=1 STEP_TASKS_PER_NODE=1",
    "srun": f"{STEP} STEPID=0 STEP_ID=0 STEP_NUM_TASKS=3 STEP_TASKS_PER_NODE=3 LOCALID=1 PROCID=1",
}
AVERAGE = """
import os, pathlib, time, torch, torch.distributed as dist, decentralized

def average(**options):
    model = torch.nn.ParameterList([torch.tensor([float(decentralized.rank())])])
    with decentralized.join(model, sharing="full", init="keep", graph="complete", **options) as peer:
        peer.sync()
        peer.log(value=model[0], size=decentralized.size())
    assert abs(model[0].item() - (decentralized.size() - 1) / 2) < 1e-6
"""
# Each machine names its own last round, so all are held in the same one while they hear Ctrl-C.
HELD = """
import itertools, os, pathlib, time, torch
from torch import nn

here, steps = pathlib.Path(__file__).parent, itertools.count(1)

def hold(net, _):
    if net.training and next(steps) == 18:
        (here / f"held{os.getpid()}").touch()
        while not (here / "go").exists():
            time.sleep(0.02)

def model():
    torch.set_num_threads(1)  # the bits depend on it
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(0.1), nn.Linear(9, 10))
    net.register_forward_pre_hook(hold)
    return net
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def slurm(started_by):
    return dict(f"SLURM_{pair}".split("=") for pair in SLURM[started_by].split())


@contextmanager
def started(command, folder, variables=None):
    process = psutil.Popen(command, cwd=folder, env=os.environ | {"TMPDIR": str(folder)} | (variables or {}))
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for member in (*process.children(recursive=True), process):
                member.kill()


def all_succeed(folder, starts):
    with ExitStack() as stack:
        processes = [stack.enter_context(started(command, folder, env)) for command, env in starts]
        until(lambda: any(codes := [process.poll() for process in processes]) or None not in codes, 200)
        assert [process.poll() for process in processes] == [0] * len(starts)


@pytest.mark.quick
@pytest.mark.parametrize("started_by", SLURM)
def test_only_the_tasks_of_srun_are_several_nodes(started_by, monkeypatch):
    for name, value in slurm(started_by).items():
        monkeypatch.setenv(name, value)
    assert (decentralized.rank(), decentralized.size()) == ((1, 3) if started_by == "srun" else (0, 1))


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_one_machine_needs_no_keys(launcher, tmp_path):
    (tmp_path / "script.py").write_text(AVERAGE + "average(out='run')\naverage()")
    if launcher == "torchrun":
        flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        starts = [([*TORCHRUN, *flags, "script.py"], {})]
    else:
        step = slurm("srun") | {"SLURM_STEP_NUM_TASKS": "2"}
        starts = [([sys.executable, "script.py"], step | {"SLURM_PROCID": n}) for n in "01"]
    all_succeed(tmp_path, starts)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["status"] == "complete"
    assert [(node["value"], node["size"]) for node in summary["nodes"]] == [(0.5, 2), (0.5, 2)]
    assert not list((tmp_path / f"decentralized-{os.geteuid()}").iterdir())


def test_joins_and_a_process_group_share_one_port_on_several_machines(namespaces, cli, tmp_path):
    script = "average(), average()\ndist.init_process_group('gloo')\naverage()\ndist.barrier()"
    (tmp_path / "script.py").write_text(AVERAGE + script)
    cli("keys")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.9.0.1", "MASTER_PORT": "29500"}
    job |= {"DECENTRALIZED_KEYS": "run.key", "GLOO_SOCKET_IFNAME": "eth0"}
    command = [sys.executable, "script.py"]
    all_succeed(tmp_path, [([*namespaces[n], *command], job | {"RANK": str(n)}) for n in (0, 1)])


def test_torchrun_restarts_two_machines_of_which_one_failed(namespaces, cli, tmp_path):
    script = """
attempts = pathlib.Path(f"attempts{os.environ['MACHINE']}")
again = attempts.exists()
with attempts.open("a") as file:
    file.write(os.environ["TORCHELASTIC_RESTART_COUNT"])
average()
if not again:
    time.sleep(200) if os.environ["MACHINE"] == "0" else os._exit(1)
"""
    (tmp_path / "script.py").write_text(AVERAGE + script)
    cli("keys")
    agent = [*TORCHRUN, "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=10.9.0.1"]
    starts = []
    for n in (0, 1):
        own = [f"--local-addr=10.9.0.{n + 1}", f"--rdzv-conf=is_host={int(n == 0)}", "script.py"]
        starts.append(([*namespaces[n], *agent, *own], {"MACHINE": str(n), "DECENTRALIZED_KEYS": "run.key"}))
    all_succeed(tmp_path, starts)
    assert [(tmp_path / f"attempts{n}").read_text() for n in (0, 1)] == ["00", "01"]


def test_the_slurm_job_with_stand_ins_for_slurm(cli, tmp_path):
    stand_ins = {
        "scontrol": f"echo 127.0.0.1:{free_port()}; echo 127.0.0.1:{free_port()}",
        "srun": 'shift 2; SLURM_NODEID=0 "$@" & SLURM_NODEID=1 "$@" && wait $!',
        "decentralized": f'exec {sys.executable} -m decentralized "$@"',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    cli("keys")
    (tmp_path / "short.toml").write_text("rounds = 2")
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[0-1]", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = Path(__file__).parents[2] / "run" / "slurm.sbatch"
    subprocess.run(
        ["bash", script, "short.toml", "--nodes=2"], cwd=tmp_path, env=os.environ | job, check=True
    )
    assert (tmp_path / "runs/7/machine1/nodes/1/model.safetensors").is_file()
    assert (tmp_path / "runs/7/report.html").is_file()


@pytest.mark.quick
@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_launcher_hears_a_signal_that_its_parent_left_blocked_and_ignored(number):
    handler, mask = signal.signal(number, signal.SIG_IGN), signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    try:
        with StopRequests() as requests:
            signal.raise_signal(number)
            assert requests.count == 1
        assert number in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(number, handler)


@pytest.mark.quick
def test_the_summary_of_ray_machines_hides_no_trouble(tmp_path):
    folder = RunFolder(tmp_path)
    done = [{"id": node, "status": "complete", "rounds": 5} for node in (0, 1)]
    for result in done:
        folder.node(result["id"]).path.mkdir(parents=True)
        write_versioned(folder.node(result["id"]).result, result | {"metrics": {"accuracy": result["id"]}})

    def merged(*theirs):
        summary = merge(list(theirs), folder, 2, interrupted=False)
        return summary["status"], summary.get("missing"), summary["accuracy"]

    first, second = ({"nodes": [result]} for result in done)
    assert merged(first, second) == ("complete", None, 0.5)
    assert merged(first | {"missing": [1]}, second | {"missing": [0]}) == ("degraded", [0, 1], 0.5)
    assert merged(first, {"nodes": [done[1] | {"status": "failed"}]}) == ("degraded", None, 0)
    assert merged(first, {}) == ("degraded", None, 0)


@pytest.fixture
def ray_cluster(namespaces, monkeypatch):
    """A head with two CPUs and a worker with one, which has MACHINE=1 set. The head's command prefix."""
    pytest.importorskip("ray")
    for name, value in {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ADDRESS": "10.9.0.1:6379",
        "RAY_TMPDIR": f"/tmp/ray{os.getpid()}",
    }.items():
        monkeypatch.setenv(name, value)
    ray = [Path(sys.executable).with_name("ray"), "start", "--disable-usage-stats"]
    head = ["--head", "--include-dashboard=false", "--node-ip-address=10.9.0.1", "--num-cpus=2"]
    worker = ["--address=10.9.0.1:6379", "--node-ip-address=10.9.0.2", "--num-cpus=1"]
    try:
        for n, flags in enumerate((head, worker)):
            command = [*namespaces[n], "env", f"MACHINE={n}", *ray, "--object-store-memory=80000000", *flags]
            subprocess.run(command, check=True, timeout=120, stdout=subprocess.DEVNULL)
        yield namespaces[0]
    finally:
        shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)


def test_a_ray_run_stops_on_ctrl_c_and_resumes_to_the_bits_of_a_local_one(ray_cluster, launched, tmp_path):
    model, summary = tmp_path / "net.py", tmp_path / "run/summary.json"
    model.write_text(HELD)
    command = ["run", "--engine=ray", "--nodes=3", f"--set=model.name={model}:model"]
    with running(tmp_path, *command, "--rounds=100000", prefix=ray_cluster) as run:
        until(lambda: len(list(tmp_path.glob("held*"))) == 3)
        run.process.send_signal(signal.SIGINT)
        heard = (line for line in run.process.stdout if "Stopping after round" in line)
        assert next(heard) and next(heard)
        (tmp_path / "go").touch()
        stopped = run.end(130)
    assert {node["status"] for node in stopped["nodes"]} == {"interrupted"}
    rounds, before = stopped["rounds"] + 5, summary.read_bytes()
    command += ["--resume", f"--rounds={rounds}"]

    model.write_text(f"{HELD}\nimport os\nassert os.environ.get('MACHINE') != '1', 'no model here'")
    with running(tmp_path, *command, prefix=ray_cluster) as run:
        run.end(2)
    assert "no model here" in run.said and "10.9.0.2 could not start" in run.said
    assert summary.read_bytes() == before

    model.write_text(HELD)
    with running(tmp_path, *command, prefix=ray_cluster) as run:
        resumed = run.end(0)
    unbroken = launched({"rounds": rounds, "model.name": f"{model}:model"}, out="local")
    assert hashes(resumed) == hashes(unbroken)
    assert all(("resumed", None) in run.events(node) for node in range(3))
    assert resumed["run_id"] == stopped["run_id"]
    assert "10.9.0.2" in (run.out / "nodes/2/node.log").read_text()
    assert RunFolder(run.out / "machines/0").node_ids() == [0, 1]

    (tmp_path / "sweep").mkdir()  # in this test, since a cluster takes long to start
    sweep = ["sweep", "--engine=ray", "--nodes=2", "--rounds=2", "--seeds=1", "--out=sweep"]
    all_succeed(tmp_path, [([*ray_cluster, sys.executable, "-m", "decentralized", *sweep], {})])
    assert (tmp_path / "sweep/sweep.csv").read_text().splitlines()[1].startswith("1,")
    assert (tmp_path / "sweep/seed=1/machines/0").is_dir()
