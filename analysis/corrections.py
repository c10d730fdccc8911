"""For docs/figures.md: every correction on W1, at its default settings.

python -m analysis.corrections [--seeds 0 1 2] [--only TEXT]
"""

import argparse
from collections.abc import Mapping
from typing import Any

from analysis import harness

METHODS = ("none", "drift", "tracking", "momentum", "proximal", "outer")
ROWS: dict[str, dict[str, Any]] = {
    **{f"full, {method}": {"sharing.method": "full", "correction.method": method} for method in METHODS},
    "delta, none": {"sharing.method": "delta", "correction.method": "none"},
    "delta, drift": {"sharing.method": "delta"},
}


def chosen(rows: Mapping[str, Any], description: str | None) -> tuple[list[str], list[int]]:
    """The rows and the seeds that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(harness.SEEDS))
    parser.add_argument("--only", default="", help="the rows whose name holds this")
    arguments = parser.parse_args()
    return [name for name in rows if arguments.only in name], arguments.seeds


def measure(name: str, seeds: list[int]) -> list[str]:
    summaries = [harness.run(harness.W1, ROWS[name], seed).summary for seed in seeds]
    accuracy = harness.percent(summary["accuracy"] for summary in summaries)
    return [name, accuracy, f"{harness.bytes_per_round(summaries[0]) / 1000:,.1f}"]


if __name__ == "__main__":
    names, seeds = chosen(ROWS, __doc__)
    harness.print_row(["Sharing, correction", "Accuracy", "kB per node and round"], header=True)
    for name in names:
        harness.print_row(measure(name, seeds))
