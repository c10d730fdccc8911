"""What 3 attackers of 16 cost the honest nodes on W1's shards, under each mixing rule of `broadcast`.

python -m analysis.robustness [--fresh] [--only TEXT]...

The yardstick is the same 13 nodes on the same shards, with no attacker and no rule. The runs are simulated.
A seed fixes a run's result, so each is kept in robustness.json and not run again without --fresh.
"""

import argparse
import statistics
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from analysis.harness import SEEDS, W1, Kept, percent, print_row, run
from decentralized.tasks.data.mnist import read_mnist
from decentralized.tasks.data.partition import partition
from decentralized.tasks.data.settings import SplitSettings

RESULTS = Path(__file__).with_suffix(".json")
NODES, HONEST = 16, 13
FAULTY = list(range(HONEST, NODES))
ALONE = {"graph.nodes": HONEST, "data.name": f"{__file__}:shards", "data.partition": "iid"}
RULES: dict[str, dict[str, Any]] = {"mean": {}} | {
    name: {"mixing.rule": f"{Path(__file__).with_name('shared_rules.py')}:{name.title()}"}
    for name in ("screened", "clipped", "trimmed", "median")
}
RULES["trimmed"]["mixing.trim"] = len(FAULTY)
LASTING = ("reverse", "collude")
SCREENED = {"reverse": (*SEEDS, 3, 4), "collude": SEEDS}  # the last two were run only once the rule was final
TABLE = [
    *(
        (rule, attack, SCREENED[attack] if rule == "screened" else SEEDS[:1])
        for rule in RULES
        for attack in LASTING
    ),
    ("screened", "flip", SEEDS[:1]),
]

_read = cache(read_mnist)


def shards(node: int, seed: int) -> Any:
    """What that node holds when there are 16."""
    train, test = _read("fashion-mnist", None)
    assert test is not None
    labelled = replace(train, y=train.y.astype(int))
    rows = partition(labelled, SplitSettings(partition="shards"), NODES, seed)[node].rows
    return (train.x[rows], train.y[rows]), (test.x, test.y)


def measure(settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """If the honest nodes diverge, they have no accuracy."""
    result = run(W1, settings | {"sharing.method": "broadcast"}, seed, simulated=True)
    summary = result.summary
    found = {"accuracy": summary.get("honest_accuracy", summary.get("accuracy")), "status": summary["status"]}
    if "faulty.nodes" in settings:
        weights = result.nodes[0].weights
        found["faulty weight"] = round(sum(weights.get(node, 0.0) for node in FAULTY), 4)
    return found


def result(kept: Kept, rule: str, attack: str, seed: int) -> dict[str, Any] | None:
    kind, _, factor = attack.partition(" x")
    faulty = {"faulty.nodes": FAULTY, "faulty.kind": kind} | (
        {"faulty.factor": float(factor)} if factor else {}
    )
    return kept.get(f"{rule} / {attack} / seed {seed}", lambda: measure(RULES[rule] | faulty, seed))


def alone(kept: Kept, seed: int) -> dict[str, Any] | None:
    return kept.get(f"alone / seed {seed}", lambda: measure(ALONE, seed))


def print_table(kept: Kept) -> None:
    print_row(["Rule", "Attack", "Accuracy, %", "Points lost, by seed", "Attackers' weight"], header=True)
    yardsticks = {seed: found["accuracy"] for seed in SCREENED["reverse"] if (found := alone(kept, seed))}
    print_row(["mean", "the 13 alone", percent(yardsticks.values()), "", ""])
    for rule, attack, seeds in TABLE:
        runs = {seed: found for seed in seeds if (found := result(kept, rule, attack, seed))}
        if runs and runs.keys() <= yardsticks.keys():
            lost = [
                f"{100 * (yardsticks[seed] - found['accuracy']):.1f}" if found["accuracy"] else "diverged"
                for seed, found in runs.items()
            ]
            weight = statistics.fmean(found["faulty weight"] for found in runs.values())
            accuracy = percent(found["accuracy"] for found in runs.values())
            print_row([rule, attack, accuracy, ", ".join(lost), f"{weight:.3f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", default=[], help="run only what has this text in its name")
    parser.add_argument("--fresh", action="store_true")
    print_table(Kept(RESULTS, **vars(parser.parse_args())))
