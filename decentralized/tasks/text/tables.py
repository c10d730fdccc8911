"""The tables of an experiment with `task = "text"`, and the texts that they name."""

import importlib.util

from pydantic import Field

from decentralized.errors import InputError
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.data.summary import DataSummary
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

    def read(self, node: int, nodes: int, seed: int) -> RawData:
        train, test = corpus.load(self.data, node=node, labelled=self.has_classes)
        return RawData(train, test, DataSummary.of(train, test, classes=True, moments=False))

    def read_trusted(self, path: str, seed: int) -> Samples:
        return corpus.read(path, "replay.path", self.data, self.has_classes).train
