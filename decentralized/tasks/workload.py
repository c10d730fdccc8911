"""Samples for the nodes of one machine: one data set dealt out, or each node's own."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import msgpack

from decentralized.errors import InputError, NodeError
from decentralized.settings import Settings
from decentralized.tasks.data.agreement import Agreement, require_alike
from decentralized.tasks.data.encoding import Encoding, UnknownClassError
from decentralized.tasks.data.partition import partition
from decentralized.tasks.data.samples import Samples, label_names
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
    """All that leaves this place."""
    agreement: Agreement

    @classmethod
    def of(cls, train: Samples, test: Samples, agreement: Agreement) -> "RawData":
        return cls(train, test, agreement.summary(train, test), agreement)

    @property
    def can_be_told(self) -> bool:
        return len(msgpack.packb(self.summary.told())) <= MAX_SUMMARY_BYTES

    def facts(self) -> dict[str, Any]:
        labelled = (self.train, self.test) if self.agreement.has_classes else ()
        return {
            "the labels": sorted({label for part in labelled for label in label_names(part)[0]}),
            "the input columns": list(self.train.columns),
            "the number of samples": len(self.train),
            "the samples' fingerprint": self.train.fingerprint(),
        }

    def encoded(self, summaries: Mapping[str, DataSummary] | None = None) -> NodeData:
        """As `summaries` agree, or else by its own alone."""
        encoding = self.agreement.encoding(summaries or {self.train.origin: self.summary})
        return NodeData(*self.agreement.apply(encoding, self.train, self.test), encoding)

    def check_classes(self, summaries: Mapping[str, DataSummary]) -> None:
        check_classes(summaries, declared=self.agreement.labels_are_meant)

    def remarks(self, encoding: Encoding) -> Iterable[str]:
        return self.agreement.remarks(encoding, self.train, self.test)


class Trusted(NamedTuple):
    """The samples of `[replay]`."""

    samples: Samples

    def encoded(self, encoding: Encoding) -> Samples:
        try:
            return encoding.apply(self.samples)
        except UnknownClassError as error:
            raise InputError(
                f"{self.samples.origin}: the training data has no class {error.label!r}"
            ) from None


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
    def read(self, node: int, nodes: int, seed: int, private: bool) -> RawData: ...

    @abstractmethod
    def read_for(self, encoding: Encoding) -> Samples:
        """The samples of `data.path` to score a trained model on: its test samples, if it has any."""

    @abstractmethod
    def read_trusted(self, path: str, seed: int) -> Samples: ...

    def is_per_node(self) -> bool:
        return names_a_node(self.data.path)

    def prepare(self, placement: Placement, seed: int) -> Workload:
        shares, nodes, private = placement.shares, placement.size, placement.private
        if self.is_per_node():
            sites = {node: self._read(share, nodes, seed, private) for node, share in shares.items()}
            return OwnData.checked(self._recipe(seed, None), sites, placement)
        raw = self._read(0, nodes, seed, private)
        if not len(raw.train):
            raise InputError(f"{raw.train.origin}: has no samples to train on")
        if placement.is_open or (placement.has_others and raw.can_be_told):  # their data set may be another
            parts = partition(raw.train, self.data, nodes, seed)
            sites = {node: raw._replace(train=parts[share]) for node, share in shares.items()}
            return OwnData.checked(self._recipe(seed, raw.train), sites, placement, dealt=True)
        if self.has_classes:
            raw.check_classes({raw.train.origin: raw.summary})
        whole, recipe = raw.encoded(), self._recipe(seed, raw.train)
        if recipe.trusted:
            recipe.trusted.encoded(whole.encoding)
        _say(raw.remarks(whole.encoding))
        return DealtData(recipe, raw, whole, partition(whole.train, self.data, nodes, seed))

    def _read(self, node: int, nodes: int, seed: int, private: bool) -> RawData:
        raw = self.read(node, nodes, seed, private)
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
    said: frozenset[str] = frozenset()
    """The remarks on the data that were made before the start."""

    @classmethod
    def checked(
        cls, recipe: Recipe, sites: dict[int, RawData], placement: Placement, dealt: bool = False
    ) -> Self:
        """Holds the agreement among the local nodes in advance, so that odd files show before the start."""
        summaries = {site.train.origin: site.summary for site in sites.values()}
        for site in sites.values():
            if not site.can_be_told:
                raise InputError(
                    f"{site.train.origin}: has too many columns, categories or classes to tell the other "
                    f"nodes: their names and moments may take {MAX_SUMMARY_BYTES:,} bytes"
                )
        has_classes = recipe.tables.has_classes
        largest = max(sites.values(), key=lambda site: len(site.train))
        encoding = largest.agreement.encoding(summaries)
        for site in sites.values():
            site.agreement.apply(encoding, site.train, site.test)
        if placement.is_open or len(sites) < placement.size:  # so not all classes are known yet
            told = placement.size if has_classes and not placement.is_open else None
            return cls(recipe, sites, largest.encoded(summaries), told, placement.is_open, dealt)
        if not len(largest.train):
            raise InputError("data.path: no node has any samples to train on")
        example = largest.encoded(summaries)
        if has_classes:
            largest.check_classes(summaries)
        if recipe.trusted:
            recipe.trusted.encoded(example.encoding)
        said = _say(remark for site in sites.values() for remark in site.remarks(example.encoding))
        return cls(recipe, sites, example, None, said=said)

    def check(self) -> "Module | None":
        return self.recipe.dry_run(self.example) if len(self.example.train) else None

    def facts(self, node: int) -> dict[str, Any]:
        return self.sites[node].facts() | self.recipe.facts()

    def task(self, node: int, gather: AllGather) -> Task:
        site = self.sites[node]
        told = site.summary.told()
        heard = gather("data", told, _fits) if self.is_open else gather("data", told)
        named: dict[str, DataSummary] = {}
        for other, value in heard.items():
            summary = DataSummary.received(value, other)
            if not (self.dealt and any(summary.told() == known.told() for known in named.values())):
                named[f"node {other}"] = summary
        try:
            if self.is_open and node not in heard:  # for the message, if that is why
                require_alike({"the network": next(iter(named.values())), site.train.origin: site.summary})
            data = site.encoded(named)
            if len(heard) == self.classes_of:
                site.check_classes(named)
        except InputError as error:
            raise NodeError(str(error)) from None
        _say(remark for remark in site.remarks(data.encoding) if remark not in self.said)
        return self.recipe.task(data, node)


def _say(remarks: Iterable[str]) -> frozenset[str]:
    for remark in (distinct := dict.fromkeys(remarks)):
        logging.getLogger(__name__).warning(remark)
    return frozenset(distinct)


def _fits(first: Any, other: Any) -> bool:
    try:
        require_alike({"first": DataSummary.received(first, 0), "other": DataSummary.received(other, 0)})
    except (InputError, NodeError):
        return False
    return True
