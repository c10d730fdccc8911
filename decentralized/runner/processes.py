"""The nodes' processes on this machine: how they are started and ended, and what happens inside one."""

import atexit
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self

import torch

from decentralized.errors import InputError
from decentralized.peer.config import NodeConfig, SocketHost
from decentralized.peer.node import Node, launched
from decentralized.peer.progress import ProgressTable
from decentralized.peer.rank import environment
from decentralized.records.folder import NodeFolder
from decentralized.records.summary import EXIT_CODES
from decentralized.runner.job import Job, log_into_folders
from decentralized.runner.site import Site
from decentralized.runner.supervisor import STOP_SIGNALS
from decentralized.topology import OpenGraph

_TERM_GRACE = 5.0  # seconds


class Processes:
    """When the `with` block ends, however that happens, none of them is left. Nor after SIGKILL."""

    can_hang = True

    def __init__(self, job: Job, method: str, site: Site, progress: ProgressTable, started_at: float) -> None:
        if method not in multiprocessing.get_all_start_methods():
            raise InputError(f"--start-method: this system has no {method}")
        self.running: dict[int, BaseProcess] = {}
        self._context: Any = multiprocessing.get_context(method)
        self._lifeline, self._our_end = self._context.Pipe(duplex=False)
        self._site, self._progress, self._started_at = site, progress, started_at
        self._job = job if method == "fork" else Job(job.experiment, job.threads)
        self._inherited = [self._our_end, *site.sockets] if method == "fork" else []
        self._give_up_at = math.inf  # on suspended nodes

    def __enter__(self) -> Self:
        gc.freeze()  # or each node's collector would write to, and so copy, every page of the imports
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        for process in self.running.values():
            process.join(10)
        self._our_end.close()
        gc.unfreeze()

    def seconds(self) -> dict[str, float]:
        return {"seconds": time.time() - self._started_at}

    def start(self, node: int, folder: NodeFolder) -> None:
        site, progress = self._site, self._progress
        schedule, seed = self._job.experiment.schedule, self._job.experiment.run.seed
        schedule = OpenGraph(node) if schedule.is_open else schedule
        host = SocketHost(
            node, schedule, seed, site.addresses, site.keyrings[node], progress.ended, self._started_at
        )
        host.is_whole = not schedule.is_open and len(site.nodes) == schedule.size
        config = NodeConfig(node, schedule, seed, folder, progress, host, site.enrolment(node))
        arguments = (self._job, config, self._lifeline, self._inherited)
        process = self._context.Process(target=_live, args=arguments, name=f"node-{node}")
        sys.stdout.flush()
        with _signals_held():
            process.start()
            self.running[node] = process

    def reap(self, timeout: float) -> dict[int, int]:
        wait([process.sentinel for process in self.running.values()], timeout)
        self._site.refresh()
        self._give_up_on_suspended()
        ended = {
            node: code for node, process in self.running.items() if (code := process.exitcode) is not None
        }
        for node in ended:
            process = self.running.pop(node)
            _kill_group(process)  # workers that it has left behind
            process.close()
        return ended

    def interrupt(self) -> None:
        for process in self.running.values():
            if process.pid and os.name == "posix":  # on Windows, Ctrl-C has reached them already
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGINT)

    def kill(self) -> None:
        for process in self.running.values():
            _kill_group(process)
            process.kill()

    def _give_up_on_suspended(self) -> None:
        """Only once the others have ended without them. Suspending all nodes is a pause."""
        seconds, now = self._job.experiment.run.network.time_to_start, time.monotonic()
        if len(self.running) == len(self._site.nodes) or not all(map(_is_suspended, self.running.values())):
            self._give_up_at = math.inf
        elif now < self._give_up_at:
            self._give_up_at = min(self._give_up_at, now + seconds)
        else:
            for node in self.running:
                self._progress[node].reason = f"still suspended {seconds:g} s after the others ended".encode()
            self.kill()


def _is_suspended(process: BaseProcess) -> bool:
    if not (process.pid and process.is_alive() and hasattr(os, "waitid")):
        return False
    state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return state is not None and state.si_code == os.CLD_STOPPED


def _kill_group(process: BaseProcess) -> None:
    if process.pid and hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def _signals_held() -> Iterator[None]:
    """So that a new node meets no signal before it has handlers of its own."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _live(job: Job, config: NodeConfig, lifeline: Connection, inherited: list[Any]) -> None:
    """A node's process, to its exit code. It closes `inherited`: the launcher's own pipes and sockets."""
    for handle in inherited:
        handle.close()
    _detach(lifeline)
    node = type(launched).node = job.node(config)
    log_into_folders()
    os.environ.update(environment(*config.place))
    torch.set_num_threads(job.threads)
    multiprocessing.set_start_method(None, force=True)  # how this node was started is not for its workers
    if inherited:
        atexit._clear()  # those are the launcher's
    error = None
    try:
        _hear_stop_signals(node)
        job.run(node)
    except BaseException as raised:
        error = raised
    if job.experiment.run.script:
        # A process of `multiprocessing` ends without either, and would lose what open files still buffer.
        atexit._run_exitfuncs()
        gc.collect()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit(EXIT_CODES[node.finish(error)])


def _detach(lifeline: Connection) -> None:
    """The node and its workers form a group that Ctrl-C does not reach, and that dies with the launcher."""

    def follow_launcher() -> None:
        with suppress(OSError):
            wait([lifeline])  # nothing is ever written: it ends when the other end closes
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    threading.Thread(target=follow_launcher, daemon=True, name="lifeline").start()


def _hear_stop_signals(node: Node) -> None:
    """SIGINT is the launcher's. A SIGTERM may have reached it too, and it first tries a stop in step."""

    def interrupt(number: int, _: object) -> None:
        if not node.recorder.row.checkpoints or (node.recorder.interruptible and number == signal.SIGINT):
            node.recorder.error = KeyboardInterrupt()
            raise node.recorder.error
        timer = threading.Timer(_TERM_GRACE * (number == signal.SIGTERM), node.hurry)
        timer.daemon = True
        timer.start()

    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)
    if hasattr(signal, "pthread_sigmask"):  # the launcher holds them back while it forks
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
