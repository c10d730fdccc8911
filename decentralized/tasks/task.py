"""What a node's loop may ask of whatever it trains, and the kinds of task that an experiment can name."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from decentralized.errors import InputError, suggest
from decentralized.settings import Settings
from decentralized.tasks.settings import EvalSettings

if TYPE_CHECKING:
    import torch

AllGather = Callable[..., dict[int, Any]]
"""`Connection.all_gather`: every node's small value by id. A late node's is absent, and none is trusted."""

# Their tables and their class. By name, so that a run imports only the kind that it uses.
_KINDS = {
    "supervised": ("tables:SupervisedTables", "supervised:Supervised"),
    "text": ("text.tables:TextTables", "text.task:Tuning"),
    "rl": ("rl.tables:RlTables", "rl.task:Reinforcement"),
}


class Placement(NamedTuple):
    """Whose data is to be read here."""

    shares: Mapping[int, int]  # by node: the number of its file, or of its part of a data set
    size: int  # how many shares there are
    has_others: bool = False  # other sites read data of their own
    is_open: bool = False  # and any may come
    private: bool = False  # nothing that is derived from a site's rows may leave it, or shape the encoding

    @classmethod
    def of(cls, local: Collection[int], nodes: int) -> Placement:
        """Of some of the nodes of a fixed graph."""
        return cls({node: node for node in local}, nodes, len(local) < nodes)


class Task(Protocol):
    """One node's model, with its data. An experiment that needs more than its task offers is refused."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    samples: int
    steps: int
    """The steps in one round: 0 for a node with no data."""

    def train(self) -> dict[str, float]:
        """Take one round of steps, each through `optimizer.step()`. With no data, change nothing."""

    def evaluate(self) -> dict[str, float]:
        """Score the model, and leave it and the random state as they were. Empty with no test data."""

    def describe(self) -> dict[str, Any]:
        """What a user of the trained model must know about its inputs and outputs, fit for JSON."""

    def save(self, folder: Path) -> None:
        """Write the trained model into the node's folder, as `model.safetensors` and whatever else fits."""

    def state_dict(self) -> dict[str, Any]:
        """The position in the data. The model, the optimizer and torch's random state are not in it."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Workload(Protocol):
    """What the nodes of one machine share. It is made before they fork."""

    def check(self) -> torch.nn.Module | None:
        """Try one batch, so that a mistake shows once and not in every node. It leaves CUDA alone.

        Returns the model that it tried, if there was a batch.
        """

    def facts(self, node: int) -> dict[str, Any]:
        """Of the data that the node trains on, by names fit for a message. A resume needs the same."""

    def task(self, node: int, gather: AllGather) -> Task:
        """Build the weights that all nodes start from, then seed torch for this node."""


class TaskTables(Settings, ABC):
    """The tables of an experiment that say what is trained. Each field is one table."""

    eval: EvalSettings = EvalSettings()

    def anchored(self, folder: Path) -> Self:
        """With the files that the tables name made absolute against `folder`."""
        tables = {name: table.anchored(folder) for name, table in self if hasattr(table, "anchored")}
        return self.model_copy(update=tables)

    @abstractmethod
    def prepare(self, placement: Placement, seed: int) -> Workload:
        """Read and check the data."""

    def forks(self) -> bool:
        """Whether nodes can be forked from a process that has checked the workload."""
        return getattr(getattr(self, "train", None), "device", "cpu") == "cpu"


def tables_of(kind: str) -> type[TaskTables]:
    if kind.lower() not in _KINDS:
        raise InputError(f"task: {kind!r} is unknown. {suggest(kind, _KINDS)}")
    return pkgutil.resolve_name(f"decentralized.tasks.{_KINDS[kind.lower()][0]}")


def task_class(kind: str) -> Any:
    """It imports torch."""
    return pkgutil.resolve_name(f"decentralized.tasks.{_KINDS[kind.lower()][1]}")
