"""The [data], [model], [adapter] and [train] tables of a text experiment."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from decentralized.errors import InputError
from decentralized.settings import Settings
from decentralized.tasks.data.settings import SplitSettings
from decentralized.tasks.settings import LOSSES, TrainSettings


class CorpusSettings(SplitSettings):
    text: str | None = None
    """The column or key that holds the text; by default `text`, `sentence` or `content`."""
    classes: list[str] | None = Field(default=None, min_length=1)
    """The classes to keep; texts of any other are left out."""
    separator: str | None = None
    """The line between two samples of a plain file; by default a blank one."""

    @model_validator(mode="after")
    def _has_a_path(self) -> Self:
        if not self.path:
            raise InputError("data.path: missing. It names a CSV or JSONL file, a text file or a folder.")
        return self


class BaseSettings(Settings):
    name: str = Field(min_length=1)
    """A model on the Hugging Face hub, or a folder."""
    revision: str | None = None
    """A branch or commit on the hub; by default `main`."""
    objective: Literal["classification", "causal"] = "classification"
    """Whether the model predicts a text's class, or each next token."""
    max_length: int = Field(default=128, ge=4)
    """The most tokens in a sample; a longer text is cut off, or for `causal` cut into several."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of the base and the head."""
    dropout: bool = False
    """Whether the base's own dropout is on in training."""

    def anchored(self, folder: Path) -> Self:
        local = folder / Path(self.name).expanduser()
        is_local = local.is_dir() or self.name.startswith((".", "~"))
        return self.model_copy(update={"name": str(local.absolute())}) if is_local else self


class AdapterSettings(Settings):
    method: Literal["lora", "lora-frozen-a", "ia3", "prefix", "p-tuning"] = "lora"
    """The kind of adapter that is trained."""
    rank: int = Field(default=8, gt=0, le=4096)
    """LoRA's rank."""
    alpha: float | None = Field(default=None, gt=0)
    """LoRA's effect is scaled by `alpha / rank`; by default by 2."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """The layers that LoRA or IA3 adapts; by default peft's choice for the model."""
    tokens: PositiveInt = 16
    """The number of virtual tokens of `prefix` and `p-tuning`."""
    embeddings: bool = False
    """Train a copy of the token embeddings too, which is large and gives tokens away."""
    options: dict[str, Any] | None = None
    """More arguments of peft's config, such as `lora_dropout`; a few, such as `bias`, change the base."""

    @property
    def virtual_tokens(self) -> int:
        return self.tokens if self.method in ("prefix", "p-tuning") else 0

    @model_validator(mode="after")
    def _fits_the_method(self) -> Self:
        for key in ("targets", "embeddings"):
            if self.virtual_tokens and getattr(self, key):
                raise InputError(f"adapter.{key}: is for LoRA and IA3; {self.method} changes no layer")
        return self


class TuneSettings(TrainSettings):
    optimizer: str = "adamw"
    """An optimizer of torch, or your own as `file.py:function`."""
    batch_size: PositiveInt = 8
    """The number of samples in a step."""

    @model_validator(mode="after")
    def _predicts_classes(self) -> Self:
        if self.loss in LOSSES and self.loss != "cross-entropy":
            raise InputError(f"train.loss: {self.loss} predicts quantities, and a text task predicts classes")
        return self
