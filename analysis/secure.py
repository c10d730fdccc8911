"""Secure aggregation beside the same run without it: accuracy and bytes, in the simulator.

python -m analysis.secure [--fresh] [--only TEXT]... [--seeds 0 1 2]

A seed fixes a run's result, so each is kept in secure.json and not run again without --fresh.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from analysis import language
from analysis.accuracy import Results, Trial
from analysis.harness import SEEDS, W1, Kept, percent, print_row, run

SECURE = {"privacy.secure": True}
ROWS = {
    "W1": ("W1", SECURE),
    "W1, budget 34 kB": ("W1", SECURE | {"sharing.budget": 34_000}),
    **{workload: (workload, SECURE) for workload in ("Adam", "CNN")},
}


def measure(row: str, seed: int) -> dict[str, Any]:
    workload, more = ROWS[row]
    settings = Trial(workload, "broadcast").settings() | more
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
    for row, (workload, _) in ROWS.items():
        secure = {s: kept.get(f"{row} / seed {s}", partial(measure, row, s)) for s in given.seeds}
        plain = [others.get(Trial(workload, "broadcast", seed=seed)) for seed in secure if secure[seed]]
        if plain and (full := others.get(Trial(workload, "full"))):
            cells = []
            for runs in (list(filter(None, each)) for each in (secure.values(), plain)):
                fewer = full["bytes"] / statistics.fmean(found["bytes"] for found in runs)
                cells += [percent(found["accuracy"] for found in runs), f"{fewer:.0f}x"]
            print_row([row, *cells, len(plain)])
    print()
    print_row(["W2, IID", "Loss", "MB per node"], header=True)
    for name, more in {"secure": SECURE, "without": {}}.items():
        work = partial(
            language.script, "run/w2.py", 8, "regular:3", "broadcast", SEEDS[0], "--data=iid", **more
        )
        if found := kept.get(f"W2 {name} / seed {SEEDS[0]}", work):
            print_row([name, f"{found['loss']:.3f}", f"{found['bytes'] / 1e6:.1f}"])
