"""What `join` does for itself when `decentralized launch` has not: under srun, torchrun, or alone."""

import atexit
import hashlib
import os
import sys
import time
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import tomli_w

from decentralized.atomic import replacing
from decentralized.errors import InputError
from decentralized.peer.config import NodeConfig, SocketHost
from decentralized.peer.node import Node
from decentralized.peer.progress import ProgressTable
from decentralized.peer.rank import rank, size
from decentralized.peer.rendezvous import meet
from decentralized.records.folder import NodeFolder, RunFolder
from decentralized.records.summary import read_result, summarize
from decentralized.topology import GraphSettings, Schedule, write_graph

KEYS_VARIABLE = "DECENTRALIZED_KEYS"


def make_schedule(graph: Any, seed: int, nodes: int | None) -> Schedule:
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"seed: should be a whole number from 0, not {seed!r:.60}")
    if isinstance(graph, str | os.PathLike):
        graph = {GraphSettings.key_for(str(graph)): str(graph)}
    elif not isinstance(graph, Mapping | GraphSettings | None):
        raise InputError(f"graph: should be a name such as 'ring', a file or a table, not {graph!r:.60}")
    settings = GraphSettings.parse(dict(graph or {}) | ({} if nodes is None else {"nodes": nodes}), "graph")
    if nodes == 1:  # a script that names a graph can still be tried by itself
        settings = GraphSettings(nodes=1)
    return settings.make_schedule(settings.build(seed), seed)


def start_node(
    schedule: Schedule, seed: int, out: Any, keys: Any, insecure: bool, resuming: bool | None
) -> Node:
    """It finishes when the process ends. With `resuming=None`, it resumes unless that would lose a result."""
    id, keys, started_at = rank(), keys or os.environ.get(KEYS_VARIABLE), time.time()
    addresses, keyring = meet(id, schedule, keys and Path(keys), insecure) if size() > 1 else ({}, None)
    run, progress = RunFolder(Path(out).expanduser().absolute()) if out else None, ProgressTable([id])
    host = SocketHost(id, schedule, seed, addresses, keyring, progress.ended, started_at)
    node = Node(
        NodeConfig(id, schedule, seed, _take_folder(run, id, resuming) if run else None, progress, host)
    )
    if run:
        write_graph(schedule.graph, run.graph)
        write_summary(run, schedule, seed, host.now(), progress)
    if run or schedule.size > 1:
        atexit.register(_finish, node, run, os.getpid())
    return node


def _finish(node: Node, run: RunFolder | None, pid: int) -> None:
    if os.getpid() == pid:  # not in a forked worker
        node.finish(getattr(sys, "last_value", None))
        if run:
            config, settings = node.config, node.recorder.result.get("settings")
            write_summary(run, config.schedule, config.seed, config.host.now(), config.progress, settings)


def write_summary(
    run: RunFolder,
    schedule: Schedule,
    seed: int,
    seconds: float,
    progress: ProgressTable,
    settings: dict[str, Any] | None = None,
    *,
    ended: bool = False,
) -> None:
    """Of the nodes whose folders this machine sees. The last to end writes the one that stays.

    If all have `ended`, one with no result was killed.
    """
    name = f"{run.path.name}/{seed}/{schedule.fingerprint}"
    known = {
        "run_id": hashlib.sha256(name.encode()).hexdigest()[:16],
        "seconds": seconds,
        "startup_seconds": max(row.started_after for row in progress.rows()) or None,
    }
    written = None
    while written != (results := [read_result(run.node(node)) for node in run.node_ids()]):
        found = {result["id"]: result for result in results if result}
        killed = [
            {"id": n, "status": "failed", "reason": "killed"}
            for n in progress.nodes * ended
            if n not in found
        ]
        run.write_summary(
            summarize([*found.values(), *killed])
            | known
            | ({} if ended or all(results) else {"status": "running"})
        )
        written = results  # another node may have ended meanwhile, and been overwritten
    if settings is not None:
        with replacing(run.experiment) as temporary:
            tables = {"seed": seed, "graph": {"file": run.graph.name}, **settings}
            temporary.write_text(tomli_w.dumps(tables), encoding="utf-8")


def _take_folder(run: RunFolder, node: int, resuming: bool | None) -> NodeFolder:
    folder = run.node(node)
    if resuming is None:
        resuming = not folder.model.exists() or any(folder.checkpoints.glob("round-*"))
    if (names := {path.name for path in run.path.glob("*")}) and run.nodes.name not in names:
        raise InputError(f"{run.path} is neither empty nor a run folder. Choose another `out`.")
    try:
        folder.path.mkdir(parents=True, exist_ok=resuming)
    except FileExistsError:
        raise InputError(f"{folder.path} exists. Choose another `out`, or pass `state` to go on.") from None
    except OSError as error:
        raise InputError(f"{folder.path}: cannot create it: {error.strerror}") from None
    folder.result.unlink(missing_ok=True)
    return folder
