"""Writing down what happens to one node."""

import hashlib
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from decentralized.algorithms.flat import Segment
from decentralized.errors import InputError, NodeError
from decentralized.peer.config import NodeConfig
from decentralized.peer.progress import LONGEST_REASON
from decentralized.protocol.actions import Event
from decentralized.records.earlier import ResumeError
from decentralized.records.folder import read_versioned, write_versioned
from decentralized.records.metrics import MetricsLog, TensorBoardLog, read_rows
from decentralized.records.shared import LogSettings, SharedLog
from decentralized.records.summary import SCORES
from decentralized.usercode import traceback_of

logger = logging.getLogger("decentralized")
# The launcher speaks of the last two.
_CALM = ("back", "held back", "joined", "resumed", "plateau", "stopped early", "interrupted", "failed")
_TAKEN = {"round", "time", "event", "weights", "bytes_sent"}


class Recorder:
    """Keeps a node's folder and its row in the progress table. With no folder it keeps only the row."""

    def __init__(self, config: NodeConfig) -> None:
        self.settings = LogSettings()
        self.result: dict[str, Any] = {}  # more keys for the node's entry in the summary
        self.error: BaseException | None = None  # it counts even if the script has caught it
        self.interruptible = False  # its loop knows nothing of checkpoints, so it may never come to one
        self.events: deque[Event] = deque(maxlen=1024)
        self.row = config.progress[config.node]
        self._node, self._folder, self._now = config.node, config.folder, config.host.now
        self._offset = self._lap_began = 0.0
        self._laps: dict[str, float] = {}
        self._metrics: list[MetricsLog | TensorBoardLog] = []
        self._shared: SharedLog | None = None
        self._early: deque[dict[str, Any]] | None = deque(maxlen=256)  # until `open`
        self._scores: dict[str, float] = {}
        self._has_trained = False

    @property
    def had_rounds(self) -> bool:
        """In an earlier life. Ask before `open`."""
        return bool(self._folder and any(row["round"] for row in read_rows(self._folder.metrics)))

    def seconds(self) -> float:
        """Since the run began, less any time between a checkpoint and its resume."""
        return self._now() + self._offset

    def open(self, round: int, segments: Sequence[Segment]) -> None:
        """The node stands at `round`. What the logs hold of later ones is dropped."""
        self._close_logs()
        self._lap_began = self._now()
        self.row.round, self.row.started_after = round, self.row.started_after or max(self._now(), 1e-9)
        if folder := self._folder:
            self._metrics = [MetricsLog(folder.metrics, keep_rounds=round)]
            if self.settings.tensorboard:
                self._metrics.append(TensorBoardLog(folder.tensorboard, keep_rounds=round))
            self._shared = SharedLog(folder, self._node, segments, self.settings, round, self._now)
        early, self._early = self._early, None
        for values in early or ():
            self._write(values)

    def lay_out(self, segments: Sequence[Segment]) -> None:
        """The shared vector has gained layers."""
        if self._shared:
            self._shared.lay_out(segments)

    def lap(self, phase: str) -> None:
        """The time since the last lap was spent in `phase`."""
        now = self._now()
        self._laps[phase], self._lap_began = self._laps.get(phase, 0.0) + now - self._lap_began, now

    def round(
        self, number: int, metrics: dict[str, Any], indices: Tensor | None, accumulator: Tensor | None
    ) -> None:
        """`indices` are what was shared; None is everything. The laps are added to `metrics`."""
        self.row.round, self.row.bytes_sent = number, metrics["bytes_sent"]
        metrics |= {f"seconds_{phase}": round(spent, 6) for phase, spent in self._laps.items()}
        self._laps = {}
        self._write(metrics)
        if not self._has_trained and self._folder:
            self._folder.faults.unlink(missing_ok=True)
        self._has_trained = True
        if self._shared:
            left = accumulator.cpu().numpy() if accumulator is not None and self._shared.accumulates else None
            self._shared.record(number, None if indices is None else indices.numpy(), left)

    def log(self, metrics: Mapping[str, float]) -> None:
        self._scores |= metrics
        self.row.score = next((self._scores[name] for name in SCORES if name in self._scores), self.row.score)
        self._write(metrics)

    def event(self, kind: str, neighbour: int | None = None, detail: str = "") -> None:
        self.events.append(Event(kind, neighbour, detail))
        who = "" if neighbour is None else f"neighbour {neighbour} "
        level = logging.INFO if kind in _CALM else logging.WARNING
        logger.log(level, "node %d: %s%s%s", self._node, who, kind, f": {detail}" if detail else "")
        self._write({"event": kind, "neighbour": neighbour, "detail": detail})

    def note_faults(self, faults: Mapping[str, Any]) -> None:
        """What makes the run degraded. It holds until the node trains again, so that no resume hides it."""
        if folder := self._folder:
            with suppress(InputError):
                faults = {**faults, **read_versioned(folder.faults)}
            with suppress(OSError):
                write_versioned(folder.faults, dict(faults)) if faults else None
        self.result |= faults

    def state_dict(self) -> dict[str, Any]:
        shared = self._shared.state_dict() if self._shared else None
        return {"seconds": self.seconds(), "scores": dict(self._scores), "shared": shared}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._offset, self._scores = state["seconds"] - self._now(), dict(state["scores"])
        if self._shared and state["shared"]:
            self._shared.load_state_dict(state["shared"])

    def finish(self) -> str:
        """Close the logs, and write how the node ended. Returns its status."""
        error = self.error
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed" if error else "complete"
        result = {"id": self._node, "status": status, "rounds": self.row.round, "metrics": self._scores}
        if error and status == "failed":
            result |= _explain(error)
            logger.info("%s", result.get("traceback", result["reason"]))
        if error:
            self.event(status, None, str(result.get("reason", "")))
        self._close_logs()
        if self._folder:
            if status == "complete" and self._folder.model.is_file():
                with self._folder.model.open("rb") as file:
                    result["model_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                write_versioned(self._folder.result, result | self.result, indent=2)
            except OSError:
                self.row.reason = str(result.get("reason", "")).encode(errors="replace")[:LONGEST_REASON]
        return status

    def _write(self, values: Mapping[str, Any]) -> None:
        if self._early is not None:
            self._early.append(dict(values))
        for log in self._metrics:
            log.write({"round": self.row.round, "time": round(self.seconds(), 4), **values})

    def _close_logs(self) -> None:
        for log in (*self._metrics, *filter(None, [self._shared])):
            log.close()
        self._metrics, self._shared = [], None


def as_numbers(metrics: Mapping[str, Any], caller: str) -> dict[str, float]:
    """The user's metrics, or an InputError that names the one which cannot be logged."""
    numbers = {}
    for name, value in metrics.items():
        if name in _TAKEN:
            raise InputError(f"{caller}: {name!r} is a name that the run's own metrics use")
        try:
            numbers[name] = float(value.detach() if isinstance(value, Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{caller}: {name} should be one number, not {value!r:.60}") from None
    return numbers


def _explain(error: BaseException) -> dict[str, Any]:
    """Our own errors say all there is to say. Any other gets its traceback, from the user's code on."""
    if isinstance(error, NodeError | InputError):
        return {"reason": str(error), "final": True, "refused": isinstance(error, ResumeError)}
    if isinstance(error, SystemExit):
        return {"reason": f"the script called exit({error.code!r})", "final": True}
    return {"reason": f"{type(error).__name__}: {error}"[:500], "traceback": traceback_of(error)}
