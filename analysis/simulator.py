"""What the simulator costs, and how well it predicts time.

python -m analysis.simulator [memory|cpu|growth|time]...
"""

import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from analysis.harness import ROOT, W1, print_row, run

# isort: split
import torch

import decentralized
from decentralized.records.metrics import read_rows
from decentralized.runner.experiment import Experiment
from decentralized.tasks.task import Placement

WARM_UP, BLOCK, BLOCKS = 3, 3, 5  # rounds before the first block, rounds in a block, and blocks


def memory() -> None:
    """Of the whole command, which writes a run folder."""
    print_row(["Workload", "Nodes", "Peak memory, GiB", "Real seconds for 10 rounds"], header=True)
    for name, flags, nodes in [("W1", [str(W1)], 1024), ("digits", ["--graph=regular:4"], 10_000)]:
        settings = ["sharing.method=topk", "checkpoint.every=0", "eval.samples=200"]
        with tempfile.TemporaryDirectory() as out:
            flags += [f"--nodes={nodes}", "--rounds=10", f"--out={out}", *(f"--set={s}" for s in settings)]
            command, began = (
                [sys.executable, "-m", "decentralized", "run", "--engine=simulate", *flags],
                time.time(),
            )
            process = subprocess.Popen(
                command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
        peak = "failed" if status else f"{usage.ru_maxrss / 2**20:.2f}"
        print_row([f"{name}, topk", nodes, peak, f"{time.time() - began:.0f}"])


def measure(
    nodes: int, method: str, baseline: bool = True, logs: bool = True
) -> tuple[float, list[float], list[float]]:
    """CPU seconds: of the start, of a simulated round in each block, and of the same steps with no gossip.

    The last are taken by as many models in a plain loop, in turns with the blocks, so both see one machine.
    """
    experiment = Experiment.read(W1, {"graph.nodes": nodes})
    workload = experiment.tables.prepare(Placement.of(range(nodes), nodes), 0)
    plain = [workload.task(node, lambda *_: {}) for node in range(nodes)] if baseline else []
    joined, simulated, alone = [], [], []

    def script() -> None:
        task = workload.task(decentralized.rank(), lambda *_: {})
        with decentralized.join(task.model, task.optimizer, local_steps=task.steps, auto_sync=False) as peer:
            joined.append(time.process_time())
            decentralized.sleep(1)  # until all have joined
            for block in range(BLOCKS + 1):
                began = time.process_time()
                for _ in range(BLOCK if block else WARM_UP):
                    peer.sync(task.train())
                if peer.rank == 0:  # no other node runs meanwhile
                    simulated.append((time.process_time() - began) / BLOCK)
                    began = time.process_time()
                    for each in BLOCK * plain:
                        each.train()
                    alone.append((time.process_time() - began) / BLOCK)
            for _ in range(WARM_UP):  # so that no node ends within a block
                peer.sync(task.train())

    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        decentralized.simulate(script, nodes, "regular:4", out=out if logs else None, sharing=method)
    return max(joined) - began, simulated[1:], alone[1:]


def cpu() -> None:
    head = ["Method", "Nodes", "Run folder", "CPU ms per node and round", "With no gossip", "Ratio", "Range"]
    print_row(head, header=True)
    for method, nodes, logs in [
        ("topk", 256, False),
        ("topk", 256, True),
        ("delta", 16, True),
        ("broadcast", 16, True),
    ]:
        _, simulated, alone = measure(nodes, method, logs=logs)
        ratios = [ours / theirs for ours, theirs in zip(simulated, alone, strict=True)]
        means = [f"{1e3 * statistics.fmean(times) / nodes:.2f}" for times in (simulated, alone)]
        ratio, spread = f"{sum(simulated) / sum(alone):.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}"
        print_row([method, nodes, "yes" if logs else "no", *means, ratio, spread])


def growth() -> None:
    """The small network runs before and after the large one, each in a new process.

    In one process, a small network would get memory that an earlier one has already paid the system for.
    """
    measure(5, "topk", baseline=False)  # pays for the imports
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        small, large, again = (pool.apply(measure, (nodes, "topk", False)) for nodes in (100, 1000, 100))
    print_row(["CPU seconds", "100 nodes", "1,000 nodes", "Growth"], header=True)
    starts = (small[0] + again[0]) / 2, large[0]
    rounds = statistics.fmean(small[1] + again[1]), statistics.fmean(large[1])
    for name, (few, many) in {"Start-up": starts, "A round": rounds}.items():
        print_row([name, f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}x"])


def predicted_time() -> None:
    """From the end of the first round to that of the last, on four nodes."""
    print_row(["Method", "Links", "Rounds", "Emulated, s", "Predicted, s", "Error"], header=True)
    for method, links, rounds in [
        ("full", {"bandwidth_mbit": 10}, 20),
        ("topk", {"bandwidth_mbit": 10, "latency_ms": 20}, 100),
        ("delta", {"bandwidth_mbit": 1, "latency_ms": 50}, 100),
        ("delta", {"bandwidth_mbit": 10, "latency_ms": 50, "loss": 0.05}, 200),
    ]:
        settings = {"rounds": rounds, "graph.spec": "ring", "graph.nodes": 4, "sharing.method": method}
        settings |= {f"network.{key}": value for key, value in links.items()}
        real = _seconds(settings)
        virtual = _seconds(settings | {"simulation.step_ms": "measured"}, simulated=True)
        described = ", ".join(f"{key} = {value}" for key, value in links.items())
        print_row([method, described, rounds, f"{real:.1f}", f"{virtual:.1f}", f"{virtual / real - 1:+.1%}"])


def _seconds(settings: dict[str, object], **options: object) -> float:
    with tempfile.TemporaryDirectory() as out:
        run(W1, settings, out=Path(out), **options)
        rows = [row for row in read_rows(Path(out, "nodes/0/metrics.jsonl")) if "weights" in row]
    return rows[-1]["time"] - rows[0]["time"]


PARTS = {"memory": memory, "time": predicted_time, "cpu": cpu, "growth": growth}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        raise SystemExit(f"{min(unknown)!r} is none of {list(PARTS)}")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
        print()
