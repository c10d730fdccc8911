"""For docs/figures.md: mixing rules with neighbours, personal models and threshold quantization, on W1.

python -m analysis.trust [--seeds 0 1 2] [--only TEXT]
"""

import statistics
from typing import Any

from analysis import harness
from analysis.corrections import chosen
from decentralized.records.run import Run

FAULTY = [3, 11]
UNGUARDED = {"sharing.method": "delta", "sharing.guard": 0}  # an attacker would not hold its updates back
IID = {"data.partition": "iid", "sharing.method": "full"}
CLIPPED = {"mixing.rule": "clipped", "mixing.cutoff": 2}
LOSS = {"mixing.rule": "loss", "validation.samples": 64, "validation.every": 300}


def faulty(kind: str) -> dict[str, Any]:
    return {"faulty.nodes": FAULTY, "faulty.kind": kind}


ROWS: dict[str, dict[str, Any]] = {
    "iid, clean": IID,
    "iid, threshold": IID | {"sharing.method": "choco", "sharing.compressor": "threshold"},
    "iid, labels, loss": IID | faulty("labels") | LOSS,
    "iid, flip, trimmed": IID | faulty("flip") | {"mixing.rule": "trimmed"},
    "iid, noise, median": IID | faulty("noise") | {"mixing.rule": "median"},
    "iid, scale, clipped": IID | faulty("scale") | CLIPPED,
    "iid, noise, metropolis": IID | faulty("noise"),
    "shards, clean": {},
    **{f"shards, {kind}, clipped": faulty(kind) | CLIPPED for kind in ("labels", "flip", "noise", "scale")},
    "shards, scale, metropolis": faulty("scale"),
    "personal": {
        "data.partition": "dirichlet",
        "data.alpha": 0.1,
        "personal.method": "apfl",
        "validation.every": 300,
    },
}


def details(run: Run) -> dict[str, float]:
    keys = ("validation_accuracy", "personal_accuracy", "personal_alpha")
    found = {key: run.summary[key] for key in keys if key in run.summary}
    if "honest_accuracy" in run.summary:
        honest = [node for id, node in run.nodes.items() if id not in FAULTY]
        given = [weight for node in honest for other, weight in node.weights.items() if other in FAULTY]
        found["weight of a faulty neighbour"] = statistics.fmean(given)
    return found


def measure(name: str, seeds: list[int]) -> list[str]:
    runs = [harness.run(harness.W1, UNGUARDED | ROWS[name], seed) for seed in seeds]
    accuracy = harness.percent(run.summary.get("honest_accuracy", run.summary["accuracy"]) for run in runs)
    found = list(map(details, runs))
    more = ", ".join(f"{key} {statistics.fmean(each[key] for each in found):.3f}" for key in found[0])
    return [name, accuracy, f"{harness.bytes_per_round(runs[0].summary) / 1000:,.1f}", more]


if __name__ == "__main__":
    names, seeds = chosen(ROWS, __doc__)
    harness.print_row(["Run", "Accuracy of honest nodes", "kB per node and round", "Also"], header=True)
    for name in names:
        harness.print_row(measure(name, seeds))
