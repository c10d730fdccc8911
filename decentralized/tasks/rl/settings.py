"""The [env], [agent] and [eval] tables."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from decentralized.settings import Settings
from decentralized.tasks.settings import MAX_WIDTH, EvalSettings, TaskSettings, absolute

HOME = "home"


class EnvSettings(TaskSettings):
    code_keys = ("name",)

    name: str = HOME
    """The environment: `home`, a Gymnasium id such as `CartPole-v1`, or your own `file.py:function`."""
    options: dict[str, Any] | None = None
    """A table of arguments for the environment."""
    max_steps: PositiveInt | None = None
    """The longest episode, by default the environment's own limit or else 1,000 steps."""

    @field_validator("name")
    @classmethod
    def _home_in_any_case(cls, name: str) -> str:
        return HOME if name.lower() == HOME else name

    def anchored(self, folder: Path) -> Self:
        options = self.options
        if self.name == HOME and options:
            options = {
                key: absolute(value, folder) if key.lower() == "profile" and isinstance(value, str) else value
                for key, value in options.items()
            }
        return super().anchored(folder).model_copy(update={"options": options})


class AgentSettings(Settings):
    hidden: list[Annotated[int, Field(gt=0, le=MAX_WIDTH)]] = Field(default=[64, 64], max_length=256)
    """The widths of the hidden layers, in the actor and in the critic."""
    envs: int = Field(8, gt=0, le=1000)
    """How many copies of the environment a node plays side by side."""
    env_steps: PositiveInt = 3
    """The steps that each copy takes in a round."""
    local_steps: PositiveInt = 8
    """The updates of the critic in a round."""
    actor_every: PositiveInt = 2
    """The actor is updated once in so many updates of the critic."""
    batch_size: PositiveInt = 128
    """How many remembered steps one update learns from."""
    buffer: int = Field(100_000, gt=0, le=10**9)
    """How many of its latest steps a node remembers."""
    warmup: NonNegativeInt = 500
    """The random steps that a node takes before its first round."""
    lr: float = Field(0.005, ge=0)
    """The critic's learning rate."""
    actor_lr: float = Field(0.003, ge=0)
    """The actor's learning rate."""
    gamma: float = Field(0.98, ge=0, le=1)
    """The discount of each later step's reward."""
    tau: float = Field(0.5, gt=0, le=1)
    """How far the target networks move toward the agent in a round; lower is steadier."""
    reward_scale: float = Field(1.0, gt=0)
    """Multiplies the rewards for learning, but not in the scores."""
    epsilon: float = Field(0.2, ge=0, le=1)
    """The chance of a random discrete action in training."""
    noise: float = Field(0.3, ge=0)
    """The deviation of the noise on continuous actions, scaled to ±1; the copies get 0.3 to 2 times this."""
    saturation: float = Field(0.025, ge=0)
    """The cost, in reward, of a squared input to the actor's tanh, which keeps actions off their bounds."""
    anneal: PositiveInt | None = None
    """The round by which the learning rates and `saturation` have fallen to a fiftieth, often the last."""


class EpisodeEvalSettings(EvalSettings):
    episodes: int = Field(10, gt=0, le=1000)
    """The episodes in one evaluation; a home plays each of its held-out days once at most."""

    @field_validator("metric", "samples")
    @classmethod
    def _not_here(cls, value: object) -> None:
        if value is not None:
            raise ValueError("an agent is scored by its reward, over eval.episodes episodes")
