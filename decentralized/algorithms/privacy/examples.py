"""Privacy for each example: DP-SGD, with Opacus's clipping and sampling."""

import logging
import math

import torch
from torch import Tensor

from decentralized.algorithms.hooks import Mean, Step
from decentralized.algorithms.parts import Context, Part
from decentralized.algorithms.privacy import layers
from decentralized.algorithms.privacy.account import Account, noise_for
from decentralized.algorithms.privacy.clipped import ClippedSum
from decentralized.algorithms.privacy.sampling import Draws
from decentralized.algorithms.privacy.secret import add_noise, secret_normal
from decentralized.algorithms.privacy.settings import PrivacySettings
from decentralized.errors import InputError

_COUNT_NOISE = 60  # samples, at ε = 1. It takes about half a percent of the budget.


class ExampleNoise(Part):
    """g = (Σ_i clip(g_i, C) + N(0, (sC)²)) / B, over a batch that has each example with probability q.

    Opacus has worked out the sum when its inner optimizer is about to step. Its own noise follows from the
    run's seed, so this part sets the gradient anew, with secret noise. Whatever is done with the weights
    after that, by an optimizer or by the gossip, costs no privacy. Abadi et al., arXiv 1607.00133.
    """

    state = ("account",)
    settings: PrivacySettings

    def __init__(self, settings: PrivacySettings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        assert context.local.dp_sgd
        model, self._optimizer, self._local_steps = context.local.dp_sgd
        self.account = Account(settings.delta, context.local.privacy_journal)
        self.mean_samples: float | None = None
        self._draws, self._sum = Draws(), ClippedSum(model, self._optimizer)
        self._suspects, self._buffers = layers.suspects(model), layers.FixedBuffers(model)
        self._noise: float | None = None
        self._has_warned = False
        if settings.clip and not math.isclose(settings.clip, self._optimizer.max_grad_norm, rel_tol=1e-6):
            raise InputError(
                f"privacy.clip: is {settings.clip:g}, but Opacus clips to max_grad_norm = "
                f"{self._optimizer.max_grad_norm:g}. Leave privacy.clip out."
            )

    def meet(self, mean: Mean) -> None:
        """The number of samples shows in the sampling rate, so it gets noise too."""
        account, samples = self.account, self.context.local.samples
        if samples is not None and account.samples is None:
            deviation = _COUNT_NOISE / min(self.settings.epsilon or 3, 8)
            account.samples = max(0.0, samples + deviation * float(secret_normal(1)))
            account.spend(deviation)
        found = mean("noisy samples", math.nan if account.samples is None else account.samples)
        self.mean_samples = None if math.isnan(found) else found

    def begin(self, round: int) -> None:
        self._noise = None

    def before_step(self, step: Step) -> None:
        optimizer, target = self._optimizer, self.settings.epsilon
        sums, terms = self._sum.take(step.optimizer)
        layers.refuse_leaks(self._suspects)
        self._buffers.refuse_changes()
        rate = self._draws.take(terms.gradients)
        noise = optimizer.noise_multiplier = self._multiplier(rate)
        step.optimizer.zero_grad()  # an optimizer leaves alone what has no gradient
        if target and self.account.epsilon(rate, noise) > target:
            return self._warn_of_the_end()
        self.account.spend_step(rate, noise)
        self._noise = noise
        batch = optimizer.expected_batch_size if optimizer.loss_reduction == "mean" else 1
        for parameter, total in zip(optimizer.params, sums, strict=True):
            exact = total.to("cpu", torch.float64, copy=True).flatten()
            noisy = add_noise(exact, noise * terms.clip).div_(batch)
            parameter.grad = torch.empty_like(parameter).copy_(noisy.view_as(parameter))

    def metrics(self) -> dict[str, float]:
        return ({"noise": self._noise} if self._noise else {}) | {"epsilon": self.account.epsilon()}

    def _multiplier(self, rate: float) -> float:
        """A target is spread evenly over the run. More noise after a crash would spoil everyone's model."""
        settings, rounds = self.settings, self.context.rounds
        if settings.epsilon and rounds:
            steps = rounds * self._local_steps
            return noise_for(settings.epsilon, settings.delta, self.account.load, rate, steps)
        if not (noise := float(settings.noise or self._optimizer.noise_multiplier)) >= 1e-6:
            raise InputError(
                f"privacy: with noise_multiplier = {noise:g} there is no guarantee. "
                "Raise it, or give join privacy.epsilon and the number of rounds."
            )
        return noise

    def _warn_of_the_end(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("decentralized").warning(
                "node %d: it has spent privacy.epsilon, so its further steps change nothing",
                self.context.node,
            )
