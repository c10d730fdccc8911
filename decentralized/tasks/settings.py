"""The [model], [train], [eval] and [replay] tables."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, PositiveInt, field_validator, model_validator

from decentralized import usercode
from decentralized.errors import InputError, suggest
from decentralized.settings import Settings

MODELS = ("mlp", "cnn", "lenet", "femnist-cnn")
LOSSES = ("cross-entropy", "mse", "l1")
MAX_WIDTH = 65_536


def choice_or_reference(text: str, choices: Collection[str]) -> str:
    """One of `choices` in its standard spelling, or a reference to the user's code as it was written."""
    if usercode.is_reference(text):
        return text
    for choice in choices:
        if re.sub(r"[-_ ]", "", text.lower()) == choice.replace("-", ""):
            return choice
    raise ValueError(f"{text!r} is unknown. {suggest(text, choices)} Your own is written file.py:function.")


def absolute(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).absolute())


class TaskSettings(Settings):
    """A table that may name files, which are relative to the experiment file."""

    file_keys: ClassVar[tuple[str, ...]] = ()
    code_keys: ClassVar[tuple[str, ...]] = ()  # these may hold file.py:function

    def anchored(self, folder: Path) -> Self:
        """With those files made absolute against `folder`."""
        files = {key: absolute(text, folder) for key, text in self if text and key in self.file_keys}
        code = {key: usercode.anchor(text, folder) for key, text in self if text and key in self.code_keys}
        return self.model_copy(update=files | code)


class ModelSettings(TaskSettings):
    code_keys = ("name",)

    name: str = "mlp"
    hidden: list[Annotated[int, Field(gt=0, le=MAX_WIDTH)]] = Field(default=[128], max_length=256)
    options: dict[str, Any] | None = None

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        return choice_or_reference(name, MODELS)

    @model_validator(mode="after")
    def _options_have_a_taker(self) -> Self:
        if self.options and self.name in MODELS:
            raise InputError(f"model.options: only your own function takes options, not {self.name}")
        return self


class TrainSettings(TaskSettings):
    """Any other key is an argument of the optimizer, which is checked once torch is imported."""

    model_config = ConfigDict(extra="allow")
    code_keys = ("optimizer", "loss")

    optimizer: str = "sgd"
    lr: float | None = Field(default=None, ge=0)
    options: dict[str, Any] | None = None
    batch_size: PositiveInt = 32
    local_steps: PositiveInt = 5
    local_epochs: PositiveInt | None = None  # replaces local_steps
    loss: str = "cross-entropy"
    device: str = "cpu"

    @field_validator("optimizer")
    @classmethod
    def _any_case(cls, name: str) -> str:
        return name if usercode.is_reference(name) else name.lower()

    @field_validator("loss")
    @classmethod
    def _known_loss(cls, name: str) -> str:
        return choice_or_reference(name, LOSSES)

    @field_validator("device")
    @classmethod
    def _known_device(cls, name: str) -> str:
        if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name.lower()):
            raise ValueError(f"should be cpu, cuda, cuda:N or mps, not {name!r}")
        return name.lower()

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        own = type(self).model_fields
        for key in self.model_extra or {}:
            if difflib.get_close_matches(key, own, cutoff=0.8):
                raise InputError(f"train.{key}: unknown key. {suggest(key, own)}")
        for key in self.options or {}:
            if key.lower() in own or key.lower() in (self.model_extra or {}):
                raise InputError(f"train.options.{key}: give it once, as train.{key}")
        if self.lr is None and self.optimizer == "sgd":  # torch's own default, 0.001, hardly learns
            object.__setattr__(self, "lr", 0.01 if self.loss == "mse" else 0.1)  # whose gradient has no bound
        return self

    def optimizer_arguments(self) -> dict[str, Any]:
        given = {**(self.options or {}), **(self.model_extra or {}), "lr": self.lr}
        return {key.lower(): value for key, value in given.items() if value is not None}


class EvalSettings(TaskSettings):
    code_keys = ("metric",)

    every: PositiveInt = 10
    metric: str | None = None
    samples: PositiveInt | None = None

    @field_validator("metric")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        return name if name is None else choice_or_reference(name, ["accuracy"])


class ReplaySettings(TaskSettings):
    """Steps on a small data set that all nodes trust."""

    file_keys = ("path",)

    path: str | None = None  # in the format of the training data; without it, a draw from that data
    samples: PositiveInt = 200  # at most
    steps: PositiveInt = 1  # of plain SGD, after each mix
    lr: float | None = Field(None, gt=0)  # by default train.lr
