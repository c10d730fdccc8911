"""The gossip's state, as one more file in each checkpoint of the Trainer of transformers."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from decentralized.errors import InputError
from decentralized.peer.peer import Peer
from decentralized.records.checkpoints import read_state, write_state
from decentralized.trainers.member import update_account

STATE_FILE = "decentralized.safetensors"


class StateFile:
    """It wraps the Trainer's own method, since a just-in-time checkpoint calls no `on_save`."""

    def __init__(self, trainer: Any, peer: Peer) -> None:
        self.trainer, self._peer, self._save_theirs = trainer, peer, trainer._save_checkpoint
        self._latest: tuple[int, Path] | None = None  # the step and the folder of the last checkpoint
        self._last: Path | None = None  # written when the Trainer was about to stop
        trainer._save_checkpoint = self._save

    def save_common(self) -> None:
        """Into the last step's checkpoint, unless its score counts. A resume still takes the node's own."""
        trainer, (step, folder) = self.trainer, self._latest or (None, None)
        has_score = trainer.args.load_best_model_at_end or folder == Path(
            trainer.state.best_model_checkpoint or ""
        )
        if step == trainer.state.global_step and not has_score:
            trainer.save_model(str(folder), _internal_call=True)

    def close(self) -> None:
        """One more step may follow a just-in-time checkpoint, and its round has cost privacy too."""
        self.trainer._save_checkpoint = self._save_theirs
        if self._last and self._last.exists() and self._peer.epsilon is not None:
            update_account(state := read_state(self._last), self._peer)
            write_state(self._last, state)

    def _save(self, model: Any, trial: Any) -> None:
        """Ours is first, so it is there before the checkpoint counts as whole and older ones are removed."""
        trainer = self.trainer
        step = trainer.state.global_step
        path = Path(trainer._get_output_dir(trial), f"checkpoint-{step}", STATE_FILE)
        self._latest = step, path.parent
        if own := self._peer.state_dict():  # all ranks ask, and only the first gets any
            path.parent.mkdir(parents=True, exist_ok=True)
            write_state(path, own)
            self._last = path if trainer.control.should_training_stop else None
        self._save_theirs(model, trial)


def read_from(checkpoint: str | Path) -> Any:
    try:
        return read_state(path := Path(checkpoint, STATE_FILE))
    except (OSError, SafetensorError, ValueError, LookupError, TypeError):
        raise InputError(
            f"GossipCallback: {path} is {'damaged' if path.exists() else 'missing'}, so the gossip cannot go "
            "on from that checkpoint. Resume from another, or load its weights and train with no resume."
        ) from None
