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
    """`mlp`, `cnn`, `lenet`, `femnist-cnn`, or `file.py:function`."""
    hidden: list[Annotated[int, Field(gt=0, le=MAX_WIDTH)]] = Field(default=[128], max_length=256)
    """The widths of the MLP's hidden layers. `[]` gives a linear model."""
    options: dict[str, Any] | None = None
    """Keyword arguments for your function."""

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
    """Any class of `torch.optim`, or `file.py:function`. It gets every key of `[train]` that is not listed
    here, such as `momentum = 0.9`."""
    lr: float | None = Field(default=None, ge=0)
    """The learning rate; by default 0.1 for `sgd`, or 0.01 with `mse` or `l1`, and else torch's."""
    options: dict[str, Any] | None = None
    """More arguments of the optimizer."""
    batch_size: PositiveInt = 32
    """Samples in a step. They are shuffled in each epoch, whose last batch may be short."""
    local_steps: PositiveInt = 5
    """Steps in a round."""
    local_epochs: PositiveInt | None = None
    """Epochs in a round, in place of `local_steps`."""
    loss: str = "cross-entropy"
    """`cross-entropy`, `file.py:function`, or `mse` or `l1`, which predict quantities and report no
    accuracy."""
    device: str = "cpu"
    """`cpu`, `mps`, `cuda:N`, or `cuda`, which deals the machine's GPUs to the nodes in turn."""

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
            object.__setattr__(self, "lr", 0.01 if self.loss in ("mse", "l1") else 0.1)  # these overshoot
        return self

    def optimizer_arguments(self) -> dict[str, Any]:
        given = {**(self.options or {}), **(self.model_extra or {}), "lr": self.lr}
        return {key.lower(): value for key, value in given.items() if value is not None}


class EvalSettings(TaskSettings):
    code_keys = ("metric",)

    every: PositiveInt = 10
    """Rounds between evaluations."""
    metric: str | None = None
    """Your own `file.py:function`, reported under its name beside accuracy and loss."""
    samples: PositiveInt | None = None
    """Evaluate on a fixed random subset of this size; by default on all."""

    @field_validator("metric")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        return name if name is None else choice_or_reference(name, ["accuracy"])


class ReplaySettings(TaskSettings):
    """Steps on a small data set that all nodes trust."""

    file_keys = ("path",)

    path: str | None = None
    """Trusted data in the format of the training data; by default one draw from all nodes' data."""
    samples: PositiveInt = 200
    """The most samples that are used."""
    steps: PositiveInt = 1
    """Steps of plain SGD on them after each round."""
    lr: float | None = Field(None, gt=0)
    """Their learning rate, which follows no schedule; by default `train.lr`."""
