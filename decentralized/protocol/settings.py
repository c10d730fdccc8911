"""The `[network]` table."""

from typing import Literal

from pydantic import Field, NonNegativeInt, StrictBool

from decentralized.settings import Settings


class NetworkSettings(Settings):
    """Times are in seconds. docs/faults.md says what each one promises."""

    timeout: float = Field(30.0, ge=0.1, le=86_400)  # a killed or frozen neighbour is noticed within this
    start_timeout: float | None = Field(None, gt=0)  # for a neighbour to start; twice `timeout`, at least 15
    patience: float = Field(3600.0, gt=0)  # for a neighbour that is alive and sends nothing
    deadline: float | None = Field(None, gt=0)  # a round then mixes what it has
    mode: Literal["sync", "async"] = "sync"
    staleness: int = Field(8, ge=1, le=256)  # async: rounds that may pass with no news from a neighbour
    overlap: StrictBool | NonNegativeInt = False  # steps until a round's updates count; true is a whole round

    # Emulation, for each direction of each link.
    bandwidth_mbit: float | None = Field(None, gt=0)
    latency_ms: float = Field(0.0, ge=0, le=60_000)
    loss: float = Field(0.0, ge=0, lt=1)

    @property
    def lockstep(self) -> bool:
        """Whether both ends of a link always mix the same two models."""
        return self.mode == "sync" and self.deadline is None

    @property
    def time_to_start(self) -> float:
        return self.start_timeout or max(2 * self.timeout, 15.0)

    @property
    def grace(self) -> float:
        """How long a connection may be down before its neighbour counts as lost."""
        return min(0.2 * self.timeout, 2.0)

    @property
    def emulated(self) -> bool:
        return bool(self.bandwidth_mbit or self.latency_ms or self.loss)
