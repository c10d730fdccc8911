"""Tuning MiniLM together, alone and on pooled data: accuracy, bytes and memory of run/lora.toml.

python -m analysis.lora [together] [alone] [pooled] [memory] [SEED]...
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from analysis.harness import ROOT, SEEDS, bytes_per_round, percent, print_row, run
from decentralized.runner.experiment import Experiment
from decentralized.tasks.task import Placement

LORA = ROOT / "run" / "lora.toml"
PLAIN_ADAM = {"train.lr": 0.007, "train.eps": 1e-8}  # the file's own settings suit an average of nodes
VARIANTS = {
    "together": {},
    "alone": {"sharing": {"method": "none"}, **PLAIN_ADAM},
    "pooled": {"graph.nodes": 1, "train.batch_size": 32, **PLAIN_ADAM},  # as many samples as four nodes
}


def accuracy(names: Sequence[str], seeds: Sequence[int]) -> None:
    print_row(["", "Accuracy, %", "By seed", "Bytes per node and round", "CPU s of the nodes"], header=True)
    for name in names:
        before = sum(os.times()[2:4])
        summaries = [run(LORA, VARIANTS[name], seed).summary for seed in seeds]
        scores, sent = [summary["accuracy"] for summary in summaries], max(map(bytes_per_round, summaries))
        by_seed = ", ".join(percent([score]) for score in scores)
        seconds = (sum(os.times()[2:4]) - before) / len(seeds)
        print_row([name, percent(scores), by_seed, f"{sent:,.0f}", f"{seconds:.0f}"])
        if name == "together":
            whole = _whole_model_bytes()
            print_row(["the whole model, calculated", "", "", f"{whole:,} ({whole / sent:,.0f}x)", ""])


def memory() -> None:
    four, one = _peak_memory(4), _peak_memory(1)
    print(f"Peak memory: {four / 2**20:.0f} MiB for 4 nodes, {one / 2**20:.0f} MiB for 1: {four / one:.2f}x")


def _whole_model_bytes() -> int:
    """What a node would send in a round as float32 values, with no header at all."""
    experiment = Experiment.read(LORA)
    task = experiment.tables.prepare(Placement.of([0], 1), 0).task(0, lambda tag, value: {0: value})
    pretrained = [p for name, p in task.model.named_parameters() if "default" not in name.split(".")]
    return 4 * sum(p.numel() for p in pretrained) * len(experiment.schedule.neighbours(0))


def _peak_memory(nodes: int) -> int:
    """Of the launcher and its nodes, over a few rounds and an evaluation."""
    command = [sys.executable, "-m", "decentralized", "run", str(LORA), f"--nodes={nodes}", "--rounds=6"]
    peak = 0
    with (
        tempfile.TemporaryDirectory() as out,
        psutil.Popen(
            [*command, f"--out={out}", "--set=eval.samples=48"], stdout=subprocess.DEVNULL
        ) as launcher,
    ):
        while launcher.poll() is None:
            with suppress(psutil.Error, OSError, KeyError):  # a process has just ended
                peak = max(peak, _memory([launcher, *launcher.children(recursive=True)]))
            time.sleep(0.2)
    if launcher.returncode:
        sys.exit(f"the run of {nodes} nodes failed")
    return peak


def _memory(processes: Sequence[psutil.Process]) -> int:
    """The sum of PSS. Mapped files count once and in full, even if other programs have them open too."""
    own, files = 0, 0
    for process in processes:
        text = "".join(Path(f"/proc/{process.pid}/{file}").read_text() for file in ("smaps_rollup", "status"))
        kib = {line.split(":")[0]: int(line.split()[1]) for line in text.splitlines() if line.endswith(" kB")}
        own, files = own + kib["Pss_Anon"] + kib["Pss_Shmem"], max(files, kib["RssFile"])
    return 1024 * (own + files)


if __name__ == "__main__":
    parts = [word for word in sys.argv[1:] if not word.isdecimal()] or [*VARIANTS, "memory"]
    if not {*parts} <= {*VARIANTS, "memory"}:
        sys.exit(__doc__)
    if variants := [part for part in parts if part != "memory"]:
        accuracy(variants, [int(word) for word in sys.argv[1:] if word.isdecimal()] or SEEDS)
    if "memory" in parts:
        memory()
