"""What every node of a launcher runs, in a process or a simulation: an experiment or a script."""

import cProfile
import logging
import os
import pstats
import runpy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from decentralized.algorithms.randomness import node_seed, seed_all
from decentralized.peer.config import NodeConfig, SocketHost
from decentralized.peer.node import Node, launched
from decentralized.peer.settings import PeerSettings
from decentralized.records.folder import RunFolder
from decentralized.runner.basis import require_same_basis
from decentralized.runner.experiment import Experiment
from decentralized.runner.loop import run_experiment
from decentralized.tasks import Workload

logger = logging.getLogger("decentralized")

_FOR_A_SCRIPT = {"network", "validation", "checkpoint", "log", "init"}


@dataclass(frozen=True)
class Job:
    """A forked node inherits what was prepared; a spawned one does not."""

    experiment: Experiment
    threads: int
    settings: PeerSettings | None = None
    workload: Workload | None = None

    def node(self, config: NodeConfig) -> Node:
        run = self.experiment.run
        if run.script:
            return Node(
                config,
                run.model_dump(exclude_unset=True, include=_FOR_A_SCRIPT) | self.experiment.peer_tables,
            )
        node = Node(config)
        if run.faulty and config.node in run.faulty.nodes:
            node.recorder.result["faulty"] = run.faulty.kind
        return node

    def require_same_data(self, nodes: Iterable[int], folder: RunFolder) -> None:
        """Before any node resumes, so that none goes on without one whose data has changed."""
        if self.workload:
            for node in nodes:
                require_same_basis(folder.node(node), self.workload.facts(node))

    def run(self, node: Node) -> None:
        experiment, config, host = self.experiment, node.config, node.config.host
        address = host.addresses.get(config.node) if isinstance(host, SocketHost) else None
        where = f"at {address}" if address else "with no port"
        logger.info("node %d is process %d, %s", config.node, os.getpid(), where)
        if script := experiment.run.script:
            seed_all(node_seed(config.seed, config.node))
            _run_script(script.path, script.args)
            return
        workload = self.workload or experiment.workload(config.progress.nodes, only=config.node)
        with _profiled(config.folder.path) if experiment.run.profile and config.folder else nullcontext():
            run_experiment(experiment, self.settings or experiment.peer_settings(), workload, config.node)


def _run_script(path: str, args: list[str]) -> None:
    """As `python PATH ARGS` would."""
    sys.argv = [path, *args]
    if sys.path[0] != (folder := str(Path(path).parent)):
        sys.path.insert(0, folder)
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:
            raise


@contextmanager
def _profiled(folder: Path) -> Iterator[None]:
    """Writes profile.pstats and its top as profile.txt, however the block ends."""
    profile = cProfile.Profile()
    try:
        with profile:
            yield
    finally:
        with suppress(OSError), (folder / "profile.txt").open("w", encoding="utf-8") as text:
            pstats.Stats(profile, stream=text).sort_stats("cumulative").print_stats(60)
            profile.dump_stats(folder / "profile.pstats")


class _NodeLog(logging.Handler):
    """Counts warnings in the progress table, so that the launcher knows when to read the file."""

    def emit(self, record: logging.LogRecord) -> None:
        if (node := launched.node) and (folder := node.config.folder):
            with suppress(OSError):  # a full disk loses the line
                folder.path.mkdir(exist_ok=True)
                with folder.log.open("a", encoding="utf-8") as log:
                    print(self.format(record), file=log)
                node.recorder.row.warnings += record.levelno >= logging.WARNING


def log_into_folders() -> None:
    """From now on, what a node logs goes into its node.log, and nowhere else."""
    handler = _NodeLog()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
