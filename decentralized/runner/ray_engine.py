"""A run on a Ray cluster. Ray starts a launcher on each machine and watches it; gossip stays on ZeroMQ."""

import json
import logging
import os
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from decentralized.atomic import replacing
from decentralized.errors import InputError
from decentralized.records.earlier import earlier_summary
from decentralized.records.folder import RunFolder
from decentralized.records.summary import read_result, summarize
from decentralized.runner.experiment import Experiment
from decentralized.runner.options import Options
from decentralized.runner.ray_machine import CHUNK, Machine
from decentralized.runner.run_lock import lock_run
from decentralized.runner.supervisor import StopRequests
from decentralized.transport.hosts import Address

_KNOWN = ("status", "rounds", "bytes_sent", "reason", "restarts")  # to a launcher, even of a killed node
_LOST = {"status": "failed", "rounds": 0, "reason": "its machine gave no result"}
_PATIENCE = 120.0  # seconds, for any one answer through Ray


@dataclass
class _Remote:
    host: str
    nodes: list[int]
    actor: Any
    code: int | None = None


def launch(experiment: Experiment, options: Options, started_at: float | None = None) -> dict[str, Any]:
    """Each machine runs in `machines/<i>` of the run folder, and its results are copied to this one."""
    started_at = started_at or time.time()
    if options.hosts or options.keys or options.machine_id is not None:
        raise InputError(
            "--engine ray finds the machines and makes the keys: leave out --hosts, --machine-id and --keys"
        )
    tables = experiment.resolved()
    with ExitStack() as stack:
        ray = connect(stack)
        folder = lock_run(options, tables, experiment.schedule.graph, stack)
        earlier = earlier_summary(folder) if folder.summary.exists() else {"status": "failed"}
        summary = {"status": "running", "run_id": earlier.get("run_id") or os.urandom(8).hex()}
        folder.write_summary(summary)
        try:
            remotes = _place(ray, experiment.schedule.size, folder, stack)
            with StopRequests() as requests:
                _start(ray, remotes, folder, options)
                _watch(ray, remotes, requests)
        except InputError:
            folder.write_summary(earlier)
            raise
        theirs = [_collect(ray, remote, folder) for remote in remotes]
        summary |= {"seconds": time.time() - started_at}
        summary |= merge(theirs, folder, experiment.schedule.size, interrupted=requests.count > 0)
        folder.write_summary(summary)
        return summary


def merge(theirs: list[dict[str, Any]], folder: RunFolder, size: int, *, interrupted: bool) -> dict[str, Any]:
    """One summary from those of the machines, and from the results that were copied into `folder`."""
    entries = {entry["id"]: entry for found in theirs for entry in found.get("nodes", [])}
    results = []
    for node in range(size):
        known = {key: value for key, value in entries.get(node, _LOST).items() if key in _KNOWN}
        result = read_result(folder.node(node)) or {}
        # A node that was killed or never started leaves the result of an earlier run in place.
        current = node in entries and all(result.get(key) == known[key] for key in ("status", "rounds"))
        results.append({"id": node, **known, **(result if current else {})})
    startups = [found["startup_seconds"] for found in theirs if found.get("startup_seconds")]
    summary = {"startup_seconds": max(startups, default=None), **summarize(results, interrupted=interrupted)}
    if missing := sorted({node for found in theirs for node in found.get("missing", [])}):
        summary["missing"] = missing  # machines that could not reach each other may all have finished
        if summary["status"] == "complete":
            summary["status"] = "degraded"
    return summary


def connect(stack: ExitStack) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError("--engine ray needs the ray package: pip install ray") from None
    try:
        ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError:
        raise InputError(
            "--engine ray found no cluster. Start one with `ray start --head`, or set RAY_ADDRESS."
        ) from None
    stack.callback(ray.shutdown)
    return ray


def _place(ray: Any, size: int, folder: RunFolder, stack: ExitStack) -> list[_Remote]:
    """In proportion to the machines' cores, and ordered by address, so that a resume repeats it."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    machines = [machine for machine in ray.nodes() if machine["Alive"] and machine["Resources"].get("CPU")]
    if not machines:
        raise InputError("the Ray cluster has no machine with a CPU")
    machines.sort(key=lambda machine: machine["NodeManagerAddress"])
    cores = np.cumsum([0, *(machine["Resources"]["CPU"] for machine in machines)])
    edges = np.ceil(size * cores / cores[-1]).astype(int).tolist()
    remotes: list[_Remote] = []
    for machine, first, end in zip(machines, edges, edges[1:], strict=False):
        if nodes := list(range(first, end)):
            host, out = machine["NodeManagerAddress"], folder.path.absolute() / "machines" / str(len(remotes))
            there = NodeAffinitySchedulingStrategy(machine["NodeID"], soft=False)
            actor = (
                ray.remote(Machine)
                .options(num_cpus=0, scheduling_strategy=there)
                .remote(host, nodes, str(out))
            )
            stack.callback(_ask, ray, actor.close)
            remotes.append(_Remote(host, nodes, actor))
    return remotes


def _start(ray: Any, remotes: list[_Remote], folder: RunFolder, options: Options) -> None:
    try:
        prepared = ray.get(
            [remote.actor.prepare.remote(options.port) for remote in remotes], timeout=_PATIENCE
        )
    except ray.exceptions.RayError as error:
        raise InputError(
            f"a Ray machine cannot start nodes. Is decentralized installed on each?\n{error}"
        ) from None
    lines = (
        f"{Address(r.host, port)} {len(r.nodes)}\n" for r, (port, _) in zip(remotes, prepared, strict=True)
    )
    files = {path.name: path.read_text(encoding="utf-8") for path in (folder.experiment, folder.graph)}
    files |= {f"keys/{name}": text for _, public in prepared for name, text in public.items()}
    files["hosts.txt"] = "".join(lines)
    flags = [
        f"--restarts={options.restarts}",
        *["--resume"] * options.resume,
        *["--insecure"] * options.insecure,
    ]
    flags += [f"--start-method={options.start_method}"] * bool(options.start_method)
    for index, remote in enumerate(remotes):
        _ask(ray, remote.actor.start, files, [*flags, f"--machine-id={index}"])


def _watch(ray: Any, remotes: list[_Remote], requests: StopRequests) -> None:
    """Until all have ended. If one cannot begin, the others must not go on without it."""
    passed_on = 0
    while running := [remote for remote in remotes if remote.code is None]:
        if requests.count > passed_on:
            passed_on += 1
            for remote in running:
                remote.actor.interrupt.remote()
        for remote in running:
            remote.code, text = _ask(ray, remote.actor.poll) or (1, "Ray has lost this machine\n")
            sys.stderr.writelines(f"[{remote.host}] {line}\n" for line in text.splitlines())
            if remote.code is not None and _ask(ray, remote.actor.began) is False:
                raise InputError(f"the machine {remote.host} could not start, for the reason above")
        time.sleep(0.5)


def _collect(ray: Any, remote: _Remote, folder: RunFolder) -> dict[str, Any]:
    """Copy a machine's node folders. Returns its summary, which is empty if it has none."""
    with suppress(ray.exceptions.RayError):
        _copy_nodes(ray, remote, folder)
        return json.loads(_answer(ray, remote.actor.read, "summary.json", 0))
    return {}


def _copy_nodes(ray: Any, remote: _Remote, folder: RunFolder) -> None:
    for name, size in _answer(ray, remote.actor.results).items():
        if name.startswith("nodes/") and ".." not in Path(name).parts:
            (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder.path / name) as temporary, temporary.open("wb") as file:
                for start in range(0, size, CHUNK):
                    file.write(_answer(ray, remote.actor.read, name, start))


def _answer(ray: Any, method: Any, *arguments: Any) -> Any:
    return ray.get(method.remote(*arguments), timeout=_PATIENCE)


def _ask(ray: Any, method: Any, *arguments: Any) -> Any:
    """None if the machine does not answer."""
    with suppress(ray.exceptions.RayError):
        return _answer(ray, method, *arguments)
    return None
