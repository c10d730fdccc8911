"""What an experiment's model was built on. A resume on anything else would give it another meaning."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from decentralized.peer.loop import Stateful
from decentralized.records.checkpoints import Checkpoints
from decentralized.records.earlier import ResumeError
from decentralized.records.folder import NodeFolder


class WithBasis:
    """A task's state, which brings the basis into each checkpoint."""

    def __init__(self, task: Stateful, basis: Mapping[str, Any]) -> None:
        self._task, self._basis = task, dict(basis)

    def state_dict(self) -> dict[str, Any]:
        return self._task.state_dict() | {"basis": self._basis}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._task.load_state_dict(state)


def require_same_basis(folder: NodeFolder, basis: Mapping[str, Any]) -> None:
    """As far as both it and the node's latest checkpoint tell."""
    saved = Checkpoints(folder.checkpoints).latest()
    before = saved.get("task", {}).get("basis", {}) if saved else {}
    for key in basis:
        if key in before and (change := _change(before[key], basis[key])):
            raise ResumeError(
                f"--resume: the data is not what node {folder.path.name} was trained on: {key}: {change}. "
                "Bring the earlier data back, or start anew with another --out."
            )


def require_known_scale(folder: NodeFolder) -> None:
    """The first release measured a table's scale under privacy too, and left it out of its checkpoints."""
    saved = Checkpoints(folder.checkpoints).latest()
    if saved and "basis" not in saved.get("task", {}):
        raise ResumeError(
            "--resume: an earlier version scaled this run's columns by their rows, which privacy forbids. "
            f"To keep that scale, give --set data.encoding={folder.model} in place of data.classes. If the "
            "run never wrote that file, name a JSON file with the encoding, or start anew with another --out."
        )


def _change(before: Any, now: Any) -> str | None:
    if before == now:
        return None
    if isinstance(before, list) and isinstance(now, list):
        if all(isinstance(each, str) for each in before + now) and set(before) != set(now):
            odd = {"gone": set(before) - set(now), "new": set(now) - set(before)}
            return ", ".join(f"{min(names)!r:.60} is {how}" for how, names in odd.items() if names)
        is_measured = len(before) == len(now) and all(isinstance(each, float) for each in before + now)
        if is_measured and np.allclose(before, now, rtol=1e-9, atol=1e-12):  # as summed on another CPU
            return None
    return f"{before!r:.120} then, {now!r:.120} now"
