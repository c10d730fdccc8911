"""The `[network]` table."""

from typing import Literal

from pydantic import Field, NonNegativeInt, StrictBool

from decentralized.settings import Settings


class NetworkSettings(Settings):
    """docs/faults.md says what is promised under each fault."""

    timeout: float = Field(30.0, ge=0.1, le=86_400)
    """Seconds within which a dead neighbour is noticed. Raise it for hundreds of nodes on one core."""
    start_timeout: float | None = Field(None, gt=0)
    """Seconds to wait for a neighbour to start; by default twice `timeout`, and at least 15."""
    patience: float = Field(3600.0, gt=0)
    """Seconds to wait for a neighbour that is alive and sends nothing."""
    deadline: float | None = Field(None, gt=0)
    """Seconds after which a round mixes what has arrived. For a node that is always slow, use `async`."""
    mode: Literal["sync", "async"] = "sync"
    """With `sync` a round waits for every living neighbour. With `async` it mixes what has arrived."""
    staleness: int = Field(8, ge=1, le=256)
    """In `async` mode, the rounds that a node may run with no news from a neighbour before it waits."""
    overlap: StrictBool | NonNegativeInt = False
    """Steps that a node takes while a round's updates travel. `true` is a whole round's."""

    bandwidth_mbit: float | None = Field(None, gt=0)
    """Emulate links of so many Mbit/s in each direction."""
    latency_ms: float = Field(0.0, ge=0, le=60_000)
    """Emulate links that delay each packet by so many milliseconds."""
    loss: float = Field(0.0, ge=0, lt=1)
    """Emulate links that lose this share of the packets."""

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
