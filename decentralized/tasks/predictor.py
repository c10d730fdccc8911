"""`load_model`: a trained model that takes raw rows."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from decentralized.errors import InputError
from decentralized.tasks.data import sources
from decentralized.tasks.data.agreement import say_unknown
from decentralized.tasks.data.encoding import Encoding
from decentralized.tasks.data.grid import Grid
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.data.settings import DataSettings
from decentralized.tasks.data.table import read_inputs
from decentralized.tasks.models import build_model
from decentralized.tasks.saved import SavedModel
from decentralized.tasks.supervised import TEST_BATCH_VALUES, input_dtype
from decentralized.tasks.tables import SupervisedTables


def load_model(path: str | os.PathLike[str], model: nn.Module | str | None = None) -> "Predictor":
    """Open an exported model, a node's `model.safetensors`, or a run folder.

    A file makes no code run. So for an architecture of your own, give `model`: a module to load the
    weights into, or the function that built it, as `"file.py:function"`.
    """
    saved = SavedModel.open(Path(path).expanduser())
    if saved.tables.get("task") == "text":
        raise InputError(f"{saved.name}: is an adapter of a language model. Load its adapter/ with peft.")
    tables, encoding = saved.tables, saved.encoding
    if not isinstance(model, nn.Module):
        settings = saved.settings(tables | ({"model": tables["model"] | {"name": model}} if model else {}))
        assert isinstance(settings, SupervisedTables)
        with torch.random.fork_rng(devices=[]):  # the weights that are drawn here are replaced
            model = build_model(settings.model, encoding.shape, encoding.outputs)
    saved.load_into(model)
    return Predictor(model.eval(), encoding, tables["data"])


class Predictor:
    """A trained `module`, and the `encoding` of its inputs and outputs.

    A model of a table takes as `rows` a file, a DataFrame, a dict or a list of dicts, or else an array with
    the values of `columns`. Any other model takes an array of samples, such as it was trained on.
    """

    def __init__(self, module: nn.Module, encoding: Encoding, data: Mapping[str, Any]) -> None:
        self.module, self.encoding = module, encoding
        self.columns, self.classes = encoding.columns, encoding.classes
        self._settings = (
            DataSettings.parse({**data, "path": "rows"}, "data") if self.columns else DataSettings()
        )

    def predict(self, rows: Any) -> np.ndarray:
        """Each row's class, or its quantity. Classes are whole numbers if all of them are, and else text."""
        if self.classes is None:
            outputs = self.encoding.in_own_units(self._outputs(rows).numpy())
            return outputs.reshape(len(outputs)) if self.encoding.outputs == 1 else outputs
        are_whole = all(
            name.removeprefix("-").isdecimal() and str(int(name)) == name for name in self.classes
        )
        classes = np.array([int(name) for name in self.classes] if are_whole else self.classes)
        return classes[self.probabilities(rows).argmax(axis=1)]

    def probabilities(self, rows: Any) -> np.ndarray:
        """A row for each of `rows`, and a column for each of `classes`."""
        if self.classes is None:
            raise InputError("the model predicts quantities, which have no probabilities")
        outputs = self._outputs(rows)
        if math.prod(outputs.shape[1:]) == 1:  # the logit of class 1
            outputs = nn.functional.pad(outputs.reshape(-1, 1), (1, 0))
        return outputs[:, : len(self.classes)].softmax(dim=1).numpy()

    def inputs(self, rows: Any) -> Tensor:
        """`rows` as `module` takes them."""
        return self._encoded(self._read(rows))

    def _outputs(self, rows: Any) -> Tensor:
        x, size = self._read(rows), max(TEST_BATCH_VALUES // math.prod(self.encoding.shape), 8)
        with torch.no_grad():
            starts = range(0, max(len(x), 1), size)
            return torch.cat([self.module(self._encoded(x[at : at + size])).float().cpu() for at in starts])

    def _encoded(self, x: np.ndarray) -> Tensor:
        device = next(self.module.parameters()).device
        return torch.tensor(self.encoding.inputs(x)).to(device, input_dtype(self.module, x, self.encoding))

    def _read(self, rows: Any) -> np.ndarray:
        if not self.columns:
            if isinstance(rows, str | os.PathLike):
                raise InputError(
                    f"{rows}: the model was not trained on a table. Give it an array of samples."
                )
            x = np.asarray(rows)
            samples = Samples.of(x, np.zeros(x.shape[:1]), "the array")
            sources.require_same_range(samples, self.encoding)
        elif isinstance(rows, str | os.PathLike):
            samples = read_inputs(Path(rows).expanduser(), self._settings, self.encoding)
        else:
            samples = read_inputs(Path("rows"), self._settings, self.encoding, self._grid(rows))
        for remark in say_unknown(self.encoding, samples):
            logging.getLogger(__name__).warning(remark)
        return self.encoding.arrange(samples).x

    def _grid(self, rows: Any) -> Grid:
        import pandas as pd
        from pandas.api.types import is_list_like

        rows = rows.numpy(force=True) if isinstance(rows, Tensor) else rows
        is_one = isinstance(rows, Mapping | pd.Series) and not any(map(is_list_like, dict(rows).values()))
        try:
            frame = pd.DataFrame([rows] if is_one else rows)
        except (TypeError, ValueError) as error:
            raise InputError(f"rows: cannot be made a table: {error}") from None
        if frame.shape == (0, 0):
            frame = pd.DataFrame(columns=self.columns)
        if list(frame.columns) == [0] and len(self.columns) > 1:  # the values of one row
            frame = frame.T
        if all(isinstance(name, int) for name in frame.columns) and "0" not in self.columns:  # no names
            if frame.shape[1] == len(self.columns):
                frame = frame.set_axis(self.columns, axis=1)
            elif all(name.isdecimal() for name in self.columns):  # nor had those of the training file
                frame = frame.set_axis(range(1, frame.shape[1] + 1), axis=1)
            else:
                raise InputError(f"rows: should each have the values of {', '.join(self.columns):.300}")
        return Grid.of(frame, named=True)
