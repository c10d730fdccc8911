"""The `[simulation]` table. Its times are on the virtual clock: in seconds, unless a key says otherwise."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from decentralized.errors import InputError
from decentralized.settings import Settings


class Crash(Settings):
    node: NonNegativeInt
    """The node that is killed."""
    at: NonNegativeFloat
    """The second at which it is killed. With 0, it does not start until `restart`."""
    restart: NonNegativeFloat | None = None
    """The second at which its script begins again."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.restart is not None and self.restart < self.at:
            raise ValueError(f"restart is a time, so it cannot be before at = {self.at:g}")
        return self


class Partition(Settings):
    nodes: list[NonNegativeInt]
    """The nodes on one side of the cut."""
    others: list[NonNegativeInt] | None = None
    """The nodes on the other side; by default all the rest."""
    at: NonNegativeFloat
    """The second at which their links are cut."""
    heal: NonNegativeFloat | None = None
    """The second at which the links work again."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.heal is not None and self.heal < self.at:
            raise ValueError(f"heal is a time, so it cannot be before at = {self.at:g}")
        return self


class SimulationSettings(Settings):
    step_ms: (
        NonNegativeFloat | Annotated[list[NonNegativeFloat], Field(min_length=1)] | Literal["measured"]
    ) = 10.0
    """Milliseconds that a step takes. A list is dealt to the nodes in turn. `measured` takes the CPU time of
    all that a node does, so times then differ from run to run."""
    jitter_ms: NonNegativeFloat = 0.0
    """Each packet is late by up to so many milliseconds, so packets overtake each other."""
    duplication: float = Field(0.0, ge=0, le=1)
    """The share of the packets that arrive twice."""
    crashes: list[Crash] = Field(default_factory=list)
    partitions: list[Partition] = Field(default_factory=list)
    listeners: list[NonNegativeInt] | None = None
    """Simulate sites that join by invite and form their own graph: these nodes listen, the others only dial,
    and node 0 founds the network. Nobody knows of a late node before it starts."""

    @model_validator(mode="after")
    def _founded(self) -> Self:
        if self.listeners is not None and (0 not in self.listeners or 0 in self.late):
            raise ValueError("node 0 founds the network, so it must be among the listeners, and not late")
        return self

    @property
    def late(self) -> set[int]:
        return {crash.node for crash in self.crashes if not crash.at}

    def step_seconds(self, node: int) -> float | None:
        """None if time is measured."""
        if isinstance(self.step_ms, str):
            return None
        return (
            self.step_ms[node % len(self.step_ms)] if isinstance(self.step_ms, list) else self.step_ms
        ) / 1000

    def check_nodes(self, nodes: int) -> None:
        named = {
            "listeners": self.listeners or [],
            "crashes": [crash.node for crash in self.crashes],
            "partitions": [node for cut in self.partitions for node in (*cut.nodes, *(cut.others or ()))],
        }
        for key, ids in named.items():
            if max(ids, default=0) >= nodes:
                raise InputError(
                    f"simulation.{key}: there is no node {max(ids)}: the ids go from 0 to {nodes - 1}"
                )
