"""The task of predicting a class, or a quantity, for each sample."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from decentralized.errors import InputError
from decentralized.records.weights import save_weights
from decentralized.tasks.batches import Batches
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.devices import device_of
from decentralized.tasks.models import build_model
from decentralized.tasks.optimizers import build_optimizer, needs_closure
from decentralized.tasks.randomness import node_seed, observing, seed_all
from decentralized.tasks.scoring import build_loss, build_metric, count_correct
from decentralized.tasks.task import Personal
from decentralized.tasks.workload import Recipe, Share

TEST_BATCH_VALUES = 100_000  # 127 MNIST images: a node keeps whatever memory its activations once took


class Supervised:
    def __init__(self, recipe: Recipe, share: Share, node: int) -> None:
        self.recipe, self.share = recipe, share
        self._device = device_of(recipe.train.device, node)
        self.loss = build_loss(recipe.train.loss)
        self._metric = build_metric(recipe.eval.metric)

        seed_all(recipe.seed)
        self.model = build_model(recipe.model, share.encoding.shape, share.encoding.outputs).to(self._device)
        self._parameters = list(self.model.parameters())
        self._dtype = next((p.dtype for p in self._parameters if p.is_floating_point()), torch.float32)
        embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in self.model.modules())
        takes_ids = embeds and share.train.x.dtype.kind in "iu" and share.encoding.scale is None
        self._input_dtype = torch.int64 if takes_ids else self._dtype
        if any(map(nn.parameter.is_lazy, self._parameters)):
            with observing(self.model, self._device):
                self.model(torch.zeros(2, *share.encoding.shape).to(self._device, self._input_dtype))
        self.optimizer = build_optimizer(recipe.train, self.model)
        self._needs_closure = needs_closure(self.optimizer)
        seed_all(node_seed(recipe.seed, node))

        self._node, self._step = node, 0
        self.held_out = share.train.subset(np.arange(0))
        self._train_on(share.train)

    def train(self) -> dict[str, float]:
        if not self.steps:
            return {}
        losses = []
        for _ in range(self.steps):
            rows = self.batches.at(self._step)
            self._step += 1  # before the optimizer's hooks run, which may save the position
            losses.append(self.step(self.model, self.optimizer, self.share.train, rows))
        _drop_gradients(self._parameters)  # the round's vectors can have their memory, which is in the cache
        return {"train_loss": sum(loss.item() for loss in losses) / self.steps}

    def evaluate(self) -> dict[str, float]:
        return self.score(self.model, self.share.test)

    def hold_out(self, fraction: float, most: int) -> None:
        rest, self.held_out = self.share.train.split(min(most, int(fraction * self.samples)))
        self._train_on(rest)

    def validate(self) -> dict[str, float]:
        return self.score(self.model, self.held_out)

    def class_counts(self) -> list[int]:
        train, classes = self.share.train, self.share.encoding.classes
        if not classes:
            raise InputError("heterogeneity needs classes, and these targets are quantities")
        return np.bincount(train.y[train.rows], minlength=len(classes)).tolist()

    def shuffle_labels(self) -> None:
        train, targets = self.share.train, self.share.train.y.copy()
        targets[train.rows] = np.random.default_rng([self.recipe.seed, self._node]).permutation(
            targets[train.rows]
        )
        self._train_on(replace(train, y=targets))

    def personalize(self, alpha: float, alpha_lr: float) -> Personal:
        from decentralized.tasks.personal import Apfl

        return Apfl(self, alpha, alpha_lr)

    def replay(self, round: int) -> dict[str, float]:
        assert self.recipe.trusted is not None
        settings, (samples, batches) = self.recipe.trusted.settings, self._trusted
        optimizer = torch.optim.SGD(self._parameters, settings.lr or self.optimizer.defaults["lr"])
        steps = range((round - 1) * settings.steps, round * settings.steps)
        losses = [self.step(self.model, optimizer, samples, batches.at(step)) for step in steps]
        return {"replay_loss": sum(loss.item() for loss in losses) / len(losses)}

    def step(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, samples: Samples, rows: np.ndarray
    ) -> Any:
        """Returns the loss."""
        inputs, targets = self.batch(samples, rows)
        if self._needs_closure:
            return optimizer.step(partial(self._backward, model, inputs, targets))  # type: ignore[arg-type]
        loss = self._backward(model, inputs, targets)
        optimizer.step()  # with no closure, so that hooks before the step see the gradients
        return loss

    def score(self, model: nn.Module, samples: Samples) -> dict[str, float]:
        encoding = self.share.encoding
        if not len(samples):
            return {}
        size = min(max(TEST_BATCH_VALUES // math.prod(encoding.shape), 8), 1024)
        loss, correct, seen = 0.0, 0, []
        with observing(model, self._device):
            for start in range(0, len(samples), size):
                inputs, targets = self.batch(samples, samples.rows[start : start + size])
                outputs = model(inputs)
                loss += float(self.loss(outputs, targets)) * len(targets)
                if encoding.classes:
                    correct += count_correct(outputs, targets)
                if self._metric:  # it gets all samples at once: an F1 or an AUC is no mean over batches
                    seen.append((outputs.cpu(), targets.cpu()))
            own = self._metric(*map(torch.cat, zip(*seen, strict=True))) if self._metric else {}
        accuracy = {"accuracy": correct / len(samples)} if encoding.classes else {}
        return {**accuracy, "loss": loss / len(samples), **own}

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Another model may train meanwhile, and leaves this one and the random state as they were."""
        with observing(self.model, self._device), torch.enable_grad():
            yield

    def describe(self) -> dict[str, Any]:
        return self.share.encoding.describe()

    def save(self, folder: Path) -> None:
        save_weights(self.model.state_dict(), folder / "model.safetensors", self.describe())

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = int(state["step"])

    def batch(self, samples: Samples, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs = torch.from_numpy(self.share.encoding.inputs(samples.x.take(rows, axis=0)))
        targets = torch.from_numpy(samples.y.take(rows, axis=0))
        target_dtype = torch.int64 if self.share.encoding.classes else self._dtype
        return inputs.to(self._device, self._input_dtype), targets.to(self._device, target_dtype)

    @cached_property
    def _trusted(self) -> tuple[Samples, Batches]:
        assert self.recipe.trusted is not None
        samples = self.recipe.trusted.encoded(self.share.encoding)
        return samples, Batches(samples.rows, self.recipe.train.batch_size, self.recipe.seed, self._node)

    def _train_on(self, samples: Samples) -> None:
        self.share, settings = self.share._replace(train=samples), self.recipe.train
        self.batches = Batches(samples.rows, settings.batch_size, self.recipe.seed, self._node)
        self.samples, epochs = len(samples), settings.local_epochs
        steps = epochs * self.batches.per_epoch if epochs else settings.local_steps
        self.steps = steps if self.samples else 0

    def _backward(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        _drop_gradients(self._parameters if model is self.model else model.parameters())
        outputs = model(inputs) if inputs.shape[0] > 1 else _forward_one(model, inputs)
        loss = self.loss(outputs, targets)
        loss.backward()
        return loss.detach()


def _drop_gradients(parameters: Iterable[Tensor]) -> None:
    """zero_grad(), without its profiler's overhead."""
    for parameter in parameters:
        parameter.grad = None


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
