"""The sum of a batch's gradients, each example's clipped by itself, for any model and loss."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np
import torch
from opacus.grad_sample import GradSampleHooksFastGradientClipping
from opacus.optimizers import DPOptimizer
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

Losses = Callable[[np.ndarray], Tensor]
"""One loss for each of the rows."""


class Clipping:
    """Opacus's ghost clipping takes many rows at once, but misjudges some models without a word: those that
    mix a batch's examples, or fold it into another axis. So it is used only if on the `trial` rows it
    finds the norms that they have one by one. Any other model gets one row at a time.
    """

    def __init__(self, model: nn.Module, optimizer: DPOptimizer, losses: Losses, trial: np.ndarray) -> None:
        self._optimizer, self._losses, self._parameters = optimizer, losses, optimizer.params
        self._ghost = self._tried_ghost(model, trial) if len(trial) > 1 else None

    @property
    def is_batched(self) -> bool:
        return self._ghost is not None

    def start(self) -> None:
        self._optimizer.zero_grad(set_to_none=True)
        for parameter in self._parameters:
            parameter.summed_grad = torch.zeros_like(parameter)

    def add(self, rows: np.ndarray) -> Tensor:
        """Returns their losses. A gradient that is not finite counts as zero, since a failure would tell."""
        if self._ghost:
            losses = self._backward_together(self._ghost, rows)
            if _is_finite(sums := self._gradients()):
                for parameter, total in zip(self._parameters, sums, strict=True):
                    parameter.summed_grad += total
                return losses
        return torch.cat([self._add_alone(row) for row in rows[:, None]])

    def step(self) -> None:
        """All rows are in the sum already."""
        for parameter in self._parameters:
            parameter.grad_sample = parameter.new_empty(0, *parameter.shape)
        self._optimizer.step()

    def _add_alone(self, row: np.ndarray) -> Tensor:
        loss = self._backward_alone(row)
        if _is_finite(gradients := self._gradients()):
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad_sample = gradient[None]
            self._optimizer.clip_and_accumulate()
        return loss

    def _backward_alone(self, row: np.ndarray) -> Tensor:
        self._optimizer.original_optimizer.zero_grad()
        (loss := self._losses(row)).sum().backward()
        return loss.detach()

    def _backward_together(self, ghost: GradSampleHooksFastGradientClipping, rows: np.ndarray) -> Tensor:
        ghost.enable_hooks()
        losses = self._losses(rows)
        DPTensorFastGradientClipping(ghost, self._optimizer.original_optimizer, losses, "sum").backward()
        ghost.disable_hooks()  # replay and a personal model take plain steps
        return losses.detach()

    def _gradients(self) -> list[Tensor]:
        return [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self._parameters]

    def _tried_ghost(self, model: nn.Module, rows: np.ndarray) -> GradSampleHooksFastGradientClipping | None:
        warnings.filterwarnings("ignore", "Full backward hook is firing")  # as it does for any first layer
        with ExitStack() as undo:
            for layer in model.modules():
                if getattr(layer, "inplace", None) is True:  # it would overwrite what the hooks need
                    layer.inplace = False  # type: ignore[assignment]
                if isinstance(layer, _DropoutNd):
                    undo.callback(layer.train, layer.training)
                    layer.eval()
            true, ghost = torch.stack([self._norm_alone(row) for row in rows[:, None]]), None
            with suppress(Exception):  # Opacus fails in many ways on layers that it does not know
                ghost = GradSampleHooksFastGradientClipping(
                    model, loss_reduction="sum", max_grad_norm=self._optimizer.max_grad_norm
                )
                self._backward_together(ghost, rows)
                if true.all() and torch.allclose(ghost.per_sample_gradient_norms.float(), true, 1e-4, 0):
                    return ghost
            if ghost:
                ghost.cleanup()
        return None

    def _norm_alone(self, row: np.ndarray) -> Tensor:
        self._backward_alone(row)
        return nn.utils.get_total_norm(self._gradients()).float()


def _is_finite(gradients: list[Tensor]) -> bool:
    return bool(nn.utils.get_total_norm(gradients).isfinite())
