"""What an experiment says apart from its task and its parts. It is read before torch is imported."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator

from decentralized import usercode
from decentralized.errors import InputError
from decentralized.peer.tables import CheckpointSettings, ConsolidateSettings, ValidationSettings
from decentralized.protocol.settings import NetworkSettings
from decentralized.records.shared import LogSettings
from decentralized.settings import Settings
from decentralized.simulator.settings import SimulationSettings
from decentralized.tasks.settings import choice_or_reference
from decentralized.topology import GraphSettings


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


class ScheduleSettings(Settings):
    """The learning rate by round, as a share of the optimizer's own."""

    shape: str = "constant"
    """`constant`, `linear`, `cosine`, `step`, or `file.py:function` of the round and the number of rounds."""
    warmup: NonNegativeInt = 0
    """Rounds in which the learning rate rises evenly to the full one."""
    final: float = Field(0.0, ge=0, le=1)
    """The share of the rate at which `linear` and `cosine` end, and under which `step` does not go."""
    every: PositiveInt = 100
    """Rounds between two drops of `step`."""
    factor: float = Field(0.5, gt=0, le=1)
    """What each drop of `step` multiplies the rate by."""

    @field_validator("shape")
    @classmethod
    def _known(cls, name: str) -> str:
        return choice_or_reference(name, ["constant", "linear", "cosine", "step"])

    def anchored(self, folder: Path) -> Self:
        return self.model_copy(update={"shape": usercode.anchor(self.shape, folder)})


class GradientSettings(Settings):
    clip: float = Field(gt=0)
    """The longest that all of a step's gradients together may be."""


class PersonalSettings(Settings):
    layers: Annotated[list[str], BeforeValidator(_listed)] = Field(default_factory=list)
    """Parameters, buffers or modules that are never sent. A name may hold `*`."""
    method: Literal["none", "apfl"] = "none"
    """`apfl` trains a private model beside the shared one, and blends their predictions."""
    alpha: float = Field(0.75, ge=0, le=1)
    """The private model's share in a prediction, at the start."""
    alpha_lr: float = Field(0.01, ge=0)
    """The learning rate of that share."""


class FaultySettings(Settings):
    nodes: Annotated[list[NonNegativeInt], BeforeValidator(_listed)]
    """The ids of the nodes that misbehave."""
    kind: Literal["labels", "flip", "noise", "scale", "reverse", "collude"]
    """What they do. `reverse` and `collude` forge the updates of `broadcast`."""
    factor: float | None = Field(None, gt=0)
    """How strongly. The default is 1 for `flip` and `reverse`, 2 for `collude`, and else 10."""

    @property
    def strength(self) -> float:
        return self.factor or {"flip": 1.0, "reverse": 1.0, "collude": 2.0}.get(self.kind, 10.0)

    @property
    def forges(self) -> bool:
        return self.kind in ("reverse", "collude")


class ScriptSettings(Settings):
    """The user's own loop, in place of a task."""

    path: str
    """The script that each node runs. `decentralized launch` sets it."""
    args: list[str] = Field(default_factory=list)
    """The script's arguments."""


class RunSettings(Settings):
    """What an experiment says whatever it trains."""

    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes the graph, the partition, the first weights and the batches."""
    rounds: int = Field(100, ge=1, lt=2**31)
    """The length of the run. A round is some local steps and one exchange."""
    task: str = "supervised"
    """What is trained: `supervised`, `text` or `rl`."""
    init: Literal["adopt", "keep"] = "adopt"
    """With `adopt`, all nodes start from the weights of the lowest id. With `keep`, each from its own."""
    script: ScriptSettings | None = None
    graph: GraphSettings = GraphSettings()
    network: NetworkSettings = NetworkSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    consolidate: ConsolidateSettings | None = None
    validation: ValidationSettings | None = None
    schedule: ScheduleSettings | None = None
    gradient: GradientSettings | None = None
    personal: PersonalSettings | None = None
    faulty: FaultySettings | None = None
    simulation: SimulationSettings | None = None
    profile: bool | None = None
    """Write a Python profile into each node's folder, as `--profile` does."""


def rate_by_round(settings: ScheduleSettings, rounds: int) -> Callable[[int], float]:
    """Rounds count from 1. The user's own shape is a function of the round and the number of rounds."""
    own = (
        usercode.load_function(settings.shape, "schedule.shape")
        if usercode.is_reference(settings.shape)
        else None
    )

    def shape(round: int) -> float:
        done = max(0, round - 1 - settings.warmup)
        progress = done / max(1, rounds - settings.warmup)
        match settings.shape:
            case "linear":
                return settings.final + (1 - settings.final) * (1 - progress)
            case "cosine":
                return settings.final + (1 - settings.final) * (1 + math.cos(math.pi * progress)) / 2
            case "step":
                return max(settings.final, settings.factor ** (done // settings.every))
        share = own(round, rounds) if own else 1.0
        if not (isinstance(share, int | float) and 0 <= share < math.inf):
            raise InputError(
                f"schedule.shape: should give a number from 0, not {share!r:.60} in round {round}"
            )
        return share

    return lambda round: shape(min(round, rounds)) * min(1.0, round / (settings.warmup or 1))
