"""CPU time per node and round on the standard workload, beside plain PyTorch.

python -m analysis.cpu [NAME]...

A machine's speed drifts by more than the variants differ. So all of them are started, and they take
turns of two seconds while the others are suspended.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from analysis.harness import ROOT, W1, print_row

NODES = 16
TURN = 2  # seconds
TURNS, BLOCKS = 4, 5  # turns of each variant in a block, and blocks, each of which gives one figure
WARM_UP = 10  # rounds
PATIENCE = 120  # seconds to get that far

BARE = "bare loop"
PLAIN = {
    BARE: [],
    "bare loop, long turns": ["--long-turns"],
    "gloo averaging": ["--averaging", "--long-turns"],
}
OURS = {
    "none": ["--set=sharing.method=none"],
    "delta": [],
    "delta, plain text": ["--insecure"],
    "topk": ["--set=sharing.method=topk"],
}
JOINED = "bare loop with join"
NAMES = [*PLAIN, *OURS, JOINED]


class Variant(NamedTuple):
    processes: list[psutil.Process]  # the nodes, and what started them
    rounds: Callable[[], int]  # of all nodes together

    def run(self, seconds: float) -> None:
        for process in self.processes:
            process.resume()
        time.sleep(seconds)
        for process in self.processes:
            process.suspend()

    def reading(self) -> tuple[float, int]:
        """User and system time of all threads, and the rounds that it bought."""
        return sum(sum(process.cpu_times()[:2]) for process in self.processes), self.rounds()


@contextmanager
def started(name: str) -> Iterator[Variant]:
    """Warmed up and suspended."""
    with tempfile.TemporaryDirectory() as out:
        command = _command(name, out)
        rounds = partial(_our_rounds if name in OURS else _plain_rounds, Path(out))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with psutil.Popen([sys.executable, "-m", *command], cwd=ROOT, **quiet) as parent:
            try:
                end = time.monotonic() + PATIENCE
                while rounds() < NODES * WARM_UP:
                    if parent.poll() is not None or time.monotonic() > end:
                        raise SystemExit(f"{name} did not get going: python -m {' '.join(command)}")
                    time.sleep(0.2)
                variant = Variant([parent, *parent.children(recursive=True)], rounds)
                variant.run(0)
                yield variant
            finally:
                with suppress(psutil.Error):
                    for process in (*parent.children(recursive=True), parent):
                        process.kill()


def _command(name: str, out: str) -> list[str]:
    if name in PLAIN:
        return ["analysis.plain", out, *PLAIN[name]]
    if name == JOINED:
        flags = [f"--nodes={NODES}", "--graph=regular:4", f"--out={out}/run"]
        return ["decentralized", "launch", *flags, "analysis/plain.py", out, "--join"]
    settings = ["rounds=1000000", "eval.every=1000000", "checkpoint.every=0", "network.timeout=60"]
    return ["decentralized", "run", str(W1), f"--out={out}", *OURS[name], *(f"--set={s}" for s in settings)]


def _plain_rounds(out: Path) -> int:
    return sum(path.stat().st_size for path in out.glob("*.rounds"))


def _our_rounds(out: Path) -> int:
    logs = (path.read_bytes().split(b"\n")[:-1] for path in out.glob("nodes/*/metrics.jsonl"))
    return sum(json.loads(lines[-1])["round"] for lines in logs if lines)


def measure(names: list[str]) -> dict[str, list[float]]:
    """Each variant's milliseconds per node and round, in each block."""
    times: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        variants = {name: stack.enter_context(started(name)) for name in names}
        for _ in range(BLOCKS):
            before = {name: variant.reading() for name, variant in variants.items()}
            for variant in TURNS * [*variants.values()]:
                variant.run(TURN)
            for name, variant in variants.items():
                seconds, rounds = (
                    now - then for now, then in zip(variant.reading(), before[name], strict=True)
                )
                times[name].append(1e3 * seconds / rounds)
    return times


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        raise SystemExit(f"{min(unknown)!r} is none of {NAMES}")
    times = measure([*dict.fromkeys([BARE, *(sys.argv[1:] or NAMES)])])
    print_row(["", "CPU ms per node and round", "Over the bare loop", "Range of the blocks"], header=True)
    for name, each in times.items():
        ratios = [own / bare for own, bare in zip(each, times[BARE], strict=True)]
        means = f"{statistics.fmean(each):.1f}", f"{sum(each) / sum(times[BARE]):.2f}x"
        print_row([name, *means, f"{min(ratios):.2f} to {max(ratios):.2f}"])
