"""A node's sign of life, from which a reader of its folder can tell that it was killed or hangs."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from decentralized.records.folder import write_versioned

EVERY = 1.0  # seconds


class Heartbeat:
    """Rewrites `path` until `stop` removes it. It has a thread, so a long step does not silence it.

    `look` gives the node's round, and whether it is waiting for others. A simulation has nothing to tell.
    """

    def __init__(self, path: Path, look: Callable[[], tuple[int, bool]] = lambda: (0, True)) -> None:
        self._path, self._look = path, look
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True, name="heartbeat")
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(EVERY)

    def _beat(self) -> None:
        before, busy = None, 0.0
        while not self._stopped.is_set():
            round, waiting = self._look()
            # Counted in beats, so that a frozen process is not taken for a stalled one when it thaws.
            before, busy = round, 0.0 if waiting or round != before else busy + EVERY
            with suppress(OSError):
                write_versioned(self._path, {"date": time.time(), "round": round, "busy": busy})
            self._stopped.wait(EVERY)
        with suppress(OSError):
            self._path.unlink()
