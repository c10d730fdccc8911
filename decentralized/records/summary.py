"""summary.json, put together from what each node wrote when it ended."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from decentralized.errors import InputError
from decentralized.records.folder import NodeFolder, read_versioned, write_versioned
from decentralized.records.run import number

SCORES = ("accuracy", "reward", "loss")  # the first that a node logs is the one to show
EXIT_CODES = {"complete": 0, "failed": 1, "degraded": 3, "interrupted": 130}
_INTERNAL = (
    "format",
    "date",
    "traceback",
    "final",
    "refused",
    "metrics",
    "missing",
    "apart",
    "part",
    "runaways",
    "settings",
)
_OURS = {
    "format",
    "nodes",
    "run_id",
    "seconds",
    "real_seconds",
    "startup_seconds",
    "missing",
    "parts",
    "epsilon",
    "delta",
    "privacy_unit",
    "faulty",
    "runaways",
}
_OURS |= {
    "id",
    "reason",
    "restarts",
    "elsewhere",
    "consolidated_id",
    "manifest_id",
    *(f"honest_{name}" for name in SCORES),
}


def read_result(folder: NodeFolder) -> dict[str, Any] | None:
    """None if the node has not ended, or could not say so."""
    try:
        return read_versioned(folder.result)
    except InputError:
        return None


def note_failure(folder: NodeFolder, result: dict[str, Any], *, restarts: bool) -> None:
    """A killed node cannot write how it ended, so its launcher does, at once."""
    result = result | {"date": time.time()}
    with suppress(OSError, InputError):
        if restarts:
            earlier = read_versioned(folder.restarts).get("failures", []) if folder.restarts.exists() else []
            failure = {key: result.get(key) for key in ("rounds", "date", "reason")}
            write_versioned(folder.restarts, {"failures": [*earlier, failure]}, indent=2)
        elif (read_result(folder) or result).get("status") != "complete":  # that one guards its model
            write_versioned(folder.result, result, indent=2)


def summarize(results: Iterable[dict[str, Any]], *, interrupted: bool = False) -> dict[str, Any]:
    """Scores are means over the nodes that finished. Those of the others are left out."""
    results = sorted(results, key=lambda result: result["id"])
    finished = [result for result in results if result["status"] == "complete"]
    here = {result["id"] for result in results}
    apart = {node for result in finished for node in result.get("apart", [])}
    missing = sorted(apart.union(*(result.get("missing", []) for result in finished)) - here)
    failed = here - {result["id"] for result in finished}  # to have lost only those is no split
    parts = _parts(finished, apart - here) if apart - failed else []
    if len(finished) == len(results):
        status = "degraded" if missing or parts else "complete"
    elif interrupted or all(result["status"] != "failed" for result in results):
        status = "degraded" if finished and not interrupted else "interrupted"
    else:
        status = "degraded" if finished else "failed"
    consolidated = _consolidated(finished)
    runaways = sorted({node for result in results for node in result.get("runaways", [])})
    if status == "complete" and (runaways or None in consolidated.values()):
        status = "degraded"
    names = dict.fromkeys(name for result in finished for name in result.get("metrics", {}))
    means = {name: _mean(result.get("metrics", {}).get(name) for result in finished) for name in names}
    means = _pooled(finished) | means
    summary = {
        "status": status,
        "rounds": max((result.get("rounds", 0) for result in results), default=0),
        "bytes_sent": sum(result.get("bytes_sent", 0) for result in results),
        **({"missing": missing} if missing else {}),
        **({"parts": parts} if parts else {}),
        **({"runaways": runaways} if runaways else {}),
        **consolidated,
        **_privacy(results),
        **_honest(results, finished),
    }
    return summary | _others({"accuracy": None} | means, summary) | {"nodes": [_entry(r) for r in results]}


def _parts(finished: list[dict[str, Any]], elsewhere: set[int]) -> list[list[int]]:
    """Of a network that has split. Nodes `elsewhere` that no part has are one more, for all that is known."""
    parts = {tuple(result["part"]) for result in finished if "part" in result}
    rest = elsewhere.union(result["id"] for result in finished).difference(*parts)
    return sorted(map(list, parts)) + [sorted(rest)] * bool(rest)


def _consolidated(finished: list[dict[str, Any]]) -> dict[str, Any]:
    """Nothing if no node consolidated, and None for an id that the nodes do not all have."""
    if not any("consolidated_id" in result for result in finished):
        return {}
    ids = {key: {result.get(key) for result in finished} for key in ("consolidated_id", "manifest_id")}
    return {key: found.pop() if len(found) == 1 else None for key, found in ids.items()}


def _privacy(results: list[dict[str, Any]]) -> dict[str, Any]:
    """The most that any node has spent, whether it finished or not."""
    spent = [result for result in results if "epsilon" in result]
    if not spent:
        return {}
    most = {key: max(result[key] for result in spent) for key in ("epsilon", "delta")}
    return most | {"privacy_unit": spent[0].get("privacy_unit", "node")}


def _pooled(finished: list[dict[str, Any]]) -> dict[str, Any]:
    """Where nodes have logged how many `samples` their scores are of, the scores of all those together."""
    rows = [
        metrics for result in finished if number((metrics := result.get("metrics", {})).get("samples")) > 0
    ]
    total = math.fsum(row["samples"] for row in rows)
    scores = {name: sum(row["samples"] * number(row.get(name)) / total for row in rows) for name in SCORES}
    return {f"pooled_{name}": score for name, score in scores.items() if rows and math.isfinite(score)}


def _honest(results: list[dict[str, Any]], finished: list[dict[str, Any]]) -> dict[str, Any]:
    """Where some nodes were made faulty, the scores of the others."""
    if not any("faulty" in result for result in results):
        return {}
    honest = [result.get("metrics", {}) for result in finished if "faulty" not in result]
    logged = [name for name in SCORES if any(name in metrics for metrics in honest)]
    return {f"honest_{name}": _mean(metrics.get(name) for metrics in honest) for name in logged}


def _entry(result: dict[str, Any]) -> dict[str, Any]:
    entry = {"id": None, "status": None, "rounds": 0, "bytes_sent": 0, "accuracy": None, "model_sha256": None}
    told = {key: value for key, value in result.items() if key not in _INTERNAL}
    return entry | told | _others(result.get("metrics", {}) if result["status"] == "complete" else {}, told)


def _others(metrics: dict[str, Any], taken: dict[str, Any]) -> dict[str, Any]:
    """A user's metric never takes the place of a key of the format."""
    return {
        f"logged_{name}" if name in taken or name in _OURS else name: value for name, value in metrics.items()
    }


def _mean(values: Iterable[Any]) -> float | None:
    known = [value for value in map(number, values) if math.isfinite(value)]
    return math.fsum(known) / len(known) if known else None
