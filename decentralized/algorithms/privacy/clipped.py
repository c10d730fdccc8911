"""Following Opacus's clipping: a step's sum must hold nothing but gradients of a known length."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from decentralized.algorithms.privacy.wrapped import import_opacus
from decentralized.errors import InputError, NodeError

_OPACUS = import_opacus()
_GHOST, _PER_LAYER = (
    _OPACUS.optimizers.DPOptimizerFastGradientClipping,
    _OPACUS.optimizers.DPPerLayerOptimizer,
)
# The others adapt the clip to the data with noise of their own, or span several processes.
_KNOWN = _OPACUS.optimizers.DPOptimizer, _PER_LAYER, _GHOST


class Terms(NamedTuple):
    """Of a sum: how many gradients it has, and the longest that one can be."""

    gradients: int = 0
    clip: float = 0.0


class ClippedSum:
    """Opacus calls `pre_step` to add each part of a batch to the sum, so this takes that method's place."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        if type(optimizer) not in _KNOWN:
            raise InputError(
                f"privacy.unit = 'example' cannot account for a {type(optimizer).__name__}. "
                "Give make_private clipping='flat' or 'per_layer', and a model in one process."
            )
        self._optimizer, self._terms = optimizer, Terms()
        self._ghost = _ghost_clipper(model) if isinstance(optimizer, _GHOST) else None
        optimizer.pre_step = self._add_part

    def take(self, stepping: torch.optim.Optimizer) -> tuple[list[Tensor], Terms]:
        """The sum for each of the optimizer's `params`. It is good for one step."""
        optimizer, terms, self._terms = self._optimizer, self._terms, Terms()
        sums: list[Any] = [getattr(parameter, "summed_grad", None) for parameter in optimizer.params]
        if stepping is not optimizer.original_optimizer or any(total is None for total in sums):
            raise NodeError(
                f"this step of {type(stepping).__name__} has passed Opacus by, so it would leave with no "
                "privacy. Train the model only through the optimizer that make_private returns."
            )
        if optimizer.accumulated_iterations > 1:
            raise NodeError("a private step takes one batch. To take it in parts, use a BatchMemoryManager.")
        if not 0 < terms.clip < math.inf:
            raise NodeError(
                "this step's gradients were not clipped to a fixed max_grad_norm. With "
                "grad_sample_mode='ghost', take the loss from the criterion that make_private returns, "
                "and unfreeze no layer after that call."
            )
        for parameter in optimizer.params:
            parameter.summed_grad = None
        return sums, terms

    def _add_part(self, *closure: Any) -> bool:
        part = self._ghost_part(self._ghost) if self._ghost else self._plain_part()
        self._terms = Terms(self._terms.gradients + part.gradients, max(self._terms.clip, part.clip))
        return type(self._optimizer).pre_step(self._optimizer, *closure)

    def _plain_part(self) -> Terms:
        """What is not finite counts as zero, since a node that failed on one example would tell of it."""
        optimizer = self._optimizer
        gradients = [each.nan_to_num_(0, 0, 0) for each in optimizer.grad_samples]
        clips = optimizer.max_grad_norms if isinstance(optimizer, _PER_LAYER) else [optimizer.max_grad_norm]
        return Terms(max(map(len, gradients), default=0), math.hypot(*clips))

    def _ghost_part(self, ghost: Any) -> Terms:
        norms, ghost._per_sample_gradient_norms = ghost._per_sample_gradient_norms, None
        is_whole = set(self._optimizer.params) <= set(ghost.trainable_parameters)
        if norms is None or not is_whole or hasattr(self._optimizer, "_adjusted_noise_multiplier"):
            return Terms(clip=math.inf)
        return Terms(len(norms), float(ghost.max_grad_norm))


def _ghost_clipper(model: nn.Module) -> Any:
    """It is known only to the layers that it has put hooks on."""
    owners = (getattr(hook, "__self__", None) for m in model.modules() for hook in m._forward_hooks.values())
    kind = _OPACUS.grad_sample.GradSampleHooksFastGradientClipping
    if clipper := next((owner for owner in owners if isinstance(owner, kind)), None):
        return clipper
    raise InputError(
        "join: the optimizer is Opacus's, but the model is not the one that make_private returned"
    )
