"""Supervised learning on arrays: what one machine prepares for its nodes, without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgpack
import numpy as np

from decentralized.errors import InputError, NodeError
from decentralized.tasks.data import sources
from decentralized.tasks.data.classes import check_classes
from decentralized.tasks.data.encoding import Encoding
from decentralized.tasks.data.partition import partition
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.data.settings import DataSettings
from decentralized.tasks.data.summary import Summary
from decentralized.tasks.kinds import TaskTables
from decentralized.tasks.settings import LOSSES, EvalSettings, ModelSettings, TrainSettings
from decentralized.tasks.task import Gather, Task, Workload
from decentralized.tasks.trusted import ReplaySettings, Trusted

if TYPE_CHECKING:
    from torch.nn import Module

MAX_SUMMARY_BYTES = 60_000


class Share(NamedTuple):
    """One node's data, ready to train on."""

    train: Samples
    test: Samples
    encoding: Encoding


class Recipe(NamedTuple):
    """Everything about a task but its data. Its methods are the first to import torch."""

    model: ModelSettings
    train: TrainSettings
    eval: EvalSettings
    seed: int
    trusted: Trusted | None = None

    def task(self, share: Share, node: int) -> Task:
        from decentralized.tasks.supervised import Supervised

        return Supervised(self, share, node)

    def check(self, share: Share) -> "Module":
        from decentralized.tasks.rehearsal import rehearse

        return rehearse(self, share)


class Tables(TaskTables):
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    replay: ReplaySettings | None = None

    @property
    def has_classes(self) -> bool:
        """As far as the settings tell: with the user's own loss, the data decides."""
        return self.train.loss == "cross-entropy" or self.train.loss not in LOSSES

    def prepare(self, *, nodes: int, seed: int, local: Sequence[int]) -> Workload:
        return prepare(
            self.data,
            self.model,
            self.train,
            self.eval,
            nodes=nodes,
            seed=seed,
            local=local,
            replay=self.replay,
        )


def prepare(
    data: DataSettings,
    model: ModelSettings,
    train: TrainSettings,
    eval: EvalSettings,
    *,
    nodes: int,
    seed: int,
    local: Sequence[int],
    replay: ReplaySettings | None = None,
) -> Workload:
    """Read and check the data of the `local` nodes. The result depends on the arguments alone."""
    recipe = Recipe(model, train, eval, seed)
    if sources.is_per_node(data):
        sites = {node: Site.load(data, recipe, node, nodes) for node in local}
        recipe = recipe._replace(trusted=Trusted.load(replay, data, None, seed) if replay else None)
        own = OwnData.checked(recipe, sites, complete=len(sites) == nodes, classes_of=nodes)
        if recipe.trusted and len(sites) == nodes:  # otherwise not all classes are known yet
            recipe.trusted.encoded(own.example.encoding)
        return own
    site = Site.load(data, recipe, 0, nodes)
    if not len(site.train):
        raise InputError(f"{site.train.origin}: has no samples to train on")
    check_classes({site.train.origin: site.summary})
    whole = site.share({site.train.origin: site.summary})
    recipe = recipe._replace(trusted=Trusted.load(replay, data, site.train, seed) if replay else None)
    if recipe.trusted:
        recipe.trusted.encoded(whole.encoding)
    return DealtData(recipe, whole, partition(whole.train, data, nodes, seed))


@dataclass(frozen=True)
class Site:
    """Data as it was read in one place, before labels and scaling are agreed."""

    train: Samples
    test: Samples
    summary: Summary
    pixels: bool

    @classmethod
    def load(cls, data: DataSettings, recipe: Recipe, node: int, nodes: int) -> "Site":
        train, test = sources.load(data, node=node, nodes=nodes, seed=recipe.seed)
        loss = recipe.train.loss
        classes = (
            loss == "cross-entropy" if loss in LOSSES else train.y.dtype.kind != "f" and train.y.ndim == 1
        )
        moments = data.scale == "standard" or (data.scale == "auto" and data.name == "csv")
        summary = Summary.of(train, test, classes=classes, moments=moments)
        if recipe.eval.samples:
            _, test = test.split(recipe.eval.samples)
        return cls(train, test, summary, pixels=data.scale == "auto" and train.x.dtype == np.uint8)

    def share(self, summaries: Mapping[str, Summary]) -> Share:
        encoding = Encoding.agreed(summaries, pixels=self.pixels)
        return Share(encoding.apply(self.train), encoding.apply(self.test), encoding)


@dataclass(frozen=True)
class DealtData:
    """One data set, partitioned. Every node is tested on the whole test set."""

    recipe: Recipe
    whole: Share
    parts: list[Samples]

    def check(self) -> "Module":
        return self.recipe.check(self.whole)

    def task(self, node: int, gather: Gather) -> Task:
        return self.recipe.task(self.whole._replace(train=self.parts[node]), node)


@dataclass(frozen=True)
class OwnData:
    """Each node has data of its own, and learns about the others' from their summaries."""

    recipe: Recipe
    sites: dict[int, Site]
    example: Share
    classes_of: int | None
    """The classes are still to be checked, once so many nodes have told theirs."""

    @classmethod
    def checked(
        cls, recipe: Recipe, sites: dict[int, Site], *, complete: bool, classes_of: int | None = None
    ) -> "OwnData":
        """Holds the agreement among the local nodes in advance, so that odd files show before the start."""
        summaries = {site.train.origin: site.summary for site in sites.values()}
        for site in sites.values():
            if len(msgpack.packb(site.summary.model_dump())) > MAX_SUMMARY_BYTES:
                raise InputError(
                    f"{site.train.origin}: has too many columns or classes for a file per node: "
                    f"their names and moments may take {MAX_SUMMARY_BYTES:,} bytes"
                )
            site.share({site.train.origin: site.summary})
        largest = max(sites.values(), key=lambda site: len(site.train))
        if complete and not len(largest.train):
            raise InputError("data.path: no node has any samples to train on")
        example = largest.share(summaries)
        if complete and classes_of:
            check_classes(summaries)
        return cls(recipe, sites, example, None if complete else classes_of)

    def check(self) -> "Module | None":
        return self.recipe.check(self.example) if len(self.example.train) else None

    def task(self, node: int, gather: Gather) -> Task:
        site = self.sites[node]
        heard = gather("data", site.summary.model_dump())
        summaries = {other: Summary.received(value, other) for other, value in heard.items() if other != node}
        summaries[node] = site.summary
        named = {f"node {other}": summaries[other] for other in sorted(summaries)}
        try:
            share = site.share(named)
            if len(named) == self.classes_of:
                check_classes(named)
        except InputError as error:
            raise NodeError(str(error)) from None
        return self.recipe.task(share, node)
