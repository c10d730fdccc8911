"""For docs/figures.md: python -m analysis.consolidation offline | bytes | w1 [SEED]..."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from analysis.harness import SEEDS, W1, percent, print_row, run  # isort: skip

import numpy as np

from decentralized.records.store.blobs import Store
from decentralized.records.store.layout import TensorHeader, header

PARAMETERS = 11_000_000
READ_AND_HASH = "import hashlib, sys\nfor p in sys.argv[1:]: hashlib.file_digest(open(p, 'rb'), 'sha256')"


def offline() -> None:
    """Whole processes, start-up included, on files in the page cache. It needs 4.5 GB of disk."""
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder))
        head = header([TensorHeader(f"layer{i:02}", "F32", (PARAMETERS // 50,)) for i in range(50)])
        values = np.random.default_rng(0).standard_normal(PARAMETERS, np.float32)
        ids = [store.put([head, (values + i).data.cast("B")]) for i in range(100)]
        del values
        paths = [str(store.reader(id).path) for id in ids]

        def average(models: list[str], into: str) -> list[str]:
            weights = ",".join(str(500 + i) for i in range(len(models)))
            return [
                "-m",
                "decentralized",
                "models",
                "average",
                *models,
                "--weights",
                weights,
                "--store",
                into,
            ]

        trials = []
        for trial in range(3):
            commands = {
                "read and hash 100": ["-c", READ_AND_HASH, *paths],
                "average 100 by id": average(ids, folder),
                "average 100 files": average(paths, f"{folder}/empty{trial}"),
                "average 10 files": average(paths[:10], f"{folder}/also-empty{trial}"),
            }
            trials.append({name: _measure(command) for name, command in commands.items()})
    found = {name: np.median([trial[name] for trial in trials], axis=0) for name in commands}
    print_row(["", "Seconds", "CPU seconds", "CPU over reading and hashing", "Peak MB"], header=True)
    for name, (wall, cpu, memory) in found.items():
        ratio = cpu / found["read and hash 100"][1]
        print_row([name, f"{wall:.2f}", f"{cpu:.2f}", f"{ratio:.2f}", f"{memory:.0f}"])


def _measure(arguments: list[str]) -> tuple[float, float, float]:
    """A process inherits its parent's peak memory, so a small one stands in between."""
    between = (
        "import resource, subprocess, sys\n"
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)\n"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)"
    )
    start = time.perf_counter()
    cpu, memory = subprocess.check_output([sys.executable, "-c", between, *arguments]).split()
    return time.perf_counter() - start, float(cpu), float(memory)


def traffic(parameters: int = 235_146) -> None:
    """Simulated nodes, with models the size of W1's."""
    print_row(
        ["Graph", "Nodes", "MB per node", "In models", "kB with an empty model", "Busiest"], header=True
    )
    for graph in ("regular:4", "ring"):
        for nodes in (16, 32, 64, 128):
            sent = _consolidate(graph, nodes, parameters)
            mean, model = statistics.fmean(sent), 4 * parameters
            share = f"{statistics.fmean(_consolidate(graph, nodes, 2)) / 1e3:.0f}"
            print_row(
                [graph, nodes, f"{mean / 1e6:.2f}", f"{mean / model:.2f}", share, f"{max(sent) / model:.0f}"]
            )


def _consolidate(graph: str, nodes: int, parameters: int) -> list[int]:
    """The bytes that each node sends."""
    import torch

    import decentralized

    def script() -> tuple[str, int]:
        model = torch.nn.ParameterList([torch.randn(parameters)])
        with decentralized.join(model, init="keep", sharing="none") as peer:
            before = peer.bytes_sent
            outcome = peer.consolidate(1 + peer.rank)
            assert outcome.id and not outcome.left_out, outcome
            return outcome.id, peer.bytes_sent - before

    ids, sent = zip(*decentralized.simulate(script, nodes, graph), strict=True)
    assert len(set(ids)) == 1
    return list(sent)


def w1(*seeds: str) -> None:
    print_row(["Seed", "Nodes' own, mean", "Best node", "Consolidated"], header=True)
    for seed in map(int, seeds or SEEDS):
        summary = run(W1, {"sharing.method": "delta", "consolidate.group_size": 4}, seed).summary
        best = max(node["accuracy"] for node in summary["nodes"])
        scores = (summary["accuracy"], best, summary["consolidated_accuracy"])
        print_row([seed, *(percent([score]) for score in scores)])


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    {"offline": offline, "bytes": traffic, "w1": w1}[sys.argv[1]](*sys.argv[2:])
