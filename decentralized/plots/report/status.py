"""The top of the report and its tables of nodes, as JSON. It reads little, so it is always current."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from decentralized.plots import labels
from decentralized.records.folder import plain
from decentralized.records.liveness import NodeState, Watch, restarts, run_state
from decentralized.records.run import NodeHistory, Run

CURRENT = ("running", "complete", "interrupted")  # the states of nodes that kept up with their run


def status(runs: Sequence[Run], watch: Watch) -> list[dict[str, Any]]:
    return plain([_run(run, watch.states(run)) for run in runs])


def _run(run: Run, states: dict[int, NodeState]) -> dict[str, Any]:
    score = next(iter(labels.scores(run.metrics)), None)
    counted = _counted(run, states)
    received = defaultdict(list)
    for node, history in run.nodes.items():
        for neighbour in history.weights.keys() - {node}:
            received[neighbour].append(history.weights[neighbour])
    return {
        "name": run.name,
        "state": run_state(run, states),
        "rounds": max((node.last_round for node in run.nodes.values()), default=0),
        "seconds": run.seconds,
        "bytes": _mean_latest(counted, "bytes_sent"),
        "scoreMetric": score,
        "score": _mean_latest(counted, score) if score else None,
        "nodes": [
            {
                "id": node,
                "name": run.node_name(node),
                **state._asdict(),
                "weight": fmean(received[node]) if received[node] else None,
                **(_logged(run.nodes[node], score) if node in run.nodes else {"elsewhere": True}),
            }
            for node, state in sorted(states.items())
        ],
    }


def _counted(run: Run, states: dict[int, NodeState]) -> list[NodeHistory]:
    """The last values of a node in trouble are stale, so they count only where there are no others."""
    current = [history for node, history in run.nodes.items() if states[node].state in CURRENT]
    return current or list(run.nodes.values())


def _mean_latest(nodes: list[NodeHistory], metric: str) -> float | None:
    known = [value for node in nodes if (value := node.latest(metric)) is not None]
    return sum(value / len(known) for value in known) if known else None


def _logged(history: NodeHistory, score: str | None) -> dict[str, Any]:
    return {
        "logged": history.last_round,
        "seconds": history.seconds,
        "score": history.latest(score) if score else None,
        "bytes": history.latest("bytes_sent"),
        "weights": {neighbour: round(weight, 4) for neighbour, weight in history.weights.items()},
        "restarts": [failure._asdict() for failure in restarts(history)],
    }
