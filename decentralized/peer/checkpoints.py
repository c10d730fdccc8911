"""Checkpoints that all nodes have in common, and the versions of the peer's state in them."""

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from decentralized.algorithms.safeguards import Damping, RunawayGuard
from decentralized.errors import InputError, NodeError
from decentralized.peer.loop import Loop
from decentralized.records.checkpoints import Checkpoints, frozen_name
from decentralized.records.earlier import ResumeError, has_result
from decentralized.records.folder import NodeFolder
from decentralized.topology import Schedule

logger = logging.getLogger(__name__)

FORMAT = 2
_COPIED_LATER = ("model", "peer", "records")  # as they are loaded


class CommonCheckpoints:
    """A node keeps enough checkpoints that all have one in common, even if the newest of any is damaged.

    They are `automatic` if the script has not asked for them. Those rest once it keeps some of its own.
    """

    def __init__(self, folder: NodeFolder, every: int, schedule: Schedule, automatic: bool) -> None:
        self.automatic, self._folder, self._own = automatic, folder, folder.checkpoints / "own"
        self.rest = automatic and self._own.exists()
        self.latest = 0  # the round of the last one, or that at which the node started
        self._files, self._every = Checkpoints(folder.checkpoints), every
        self._has_warned = False
        self._keep = 2 + -(-schedule.diameter // every) if every else 2  # a hop lets a node lead by a round

    def offer(self) -> tuple[list[int], int]:
        """The rounds that the node can start from, and the earliest that a crash would explain."""
        whole, least = [0], 0
        for round in () if self.rest else self._files.rounds():
            if (state := self._files.load(round)) is not None:
                whole.append(round)
                least = round if state["stopped"] else max(least, round - (self._keep - 1) * self._every)
        return whole, max(least, int(len(whole) > 1 and has_result(self._folder)))

    def give_way(self) -> None:
        """To the script's own, now and in later lives: it would load them over a resumed optimizer."""
        if self.automatic and not self.rest:
            self.rest = True
            with suppress(OSError):
                self._own.parent.mkdir(parents=True, exist_ok=True)
                self._own.touch()

    def objection(self) -> ResumeError | None:
        """To a start from round 0."""
        if self.rest:
            return ResumeError(
                f"{self._folder.path}: the script has kept checkpoints of its own, and has loaded none. Pass "
                "the saved peer.state_dict() to join as `state`, or start anew in another folder."
            )
        return no_checkpoint(self._folder) if has_result(self._folder) else None

    def exist(self) -> bool:
        return bool(self._files.rounds())

    def is_due_at_the_end(self, has_model: bool) -> bool:
        """A script that writes them knows best where to go on from, if it has written any."""
        if self.rest:
            return False
        return self.automatic if self.exist() else bool(self._every) or not has_model

    def is_due(self, round: int, last: bool) -> bool:
        every = self._every
        return bool(every) and round != self.latest and (last or round // every > self.latest // every)

    def write(self, round: int, loop: Loop, own: Mapping[str, Any], *, must: bool) -> None:
        """Unless it `must` hold everything, it does without what it cannot hold."""
        self.latest = round
        for state in (loop.state_dict, lambda: replace(loop, optimizer=None).trained()):
            try:
                if self._files.save(round, {**state(), **own}, loop.frozen()):
                    self._files.keep([kept for kept in self._files.rounds() if kept <= round][-self._keep :])
                return
            except Exception as error:  # the user's objects may hold anything
                if must:
                    raise
                trouble = error
        if not self._has_warned:
            logger.warning("The run goes on without checkpoints: %s", trouble)
        self._has_warned = True

    def read_frozen(self, saved: Mapping[str, Any], loop: Loop) -> Mapping[str, Any]:
        """Those of a checkpoint, unless the model has them already."""
        if not (name := saved.get("frozen")) or name == frozen_name(loop.frozen()):
            return {}
        if (weights := self._files.frozen(name)) is None:
            raise ResumeError(
                f"{self._folder.checkpoints / name} is missing or damaged, and the model has other frozen "
                "weights than those in it. Copy it from another node's folder."
            )
        return weights

    def read(self, round: int) -> dict[str, Any]:
        """Beside a state of format 1, the callbacks are `routines`, and early stopping is `Steering`."""
        if (saved := self._files.load(round)) is None:
            raise NodeError(f"the checkpoint of round {round} was damaged while the node started")
        if routines := saved.get("routines"):
            saved["peer"]["callbacks"] = {
                name.replace("Steering", "EarlyStopping"): routines[name] for name in routines
            }
        return {key: value if key in _COPIED_LATER else copy.deepcopy(value) for key, value in saved.items()}


def no_checkpoint(folder: NodeFolder) -> ResumeError:
    return ResumeError(
        f"{folder.path} exists, with a result but no checkpoint to go on from, and a fresh start would "
        "overwrite it. Choose another folder. To train that model further, load it there before training."
    )


def earlier_identity(state: Any, folder: Path | None) -> Mapping[str, Any]:
    """That of a saved state, or else of the latest checkpoint in `folder`."""
    if state is None and folder and (saved := Checkpoints(folder).latest()):
        state = saved["peer"]
    return state.get("identity", {}) if isinstance(state, Mapping) else {}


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
    """Format 1 names the layers of a model under DDP with `module.` in front, and has no `sharing.masks`."""
    if "sharing.masks" in identity:  # either rule can go on from the masks that were saved
        saved = {"sharing.masks": identity["sharing.masks"], **saved}
    layers = [layer.removeprefix("module.") for layer in saved.get("model", ())]
    return {**saved, "model": layers} if layers == identity["model"] else dict(saved)
