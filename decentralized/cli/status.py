"""The tables of `decentralized status`, from what the nodes of a run folder have last written."""

import time
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from decentralized.errors import InputError
from decentralized.records.folder import RunFolder, read_versioned
from decentralized.records.summary import read_result

_STALE = 30.0  # seconds without a word from a node


class _Member(BaseModel):
    id: int
    state: str = ""
    address: str = ""
    links: list[int] = []
    round: int | None = None
    rate: float | None = None


class _Link(BaseModel):
    node: int
    state: str
    cause: str
    sent: float | None
    received: float | None


class _View(BaseModel):
    date: float
    members: list[_Member]
    links: list[_Link]


def print_status(folder: RunFolder) -> None:
    if not folder.summary.is_file():
        raise InputError(f"{folder.path}: not a run folder: it has no summary.json")
    state, views = folder.read_summary().get("status", "unknown"), _views(folder)
    age = time.time() - max((view.date for view in views.values()), default=time.time())
    if state == "running" and age > _STALE:
        state = f"not ended, but no node has written for {age:.0f} s. Was it killed?"
    console = Console(
        markup=False, highlight=False, emoji=False, width=None if Console().is_terminal else 200
    )
    console.print(f"{folder.path}: {state}\n")
    members = _table("node", "state", "round", "rounds/min", "listens at", "linked with")
    for member in _members(folder, views):
        here = " (here)" * folder.node(member.id).path.is_dir()
        round = "" if member.round is None else str(member.round)
        rate = f"{60 * member.rate:.1f}" if member.rate else ""
        linked = " ".join(map(str, member.links))
        members.add_row(f"{member.id}{here}", member.state, round, rate, member.address or "-", linked)
    console.print(members)
    links = _table("link", "state", "out", "in", "cause")
    for node, view in views.items():
        if (silence := time.time() - view.date) > _STALE / 3 and not folder.node(node).result.exists():
            links.add_row(
                f"{node} - *", "unknown", "", "", f"node {node} has written nothing for {silence:.0f} s"
            )
            continue
        for link in () if folder.node(node).result.exists() else view.links:
            rates = (
                f"{decimal(int(rate))}/s" if rate is not None else "" for rate in (link.sent, link.received)
            )
            links.add_row(f"{node} - {link.node}", link.state, *rates, link.cause * (link.state != "left"))
    if links.rows:
        console.print("", links)


def _views(folder: RunFolder) -> dict[int, _View]:
    views = {}
    for node in folder.node_ids():
        with suppress(InputError, ValidationError):  # a simulated node writes none
            views[node] = _View.model_validate(read_versioned(folder.node(node).status))
    return views


def _members(folder: RunFolder, views: dict[int, _View]) -> list[_Member]:
    """The newest view counts, and for a node that runs here, its own."""
    members = {node: _Member(id=node) for node in folder.node_ids()}
    for view in sorted(views.values(), key=lambda view: view.date):
        members |= {member.id: member for member in view.members}
    newest = max((view.date for view in views.values()), default=0.0)
    for node, view in views.items():
        if view.date > newest - _STALE / 5:
            members |= {member.id: member for member in view.members if member.id == node}
    for node in folder.node_ids():
        if result := read_result(folder.node(node)):
            ended: dict[str, Any] = {"state": str(result.get("status")), "round": result.get("rounds")}
            members[node] = members[node].model_copy(update=ended | {"rate": None, "links": []})
    return [members[node] for node in sorted(members)]


def _table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table
