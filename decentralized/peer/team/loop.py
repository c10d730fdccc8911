"""The loops of all ranks as one, which is how the first rank's peer sees them."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_any

from decentralized.errors import NodeError
from decentralized.peer.loop import Loop
from decentralized.peer.team.calls import Calls
from decentralized.peer.team.layout import is_sharded
from decentralized.peer.team.weights import gathered, sharded_like
from decentralized.records.checkpoints import read_state, write_state

NEVER = sys.maxsize  # as `local_steps`: no round is ever full, so a correction's shift is added at its end


@dataclass(frozen=True)
class TeamLoop(Loop):
    """Its state is that of a plain loop, with whole tensors, and what the other ranks have of their own."""

    everyone: Callable[..., Any]
    keeper: "Keeper"
    taken: Callable[[], int]

    shows_steps = False

    def steps_of_round(self, followed: int) -> int:
        return super().steps_of_round(self.taken())

    def trained(self) -> dict[str, Any]:
        optimizer = self.everyone("optimizer") if self.optimizer else None
        return self._plain().trained() | {"optimizer": optimizer}

    def load_trained(self, state: Mapping[str, Any]) -> None:
        self._plain().load_trained(state)
        if self.optimizer:
            self.keeper.saved = state["optimizer"]
            self.everyone("load optimizer")

    def surroundings(self) -> dict[str, Any]:
        first, *others = map(_from_bytes, self.everyone("surroundings"))
        return first | {"ranks": others}

    def load_surroundings(self, state: Mapping[str, Any]) -> None:
        states = [{"task": state["task"], "random": state["random"]}, *state.get("ranks", [])]
        if len(states) != self.keeper.size:
            raise NodeError(f"the checkpoint is of {len(states)} ranks, and this node has {self.keeper.size}")
        self.everyone("load surroundings", list(map(_as_bytes, states)))

    def _plain(self) -> Loop:
        return replace(self.keeper.loop, model=self.model, optimizer=None)


class Keeper:
    """Each rank's part in saving and loading."""

    def __init__(self, loop: Loop, calls: Calls) -> None:
        self.loop, self._calls, self.size = loop, calls, calls.crew.size
        self.saved: Any = None  # at the first rank, the optimizer's state that is about to be loaded
        calls.services |= {
            "optimizer": self._optimizer,
            "load optimizer": self._load_optimizer,
            "surroundings": self._surroundings,
            "load surroundings": lambda states: loop.load_surroundings(_from_bytes(states[calls.crew.rank])),
        }

    def _optimizer(self) -> dict[str, Any]:
        assert self.loop.optimizer
        own, entries = self.loop.optimizer.state_dict(), {}
        for index, entry in sorted(own["state"].items()):
            whole = {key: gathered(value) for key, value in entry.items()}
            if not self._calls.crew.rank:
                entries[index] = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in whole.items()}
        return own | {"state": entries}

    def _load_optimizer(self) -> None:
        """Parameter by parameter, so that no rank but the first holds all of a sharded state."""
        optimizer = self.loop.optimizer
        assert optimizer
        saved, self.saved = self.saved, None
        state = self._tell(saved and saved | {"state": dict.fromkeys(saved["state"])})
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index in state["state"]:
            state["state"][index] = entry = self._tell(saved and saved["state"][index])
            for key, value in entry.items():
                if isinstance(value, Tensor) and value.dim() and is_sharded(parameters[index]):
                    entry[key] = sharded_like(parameters[index], value)
        optimizer.load_state_dict(state)

    def _surroundings(self) -> list[bytes]:
        if tree_any(is_sharded, own := self.loop.surroundings()):
            raise NodeError("a checkpoint cannot hold the sharded tensors of `stateful`: save those yourself")
        return self._calls.crew.gather(_as_bytes(own))

    def _tell(self, state: Any) -> Any:
        """The first rank's, at all."""
        crew = self._calls.crew
        data = None if crew.rank else torch.frombuffer(bytearray(_as_bytes(state)), dtype=torch.uint8)
        size = crew.tell(None if data is None else len(data))
        shared = crew.share(torch.empty(size, dtype=torch.uint8, device="meta") if data is None else data)
        return _from_bytes(shared.numpy().tobytes())


def _as_bytes(state: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        write_state(path := Path(folder, "state"), state)
        return path.read_bytes()


def _from_bytes(data: bytes) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "state")).write_bytes(data)
        return read_state(path)
