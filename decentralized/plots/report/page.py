"""The report's page, with its libraries, its scripts and its data in one piece."""

import html
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from decentralized.atomic import output_file
from decentralized.plots.groups import group_runs
from decentralized.plots.report.content import content
from decentralized.plots.report.secrets import without_secrets
from decentralized.plots.report.status import status
from decentralized.records.liveness import Watch
from decentralized.records.run import Run

# They become one module, so each may use what those before it define.
SCRIPTS = (
    "vendor/libraries.min",
    "elements",
    "format",
    "save",
    "table",
    "chart",
    "overview",
    "target",
    "curves",
    "nodes",
    "layers",
    "events",
    "settings",
    "main",
)


def write_report(runs: Sequence[Run], path: Path, labels: Sequence[str] = ()) -> None:
    page = render(content(group_runs(list(map(without_secrets, runs)), labels)), status(runs, Watch()))
    with output_file(path) as temporary:
        temporary.write_bytes(page)


def render(content: dict[str, Any], status: list[dict[str, Any]], *, follow: bool = False) -> bytes:
    """With `follow`, the page keeps asking its server for content.json and status.json."""
    data = as_json({"content": content, "status": status, "follow": follow})
    page = Template(_asset("page.html")).substitute(
        title=html.escape(", ".join(group["label"] for group in content["groups"])),
        style=_asset("page.css") + _asset("figures.css"),
        data=data.replace("<", "\\u003c"),  # so that no text in it can end its element
        script="\n".join(_asset(f"{name}.js") for name in SCRIPTS),
    )
    return page.encode(errors="replace")


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _asset(name: str) -> str:
    return files("decentralized.plots.report").joinpath(f"assets/{name}").read_text(encoding="utf-8")
