"""The `[privacy]` table."""

from importlib.util import find_spec
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from decentralized.errors import InputError
from decentralized.settings import Settings


class PrivacySettings(Settings):
    unit: Literal["node", "example"] = "node"
    """What the noise hides: each training example, or all of a node's data at once."""
    epsilon: float | None = Field(None, ge=1e-3, le=1e6)
    """The most privacy that a node may spend in the whole run, from which the noise follows."""
    delta: float = Field(1e-5, ge=1e-30, lt=1)
    """The δ at which ε is stated, which should be well under one over the number of examples."""
    clip: float | None = Field(None, gt=0)
    """The longest that an example's gradient may be (1 in an experiment), or for a node a round's update."""
    noise: float | None = Field(None, ge=1e-6, le=1e6)
    """In place of `epsilon`: the deviation of the noise on each coordinate, as a multiple of `clip`."""

    audit: bool = False
    """Log what each update reveals."""
    gate: float | None = None
    """Withhold an update whose `leakage` is higher than this."""
    gate_quantile: float | None = Field(None, gt=0, lt=1)
    """Withhold an update whose `leakage` is higher than this quantile of the last rounds' values."""
    gate_window: int = Field(50, ge=5, le=10_000)
    """How many rounds `gate_quantile` looks back."""

    secure: bool = False
    """Secure aggregation: nodes learn only sums of their updates."""
    contributors: int = Field(3, ge=3)
    """With `secure`, the fewest nodes whose updates make a sum."""

    @property
    def per_example(self) -> bool:
        return self.unit == "example"

    @property
    def promise(self) -> str | None:
        """The guarantee that any exact number about a node's data would void."""
        return "privacy noise" if self.noisy else "secure aggregation" if self.secure else None

    @property
    def noisy(self) -> bool:
        return bool(self.noise or self.epsilon or self.per_example)

    @property
    def gated(self) -> bool:
        return self.gate is not None or self.gate_quantile is not None

    @property
    def protects(self) -> bool:
        return self.noisy or self.gated

    @property
    def hides_weights(self) -> bool:
        """Whether a node's own weights must never leave as they are."""
        return self.protects or self.secure

    def needs(self) -> dict[str, str]:
        if self.gated:
            return {"audit": "privacy.gate"}
        return {"audit": "privacy.audit"} if self.audit else {}

    def describe(self) -> dict[str, Any]:
        """What nodes, and the lives of one node, must agree on. Older states lack the keys left out here."""
        idle = ["unit"] * (not self.per_example) + ["secure", "contributors"] * (not self.secure)
        return self.model_dump(exclude_none=True, exclude=set(idle))

    def check_run(self, rounds: int | None) -> None:
        if not self.noisy:
            return
        from decentralized.algorithms.privacy.account import require_reachable  # it takes a second to import

        if self.epsilon:
            require_reachable(self.epsilon, self.delta)
        if self.epsilon and not (rounds or self.per_example):
            raise InputError("privacy.epsilon is spread over the run, so join needs the number of rounds")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.noise and self.epsilon:
            raise InputError("privacy.epsilon: give it or privacy.noise, not both: each decides the other")
        if self.noisy and not (self.clip or self.per_example):
            raise InputError(
                "privacy.clip: missing. Noise hides a node's update only if its length is bounded. "
                "To hide each example, which leaves a far better model, set privacy.unit = 'example'."
            )
        if self.noisy and self.gated:
            raise InputError(
                "privacy.gate would void the guarantee of the noise: whether an update is withheld depends "
                "on the data, and the neighbours see it. To measure only, set privacy.audit = true."
            )
        if self.noisy and not find_spec("opacus"):
            raise InputError("privacy: noise needs Opacus. Run: pip install 'decentralized[privacy]'")
        return self
