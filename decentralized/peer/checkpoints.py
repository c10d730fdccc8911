"""Checkpoints that all nodes have in common, and the versions of the peer's state in them."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from decentralized.algorithms.safeguards import Damping, RunawayGuard
from decentralized.errors import InputError, NodeError
from decentralized.records.checkpoints import Checkpoints
from decentralized.topology import Schedule

FORMAT = 2
_COPIED_LATER = ("model", "peer", "records")  # as they are loaded


class CommonCheckpoints:
    """A node keeps enough checkpoints that all have one in common, even if the newest of any is damaged."""

    def __init__(self, folder: Path, every: int, schedule: Schedule) -> None:
        self.latest = 0  # the round of the last one, or that at which the node started
        self._files, self._every = Checkpoints(folder), every
        self._keep = 2 + -(-schedule.diameter // every) if every else 2  # a hop lets a node lead by a round

    def offer(self) -> tuple[list[int], int]:
        """The rounds that the node can start from, and the earliest that a crash would explain."""
        whole, least = [0], 0
        for round in self._files.rounds():
            if (state := self._files.load(round)) is not None:
                whole.append(round)
                least = round if state["stopped"] else max(least, round - (self._keep - 1) * self._every)
        return whole, least

    def is_due(self, round: int, last: bool) -> bool:
        every = self._every
        return bool(every) and round != self.latest and (last or round // every > self.latest // every)

    def write(self, round: int, state: Mapping[str, Any]) -> None:
        self.latest = round
        if self._files.save(round, state):
            self._files.keep([kept for kept in self._files.rounds() if kept <= round][-self._keep :])

    def read(self, round: int) -> dict[str, Any]:
        """Beside a state of format 1, the callbacks are `routines`, and early stopping is `Steering`."""
        if (saved := self._files.load(round)) is None:
            raise NodeError(f"the checkpoint of round {round} was damaged while the node started")
        if routines := saved.get("routines"):
            saved["peer"]["callbacks"] = {
                name.replace("Steering", "EarlyStopping"): routines[name] for name in routines
            }
        return {key: value if key in _COPIED_LATER else copy.deepcopy(value) for key, value in saved.items()}


def earlier_method(state: Any, folder: Path | None) -> str | None:
    """The sharing method of a saved state, or else of the latest checkpoint in `folder`."""
    if state is None and folder:
        saved = filter(None, map((files := Checkpoints(folder)).load, reversed(files.rounds())))
        state = next((each["peer"] for each in saved), None)
    return state.get("identity", {}).get("sharing.method") if isinstance(state, Mapping) else None


def upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Format 1 has no callbacks or safeguards, and calls a sharing method's replicas `mirrors`."""
    if state.get("format") == 1:
        sharing = dict(state["sharing"])
        if "mirrors" in sharing:
            sharing["replicas"] = sharing["mirrors"]
        added: dict[str, Any] = {
            "callbacks": {},
            "guard": RunawayGuard(0).state_dict(),
            "damping": Damping().state_dict(),
        }
        added |= {"generation": 0, "motion": [bool(state.get("steps")), False, False, False, 0, 0]}
        return {**added, **state, "sharing": sharing, "format": FORMAT}
    if state.get("format") != FORMAT:
        raise InputError(f"a peer's state has format 1 to {FORMAT}, and this has {state.get('format')!r}")
    return state


def unwrapped(saved: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 names the layers of a model under DDP with `module.` in front."""
    layers = [layer.removeprefix("module.") for layer in saved.get("model", ())]
    return {**saved, "model": layers} if layers == identity["model"] else dict(saved)
