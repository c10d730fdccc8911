"""The task of predicting a class, or a quantity, for each sample."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from decentralized import usercode
from decentralized.algorithms.randomness import observing
from decentralized.errors import InputError
from decentralized.records.model_file import describe_recipe
from decentralized.records.weights import save_weights
from decentralized.tasks.data.encoding import Encoding
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.models import build_model
from decentralized.tasks.settings import LOSSES
from decentralized.tasks.tables import SupervisedTables
from decentralized.tasks.training import SampleTask, build_optimizer, drop_gradients
from decentralized.tasks.workload import Recipe

TEST_BATCH_VALUES = 100_000  # 127 MNIST images: a node keeps whatever memory its activations once took
_UNSCALED = {"target_mean": 0.0, "target_scale": 1.0}


class Supervised(SampleTask):
    recipe: Recipe[SupervisedTables]

    def _build_model(self) -> nn.Module:
        encoding = self.data.encoding
        model = build_model(self.recipe.tables.model, encoding.shape, encoding.outputs).to(self._device)
        self._dtype = _float_type(model)
        self._input_dtype = input_dtype(model, self.data.train.x, encoding)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with observing(model, self._device):
                model(torch.zeros(2, *encoding.shape).to(self._device, self._input_dtype))
        return model

    def _inputs(self, samples: Samples) -> Samples:
        return samples

    def shuffle_labels(self) -> None:
        train, targets = self.data.train, self.data.train.y.copy()
        draw = np.random.default_rng([self.recipe.seed, self._node])
        targets[train.rows] = draw.permutation(targets[train.rows])
        self._train_on(replace(train, y=targets))

    def personalize(self, alpha: float, alpha_lr: float) -> "Apfl":
        return Apfl(self, alpha, alpha_lr)

    def step(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, samples: Samples, rows: np.ndarray
    ) -> Any:
        inputs, targets = self.batch(samples, rows)
        if self._needs_closure:
            loss: Any = optimizer.step(partial(self._backward, model, inputs, targets))  # type: ignore[arg-type]
        else:
            loss = self._backward(model, inputs, targets)
            optimizer.step()  # with no closure, so that hooks before the step see the gradients
        if (scale := self.data.encoding.target_scale) == 1:
            return loss
        return loss * scale ** (
            2 if self.recipe.tables.train.loss == "mse" else 1
        )  # in the targets' own units

    def predict(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs, targets = self.batch(self.data.train, rows)
        return self.model(inputs), targets

    def score(self, model: nn.Module, samples: Samples) -> dict[str, float]:
        if not len(samples):
            return {}
        size = min(max(TEST_BATCH_VALUES // math.prod(self.data.encoding.shape), 8), 1024)
        rows = (samples.rows[start : start + size] for start in range(0, len(samples), size))
        batches = (self.batch(samples, some) for some in rows)
        own = self.data.encoding.in_own_units
        with observing(model, self._device):
            return self._scores((own(model(inputs)), own(targets)) for inputs, targets in batches)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.data.encoding.model_dump(include=set(_UNSCALED))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The outputs keep their meaning: where a checkpoint names no scale, they are the quantities."""
        super().load_state_dict(state)
        scaling = {key: float(state.get(key, unscaled)) for key, unscaled in _UNSCALED.items()}
        self.data = self.data._replace(encoding=self.data.encoding.model_copy(update=scaling))

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Another model may train meanwhile, and leaves this one and the random state as they were."""
        with observing(self.model, self._device), torch.enable_grad():
            yield

    def describe(self) -> dict[str, Any]:
        return self.data.encoding.describe()

    def save(self, folder: Path) -> None:
        save_weights(self.model.state_dict(), folder / "model.safetensors", self.description())

    def description(self) -> dict[str, Any]:
        """What is stored with the model: its encoding, and how to build it and to read its kind of file."""
        tables = self.recipe.tables.model_dump(exclude_none=True)
        if label := self.data.train.label:
            tables["data"]["label"] = label
        return self.describe() | describe_recipe(tables)

    def batch(self, samples: Samples, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs = torch.from_numpy(self.data.encoding.inputs(samples.x.take(rows, axis=0)))
        targets = torch.from_numpy(self.data.encoding.targets(samples.y.take(rows, axis=0)))
        target_dtype = torch.int64 if self.data.encoding.classes else self._dtype
        return inputs.to(self._device, self._input_dtype), targets.to(self._device, target_dtype)

    def _try(self) -> None:
        inputs, targets = self.batch(self.data.train, self.data.train.rows)
        with torch.no_grad():
            try:
                outputs = self.model(inputs)
            except RuntimeError as error:
                given = f"a batch of shape {tuple(inputs.shape)} and type {inputs.dtype}"
                error.add_note(f"The model was given {given}.")
                raise
            if self.recipe.tables.train.loss in LOSSES:
                self._require_outputs(outputs, targets)
            loss = self.loss(outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("train.loss: should return a tensor of one number, the mean over the batch")
        self.evaluate()
        # With a GPU build of torch, a backward pass wakes the driver and starts threads that forbid a fork.
        if not (torch.backends.cuda.is_built() or getattr(torch.version, "xpu", None)):
            self._try_step()

    def _try_step(self) -> None:
        """What goes wrong inside one of torch's optimizers is a matter of its settings."""
        optimizer, stepping = self.recipe.tables.train.optimizer, []
        self.optimizer.register_step_pre_hook(lambda *_: stepping.append(True))
        try:
            self.step(self.model, self.optimizer, self.data.train, self.batches.at(0))
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            if not stepping or usercode.is_reference(optimizer):
                raise
            raise InputError(f"train.optimizer: {optimizer} cannot take a step: {error}") from None

    def _require_outputs(self, outputs: object, targets: Tensor) -> None:
        if not isinstance(outputs, Tensor):
            raise InputError(f"model.name: the model should return a tensor, not {type(outputs).__name__}")
        if self.data.encoding.classes:
            fits = outputs.shape[:-1] == (self.few,) and outputs.shape[1] >= self.data.encoding.outputs
        else:
            fits = outputs.numel() == targets.numel()
        if not fits:
            raise InputError(
                f"model.name: for {self.few} samples the model returns shape {tuple(outputs.shape)}, "
                f"and the data needs {(self.few, self.data.encoding.outputs)}"
            )

    def _backward(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        drop_gradients(self._parameters if model is self.model else model.parameters())
        outputs = model(inputs) if inputs.shape[0] > 1 else _forward_one(model, inputs)
        loss = self.loss(outputs, targets)
        loss.backward()
        return loss.detach()


class Blend(nn.Module):
    """α v(inputs) + (1 − α) x(inputs). The shared model x is only read, and is no part of the state."""

    def __init__(self, shared: nn.Module, alpha: float) -> None:
        super().__init__()
        self.private, self._shared = copy.deepcopy(shared), [shared]
        self.alpha = nn.Parameter(torch.tensor(alpha))

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            shared = self._shared[0](inputs)
        return self.alpha * self.private(inputs) + (1 - self.alpha) * shared


class Apfl:
    """A private model beside the shared one.

    v and α learn from the loss of the blend, on as many batches as the shared model gets.
    """

    def __init__(self, task: Supervised, alpha: float, alpha_lr: float) -> None:
        self._task, self._alpha_lr, self._step = task, alpha_lr, 0
        self._blend = Blend(task.model, alpha)
        self._optimizer = build_optimizer(task.recipe.tables.train, self._blend.private)

    def train(self) -> None:
        task, alpha = self._task, self._blend.alpha
        with task.resting():
            for _ in range(task.steps):
                task.step(self._blend, self._optimizer, task.data.train, task.batches.at(self._step))
                self._step += 1
                assert alpha.grad is not None
                alpha.detach().sub_(alpha.grad, alpha=self._alpha_lr).clamp_(0, 1)

    def validate(self) -> dict[str, float]:
        with self._task.resting():
            return {**self._task.score(self._blend, self._task.held_out), "alpha": self._blend.alpha.item()}

    def save(self, folder: Path) -> None:
        description = {**self._task.description(), "alpha": self._blend.alpha.item()}
        save_weights(self._blend.private.state_dict(), folder / "model.safetensors", description)

    def state_dict(self) -> dict[str, Any]:
        learnt = {"blend": self._blend.state_dict(), "optimizer": self._optimizer.state_dict()}
        return {"step": self._step, **copy.deepcopy(learnt)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step = state["step"]
        self._blend.load_state_dict(state["blend"])
        self._optimizer.load_state_dict(state["optimizer"])


def input_dtype(model: nn.Module, x: np.ndarray, encoding: Encoding) -> torch.dtype:
    """Unscaled integers stay integers for a model with an embedding."""
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
    return torch.int64 if embeds and x.dtype.kind in "iu" and not encoding.is_scaled else _float_type(model)


def _float_type(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def _forward_one(model: nn.Module, inputs: Tensor) -> Tensor:
    """One value has no variance, so a BatchNorm layer that gets just one uses its running statistics."""

    def choose_mode(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        layer.train(given[0].numel() > given[0].shape[1])

    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
                undo.enter_context(layer.register_forward_pre_hook(choose_mode))
                undo.callback(layer.train)
        return model(inputs)
