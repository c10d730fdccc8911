"""Samples for the nodes of one machine: one data set dealt out, or each node's own."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import msgpack

from decentralized.errors import InputError, NodeError
from decentralized.settings import Settings
from decentralized.tasks.data.encoding import Encoding
from decentralized.tasks.data.partition import partition
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.data.settings import SplitSettings, names_a_node
from decentralized.tasks.data.summary import DataSummary, check_classes
from decentralized.tasks.settings import ReplaySettings, TrainSettings
from decentralized.tasks.task import AllGather, Placement, Task, TaskTables, Workload, task_class

if TYPE_CHECKING:
    from torch.nn import Module

MAX_SUMMARY_BYTES = 60_000

Tables = TypeVar("Tables", bound="SampleTables")


class NodeData(NamedTuple):
    """One node's data, ready to train on."""

    train: Samples
    test: Samples
    encoding: Encoding


class RawData(NamedTuple):
    """Data as it was read in one place, before labels and scaling are agreed."""

    train: Samples
    test: Samples
    summary: DataSummary
    pixels: bool = False

    @property
    def can_be_told(self) -> bool:
        return len(msgpack.packb(self.summary.model_dump())) <= MAX_SUMMARY_BYTES

    def facts(self) -> dict[str, Any]:
        return {
            "the labels": sorted(self.summary.labels or ()),
            "the input columns": list(self.train.columns),
            "the number of samples": len(self.train),
            "the samples' fingerprint": self.train.fingerprint(),
        }

    def encoded(self, summaries: Mapping[str, DataSummary] | None = None) -> NodeData:
        """As `summaries` agree, or else by its own alone."""
        encoding = Encoding.agreed(summaries or {self.train.origin: self.summary}, pixels=self.pixels)
        try:
            return NodeData(encoding.apply(self.train), encoding.apply(self.test), encoding)
        except KeyError as label:
            raise InputError(
                f"{self.train.origin}: has the class {label}, which the network's model lacks. "
                f"Its classes were fixed when it started: {', '.join(encoding.classes or ()):.200}. "
                "Leave those samples out."
            ) from None


class Trusted(NamedTuple):
    """The samples of `[replay]`."""

    samples: Samples

    def encoded(self, encoding: Encoding) -> Samples:
        try:
            return encoding.apply(self.samples)
        except KeyError as label:
            raise InputError(f"{self.samples.origin}: the training data has no class {label}") from None


@dataclass(frozen=True)
class Recipe(Generic[Tables]):
    """Everything about a task but its data. `task` and `dry_run` are the first to import torch."""

    tables: Tables
    seed: int
    trusted: Trusted | None
    loaded: dict[str, Any] = field(default_factory=dict)  # by the first task, for those after it

    def task(self, data: NodeData, node: int) -> Task:
        return task_class(self.tables.kind)(self, data, node)

    def facts(self) -> dict[str, Any]:
        return {"the replay data's fingerprint": self.trusted.samples.fingerprint()} if self.trusted else {}

    def dry_run(self, data: NodeData) -> "Module":
        return task_class(self.tables.kind).dry_run(self, data)


class SampleTables(TaskTables):
    """The tables of a task that learns from a fixed set of samples."""

    kind: ClassVar[str]

    data: SplitSettings
    model: Settings
    train: TrainSettings
    replay: ReplaySettings | None = None

    @property
    @abstractmethod
    def has_classes(self) -> bool: ...

    @abstractmethod
    def read(self, node: int, nodes: int, seed: int) -> RawData: ...

    @abstractmethod
    def read_trusted(self, path: str, seed: int) -> Samples: ...

    def is_per_node(self) -> bool:
        return names_a_node(self.data.path)

    def prepare(self, placement: Placement, seed: int) -> Workload:
        shares, nodes = placement.shares, placement.size
        if self.is_per_node():
            sites = {node: self._read(share, nodes, seed) for node, share in shares.items()}
            return OwnData.checked(self._recipe(seed, None), sites, placement)
        raw = self._read(0, nodes, seed)
        if not len(raw.train):
            raise InputError(f"{raw.train.origin}: has no samples to train on")
        if placement.is_open or (placement.has_others and raw.can_be_told):  # their data set may be another
            parts = partition(raw.train, self.data, nodes, seed)
            sites = {node: raw._replace(train=parts[share]) for node, share in shares.items()}
            return OwnData.checked(self._recipe(seed, raw.train), sites, placement, dealt=True)
        if self.has_classes:
            check_classes({raw.train.origin: raw.summary})
        whole, recipe = raw.encoded(), self._recipe(seed, raw.train)
        if recipe.trusted:
            recipe.trusted.encoded(whole.encoding)
        return DealtData(recipe, raw, whole, partition(whole.train, self.data, nodes, seed))

    def _read(self, node: int, nodes: int, seed: int) -> RawData:
        raw = self.read(node, nodes, seed)
        return raw._replace(test=raw.test.split(self.eval.samples)[1]) if self.eval.samples else raw

    def _recipe(self, seed: int, pooled: Samples | None) -> Recipe:
        """`pooled` is the training data of all nodes, where one place has it."""
        if self.replay is None:
            return Recipe(self, seed, None)
        samples = self.read_trusted(self.replay.path, seed) if self.replay.path else pooled
        if samples is None:
            raise InputError(
                "replay.path: missing. With data of their own, nodes have none in common to trust."
            )
        if not len(samples):
            raise InputError(f"replay.path: {samples.origin} has no samples")
        return Recipe(self, seed, Trusted(samples.split(self.replay.samples)[1]))


@dataclass(frozen=True)
class DealtData:
    """One data set, partitioned. Every node is tested on the whole test set."""

    recipe: Recipe
    raw: RawData
    whole: NodeData
    parts: list[Samples]

    def check(self) -> "Module":
        return self.recipe.dry_run(self.whole)

    def facts(self, node: int) -> dict[str, Any]:
        own = replace(self.raw.train, rows=self.parts[node].rows)
        return self.raw._replace(train=own).facts() | self.recipe.facts()

    def task(self, node: int, gather: AllGather) -> Task:
        return self.recipe.task(self.whole._replace(train=self.parts[node]), node)


@dataclass(frozen=True)
class OwnData:
    """Each node has data of its own, and learns about the others' from their summaries."""

    recipe: Recipe
    sites: dict[int, RawData]
    example: NodeData
    classes_of: int | None
    """The classes are still to be checked, once so many nodes have told theirs."""
    is_open: bool = False
    dealt: bool = False
    """A summary is of a site's whole data set, so equal ones count once."""

    @classmethod
    def checked(
        cls, recipe: Recipe, sites: dict[int, RawData], placement: Placement, dealt: bool = False
    ) -> Self:
        """Holds the agreement among the local nodes in advance, so that odd files show before the start."""
        summaries = {site.train.origin: site.summary for site in sites.values()}
        for site in sites.values():
            if not site.can_be_told:
                raise InputError(
                    f"{site.train.origin}: has too many columns or classes to tell the other nodes: "
                    f"their names and moments may take {MAX_SUMMARY_BYTES:,} bytes"
                )
            site.encoded()
        has_classes = recipe.tables.has_classes
        largest = max(sites.values(), key=lambda site: len(site.train))
        if placement.is_open or len(sites) < placement.size:  # so not all classes are known yet
            told = placement.size if has_classes and not placement.is_open else None
            return cls(recipe, sites, largest.encoded(summaries), told, placement.is_open, dealt)
        if not len(largest.train):
            raise InputError("data.path: no node has any samples to train on")
        example = largest.encoded(summaries)
        if has_classes:
            check_classes(summaries)
        if recipe.trusted:
            recipe.trusted.encoded(example.encoding)
        return cls(recipe, sites, example, None)

    def check(self) -> "Module | None":
        return self.recipe.dry_run(self.example) if len(self.example.train) else None

    def facts(self, node: int) -> dict[str, Any]:
        return self.sites[node].facts() | self.recipe.facts()

    def task(self, node: int, gather: AllGather) -> Task:
        site = self.sites[node]
        told = site.summary.model_dump()
        heard = gather("data", told, _fits) if self.is_open else gather("data", told)
        named: dict[str, DataSummary] = {}
        for other, value in heard.items():
            if not (self.dealt and any(value == known.model_dump() for known in named.values())):
                named[f"node {other}"] = DataSummary.received(value, other)
        try:
            if self.is_open and node not in heard:  # for the message, if that is why
                Encoding.agreed(
                    {"the network": next(iter(named.values())), site.train.origin: site.summary}, pixels=False
                )
            data = site.encoded(named)
            if len(heard) == self.classes_of:
                check_classes(named)
        except InputError as error:
            raise NodeError(str(error)) from None
        return self.recipe.task(data, node)


def _fits(first: Any, other: Any) -> bool:
    try:
        Encoding.agreed(
            {"first": DataSummary.received(first, 0), "other": DataSummary.received(other, 0)}, pixels=False
        )
    except (InputError, NodeError):
        return False
    return True
