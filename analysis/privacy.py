"""The figures of privacy noise: accuracy for each unit, and an audit with canaries. All runs are simulated.

python -m analysis.privacy [--seeds 0 1 2] [--only TEXT] [--fresh]

Results are kept in privacy.json. The noise is secret, so a fresh run gives slightly different ones.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from analysis import harness
from analysis.harness import Kept, percent, print_row

PRIVATE = harness.ROOT / "run" / "private.toml"
BY_NODE = {"sharing.method": "delta", "rounds": 20}
RUNS: dict[str, tuple[Path, dict[str, Any]]] = {
    "example, IID": (PRIVATE, {}),
    "example, shards": (PRIVATE, {"data.partition": "shards"}),
    "node, W1, epsilon 1": (harness.W1, BY_NODE | {"privacy.epsilon": 1, "privacy.clip": 0.001}),
    "node, W1, epsilon 8": (harness.W1, BY_NODE | {"privacy.epsilon": 8, "privacy.clip": 0.01}),
}
WHOLE = {"sharing.method": "full", "rounds": 5}
AUDITS = {"epsilon 1": {"epsilon": 1}, "epsilon 3": {"epsilon": 3}, "no noise": {"noise": 1e-6}}
CANARIES = 200_000


def train(experiment: Path, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    summary = harness.run(experiment, settings, seed, simulated=True).summary
    return {key: summary.get(key) for key in ("accuracy", "epsilon")} | {
        "bytes": harness.bytes_per_round(summary)
    }


def print_runs(kept: Kept, seeds: list[int]) -> None:
    print_row(["Unit and data", "ε", "Accuracy, %", "Fewer bytes than `full`", "Seeds"], header=True)
    for name, (experiment, settings) in RUNS.items():
        found = (kept.get(f"{name}, seed {s}", partial(train, experiment, settings, s)) for s in seeds)
        if runs := list(filter(None, found)):
            whole = kept.get(f"{name}, full", partial(train, experiment, settings | WHOLE, 0))
            fewer = whole and f"{whole['bytes'] / statistics.fmean(run['bytes'] for run in runs):.0f}x"
            epsilon = max(run["epsilon"] for run in runs)
            print_row([name, f"{epsilon:.3f}", percent(run["accuracy"] for run in runs), fewer, len(runs)])


def print_audits(kept: Kept) -> None:
    from analysis.canaries import audit

    print_row(["Audit", "Claimed ε", "Lower bound"], header=True)
    for name, privacy in AUDITS.items():
        if found := kept.get(f"audit, {name}", partial(audit, privacy, CANARIES, seed=0)):
            print_row([name, f"{found['claimed']:.4g}", f"{found['proved']:.2f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(harness.SEEDS))
    parser.add_argument("--only", action="append", default=[], help="run only what has this text in its name")
    parser.add_argument("--fresh", action="store_true")
    arguments = parser.parse_args()
    results = Kept(Path(__file__).with_suffix(".json"), arguments.only, arguments.fresh)
    print_runs(results, arguments.seeds)
    print()
    print_audits(results)
