"""A node that lives as long as a trainer's run."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from decentralized.algorithms.privacy.settings import PrivacySettings
from decentralized.errors import InputError
from decentralized.peer.join import join
from decentralized.peer.node import launched
from decentralized.peer.peer import Peer
from decentralized.peer.recorder import as_numbers
from decentralized.trainers.seeds import Seeds


class Member:
    """It joins at once. `steps` is the run's length, if the trainer knows it, and `options` go to `join`."""

    def __init__(
        self, model: nn.Module, optimizer: Any, steps: int | None, processes: int, options: Mapping[str, Any]
    ) -> None:
        self._local_steps = options["local_steps"]
        options = {"rounds": self.rounds_in(steps), **options}
        self.rounds: int | None = options["rounds"]
        self.peer: Peer = join(model, optimizer, **options)
        seed = launched.node.config.seed if launched.node else options.get("seed") or 0
        self.seeds = Seeds(seed, self.peer.id, processes)

    @property
    def must_stop(self) -> bool:
        """The last round alone does not end the run: some steps may follow it."""
        peer = self.peer
        return peer.deserted or (peer.done and (self.rounds is None or peer.round < self.rounds))

    @property
    def privacy(self) -> PrivacySettings | None:
        return getattr(getattr(self.peer, "_settings", None), "privacy", None)

    @property
    def is_dp_sgd(self) -> bool:
        return bool(self.privacy and self.privacy.per_example)

    def rounds_in(self, steps: int | None) -> int | None:
        is_sound = isinstance(self._local_steps, int) and self._local_steps > 0  # else `join` words it
        return max(1, steps // self._local_steps) if steps and is_sound else None

    def require_budget(self, steps: int = 0) -> None:
        """For `steps` more. Rounds beyond those that ε was spread over would be undone."""
        privacy = self.privacy
        needed = self.peer.round + (self.rounds_in(steps) or 0)
        if privacy and privacy.epsilon and needed > (self.rounds or 0):
            raise InputError(
                f"GossipCallback: privacy.epsilon is spread over {self.rounds} rounds, but the run turns out "
                f"to be longer. Pass rounds={needed} or more."
            )

    def log(self, metrics: Mapping[str, Any]) -> None:
        """A trainer's own metrics may be no numbers, or have names that the node's log keeps for itself."""
        numbers: dict[str, float] = {}
        for name, value in metrics.items():
            with suppress(InputError):
                numbers |= as_numbers({name: value}, "GossipCallback")
        if numbers:
            self.peer.log(numbers)


def update_account(state: dict[str, Any], peer: Peer) -> None:
    """Rounds that have followed a saved `state` have cost privacy too."""
    if peer.epsilon is not None:
        state["noise"]["account"] = peer.state_dict()["noise"]["account"]
