"""Secure aggregation beside the same run without it: accuracy and bytes, in the simulator.

python -m analysis.secure [--fresh] [--only TEXT]... [--seeds 0 1 2]

A seed fixes a run's result, so each is kept in secure.json and not run again without --fresh.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from analysis.accuracy import WORKLOADS, Results, Trial
from analysis.harness import SEEDS, W1, Kept, percent, print_row, run


def measure(workload: str, seed: int) -> dict[str, Any]:
    settings = Trial(workload, "broadcast").settings() | {"privacy.secure": True}
    summary = run(W1, settings, seed, simulated=True).summary
    return {"accuracy": summary.get("accuracy"), "bytes": summary["bytes_sent"] // len(summary["nodes"])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", default=[], help="run only what has this text in its name")
    parser.add_argument("--fresh", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    given = parser.parse_args()
    kept, others = (
        Kept(Path(__file__).with_suffix(".json"), given.only, given.fresh),
        Results(given.only, False),
    )
    print_row(["Workload", "Secure, %", "Fewer bytes", "Without, %", "Fewer bytes", "Seeds"], header=True)
    for workload in [name for name in WORKLOADS if name in ("W1", "IID", "Adam", "CNN")]:
        secure = {s: kept.get(f"{workload} / seed {s}", partial(measure, workload, s)) for s in given.seeds}
        plain = [others.get(Trial(workload, "broadcast", seed=seed)) for seed in secure if secure[seed]]
        if plain and (full := others.get(Trial(workload, "full"))):
            cells = []
            for runs in (list(filter(None, each)) for each in (secure.values(), plain)):
                fewer = full["bytes"] / statistics.fmean(found["bytes"] for found in runs)
                cells += [percent(found["accuracy"] for found in runs), f"{fewer:.0f}x"]
            print_row([workload, *cells, len(plain)])
