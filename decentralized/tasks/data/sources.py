"""From the [data] table to training and test samples."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from decentralized import usercode
from decentralized.errors import InputError
from decentralized.tasks.data.cifar import read_cifar
from decentralized.tasks.data.digits import read_digits
from decentralized.tasks.data.encoding import PIXEL_SCALE, Encoding
from decentralized.tasks.data.function import call_function, takes_node
from decentralized.tasks.data.images import read_images
from decentralized.tasks.data.leaf import read_leaf
from decentralized.tasks.data.mnist import read_mnist
from decentralized.tasks.data.npz import read_npz
from decentralized.tasks.data.samples import Dataset, Samples
from decentralized.tasks.data.settings import DataSettings, names_a_node
from decentralized.tasks.data.table import read_table


def is_per_node(settings: DataSettings) -> bool:
    return names_a_node(settings.path) or (usercode.is_reference(settings.name) and takes_node(settings))


def load(
    settings: DataSettings,
    *,
    node: int,
    nodes: int,
    seed: int,
    encoding: Encoding | None = None,
    quantities: bool = False,
) -> tuple[Samples, Samples]:
    """The test samples are those of `data.test`, or else the data set's own, or else held out.

    A table is read as `encoding` has it, if that is known already. With `quantities`, its labels are numbers.
    """
    settings = settings.for_node(node)

    def read(path: str | None, key: str, text: Collection[str] = ()) -> Dataset:
        if usercode.is_reference(settings.name):
            return call_function(settings, {"node": node, "nodes": nodes, "seed": seed, "path": path})
        if path is None:
            return read_digits() if settings.name == "digits" else read_mnist(settings.name, None)
        try:
            if not (file := Path(path).expanduser()).exists():
                raise InputError(f"{key}: no such file or folder: {file}")
            if settings.name == "csv":
                known = encoding if encoding and encoding.columns else None
                return Dataset(read_table(file, settings, known, text, quantities=quantities))
            return _read_arrays(settings, file)
        except OSError as error:
            raise InputError(f"{key}: cannot read {error.filename or path}: {error.strerror}") from None

    train, test = read(settings.path, "data.path")
    if settings.test:
        other = read(settings.test, "data.test", train.categories)
        test = other.train if other.test is None else other.test
    if test is None:
        return train.split(int(len(train) * settings.test_fraction))
    if (train.x.dtype == np.uint8) != (test.x.dtype == np.uint8):
        raise InputError(
            f"{test.origin}: the test inputs are {test.x.dtype} and the training inputs {train.x.dtype}, "
            "so they would be scaled differently"
        )
    return train, test


def require_same_range(samples: Samples, encoding: Encoding) -> None:
    if encoding.scale == PIXEL_SCALE and samples.x.dtype.kind == "f":
        raise InputError(
            f"{samples.origin}: holds {samples.x.dtype}, and the model takes whole numbers from 0 to 255"
        )


def _read_arrays(settings: DataSettings, path: Path) -> Dataset:
    match settings.name:
        case "npz":
            return read_npz(path)
        case "images":
            return read_images(path, settings.image_size)
        case "leaf":
            return read_leaf(path)
        case "cifar10" | "cifar100":
            return read_cifar(settings.name, path)
        case _:
            return read_mnist(settings.name, path)
