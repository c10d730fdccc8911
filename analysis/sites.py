"""Sites on a real, small internet, and a simulated network whose members are replaced.

    python -m analysis.sites [story] [slow] [churn]

The first two need root, iproute2 and nftables.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from analysis.harness import print_row, run
from analysis.internet import PUBLIC, Internet
from decentralized.records.metrics import read_rows
from decentralized.tasks.data.mnist import read_mnist

ROUNDS = 600
LATE, CUT, AWAY = 150, 250, 15.0  # two rounds, and seconds
EXPERIMENT = f"""
rounds = {ROUNDS}
data = {{test = "test.npz", path = "site0.npz"}}
model.hidden = [64]
train.lr = 0.05
schedule.shape = "cosine"
eval.every = {ROUNDS}
network = {{timeout = 10, latency_ms = 25}}
"""
SLOW = """
import torch, decentralized
with decentralized.join(torch.nn.Linear(600, 500), rounds=1) as peer:
    peer.sync()
"""


class Site:
    def __init__(self, folder: Path, name: str, prefix: Sequence[str], verb: str, *arguments: str) -> None:
        self.out = folder / name
        command = [*prefix, sys.executable, "-m", "decentralized", verb, f"--out={name}", *arguments]
        with (folder / f"{name}.log").open("w") as log:
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        self.until(lambda: bool(list(self.out.glob("nodes/*/node.log"))))

    def until(self, condition: Callable[[], bool]) -> None:
        end = time.monotonic() + 600
        while not condition():
            if self._process.poll() is not None or time.monotonic() > end:
                self._process.kill()
                raise SystemExit(self.out.with_suffix(".log").read_text())
            time.sleep(0.1)

    def rows(self) -> list[dict]:
        return [row for path in self.out.glob("nodes/*/metrics.jsonl") for row in read_rows(path)]

    def reach(self, round: int) -> None:
        self.until(lambda: any(row["round"] >= round for row in self.rows()[-3:]))

    def end(self) -> dict:
        try:
            self._process.wait(900)
        finally:
            self._process.kill()
        return json.loads((self.out / "summary.json").read_text())


def deal(folder: Path, seed: int) -> None:
    """Fashion-MNIST. Each class has a home site, which gets 70% of it."""
    train, test = read_mnist("fashion-mnist", None)
    draw = np.random.default_rng(seed)
    home = np.where(draw.random(len(train)) < 0.6, train.y % 4, draw.integers(4, size=len(train)))
    for site in range(4):
        np.savez(folder / f"site{site}.npz", x=train.x[home == site], y=train.y[home == site])
    np.savez(folder / "test.npz", x=test.x, y=test.y)
    (folder / "sites.toml").write_text(f"seed = {seed}{EXPERIMENT}")


def four_sites(folder: Path, internet: Internet | None) -> list[Site]:
    """On loopback, all four are there from the start to the end."""
    name = "nat" if internet else "loopback"

    def start(site: int, *flags: str) -> Site:
        prefix = internet.prefix(f"site{site}") if internet else []
        return Site(
            folder, f"{name}{site}", prefix, "run", "sites.toml", f"--set=data.path=site{site}.npz", *flags
        )

    listen = f"--listen={PUBLIC}:29600" if internet else "--listen=127.0.0.1:0"
    sites = [start(0, listen, "--invite=invite", f"--wait-for={3 if internet else 4}")]
    sites += [start(site, "--join=invite") for site in (1, 2)]
    if internet:
        sites[0].reach(LATE)
    sites.append(start(3, "--join=invite"))
    if internet:
        sites[0].reach(CUT)
        internet.cut(2)
        time.sleep(AWAY)
        internet.restore(2)
    return sites


def story() -> None:
    print_row(["Seed", "Where", "Status", "Models", "Accuracy", "Rounds that each site trained"], header=True)
    for seed in (0, 1, 2):
        with tempfile.TemporaryDirectory() as scratch, Internet(4) as internet:
            deal(Path(scratch), seed)
            for where, net in (("loopback", None), ("behind NAT", internet)):
                sites = four_sites(Path(scratch), net)
                summaries = [site.end() for site in sites]
                models = {summary["nodes"][0]["model_sha256"] for summary in summaries}
                statuses = ", ".join({summary["status"] for summary in summaries})
                rounds = [sum("weights" in row for row in site.rows()) for site in sites]
                print_row([seed, where, statuses, len(models), f"{summaries[0]['accuracy']:.2%}", rounds])


def slow() -> None:
    """The newcomer fetches a model of 1.2 MB, through the kernel's own rate limit."""
    with tempfile.TemporaryDirectory() as scratch, Internet(2) as internet:
        folder = Path(scratch)
        (folder / "slow.py").write_text(SLOW)
        internet.throttle(1, 10_000)
        found = [f"--listen={PUBLIC}:29600", "--invite=invite"]
        first = Site(folder, "a", internet.prefix("site0"), "launch", *found, "slow.py")
        second = Site(folder, "b", internet.prefix("site1"), "launch", "--join=invite", "slow.py")
        summaries = [first.end(), second.end()]
        shown = subprocess.check_output(
            [*internet.prefix("router1"), "tc", "-s", "qdisc", "show", "dev", "lan"]
        )
        carried = int(re.findall(rb"Sent (\d+) bytes", shown)[0])
        lost = sum(row.get("event") == "lost" for site in (first, second) for row in site.rows())
    print_row(["Status", "Model", "Sent", "With TCP and IP", "Links lost", "Seconds"], header=True)
    status, sent = summaries[1]["status"], summaries[0]["bytes_sent"]
    print_row(
        [status, f"{4 * 601 * 500:,}", f"{sent:,}", f"{carried:,}", lost, f"{summaries[1]['seconds']:.0f}"]
    )


def churn(nodes: int = 200, rounds: int = 80, every: int = 20) -> None:
    """A round takes a second. Those that go are killed, the founder among the first, and a quarter listen."""
    draw, waves, each = random.Random(0), rounds // every - 1, nodes // 10
    there, total, crashes = list(range(nodes)), nodes + waves * each, []
    for wave in range(waves):
        at = (wave + 1) * (every + 0.5)
        going = [0, *draw.sample(there[1:], each - 1)] if not wave else draw.sample(there, each)
        coming = range(nodes + wave * each, nodes + (wave + 1) * each)
        there = [node for node in there if node not in going] + list(coming)
        crashes += [{"node": node, "at": at} for node in going]
        crashes += [{"node": node, "at": 0, "restart": at} for node in coming]
    common = {
        "data.name": "fashion-mnist",
        "model.hidden": [16],
        "rounds": rounds,
        "eval.every": every,
        "eval.samples": 2000,
    }
    common |= {
        "checkpoint.every": 0,
        "log.save_shared": False,
        "network.timeout": 2,
        "simulation.step_ms": 200,
    }
    network = {
        "graph.nodes": total,
        "simulation.crashes": crashes,
        "simulation.listeners": [*range(0, total, 4)],
    }
    result = run(None, common | network, simulated=True)
    done = [entry for entry in result.summary["nodes"] if entry["status"] == "complete"]
    trained = {n: node.rounds[~np.isnan(node.columns["neighbours"])] for n, node in result.nodes.items()}
    firsts = sorted({int(trained[node][0]) for node in range(nodes, total)})
    models = len({entry["model_sha256"] for entry in done})
    history = result.nodes[done[0]["id"]]
    scores = ", ".join(f"{score:.1%}" for score in history.columns["accuracy"] if not np.isnan(score))
    print_row(
        ["Finished", "Models", f"Accuracy, every {every} rounds", "Newcomers' first rounds"], header=True
    )
    print_row([f"{len(done)} of {nodes}", models, scores, firsts])


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for part in sys.argv[1:] or ("story", "slow", "churn"):
        {"story": story, "slow": slow, "churn": churn}[part]()
