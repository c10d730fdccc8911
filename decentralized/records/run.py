"""A run as it is read back, whichever program wrote it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from decentralized.errors import InputError
from decentralized.records.folder import NodeFolder


class Layer(NamedTuple):
    """A part of the shared vector: a tensor of the model, or a band of its transform."""

    name: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class LoggedEvent(NamedTuple):
    round: int
    kind: str
    neighbour: int | None = None
    detail: str = ""


@dataclass(frozen=True)
class SharedHistory:
    """What one node sent. The large parts are functions, so that they are read only when needed."""

    layers: list[Layer]
    rounds: np.ndarray
    sent: np.ndarray  # [r, l]: how many parameters of layer l were sent in rounds[r]
    counts: Callable[[], tuple[np.ndarray, int] | None]  # per parameter, and out of how many rounds
    indices: Callable[[], Iterator[tuple[int, np.ndarray | None]]]  # per round; None is everything
    accumulated: Callable[[], Iterator[tuple[int, np.ndarray]]] = lambda: iter(())


@dataclass
class NodeHistory:
    """One node's metrics as columns along `rounds`, with NaN where a round has no value."""

    rounds: np.ndarray
    columns: dict[str, np.ndarray]
    events: list[LoggedEvent] = field(default_factory=list)
    weights: dict[int, float] = field(default_factory=dict)  # what each neighbour got, over all rounds
    result: dict[str, Any] = field(default_factory=dict)  # its entry in summary.json
    shared: Callable[[], SharedHistory | None] = lambda: None
    began: float = 0.0  # the `time` at which the run's first round began, on this node's clock
    folder: NodeFolder | None = None

    @classmethod
    def from_values(cls, values: dict[str, dict[int, float]]) -> Self:
        """From `values[metric][round]`."""
        rounds = np.array(sorted(set().union(*values.values())), np.int64)
        columns = {}
        for metric, by_round in values.items():
            column = np.full(len(rounds), np.nan)
            column[rounds.searchsorted(list(by_round))] = list(by_round.values())
            columns[metric] = np.where(np.isfinite(column), column, np.nan)
        return cls(rounds, columns)

    @property
    def last_round(self) -> int:
        return int(self.rounds.max(initial=0))

    @property
    def seconds(self) -> float | None:
        """From the start of the run's first round until this node last logged."""
        times = self.columns.get("time", np.empty(0))
        return max(float(np.nanmax(times)) - self.began, 0.0) if np.isfinite(times).any() else None

    def latest(self, metric: str) -> float | None:
        """The summary's value of `metric`, or else the last one logged."""
        if math.isfinite(final := number(self.result.get(metric))):
            return final
        column = self.columns.get(metric, np.empty(0))
        logged = column[~np.isnan(column)]
        return float(logged[-1]) if len(logged) else None


@dataclass
class Run:
    name: str
    path: Path
    status: str
    nodes: dict[int, NodeHistory]
    summary: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # by `table.key`
    graph: Path | None = None
    names: list[str] = field(default_factory=list)  # by id, if the graph's file called the nodes otherwise
    point: dict[str, Any] = field(default_factory=dict)  # in a sweep: its variant, and its values of the grid
    simulated: bool = False  # its times are on the simulator's clock

    def node_name(self, node: int) -> str:
        return self.names[node] if 0 <= node < len(self.names) else str(node)

    @property
    def seconds(self) -> float | None:
        """How long it has trained, without the start-up."""
        known = (node.seconds for node in self.nodes.values())
        return max((seconds for seconds in known if seconds is not None), default=None)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(metric for node in self.nodes.values() for metric in node.columns))


def parse_layers(path: Path, pairs: Iterable[tuple[Any, Any]]) -> list[Layer]:
    layers = []
    for name, shape in pairs:
        if not isinstance(shape, list) or not all(type(side) is int and side >= 0 for side in shape):
            raise InputError(f"{path}: the shape of layer {name!r:.60} is not a list of sizes")
        layers.append(Layer(str(name), tuple(shape)))
    if sum(layer.size for layer in layers) >= 2**40:
        raise InputError(f"{path}: the layers are too large to be real")
    return layers


def number(value: Any) -> float:
    """A JSON value as a float: NaN unless it is a number that a float can hold."""
    return float(value) if type(value) is float or (type(value) is int and abs(value) < 1e308) else math.nan
