"""Privacy for each example: DP-SGD, with Opacus's clipping and sampling."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from decentralized.algorithms.hooks import Mean, Step
from decentralized.algorithms.parts import Context, Part
from decentralized.algorithms.privacy import layers
from decentralized.algorithms.privacy.account import Account, noise_for
from decentralized.algorithms.privacy.sampling import Draws
from decentralized.algorithms.privacy.secret import add_noise, secret_normal
from decentralized.algorithms.privacy.settings import PrivacySettings
from decentralized.algorithms.privacy.wrapped import import_opacus
from decentralized.errors import InputError, NodeError

_OPACUS = import_opacus()
_GHOST = _OPACUS.optimizers.DPOptimizerFastGradientClipping
# The others adapt the clip to the data with noise of their own, or span several processes.
_KNOWN = _OPACUS.optimizers.DPOptimizer, _OPACUS.optimizers.DPPerLayerOptimizer, _GHOST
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
        self._draws, self._suspects = Draws(), layers.suspects(model)
        self._clipper = _ghost_clipper(model) if isinstance(self._optimizer, _GHOST) else None
        self._noise: float | None = None
        self._has_warned = False
        if type(self._optimizer) not in _KNOWN:
            raise InputError(
                f"privacy.unit = 'example' cannot account for a {type(self._optimizer).__name__}. "
                "Give make_private clipping='flat' or 'per_layer', and a model in one process."
            )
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
        self._require_clipped(step.optimizer)
        layers.refuse_leaks(self._suspects)
        rate = self._draws.take()
        noise = optimizer.noise_multiplier = self._multiplier(rate)
        step.optimizer.zero_grad()  # an optimizer leaves alone what has no gradient
        if target and self.account.epsilon(rate, noise) > target:
            return self._warn_of_the_end()
        self.account.spend_step(rate, noise)
        self._noise = noise
        batch = optimizer.expected_batch_size if optimizer.loss_reduction == "mean" else 1
        for parameter in optimizer.params:
            total = parameter.summed_grad.to("cpu", torch.float64, copy=True).flatten()
            parameter.summed_grad = None  # it is good for one step
            noisy = add_noise(total, noise * optimizer.max_grad_norm).div_(batch)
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

    def _require_clipped(self, stepping: torch.optim.Optimizer) -> None:
        optimizer, clipper = self._optimizer, self._clipper
        sums = [getattr(parameter, "summed_grad", None) for parameter in optimizer.params]
        if stepping is not optimizer.original_optimizer or any(total is None for total in sums):
            raise NodeError(
                f"this step of {type(stepping).__name__} has passed Opacus by, so it would leave with no "
                "privacy. Train the model only through the optimizer that make_private returns."
            )
        if optimizer.accumulated_iterations > 1:
            raise NodeError("a private step takes one batch. To take it in parts, use a BatchMemoryManager.")
        if clipper:
            norms, clipper._per_sample_gradient_norms = clipper._per_sample_gradient_norms, None
            is_fixed = not hasattr(optimizer, "_adjusted_noise_multiplier")
            if norms is None or clipper.max_grad_norm != optimizer.max_grad_norm or not is_fixed:
                raise NodeError(
                    "this step's gradients were not clipped to a fixed max_grad_norm. With "
                    "grad_sample_mode='ghost', take the loss from the criterion that make_private returns."
                )

    def _warn_of_the_end(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("decentralized").warning(
                "node %d: it has spent privacy.epsilon, so its further steps change nothing",
                self.context.node,
            )


def _ghost_clipper(model: torch.nn.Module) -> Any:
    """It is known only to the layers that it has put hooks on."""
    owners = (getattr(hook, "__self__", None) for m in model.modules() for hook in m._forward_hooks.values())
    kind = _OPACUS.grad_sample.GradSampleHooksFastGradientClipping
    if clipper := next((owner for owner in owners if isinstance(owner, kind)), None):
        return clipper
    raise InputError(
        "join: the optimizer is Opacus's, but the model is not the one that make_private returned"
    )
