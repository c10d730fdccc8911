"""A run on this machine, or this machine's part of one."""

import gc
import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decentralized.errors import InputError
from decentralized.peer.progress import ProgressTable
from decentralized.records.earlier import Records, ResumeError
from decentralized.records.folder import RunFolder
from decentralized.records.summary import summarize
from decentralized.runner.display import Display
from decentralized.runner.experiment import Experiment
from decentralized.runner.open_site import OpenSite
from decentralized.runner.options import Options
from decentralized.runner.run_lock import lock_run, write_experiment
from decentralized.runner.site import Site, check_size
from decentralized.runner.supervisor import Supervisor
from decentralized.topology import disconnection_warning

if TYPE_CHECKING:
    from decentralized.runner.job import Job

logger = logging.getLogger(__name__)


def launch(experiment: Experiment, options: Options, started_at: float | None = None) -> dict[str, Any]:
    """Returns the summary. An InputError means that nothing was trained or overwritten."""
    started_at = started_at or time.time()
    check_size(experiment.run.graph.nodes, options)
    run, schedule = experiment.run, experiment.schedule
    if run.simulation and run.simulation.listeners and not options.simulated:
        raise InputError("simulation.listeners needs --engine simulate. Real sites use --listen and --join.")
    if warning := disconnection_warning(schedule.graph):
        logger.warning(warning)
    if run.simulation and not options.simulated:
        logger.warning("[simulation] has no effect without --engine simulate")
    with ExitStack() as stack:
        site: Site | None = None
        if not options.simulated:
            site = (
                OpenSite(experiment, options, stack)
                if experiment.is_open
                else Site.reserve(schedule, options, stack)
            )
        nodes = site.nodes if site else list(range(experiment.nodes))
        is_whole = len(nodes) == experiment.nodes and not experiment.is_open
        job, progress = _prepare(experiment, nodes), ProgressTable(nodes)
        from decentralized.runner.processes import Processes  # these import torch
        from decentralized.runner.simulation import SimulatedNodes

        engine: Processes | SimulatedNodes
        if site:
            method = options.start_method or _start_method(experiment)
            engine = Processes(job, method, site, progress, started_at)
        else:
            engine = SimulatedNodes(job, progress, RunFolder(options.out.absolute()))
        tables = experiment.resolved(job.settings)
        before, graph = Records(RunFolder(options.out.absolute()), nodes), schedule.graph
        folder = lock_run(
            options, tables, None if schedule.is_open else graph, stack, partial(job.require_same_data, nodes)
        )
        if site and not is_whole:
            site.settle(tables)
            new_id = site.run_id((run.seed, schedule.fingerprint, job.settings and job.settings.describe()))
        else:
            new_id = os.urandom(8).hex()
        run_id = _earlier_id(folder) or new_id
        folder.write_summary({"status": "running", "run_id": run_id})

        folder = RunFolder(folder.path.absolute())  # a script may change its directory
        try:
            with engine, Display(progress, folder, nodes, None if run.script else run.rounds) as display:
                supervisor = Supervisor(engine, folder, nodes, progress, display)
                results = supervisor.run(restarts=options.restarts, resuming=options.resume)
        except ResumeError:
            before.restore()
            raise

        summary = {
            "run_id": run_id,
            **engine.seconds(),
            "startup_seconds": max(row.started_after for row in progress.rows()) or None,
            **summarize(results, interrupted=supervisor.requests.count > 0),
        }
        try:
            folder.write_summary(summary)
            joined_with = next((result["settings"] for result in results if result.get("settings")), None)
            if run.script and joined_with:
                write_experiment(folder, tables | joined_with)
        except (OSError, InputError) as error:
            logger.warning("%s is out of date: %s", folder.summary, error)
        if summary["status"] == "complete" and is_whole:
            _keep_last_checkpoints(folder, nodes)
        return summary


def _prepare(experiment: Experiment, nodes: Sequence[int]) -> "Job":
    """Import torch, read the data and find mistakes, once for all nodes.

    It leaves no thread running and no GPU awake, so that the nodes can be forked.
    """
    script = experiment.run.script
    if script and not Path(script.path).is_file():
        raise InputError(f"{script.path}: no such file")
    gc.disable()  # importing torch makes a million objects and no garbage
    try:
        import encodings.idna  # noqa: F401, which every node would import to look up an address

        import torch

        from decentralized.runner.job import Job

        torch.set_num_threads(1)  # before any user's code: a node forked from a pool of threads would hang
        torch.optim.SGD([torch.zeros(1)], lr=0.0).step()  # the first optimizer imports half of torch
        if script:
            experiment.check_peer_keys()
            return Job(experiment, _threads(len(nodes)))
        settings = experiment.peer_settings()
        schedule, workload = experiment.schedule, experiment.workload(nodes)
        if (model := workload.check()) is not None:
            degree = 1 if schedule.is_open else max(len(schedule.neighbours(node)) for node in nodes)
            settings.check_model(model, degree, schedule.size)
        return Job(experiment, _threads(len(nodes)), settings, workload)
    finally:
        gc.freeze()  # or the first collection would walk them all
        gc.enable()


def _start_method(experiment: Experiment) -> str:
    """Fork where it is safe: it shares torch and the data between the nodes."""
    import torch

    forks = not torch.cuda.device_count() if experiment.run.script else experiment.tables.forks()
    disturbed = torch.cuda.is_initialized() or torch.get_num_threads() > 1  # by the user's code
    return "fork" if forks and sys.platform == "linux" and not disturbed else "spawn"


def _threads(nodes: int) -> int:
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(wanted))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // nodes)


def _earlier_id(folder: RunFolder) -> str | None:
    with suppress(InputError):
        return folder.read_summary().get("run_id")
    return None


def _keep_last_checkpoints(folder: RunFolder, nodes: list[int]) -> None:
    """To extend a finished run takes only its last checkpoint, and one more in case that is damaged."""
    from decentralized.records.checkpoints import Checkpoints

    stores = [Checkpoints(folder.node(node).checkpoints) for node in nodes]
    common = sorted(set.intersection(*(set(store.rounds()) for store in stores)))
    for store in stores if common else ():
        store.keep(common[-2:])
