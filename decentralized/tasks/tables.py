"""The tables of a supervised experiment, and the samples that they name."""

import logging
from pathlib import Path

import numpy as np

from decentralized.errors import InputError
from decentralized.records.model_file import read_description
from decentralized.tasks.data import sources
from decentralized.tasks.data.agreement import Agreement, say_unknown
from decentralized.tasks.data.encoding import Encoding
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.data.settings import DataSettings
from decentralized.tasks.data.spelling import fold
from decentralized.tasks.settings import LOSSES, ModelSettings, TrainSettings
from decentralized.tasks.workload import RawData, SampleTables
from decentralized.textfile import read_json

_FORMAT_KEYS = {
    *("label", "ignore", "header", "decimal", "sheet", "missing", "categorical", "numeric"),
    *("classes", "categories", "ranges", "image_size", "options"),
}
_PUBLIC_CLASSES = {"digits": 10, "mnist": 10, "fashion-mnist": 10, "cifar10": 10, "cifar100": 100}


class SupervisedTables(SampleTables):
    kind = "supervised"

    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()

    @property
    def has_classes(self) -> bool:
        """As far as the settings tell: with the user's own loss, the data decides."""
        return self.train.loss == "cross-entropy" or self.train.loss not in LOSSES

    def is_per_node(self) -> bool:
        return sources.is_per_node(self.data)

    def read(self, node: int, nodes: int, seed: int, private: bool) -> RawData:
        data = self.data
        fixed = _read_encoding(Path(data.encoding)) if data.encoding else None
        train, test = self._load(data, fixed, node, nodes, seed)
        classes = fixed.classes if fixed else data.classes
        if private and not classes and self.has_classes and data.name in _PUBLIC_CLASSES:
            classes = [str(label) for label in range(_PUBLIC_CLASSES[data.name])]
        has_classes = self.has_classes
        if self.train.loss not in LOSSES:
            has_classes = bool(classes) or (not fixed and train.y.dtype.kind != "f" and train.y.ndim == 1)
        if (fixed or classes) and has_classes != bool(classes):
            key, kind = "encoding" if fixed else "classes", "classes" if classes else "quantities"
            raise InputError(
                f"data.{key}: declares {kind}, which train.loss = {self.train.loss!r} does not take"
            )
        if private and data.scale == "standard" and not (fixed or train.columns):
            raise InputError(
                "data.scale: under privacy, the inputs are not measured. "
                'Set it to "auto", or give their mean and scale in data.encoding.'
            )
        if fixed:
            sources.require_same_range(train, fixed)
        agreement = Agreement(
            private,
            has_classes,
            standardize=data.scale == "standard" or (data.scale == "auto" and data.name == "csv"),
            pixels=data.scale == "auto" and train.x.dtype == np.uint8,
            target=None if self.has_classes else train.label,
            labels_are_meant=bool(classes),
            classes=classes,
            categories={fold(name): known for name, known in (data.categories or {}).items()},
            ranges={fold(name): ends for name, ends in (data.ranges or {}).items()},
            fixed=fixed,
        )
        return RawData.of(train, test, agreement)

    def read_for(self, encoding: Encoding) -> Samples:
        if self.data.name == "csv" and not encoding.columns:
            raise InputError(
                f"{self.data.path}: is a table, and the model was trained on arrays of shape "
                f"{encoding.shape}. Give an NPZ file or a folder of images."
            )
        train, test = self._load(self.data, encoding)
        samples = test if len(test) else train
        sources.require_same_range(samples, encoding)
        for remark in say_unknown(encoding, samples):
            logging.getLogger(__name__).warning(remark)
        return samples

    def read_trusted(self, path: str, seed: int) -> Samples:
        shared = _FORMAT_KEYS | ({"name"} if self.data.path else set())
        keys = self.data.model_dump(include=shared, exclude_none=True)
        source = DataSettings.parse({**keys, "path": path, "test_fraction": 0}, "data")
        try:
            return self._load(source, seed=seed)[0]
        except InputError as error:
            raise InputError(f"replay.path: {str(error).removeprefix('data.path: ')}") from None

    def _load(
        self,
        data: DataSettings,
        encoding: Encoding | None = None,
        node: int = 0,
        nodes: int = 1,
        seed: int = 0,
    ) -> tuple[Samples, Samples]:
        quantities = not (encoding.classes if encoding else self.has_classes)
        return sources.load(data, node=node, nodes=nodes, seed=seed, encoding=encoding, quantities=quantities)


def _read_encoding(path: Path) -> Encoding:
    try:
        description = read_json(path) if path.suffix.lower() == ".json" else read_description(path)
        if not isinstance(description, dict):
            raise InputError(f"{path}: holds no encoding")
        return Encoding.described(description, path)
    except InputError as error:
        raise InputError(f"data.encoding: {error}") from None
