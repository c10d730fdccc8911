"""Joining a network from the Trainer of transformers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from decentralized.errors import InputError
from decentralized.peer.join import join
from decentralized.peer.peer import Peer
from decentralized.records.checkpoints import read_state, write_state

__all__ = ["GossipCallback"]

STATE_FILE = "decentralized.safetensors"


class GossipCallback(TrainerCallback):
    """Gossips after every `local_steps` steps of the Trainer. Other keywords are those of `join`.

    The node joins when training begins and leaves when it ends. `peer` is there from the beginning on.
    A Trainer that runs in several processes is one node.
    """

    def __init__(self, local_steps: int = 5, **options: Any) -> None:
        self.peer: Peer | None = None
        self._local_steps, self._options = local_steps, options

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if args.deepspeed:
            raise InputError("GossipCallback: DeepSpeed keeps the weights where a peer cannot reach them")
        optimizer = given["optimizer"]
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper runs no hooks
            optimizer = optimizer.optimizer
        options = dict(self._options)
        if args.world_size > 1:  # a callback gets the model without DDP's wrapper
            options.setdefault("group", torch.distributed.group.WORLD)
        if isinstance(self._local_steps, int) and self._local_steps > 0:  # `join` words what else it may be
            options.setdefault("rounds", max(1, state.max_steps // self._local_steps))
        if (saved := _state_file(args, state)).is_file() and state.global_step:
            options.setdefault("state", read_state(saved))
        self.peer = join(given["model"], optimizer, local_steps=self._local_steps, **options)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        control.should_training_stop |= bool(self.peer and self.peer.deserted)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self.peer:
            self.peer.log(_in_our_names(given["logs"]))

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        own = self.peer.state_dict() if self.peer else None  # all ranks ask, and only the first gets any
        if own and (path := _state_file(args, state)).parent.is_dir():
            write_state(path, own)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self.peer:
            self.peer.close()


def _state_file(args: TrainingArguments, state: TrainerState) -> Path:
    """In the Trainer's own checkpoint, so that the two are kept and removed together."""
    return Path(args.output_dir or ".", f"checkpoint-{state.global_step}", STATE_FILE)


def _in_our_names(logs: Mapping[str, Any]) -> dict[str, float]:
    """Its `loss` is our `train_loss`, and its `eval_loss` our `loss`. Its timings are left out."""
    return {
        "train_loss" if name == "loss" else name.removeprefix("eval_"): value
        for name, value in logs.items()
        if isinstance(value, int | float)
        and not re.search(r"^train_loss$|_runtime$|_per_second$|_time$|_flos$", name)
    }
