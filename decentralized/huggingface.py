"""Joining a network from the Trainer of transformers."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from decentralized.errors import InputError
from decentralized.peer.peer import Peer
from decentralized.trainers.claims import Claims
from decentralized.trainers.member import Member
from decentralized.trainers.state_file import StateFile, read_from

__all__ = ["GossipCallback"]


class GossipCallback(TrainerCallback):
    """Gossips after every `local_steps` steps of the Trainer. Other keywords are those of `join`.

    The node joins when training begins and leaves when it ends. `peer` is there from the beginning on.
    A Trainer that runs in several processes is one node.
    """

    def __init__(self, local_steps: int = 5, **options: Any) -> None:
        self._options, self._claims = {"local_steps": local_steps, **options}, Claims(self._abandon)
        self._member: Member | None = None
        self._file: StateFile | None = None  # while the Trainer trains

    @property
    def peer(self) -> Peer | None:
        return self._member.peer if self._member else None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        trainer, checkpoint = _caller()
        # `auto_find_batch_size` begins again when memory runs out
        if self._member and self._file and self._file.trainer is trainer:
            self._member.require_budget(state.max_steps - state.global_step)
        else:
            self._member = self._join(args, state, checkpoint, given["model"], given["optimizer"])
            self._file = StateFile(trainer, self._member.peer)
        self._member.seeds.move_global()
        self._member.seeds.move_order(given["train_dataloader"])

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        control.should_training_stop |= bool(self._member and self._member.must_stop)
        if self._member and self._member.is_dp_sgd:  # the Trainer's own call leaves Opacus's sums
            given["optimizer"].zero_grad()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._member:
            self._member.log(_in_our_names(given["logs"]))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._member and (file := self._file):
            self._file = None
            try:
                self._member.peer.close()
                file.save_common()
            finally:
                file.close()
                self._claims.release()

    def _join(
        self, args: TrainingArguments, state: TrainerState, checkpoint: Any, model: Any, optimizer: Any
    ) -> Member:
        if args.deepspeed:
            raise InputError("GossipCallback: DeepSpeed keeps the weights where a peer cannot reach them")
        saves = args.save_strategy != "no" or getattr(args, "enable_jit_checkpoint", False)
        if saves and args.should_save and not self._claims.take(args.output_dir or "."):
            raise InputError(
                f"GossipCallback: another node writes its checkpoints into {args.output_dir} too. "
                'Give each its own, as with output_dir=f"out{decentralized.rank()}".'
            )
        options = dict(self._options)
        if args.world_size > 1:  # a callback gets the model without DDP's wrapper
            options.setdefault("group", torch.distributed.group.WORLD)
        if checkpoint and "state" not in options and args.process_index == 0:
            options["state"] = read_from(checkpoint)
        member = Member(model, optimizer, state.max_steps, args.world_size, options)
        if args.load_best_model_at_end and member.privacy and member.privacy.hides_weights:
            error = InputError(
                "GossipCallback: load_best_model_at_end would hand one node's weights to all, unprotected. "
                "Turn it off, and load the checkpoint of your choice after `train`."
            )
            self._claims.release()
            member.peer.close(error)
            raise error
        return member

    def _abandon(self) -> None:
        """`train` has ended with an exception, of which the Trainer tells no callback."""
        if self._member and (file := self._file):
            self._file = None
            self._member.peer.close(KeyboardInterrupt())
            file.close()


def _caller() -> tuple[Trainer, Any]:
    """The Trainer, and the checkpoint that it resumes from. It tells a callback neither."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "resume_from_checkpoint" in (names := frame.f_locals) and isinstance(names.get("self"), Trainer):
            return names["self"], names["resume_from_checkpoint"]
    raise InputError("GossipCallback: only a Trainer's `train` may call it. In another loop, use `join`.")


def _in_our_names(logs: Mapping[str, Any]) -> dict[str, float]:
    """Its `loss` is our `train_loss`, and its `eval_loss` our `loss`. Its timings are left out."""
    return {
        "train_loss" if name == "loss" else name.removeprefix("eval_"): value
        for name, value in logs.items()
        if isinstance(value, int | float)
        and not re.search(r"^train_loss$|_runtime$|_per_second$|_time$|_flos$", name)
    }
