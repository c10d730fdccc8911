"""The tables of an experiment with `task = "text"`, and what one machine prepares from them."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import Field

from decentralized.errors import InputError
from decentralized.tasks.data.classes import check_classes
from decentralized.tasks.data.partition import partition
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.data.settings import names_a_node
from decentralized.tasks.data.summary import Summary
from decentralized.tasks.kinds import TaskTables
from decentralized.tasks.task import Task, Workload
from decentralized.tasks.text import corpus
from decentralized.tasks.text.settings import AdapterSettings, BaseSettings, CorpusSettings, TuneSettings
from decentralized.tasks.trusted import ReplaySettings, Trusted
from decentralized.tasks.workload import DealtData, OwnData, Share, Site

if TYPE_CHECKING:
    from torch.nn import Module

    from decentralized.tasks.text.base import Base


class Tables(TaskTables):
    data: CorpusSettings = Field(default={}, validate_default=True)
    model: BaseSettings = Field(default={}, validate_default=True)
    adapter: AdapterSettings = AdapterSettings()
    train: TuneSettings = TuneSettings()
    replay: ReplaySettings | None = None

    @property
    def has_classes(self) -> bool:
        return self.model.objective == "classification"

    def prepare(self, *, nodes: int, seed: int, local: Sequence[int]) -> Workload:
        if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
            raise InputError("task: 'text' needs transformers and peft: pip install 'decentralized[text]'")
        if names_a_node(self.data.path):
            sites = {node: self._site(node) for node in local}
            recipe: Any = Recipe(self, seed, self._trusted(None))
            return OwnData.checked(
                recipe, sites, complete=len(sites) == nodes, classes_of=nodes if self.has_classes else None
            )
        site = self._site(0)
        if not len(site.train):
            raise InputError(f"{site.train.origin}: has no text to train on")
        if self.has_classes:
            check_classes({site.train.origin: site.summary})
        whole = site.share({site.train.origin: site.summary})
        recipe = Recipe(self, seed, self._trusted(site.train))
        if recipe.trusted:
            recipe.trusted.encoded(whole.encoding)
        return DealtData(recipe, whole, partition(whole.train, self.data, nodes, seed))

    def _site(self, node: int) -> Site:
        train, test = corpus.load(self.data, node=node, labelled=self.has_classes)
        summary = Summary.of(train, test, classes=True, moments=False)
        if self.eval.samples:
            _, test = test.split(self.eval.samples)
        return Site(train, test, summary, pixels=False)

    def _trusted(self, pooled: Samples | None) -> Trusted | None:
        if self.replay is None:
            return None
        path = self.replay.path
        texts = corpus.read(path, "replay.path", self.data, self.has_classes).train if path else pooled
        if not texts:
            raise InputError("replay.path: should name some texts that all nodes trust")
        return Trusted(self.replay, texts.split(self.replay.samples)[1])


@dataclass(frozen=True)
class Recipe:
    """Everything about a task but its data. Its members are the first to import torch."""

    tables: Tables
    seed: int
    trusted: Trusted | None

    @cached_property
    def base(self) -> "Base":
        from decentralized.tasks.text.base import Base

        return Base(self.tables.model)

    def task(self, share: Share, node: int) -> Task:
        from decentralized.tasks.text.task import Tuning

        return Tuning(self, share, node)

    def check(self, share: Share) -> "Module":
        from decentralized.tasks.text.rehearsal import rehearse

        return rehearse(self, share)
