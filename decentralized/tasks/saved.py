"""A model that training left behind, in a file, a store or a run folder, and its score on other data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from decentralized.errors import InputError
from decentralized.records import model_file
from decentralized.records.earlier import has_content
from decentralized.records.folder import RunFolder
from decentralized.records.store.blobs import PREFIX
from decentralized.records.store.files import find_model, open_store, read_model
from decentralized.tasks.data.encoding import Encoding
from decentralized.tasks.settings import LOSSES, MODELS
from decentralized.tasks.task import tables_of
from decentralized.tasks.workload import NodeData, Recipe, SampleTables
from decentralized.textfile import read_toml

_TABLES = ("task", "data", "model", "adapter", "train", "eval")


@dataclass(frozen=True)
class SavedModel:
    name: str  # for messages
    state: dict[str, Any]
    encoding: Encoding
    tables: dict[str, Any]
    """As much of its experiment as it takes to build it, and to read its kind of file."""
    own_code: str | None = None
    """The function that built it, if only a model file tells. A model file never makes code run."""

    @classmethod
    def open(
        cls, path: Path, *, node: int | None = None, average: bool = False, store: Path | None = None
    ) -> Self:
        name, experiment = str(path), None
        if path.is_dir():
            pieces, description, whose = model_file.run_model(run := RunFolder(path), node, average)
            name = f"{path} ({whose})"
            experiment = read_toml(run.experiment) if has_content(run.experiment) else None
        elif node is not None or average:
            raise InputError(f"{path}: --node and --average choose from a run folder, and this is none")
        elif store and name.startswith(PREFIX) and not path.exists():
            id = find_model(opened := open_store(store), name)
            pieces, description = opened.reader(id).pieces(), model_file.stored_description(opened, id)
        else:
            pieces, description = read_model(path), model_file.read_description(path)
        encoding = _encoding(description or {}, name, in_run=experiment is not None)
        assert description
        return cls(name, model_file.tensors_of(pieces), encoding, *_tables(description, experiment, encoding))

    def settings(self, tables: Mapping[str, Any], data: Path | None = None) -> SampleTables:
        """`tables` checked, with `data` as their file."""
        kind = tables_of(tables.get("task", "supervised"))
        if unknown := tables.keys() - {"task", *kind.model_fields}:
            raise InputError(
                f"{min(unknown)}: has no effect on a trained model. Set keys of data, model or eval."
            )
        if self.own_code and "name" not in tables["model"]:
            raise InputError(
                f"{self.name}: was built by your own function, and a model file never makes code run. "
                f"Name it: --set model.name={self.own_code}, or load_model(..., model={self.own_code!r})."
            )
        given = {key: table for key, table in tables.items() if key != "task"}
        if data:
            given["data"] = {**given["data"], "path": str(data), "test_fraction": 0}
        else:
            del given["data"]  # its keys would be idle, and get a warning
        parsed = kind.parse(given).anchored(Path())
        assert isinstance(parsed, SampleTables)
        return parsed

    def load_into(self, model: Any) -> None:
        """An adapter's file lacks the frozen base."""
        try:
            model.load_state_dict(self.state, strict=self.tables.get("task") != "text")
        except RuntimeError as error:
            problem = " ".join(str(error).split("\n")[1].split())
            raise InputError(
                f"{self.name}: does not fit the model that [model] describes: {problem:.300}"
            ) from None

    def evaluate(self, data: Path, tables: Mapping[str, Any]) -> dict[str, float]:
        """The scores that a run logs, by the very code that it uses."""
        settings = self.settings(tables, data)
        samples = settings.read_for(self.encoding)
        if not len(samples):
            raise InputError(f"{data}: has no samples")
        encoded = self.encoding.apply(samples)
        if settings.eval.samples:
            encoded = encoded.split(settings.eval.samples)[1]
        task = Recipe(settings, 0, None).task(NodeData(encoded.split(1)[1], encoded, self.encoding), 0)
        self.load_into(task.model)
        return {"samples": len(encoded), **task.evaluate()}


def _encoding(description: Mapping[str, Any], name: str, *, in_run: bool) -> Encoding:
    if "columns" in description:
        return Encoding.described(description, name)
    if "objective" in description and in_run:
        return Encoding(shape=(1,), classes=description["classes"] or ["0"])  # texts with no labels have one
    if "objective" in description:
        raise InputError(f"{name}: is an adapter of a language model. Name its run folder.")
    raise InputError(
        f"{name}: does not say how to read samples. Only a model that an experiment trained on samples does, "
        "not a script's or an agent's. If it is an earlier export, export the run again."
    )


def _tables(
    description: Mapping[str, Any], experiment: Mapping[str, Any] | None, encoding: Encoding
) -> tuple[dict[str, Any], str | None]:
    """From the run's experiment, whose code may run as it did in training, or else from the description."""
    try:
        model, loss = dict(description.get("model", {})), description.get("loss")
        data = {
            key: value for key, value in description.get("data", {}).items() if key in model_file.DATA_KEYS
        }
    except (TypeError, ValueError, AttributeError):
        raise InputError("the model's description is damaged") from None
    if encoding.columns:  # whatever the suffix of the file
        data["name"] = "csv"
    if experiment is None:
        own_code = None if model.get("name", "mlp") in MODELS else str(model.pop("name"))
        usual = "cross-entropy" if encoding.classes else "mse"
        return {"data": data, "model": model, "train": {"loss": loss if loss in LOSSES else usual}}, own_code

    def only(table: str, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in experiment.get(table, {}).items() if key in keys}

    tables = {name: experiment[name] for name in _TABLES if name in experiment}
    tables["train"], tables["eval"] = only("train", "loss"), only("eval", "metric")  # so it runs on the CPU
    is_text = tables.get("task") == "text"
    tables["data"] = only("data", "text", "label", "separator", "classes") if is_text else data
    return tables, None
