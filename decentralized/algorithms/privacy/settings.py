"""The `[privacy]` table."""

from importlib.util import find_spec
from typing import Self

from pydantic import Field, model_validator

from decentralized.errors import InputError
from decentralized.settings import Settings


class PrivacySettings(Settings):
    clip: float | None = Field(None, gt=0)  # C, the longest that a round's update may be
    noise: float | None = Field(None, ge=1e-6, le=1e6)  # the deviation of each coordinate's noise, over C
    epsilon: float | None = Field(None, ge=1e-3, le=1e6)  # for the whole run, in place of `noise`
    delta: float = Field(1e-5, ge=1e-30, lt=1)

    audit: bool = False  # log what each update reveals
    gate: float | None = None  # withhold an update whose leakage is higher
    gate_quantile: float | None = Field(None, gt=0, lt=1)  # or higher than this share of the recent ones
    gate_window: int = Field(50, ge=5, le=10_000)

    secure: bool = False
    """Secure aggregation: nodes learn only sums of their updates."""
    contributors: int = Field(3, ge=3)
    """With `secure`, the fewest nodes whose updates make a sum."""

    @property
    def noisy(self) -> bool:
        return bool(self.noise or self.epsilon)

    @property
    def gated(self) -> bool:
        return self.gate is not None or self.gate_quantile is not None

    @property
    def protects(self) -> bool:
        return self.noisy or self.gated

    def needs(self) -> dict[str, str]:
        if self.gated:
            return {"audit": "privacy.gate"}
        return {"audit": "privacy.audit"} if self.audit else {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.noise and self.epsilon:
            raise InputError("privacy.epsilon: give it or privacy.noise, not both: each decides the other")
        if self.noisy and not self.clip:
            raise InputError("privacy.clip: missing. Noise hides an update only if its length is bounded.")
        if self.noisy and self.gated:
            raise InputError(
                "privacy.gate would void the guarantee of the noise: whether an update is withheld depends "
                "on the data, and the neighbours see it. To measure only, set privacy.audit = true."
            )
        if self.noisy and not find_spec("dp_accounting"):
            raise InputError("privacy: noise needs an accountant. Run: pip install 'decentralized[privacy]'")
        return self
