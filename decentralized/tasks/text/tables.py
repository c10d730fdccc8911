"""The tables of an experiment with `task = "text"`, and the texts that they name."""

import importlib.util

from pydantic import Field

from decentralized.errors import InputError
from decentralized.tasks.data.agreement import Agreement
from decentralized.tasks.data.encoding import Encoding
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.data.spelling import fold
from decentralized.tasks.data.summary import order_classes
from decentralized.tasks.task import Placement, Workload
from decentralized.tasks.text import corpus
from decentralized.tasks.text.settings import AdapterSettings, BaseSettings, CorpusSettings, TuneSettings
from decentralized.tasks.workload import RawData, SampleTables


class TextTables(SampleTables):
    kind = "text"

    data: CorpusSettings = Field(default={}, validate_default=True)
    model: BaseSettings = Field(default={}, validate_default=True)
    adapter: AdapterSettings = AdapterSettings()
    train: TuneSettings = TuneSettings()

    @property
    def has_classes(self) -> bool:
        return self.model.objective == "classification"

    def prepare(self, placement: Placement, seed: int) -> Workload:
        if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
            raise InputError("task: 'text' needs transformers and peft: pip install 'decentralized[text]'")
        return super().prepare(placement, seed)

    def read(self, node: int, nodes: int, seed: int, private: bool) -> RawData:
        train, test = corpus.load(self.data, node=node, labelled=self.has_classes)
        classes = order_classes(set(map(fold, self.data.classes))) if self.data.classes else None
        if not (classes or self.has_classes or self.data.partition in ("shards", "dirichlet")):
            classes = ["0"]  # texts with no labels are all of one class
        agreement = Agreement(
            private, True, labels_are_meant=bool(classes), classes=classes if private else None
        )
        return RawData.of(train, test, agreement)

    def read_for(self, encoding: Encoding) -> Samples:
        data = self.data if self.has_classes else self.data.model_copy(update={"classes": None})
        train, test = corpus.read(data.path or "", "--data", data, self.has_classes)
        return train if test is None else test

    def read_trusted(self, path: str, seed: int) -> Samples:
        return corpus.read(path, "replay.path", self.data, self.has_classes).train
