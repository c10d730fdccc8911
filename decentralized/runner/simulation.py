"""All nodes in this process: `decentralized.simulate`, and `--engine simulate`."""

import os
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from decentralized.algorithms.randomness import node_seed, seed_all
from decentralized.errors import InputError, suggest
from decentralized.peer import unlaunched
from decentralized.peer.config import NodeConfig
from decentralized.peer.join import Table
from decentralized.peer.node import Node, launched
from decentralized.peer.progress import ProgressTable
from decentralized.peer.rank import environment
from decentralized.records.folder import NodeFolder, RunFolder
from decentralized.records.graph import save_graph
from decentralized.records.heartbeat import Heartbeat
from decentralized.records.summary import EXIT_CODES
from decentralized.runner import limits
from decentralized.runner.experiment import PEER_TABLES
from decentralized.runner.job import Job, log_into_folders, logger
from decentralized.settings import plain
from decentralized.simulator.network import Simulation
from decentralized.simulator.node import Killed, SimulatedNode
from decentralized.simulator.settings import SimulationSettings
from decentralized.topology import OpenGraph

T = TypeVar("T")

_TABLES = (*PEER_TABLES, "network", "validation", "checkpoint", "log")
_KILLED = -9  # the exit code after SIGKILL


def simulate(
    function: Callable[[], T],
    nodes: int | None = None,
    graph: Table = None,
    seed: int = 0,
    *,
    out: str | os.PathLike[str] | None = None,
    simulation: Table = None,
    **tables: Table,
) -> list[T | None]:
    """Run `function` as each node's script, all in this process and on a virtual clock.

    Returns what it returned at each node: None at one that crashed for good. The first exception of any
    node ends the simulation, and is raised here.

    `out` is a run folder to write. `simulation` is the table of step times and faults. Other tables, such as
    `network`, win over those that the function gives to `join`.
    """
    if not callable(function):
        raise InputError(f"simulate: function should be a function, not {function!r:.60}")
    for name in sorted(tables.keys() - _TABLES):
        raise InputError(f"simulate: {name} is unknown. {suggest(name, [*_TABLES, 'simulation', 'out'])}")
    nodes, seed = plain(nodes), plain(seed)
    if isinstance(nodes, int):
        limits.allow_simulated(nodes)
    schedule = unlaunched.make_schedule(graph, seed, nodes)
    settings, nodes = SimulationSettings.parse(simulation, "simulation"), schedule.size  # type: ignore[arg-type]
    settings.check_nodes(nodes)
    if settings.listeners:
        if graph is not None:
            raise InputError("simulate: with simulation.listeners, the nodes form their own graph")
        schedule = OpenGraph()
    run = RunFolder.create(Path(out).expanduser().absolute()) if out else None
    progress = ProgressTable(range(nodes))
    results: list[T | None] = [None] * nodes
    errors: list[BaseException] = []
    joined_with: dict[str, Any] = {}

    def script(node: Node) -> None:
        seed_all(node_seed(seed, node.config.node))
        results[node.config.node] = function()

    def live(host: SimulatedNode) -> bool:
        folder = run.node(host.node) if run else None
        own, enrolment = network.world.place(host.node)
        node = Node(NodeConfig(host.node, own, seed, folder, progress, host, enrolment), tables)
        if _live(node, host, script) != "complete" and (error := node.recorder.error):
            error.add_note(f"This happened in node {host.node}, after {host.now():.6g} virtual seconds.")
            errors.append(error)
        joined_with.update(node.recorder.result.get("settings", {}))
        return not errors

    network, threads = (
        Simulation(nodes, schedule, settings, seed, live, partial(environment, nodes=nodes)),
        torch.get_num_threads(),
    )
    heartbeat, began = Heartbeat(run.heartbeat) if run else None, time.time()
    try:
        if run:
            if not schedule.is_open:
                save_graph(run, schedule.graph)
            run.write_summary({"status": "running"})
        for node in range(nodes):
            network.start(node)
        while network.running and not errors:
            network.run()
    finally:
        network.kill()
        torch.set_num_threads(threads)
        if heartbeat:
            heartbeat.stop()
        if run:
            virtual, real = network.scheduler.now, time.time() - began
            unlaunched.write_summary(
                run, schedule, seed, virtual, progress, joined_with, ended=True, real_seconds=real
            )
    if errors:
        raise errors[0]
    return results


class SimulatedNodes:
    """A launcher's nodes, in place of its processes. They run only inside `reap`."""

    can_hang = False

    def __init__(self, job: Job, progress: ProgressTable, folder: RunFolder) -> None:
        run, nodes = job.experiment.run, job.experiment.nodes
        settings = run.simulation or SimulationSettings()
        if run.profile:
            raise InputError(
                "--profile needs processes. To profile a simulation, use a sampler such as py-spy."
            )
        variables = partial(environment, nodes=nodes)
        self._network = Simulation(nodes, job.experiment.schedule, settings, run.seed, self._live, variables)
        self._job, self._progress, self._began = job, progress, time.time()
        self._run = folder
        self._folders: dict[int, NodeFolder] = {}
        self._nodes: dict[int, Node] = {}
        self._codes: dict[int, int] = {}

    def __enter__(self) -> Self:
        self._logging = logger.handlers, logger.propagate, logger.level
        log_into_folders()
        self._heartbeat = Heartbeat(self._run.heartbeat)
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._heartbeat.stop()
        logger.handlers, logger.propagate, level = self._logging
        logger.setLevel(level)

    @property
    def running(self) -> Collection[int]:
        return self._network.running | self._network.exits

    def seconds(self) -> dict[str, float]:
        return {"seconds": self._network.scheduler.now, "real_seconds": time.time() - self._began}

    def start(self, node: int, folder: NodeFolder) -> None:
        self._folders[node] = folder
        self._network.start(node)

    def reap(self, timeout: float) -> dict[int, int]:
        self._network.run(timeout)
        exits, self._network.exits = self._network.exits, set()
        return {node: self._codes.pop(node, _KILLED) for node in sorted(exits)}

    def interrupt(self) -> None:
        for id, node in self._nodes.items():
            stops_itself = node.recorder.row.checkpoints and not node.recorder.interruptible
            node.hurry() if stops_itself else self._network.nodes[id].interrupt()

    def kill(self) -> None:
        self._network.kill()

    def _live(self, host: SimulatedNode) -> bool:
        id, seed = host.node, self._job.experiment.run.seed
        schedule, enrolment = self._network.world.place(id)
        config = NodeConfig(id, schedule, seed, self._folders[id], self._progress, host, enrolment)
        self._nodes[id] = node = self._job.node(config)
        try:
            self._codes[id] = EXIT_CODES[_live(node, host, self._job.run)]
        finally:
            del self._nodes[id]
        return not self._codes[id]


def _live(node: Node, host: SimulatedNode, script: Callable[[Node], None]) -> str:
    """Returns the node's status. One that was killed writes nothing more, whatever its script has caught."""
    launched.node, error = node, None
    if node.config.folder:
        node.config.folder.path.mkdir(exist_ok=True)
    try:
        script(node)
    except BaseException as raised:
        error = raised
    if host.killed:
        raise Killed
    return node.finish(None if isinstance(error, SystemExit) and not error.code else error)
