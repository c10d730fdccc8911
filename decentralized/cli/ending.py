"""What is printed and drawn when a run ends."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from decentralized.errors import InputError
from decentralized.records.summary import SCORES


def print_summary(summary: dict[str, Any], out: Path, *, script: bool) -> None:
    nodes = summary["nodes"]
    finished = [node for node in nodes if node["status"] == "complete"]
    count = f"{len(nodes)} node{'s' * (len(nodes) > 1)}"
    if 0 < len(finished) < len(nodes):
        count = f"{len(finished)} of {count}"
    if elsewhere := max((node.get("elsewhere", 0) for node in nodes), default=0):
        count += f" here and {elsewhere} elsewhere"
    took = f"{summary['seconds']:.1f} s"
    if "real_seconds" in summary:
        took += f" on the virtual clock, simulated in {summary['real_seconds']:.1f} s"
    print(f"{summary['status'].capitalize()}: {count}, {summary['rounds']} rounds, {took}")
    lines = {name: _spread(name, summary[name], finished) for name in SCORES if summary.get(name) is not None}
    if honest := next((name for name in SCORES if summary.get(f"honest_{name}") is not None), None):
        others = [node for node in finished if "faulty" not in node]
        lines["honest"] = _spread(honest, summary[f"honest_{honest}"], others)
    if pooled := next((name for name in SCORES if summary.get(f"pooled_{name}") is not None), None):
        score = summary[f"pooled_{pooled}"]
        lines["pooled"] = f"{pooled} {score:{'.1%' if pooled == 'accuracy' and score <= 1 else '.4g'}}"
    if "epsilon" in summary:
        unit = "example" if summary.get("privacy_unit") == "example" else "node's data"
        lines["privacy"] = f"epsilon {summary['epsilon']:.4g} at delta {summary['delta']:g}, for each {unit}"
    if summary.get("consolidated_id"):
        score = summary.get("consolidated_accuracy")
        lines["model"] = summary["consolidated_id"] + (f", accuracy {score:.1%}" if score is not None else "")
    elif "consolidated_id" in summary:
        reasons = (node["unconsolidated"] for node in nodes if node.get("unconsolidated"))
        lines["model"] = f"not consolidated: {next(reasons, 'the nodes ended with different ids')}"
    if summary["rounds"]:
        each = summary["bytes_sent"] // (len(nodes) * summary["rounds"])
        lines["sent"] = f"{decimal(summary['bytes_sent'])}, or {decimal(each)} per node and round"
    if failed := [node["id"] for node in nodes if node["status"] == "failed"]:
        lines["failed"] = f"{_listed(failed)}; see nodes/{failed[0]}/node.log"
    if summary.get("runaways"):
        lines["runaway"] = f"{_listed(summary['runaways'])}, whose huge updates were left out"
    if summary.get("missing"):
        lines["missing"] = f"{_listed(summary['missing'])}, at other sites"
    if parts := summary.get("parts"):
        lines["split"] = " | ".join(map(_listed, parts[:6])) + " | ..." * (len(parts) > 6)
        lines["split"] += ": these parts lost each other, and did not end with one model"
    lines["folder"] = str(out)
    if finished and (picture := _draw(out)):
        lines["plot"] = str(picture)
    has_checkpoints = any(out.glob("nodes/*/checkpoints/*"))
    if (failed and has_checkpoints) or (
        summary["status"] == "interrupted" and (has_checkpoints or not script)
    ):
        flags = f"--resume --out {shlex.quote(str(out))}"
        lines["go on"] = f"the same command with {flags}" + " before the script's name" * script
    for name, text in lines.items():
        print(f"  {name:<9} {text}")


def _spread(name: str, mean: float, nodes: list[dict[str, Any]]) -> str:
    values = [node[name] for node in nodes if node.get(name) is not None]
    form = ".1%" if name == "accuracy" and max(values) <= 1 else ".4g"
    return f"{mean:{form}}" + f" (nodes: {min(values):{form}} to {max(values):{form}})" * (len(values) > 1)


def _listed(nodes: list[int]) -> str:
    more = f" and {len(nodes) - 12} more" if len(nodes) > 12 else ""
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(str, nodes[:12]))}{more}"


def _draw(out: Path) -> Path | None:
    from decentralized.plots.curves import plot_curves
    from decentralized.records.read import read_run

    with suppress(InputError):  # a script may have logged nothing to draw
        plot_curves([read_run(out)], out / "curves.png")
        return out / "curves.png"
    return None
