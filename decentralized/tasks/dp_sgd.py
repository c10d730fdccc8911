"""A task's steps under privacy for each example. The peer adds the noise, and keeps the account."""

import secrets

import numpy as np
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler

from decentralized.algorithms.optimizers import needs_closure
from decentralized.algorithms.privacy import layers
from decentralized.errors import InputError
from decentralized.tasks.clipping import Clipping
from decentralized.tasks.training import SampleTask

_TRIAL = 4  # rows


class PrivateTraining:
    """It takes the place of the task's `train`, `optimizer`, `steps` and `samples`.

    Nothing that shows may depend on how many examples the node has, so even one with none takes its steps.
    All nodes sample at one rate, at which the average node's batch has `train.batch_size` examples. Each
    thus adds the same noise, and their mean gradient is that of the pooled data.
    """

    def __init__(self, task: SampleTask, clip: float) -> None:
        train = task.recipe.tables.train
        layers.refuse_leaks(layers.suspects(task.model))
        if needs_closure(task.optimizer):
            raise InputError(
                f"train.optimizer: {train.optimizer} needs exact losses, so it cannot be private"
            )
        self._task, self._examples = task, task.examples()
        self.steps, self.samples = train.local_steps, len(self._examples)
        self.optimizer = DPOptimizer(
            task.optimizer, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=train.batch_size
        )
        trial = np.linspace(0, self.samples - 1, min(_TRIAL, self.samples)).astype(int)
        self.clipping = Clipping(task.model, self.optimizer, task.losses, self._rows(trial.tolist()))

    def train(self, mean_samples: float) -> dict[str, float]:
        task, batch = self._task, self.optimizer.expected_batch_size
        sampler = UniformWithReplacementSampler(
            num_samples=self.samples or 1, sample_rate=batch / max(mean_samples, batch), steps=self.steps
        )
        task.drawn, total = [], 0.0
        for examples in sampler:
            task.drawn.append(rows := self._rows(examples if self.samples else []))
            self.clipping.start()
            for start in range(0, len(rows), task.at_once):
                total += float(self.clipping.add(rows[start : start + task.at_once]).sum())
            self.clipping.step()
        return {"train_loss": total / count} if (count := sum(map(len, task.drawn))) else {}

    def _rows(self, examples: list[int]) -> np.ndarray:
        """An example that has several rows, as a long text has, gives one of them."""
        choices = (self._examples[example] for example in examples)
        return np.array([secrets.choice(rows) if len(rows) > 1 else rows[0] for rows in choices], np.int64)
