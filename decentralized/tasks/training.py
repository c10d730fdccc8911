"""Learning from a fixed set of samples: the order of the batches, the optimizer, the loss and the metric."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, functional

from decentralized import usercode
from decentralized.algorithms.optimizers import needs_closure, optimizer_named
from decentralized.algorithms.randomness import node_seed, seed_all
from decentralized.errors import InputError, suggest
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.settings import TrainSettings
from decentralized.tasks.workload import NodeData, Recipe

_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross-entropy": functional.cross_entropy,
    "mse": lambda outputs, targets: functional.mse_loss(outputs.reshape_as(targets), targets),
    "l1": lambda outputs, targets: functional.l1_loss(outputs.reshape_as(targets), targets),
}
_OTHER_NAMES = {"learning_rate": "lr", "epochs": "local_epochs", "steps": "local_steps"}
_ELSEWHERE = {"clip": "gradient.clip", "schedul": "schedule.shape", "warmup": "schedule.warmup"}


class Batches:
    """The rows for any step, shuffled anew each epoch. To resume takes only the number of the step."""

    def __init__(self, rows: np.ndarray, size: int, seed: int, node: int) -> None:
        self.per_epoch = -(-len(rows) // size)
        self._rows, self._size, self._seed, self._node = rows, size, seed, node
        self._epoch, self._order = -1, rows

    def at(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(self._node, epoch)))
            self._epoch, self._order = epoch, rng.permutation(self._rows)
        return self._order[batch * self._size : (batch + 1) * self._size]


class SampleTask(ABC):
    """A node's way through its samples. A subclass has the model, and makes its inputs."""

    few, few_for_a_metric = 8, 256  # the samples of a dry run
    at_once = 256  # rows of a private batch, which is large, in one pass

    def __init__(self, recipe: Recipe, data: NodeData, node: int, *, on_cpu: bool = False) -> None:
        self.recipe, self.data, self._node, self._step = recipe, data, node, 0
        self.drawn: list[np.ndarray] = []  # the rows of each of the last round's steps
        name = "cpu" if on_cpu else recipe.tables.train.device  # "cuda" deals the GPUs out in turn
        self._device = torch.device(f"cuda:{node % torch.cuda.device_count()}" if name == "cuda" else name)
        loss, metric = recipe.tables.train.loss, recipe.tables.eval.metric
        self.loss = _LOSSES.get(loss) or _load(loss, "train.loss")
        self._metric = _load_metric(metric) if metric and metric != "accuracy" else None

        seed_all(recipe.seed)
        self.model: Any = self._build_model()
        self._parameters = list(self.model.parameters())
        self.optimizer = build_optimizer(recipe.tables.train, self.model)
        self._needs_closure = needs_closure(self.optimizer)
        seed_all(node_seed(recipe.seed, node))

        self._test, self.held_out = self._inputs(data.test), self._inputs(data.train.subset(np.arange(0)))
        self.test_samples = len(self._test)
        self._train_on(data.train)

    @classmethod
    def dry_run(cls, recipe: Recipe, data: NodeData) -> Module:
        """Try a few samples on the CPU, to show a mistake before any node starts. Returns the model."""
        _require_device(recipe.tables.train.device)
        few = data.train.subset(np.arange(cls.few) % len(data.train))
        # A metric may need every class to be present, so it gets a larger sample.
        _, test = data.test.split(cls.few_for_a_metric if recipe.tables.eval.metric else cls.few)
        task = cls(recipe, NodeData(few, test, data.encoding), node=0, on_cpu=True)
        task._try()
        return task.model

    @abstractmethod
    def _try(self) -> None:
        """An error in the user's code passes through."""

    @abstractmethod
    def _build_model(self) -> Module: ...

    @abstractmethod
    def _inputs(self, samples: Samples) -> Any:
        """`samples` as `step` and `score` take them, with a length and `rows`."""

    @abstractmethod
    def step(self, model: Module, optimizer: torch.optim.Optimizer, inputs: Any, rows: np.ndarray) -> Any:
        """Returns the loss."""

    @abstractmethod
    def predict(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The model's outputs for these rows of the training data, and their targets."""

    @abstractmethod
    def score(self, model: Module, inputs: Any) -> dict[str, float]: ...

    def train(self) -> dict[str, float]:
        losses, self.drawn = [], []
        for _ in range(self.steps):
            self.drawn.append(rows := self.batches.at(self._step))
            self._step += 1  # before the optimizer's hooks run, which may save the position
            losses.append(self.step(self.model, self.optimizer, self._train, rows))
        drop_gradients(self._parameters)  # the round's vectors can have their memory, which is in the cache
        return {"train_loss": sum(loss.item() for loss in losses) / self.steps} if losses else {}

    def examples(self) -> Sequence[Sequence[int]]:
        """The rows of each example, which is what per-example privacy hides."""
        return self._train.rows[:, None]

    def losses(self, rows: np.ndarray) -> Tensor:
        """Of each row by itself. A loss of the user's may weigh a batch's rows against each other."""
        outputs, targets = self.predict(rows)
        if self.recipe.tables.train.loss in _LOSSES:
            return torch.vmap(self.loss)(outputs[:, None], targets[:, None])
        return self._losses_of(outputs.split(1), targets.split(1))

    def evaluate(self) -> dict[str, float]:
        return self.score(self.model, self._test)

    def hold_out(self, fraction: float, most: int) -> None:
        """Before any training, set this share of the node's samples aside. `samples` and `steps` follow."""
        if (given := self.data.train.validation) is not None:  # the data set has kept some apart itself
            self.held_out = self._inputs(given.split(most)[1])
            return
        rest, held_out = self.data.train.split(min(most, int(fraction * len(self.data.train))))
        self.held_out = self._inputs(held_out)
        self._train_on(rest)

    def validate(self) -> dict[str, float]:
        return self.score(self.model, self.held_out)

    def class_counts(self) -> list[int]:
        train, encoding = self.data.train, self.data.encoding
        if encoding.classes is None:
            raise InputError("heterogeneity needs classes, and these targets are quantities")
        return np.bincount(train.y[train.rows], minlength=encoding.outputs).tolist()

    def replay(self, round: int) -> dict[str, float]:
        """Steps on the trusted data, but none through `optimizer`."""
        settings, (inputs, batches) = self.recipe.tables.replay, self._trusted
        optimizer = torch.optim.SGD(self._parameters, settings.lr or self.optimizer.defaults["lr"])
        steps = range((round - 1) * settings.steps, round * settings.steps)
        losses = [self.step(self.model, optimizer, inputs, batches.at(step)) for step in steps]
        return {"replay_loss": sum(loss.item() for loss in losses) / len(losses)}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = int(state["step"])

    @cached_property
    def _trusted(self) -> tuple[Any, Batches]:
        assert self.recipe.trusted is not None
        inputs = self._inputs(self.recipe.trusted.encoded(self.data.encoding))
        return inputs, self._order(inputs)

    def _losses_of(self, outputs: Iterable[Tensor], targets: Iterable[Tensor]) -> Tensor:
        return torch.stack([self.loss(*pair).reshape(()) for pair in zip(outputs, targets, strict=True)])

    def _order(self, inputs: Any) -> Batches:
        return Batches(inputs.rows, self.recipe.tables.train.batch_size, self.recipe.seed, self._node)

    def _train_on(self, samples: Samples) -> None:
        self.data, self._train = self.data._replace(train=samples), self._inputs(samples)
        self.samples, self.batches = len(self._train), self._order(self._train)
        epochs = self.recipe.tables.train.local_epochs
        steps = epochs * self.batches.per_epoch if epochs else self.recipe.tables.train.local_steps
        self.steps = steps if self.samples else 0

    def _scores(self, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
        """The accuracy, the mean loss and the user's metric over `batches` of outputs and targets."""
        total, correct, count, seen = 0.0, 0, 0, []
        classes = self.data.encoding.classes
        for outputs, targets in batches:
            total += float(self.loss(outputs, targets)) * len(targets)
            count += len(targets)
            if classes:
                correct += _count_correct(outputs, targets)
            if self._metric:  # it gets all samples at once: an F1 or an AUC is no mean over batches
                seen.append((outputs.cpu(), targets.cpu()))
        own = self._metric(*map(torch.cat, zip(*seen, strict=True))) if self._metric else {}
        accuracy = {"accuracy": correct / count} if classes else {}
        return {**accuracy, "loss": total / count, **own}


def drop_gradients(parameters: Iterable[Tensor]) -> None:
    """zero_grad(), without its profiler's overhead."""
    for parameter in parameters:
        parameter.grad = None


def _require_device(name: str) -> None:
    kind, _, index = name.partition(":")
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):  # asks NVML, not CUDA
        raise InputError(f"train.device: there is no {name}: this torch sees {count} CUDA devices")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("train.device: this torch has no mps")


def build_optimizer(settings: TrainSettings, model: torch.nn.Module) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError("model.name: the model has no parameters to train")
    arguments = {
        key: tuple(value) if isinstance(value, list) else value  # TOML has no tuples
        for key, value in settings.optimizer_arguments().items()
    }
    if usercode.is_reference(settings.optimizer):
        return usercode.load_function(settings.optimizer, "train.optimizer")(trainable, **arguments)
    kind: Any = optimizer_named(settings.optimizer, "train.optimizer")
    accepted = set(inspect.signature(kind).parameters) - {"params"}
    for key in sorted(arguments.keys() - accepted):
        hint = suggest(_OTHER_NAMES.get(key, key), accepted | set(TrainSettings.model_fields))
        hint = next((f"Did you mean {other}?" for word, other in _ELSEWHERE.items() if word in key), hint)
        raise InputError(f"train.{key}: unknown key, and no argument of {kind.__name__}. {hint}")
    on_cpu = "foreach" in accepted and all(parameter.is_cpu for parameter in trainable)
    usual = {"foreach": False} if on_cpu and "fused" not in arguments else {}  # or torch decides at each step
    try:
        return kind(trainable, **usual | arguments)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"train.optimizer: {kind.__name__} refuses {arguments}: {error}") from None


def _count_correct(outputs: Tensor, targets: Tensor) -> int:
    """A single output is the logit of class 1."""
    logits = outputs.reshape(len(targets), -1)
    predicted = logits.argmax(1) if logits.shape[1] > 1 else logits[:, 0] > 0
    return int((predicted == targets).sum())


def _load(reference: str, key: str) -> Callable[..., Any]:
    function = usercode.load_function(reference, key)
    return function() if isinstance(function, type) and issubclass(function, Module) else function


def _load_metric(reference: str) -> Callable[[Tensor, Tensor], dict[str, float]]:
    """The user's metric, made to return its values by name."""
    function, name = _load(reference, "eval.metric"), reference.rpartition(":")[2]

    def metric(outputs: Tensor, targets: Tensor) -> dict[str, float]:
        result = function(outputs, targets)
        values = result if isinstance(result, Mapping) else {name: result}
        try:
            return {str(key): float(value) for key, value in values.items()}
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"eval.metric: {name} should return a number or a dict of numbers, not {result!r:.60}"
            ) from None

    return metric
