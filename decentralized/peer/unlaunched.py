"""What `join` does for itself when `decentralized launch` has not: under srun, torchrun, or alone.

Nodes learn each other's addresses through the key-value store that those launchers expect at the first
machine. Across machines it carries nothing but addresses, and keys decide who is believed.
"""

import atexit
import hashlib
import ipaddress
import json
import os
import re
import socket
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from numbers import Integral
from pathlib import Path
from typing import Any

import tomli_w

from decentralized.atomic import replacing
from decentralized.errors import InputError, NodeError
from decentralized.peer.config import NodeConfig, SocketHost
from decentralized.peer.node import Node
from decentralized.peer.progress import ProgressTable
from decentralized.peer.rank import rank, size
from decentralized.records.folder import NodeFolder, RunFolder
from decentralized.records.summary import read_result, summarize
from decentralized.topology import GraphSettings, Schedule, write_graph
from decentralized.transport.hosts import LOOPBACK, Address, reserve
from decentralized.transport.keys import Keyring, new_secret, public_key

_PATIENCE = timedelta(minutes=5)
_held: list[object] = []  # the store and the reserved port must outlive `meet`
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


def meet(
    node: int, schedule: Schedule, keys: Path | None, insecure: bool
) -> tuple[dict[int, Address], Keyring | None]:
    """On one machine, nodes with no `keys` make their own and publish the public halves."""
    from torch.distributed import DistError, TCPStore

    first, neighbours = _first_machine(), schedule.neighbours(node)
    one_machine = _on_one_machine(first, schedule.size)
    if not (keys or insecure or one_machine):
        raise InputError(
            "nodes on several machines need keys: run `decentralized keys -o FILE`. Pass keys=FILE or set "
            "DECENTRALIZED_KEYS=FILE. For plain text, pass insecure=True."
        )
    keyring = Keyring.read(keys, node, neighbours) if keys and not insecure else None
    own, holder = reserve(Address(LOOPBACK if one_machine else _own_host(first), 0))
    secret = new_secret()
    hosting = node == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    prefix = f"decentralized/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{len(_held)}"
    addresses, public, awaited = {node: own}, {node: public_key(secret)}, f"the store at {first}"
    try:
        store = TCPStore(
            first.host, first.port, None, hosting, _PATIENCE, wait_for_workers=False, multi_tenant=True
        )
        _held.append((store, holder))
        store.set(f"{prefix}/{node}", json.dumps([own.host, own.port, public[node].hex()]))
        for neighbour in neighbours:
            awaited = f"node {neighbour}"
            host, port, key = json.loads(store.get(f"{prefix}/{neighbour}"))
            addresses[neighbour], public[neighbour] = Address(str(host), int(port)), bytes.fromhex(key)
        store.set(f"{prefix}/{node}/done", "")
        for other in range(schedule.size) if hosting else ():  # the store ends with this process
            awaited = f"node {other}"
            store.wait([f"{prefix}/{other}/done"])
    except (DistError, ValueError, TypeError):
        raise NodeError(f"node {node} heard nothing sound from {awaited} at the start") from None
    return addresses, None if insecure else keyring or Keyring(secret, public)


def first_host(nodelist: str) -> str:
    """Of one of Slurm's lists, such as `gpu[03-05,9],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _first_machine() -> Address:
    env = os.environ
    nodelist = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    host = env.get("MASTER_ADDR") or (nodelist and first_host(nodelist))
    if not host:
        raise InputError("the environment names several nodes, but no first machine: set MASTER_ADDR")
    job = re.sub(r"\D", "", env.get("SLURM_JOB_ID", "") + env.get("SLURM_STEP_ID", ""))
    port = env.get("MASTER_PORT") or str(20_000 + int(job or 0) % 9_000)
    if not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"MASTER_PORT={port} is no port")
    return Address(host, int(port))


def _on_one_machine(first: Address, nodes: int) -> bool:
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env:
        return env["LOCAL_WORLD_SIZE"] == str(nodes)
    if machines := env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES"):
        return machines == "1"
    return first.host in ("localhost", LOOPBACK, "::1")


def _own_host(first: Address) -> str:
    """This machine's address on its route to the first one. No packet is sent."""
    try:
        target = first.resolved()
        with socket.socket(
            socket.AF_INET6 if ":" in target.host else socket.AF_INET, socket.SOCK_DGRAM
        ) as probe:
            probe.connect((target.host, target.port))
            host = probe.getsockname()[0]
    except OSError as error:
        raise NodeError(f"cannot reach the first machine, {first.host}: {error.strerror}") from None
    return first.host if ipaddress.ip_address(host).is_loopback else host  # then this is the first machine
