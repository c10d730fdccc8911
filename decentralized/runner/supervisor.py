"""Watching the nodes until all have ended: restarting those that crash, and stopping them on request."""

import math
import signal
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, Protocol, Self

from decentralized.peer.progress import ProgressTable
from decentralized.records.earlier import ResumeError, retire_result
from decentralized.records.folder import NodeFolder, RunFolder
from decentralized.records.summary import EXIT_CODES, note_failure, read_result
from decentralized.runner.display import Display

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_TICK = 0.2  # seconds, like the next three
_ECHO = 0.2  # wrappers such as `timeout` deliver one signal twice
_TO_FINISH_A_ROUND = 5.0  # at least
_TO_SAVE = 10.0


class Engine(Protocol):
    """Runs this machine's nodes: as processes, or in a simulation."""

    can_hang: bool  # a node may wait for long in real time

    @property
    def running(self) -> Collection[int]: ...

    def start(self, node: int, folder: NodeFolder) -> None: ...

    def reap(self, timeout: float) -> dict[int, int]:
        """The exit codes of the nodes that end within `timeout`; negative for a signal."""

    def interrupt(self) -> None: ...

    def kill(self) -> None: ...


class StopRequests:
    """In the `with` block, Ctrl-C and SIGTERM only raise `count`. The third ends a stuck launcher.

    They are heard even if the parent process has left them ignored, or blocked as Ray does.
    """

    def __init__(self) -> None:
        self.count = 0
        self._last = 0.0

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._hear) for number in STOP_SIGNALS}
        if hasattr(signal, "pthread_sigmask"):
            self._blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _hear(self, *_: object) -> None:
        self.count += time.monotonic() - self._last > _ECHO
        self._last = time.monotonic()
        if self.count > 2:
            raise KeyboardInterrupt


class Supervisor:
    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        nodes: Sequence[int],
        progress: ProgressTable,
        display: Display,
    ) -> None:
        self.requests = StopRequests()
        self._engine, self._progress, self._display = engine, progress, display
        self._folder, self._nodes = folder, nodes
        self._hurry_at: float | None = None
        self._kill_at: float | None = None

    def run(self, *, restarts: int, resuming: bool) -> list[dict[str, Any]]:
        """Returns every node's result. Raises ResumeError as soon as one refuses to resume."""
        results: dict[int, dict[str, Any]] = {}
        restarted: Counter[int] = Counter()
        with self.requests:
            for node in self._nodes:
                self._start(node)
            while self._engine.running:
                for node, code in self._engine.reap(_TICK).items():
                    results[node] = result = self._result(node, code)
                    if resuming and result.get("refused") and not restarted[node]:
                        raise ResumeError(result["reason"])
                    crashed = (
                        result["status"] == "failed" and not result.get("final") and not self.requests.count
                    )
                    again = crashed and restarted[node] < restarts
                    if result["status"] == "failed":
                        note_failure(self._folder.node(node), result, restarts=again)
                    self._display.ended(result, restarting=again)
                    if again:
                        restarted[node] += 1
                        self._start(node)
                    else:
                        self._progress[node].ended = True
                if self.requests.count:
                    self._stop()
                self._display.refresh()
        never = {"status": "interrupted", "rounds": 0}
        return [
            results.get(node, {"id": node, **never})
            | ({"restarts": restarted[node]} if restarted[node] else {})
            for node in self._nodes
        ]

    def _start(self, node: int) -> None:
        if not self.requests.count:
            retire_result(self._folder.node(node))
            self._progress[node].checkpoints, self._progress[node].reason = False, b""
            self._engine.start(node, self._folder.node(node))

    def _stop(self) -> None:
        """First in step, then each node without waiting for the others, and then by force."""
        now, per_round = time.monotonic(), self._display.seconds_per_round
        if self._hurry_at is None and self._kill_at is None:
            round = self._progress.ask_to_stop()
            in_step = all(row.checkpoints or row.ended for row in self._progress.rows())
            patience = max(_TO_FINISH_A_ROUND, 3 * per_round) if self._engine.can_hang else math.inf
            self._hurry_at = now + patience if in_step else now
            self._display.say(
                f"Stopping{f' after round {round}, with a checkpoint' * in_step}. Ctrl-C again stops at once."
            )
        if self._hurry_at is not None and now >= self._hurry_at:
            saves = any(row.checkpoints for row in self._progress.rows())
            self._hurry_at = None
            self._kill_at = now + _TO_SAVE + saves * per_round if self._engine.can_hang else math.inf
            self._engine.interrupt()
        if self.requests.count > 1 or (self._kill_at is not None and now >= self._kill_at):
            self._engine.kill()

    def _result(self, node: int, code: int) -> dict[str, Any]:
        result, row = read_result(self._folder.node(node)), self._progress[node]
        if result and EXIT_CODES[result["status"]] == code:
            return result
        known = {"id": node, "rounds": row.round, "bytes_sent": row.bytes_sent}
        if code == 0:  # it had no room to say more
            return known | {"status": "complete"}
        reason = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        reason = row.reason.decode(errors="replace") or reason
        return known | {"status": "interrupted" if self.requests.count else "failed", "reason": reason}
