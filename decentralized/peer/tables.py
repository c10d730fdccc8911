"""The tables for what a peer does around its rounds. They are read before torch is imported."""

from typing import Literal

from pydantic import Field, PositiveInt

from decentralized.settings import Settings


class CheckpointSettings(Settings):
    every: int = Field(100, ge=0)
    """Rounds between checkpoints. With 0, one is written only on Ctrl-C."""
    keep_every: int | None = Field(None, ge=1)
    """Rounds between models that are kept for good, in `nodes/<id>/rounds/`."""


class ValidationSettings(Settings):
    """On samples that each node holds out of its own training data."""

    every: PositiveInt = 10
    """Rounds between validations."""
    fraction: float = Field(0.1, gt=0, lt=1)
    """The share of its training data that each node of an experiment holds out."""
    samples: PositiveInt = 500
    """The most samples that it holds out."""
    metric: Literal["loss", "accuracy"] = "loss"
    """The score that decides which model is best."""

    plateau: PositiveInt | None = None
    """Lower the learning rate when the nodes' mean score has not improved so many times in a row."""
    factor: float = Field(0.5, gt=0, lt=1)
    """What a plateau multiplies the learning rate by."""
    stop: PositiveInt | None = None
    """End the run when the nodes' mean score has not improved so many times in a row."""
    fall_back: float | None = Field(None, ge=0)
    """Return to the best state when the loss, or the error rate, exceeds the best by this share of it."""

    @property
    def steers(self) -> bool:
        return bool(self.plateau or self.stop) or self.fall_back is not None


class ConsolidateSettings(Settings):
    group_size: int = Field(4, ge=2, le=64)
    """Models in one mean. A group needs three members to outvote a wrong one, and larger ones send more."""
    threshold: float | None = None
    """A model goes in only if most of its group score it at least this well. For a loss, it is a ceiling."""
