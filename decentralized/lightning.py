"""Joining a network from Lightning's Trainer."""

import math
import re
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from decentralized.errors import InputError
from decentralized.peer.peer import Peer
from decentralized.peer.rank import rank
from decentralized.trainers.claims import Claims
from decentralized.trainers.member import Member, update_account

__all__ = ["GossipCallback"]

KEY = "decentralized"  # in a checkpoint
_VALIDATION = re.compile(r"^val(id|idation)?[_/]")


class GossipCallback(Callback):
    """Gossips after every `local_steps` steps of `fit`. Other keywords are those of `join`.

    The node joins when training starts and leaves when it ends. `peer` is there from the start on.
    A Trainer that runs in several processes is one node.
    """

    def __init__(self, local_steps: int = 5, **options: Any) -> None:
        self._options, self._claims = {"local_steps": local_steps, **options}, Claims()
        self._member: Member | None = None
        self._saved: dict[str, Any] | None = None  # from the checkpoint, until the node has joined
        self._last: dict[str, Any] | None = None  # from before the nodes' last exchange
        self._placed: dict[Callback, bool] = {}  # whether the script has chosen a saver's folder
        self._loaders: object = None  # the last whose order was made the node's own
        self._logged = 0  # the round

    @property
    def peer(self) -> Peer | None:
        return self._member.peer if self._member else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and getattr(trainer.strategy, "strategy_name", None) == "deepspeed":
            raise InputError("GossipCallback: DeepSpeed keeps the weights where a peer cannot reach them")
        self._placed = {saver: bool(saver.dirpath) for saver in _savers(trainer)} | self._placed
        self._saved = None
        # Others, such as a moving average, set the weights at the end. Only checkpoints must come after that.
        savers = trainer.checkpoint_callbacks
        trainer.callbacks = sorted(trainer.callbacks, key=lambda each: (each in savers, each is self))  # type: ignore[attr-defined]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        self._saved = checkpoint.get(KEY)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        if "optimizer_states" in checkpoint:  # without them it holds only weights, and cannot be resumed
            checkpoint[KEY] = self._last or (self.peer.state_dict() if self.peer else self._saved)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._claim_folders(trainer)
        steps = trainer.estimated_stepping_batches
        self._join(trainer, int(steps) if 0 < steps < math.inf else None).seeds.move_global()
        self._reorder(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reorder(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if not (member := self._member) or member.peer.round == self._logged:
            return
        self._logged = member.peer.round
        member.require_budget()  # manual optimization may take more steps than Lightning expects
        self._log_training(trainer)
        numbers = {"round": member.peer.round, **member.peer.metrics}
        numbers = {f"gossip/{name}": n for name, n in numbers.items() if isinstance(n, int | float)}
        for logger in trainer.loggers:
            logger.log_metrics(numbers, step=trainer.fit_loop.epoch_loop._batches_that_stepped)
        trainer.should_stop |= member.must_stop

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._member and not trainer.sanity_checking:
            scores = trainer.callback_metrics.items()
            self._member.log({_VALIDATION.sub("", name): x for name, x in scores if _VALIDATION.match(name)})

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._member:
            self._member.log(trainer.callback_metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The last step's checkpoints get the common weights. A resume still takes the node's own."""
        self._log_training(trainer)
        paths = _written_last(trainer)
        self._last = self.peer.state_dict() if self.peer and paths else None
        self._leave(None)
        try:
            if self.peer and self._last:
                update_account(self._last, self.peer)
            for path, weights_only in paths.items():
                trainer.save_checkpoint(path, weights_only)
        finally:
            self._last = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved is not None:  # it had no steps left, but was written before the nodes' last exchange
            self._join(trainer, None)
            self._leave(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(exception)

    def _join(self, trainer: Trainer, steps: int | None) -> Member:
        options, self._saved = {"state": self._saved or None, **self._options}, None
        if trainer.ckpt_path and trainer.global_step and not options["state"]:
            raise InputError(
                f"GossipCallback: {trainer.ckpt_path} holds no state of the gossip. Resume from a checkpoint "
                "that was saved with this callback, or use load_from_checkpoint and fit with no ckpt_path."
            )
        assert trainer.model is not None
        self._member = Member(trainer.model, trainer.optimizers, steps, trainer.world_size, options)
        self._logged = self._member.peer.round
        return self._member

    def _leave(self, error: BaseException | None) -> None:
        if self.peer:
            self.peer.close(error)
        self._claims.release()

    def _claim_folders(self, trainer: Trainer) -> None:
        """Nodes that start together on one machine all take the same `version_0` for theirs."""
        for saver in _savers(trainer):
            if "://" in (folder := str(saver.dirpath)) or not saver.dirpath or self._claims.take(folder):
                continue
            if self._placed.get(saver):
                raise InputError(
                    f"GossipCallback: another node writes its checkpoints into {folder} too. "
                    'Give each its own, as with dirpath=f"checkpoints{decentralized.rank()}".'
                )
            saver.dirpath = str(Path(folder, f"node-{rank()}"))

    def _reorder(self, trainer: Trainer) -> None:
        """Lightning has begun the first epoch already, so workers have drawn its order from the old seed."""
        loop, is_first = trainer.fit_loop, self._loaders is None
        if not (self._member and loop._combined_loader is not None) or loop._combined_loader is self._loaders:
            return
        self._loaders, loaders = loop._combined_loader, loop._combined_loader.flattened
        if is_first and trainer.ckpt_path and any(hasattr(loader, "state_dict") for loader in loaders):
            return  # they go on where they were
        for loader in loaders:
            self._member.seeds.move_order(loader)
        is_stale = self._member.seeds.offset or self._member.is_dp_sgd
        if is_stale and all(isinstance(loader, DataLoader) for loader in loaders):
            assert loop._data_fetcher is not None
            iter(loop._data_fetcher)

    def _log_training(self, trainer: Trainer) -> None:
        if self._member:
            named = {name: x for name, x in trainer.callback_metrics.items() if not _VALIDATION.match(name)}
            self._member.log({"train_loss" if name == "loss" else name: x for name, x in named.items()})


def _savers(trainer: Trainer) -> list[Any]:
    """Not by their class, since `pytorch_lightning` has classes of its own."""
    return [saver for saver in trainer.checkpoint_callbacks if hasattr(saver, "dirpath")]


def _written_last(trainer: Trainer) -> dict[str, bool]:
    """The files of the last step, each with whether it has only weights. One that won by its score stays."""
    return {
        path: saver.save_weights_only
        for saver in _savers(trainer)
        if getattr(saver, "_last_global_step_saved", None) == trainer.global_step
        for path in (saver.last_model_path, not saver.monitor and saver.best_model_path)
        if path and not Path(path).is_symlink()
    }
