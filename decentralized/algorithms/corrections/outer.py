"""An optimizer on top of the rounds, as a server would run it."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from decentralized import usercode
from decentralized.algorithms.corrections.base import Correction
from decentralized.algorithms.optimizers import needs_closure, optimizer_named
from decentralized.algorithms.parts import Context
from decentralized.errors import InputError

_SGD = {"lr": 1.0, "momentum": 0.5}  # with no momentum, this is plain mixing


class Outer(Correction):
    """Any torch optimizer takes x − Σ_j W_ij y_j, clipped, as its gradient."""

    class Settings(Correction.Settings):
        optimizer: str = "sgd"
        """Any class of `torch.optim` that needs no closure, or `file.py:function`."""
        lr: float | None = Field(None, gt=0)
        """Its learning rate; by default 1 for `sgd`, and else torch's."""
        options: dict[str, Any] | None = None
        """More arguments of the optimizer. `sgd` has a `momentum` of 0.5 unless you give one."""
        clip: float | None = Field(None, gt=0)
        """The longest that its gradient may be."""

        def optimizing(self, parameter: Tensor) -> torch.optim.Optimizer:
            key = "correction.optimizer"
            find = usercode.load_function if usercode.is_reference(self.optimizer) else optimizer_named
            kind: Any = find(self.optimizer, key)
            arguments = {**(_SGD if kind is torch.optim.SGD else {}), **(self.options or {})}
            arguments |= {"lr": self.lr} if self.lr else {}
            return kind(
                [parameter], **{k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
            )

        @model_validator(mode="after")
        def _takes_a_step(self) -> Self:
            parameter = torch.zeros(2, device="cpu")
            parameter.grad = torch.ones_like(parameter)
            try:
                optimizer = self.optimizing(parameter)
                if needs_closure(optimizer):
                    raise ValueError("it needs a loss, and a round gives only a gradient")
                optimizer.step()
            except InputError:
                raise
            except (TypeError, ValueError, IndexError, RuntimeError, AssertionError) as error:
                raise InputError(f"correction.optimizer: {self.optimizer} cannot be used: {error}") from None
            return self

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self._x = x.clone()
        self._optimizer = settings.optimizing(self._x)

    def steer(self, before: Tensor, mixed: Tensor) -> Tensor:
        self._x.copy_(before).grad = before - mixed
        if self.settings.clip:
            torch.nn.utils.clip_grad_norm_(self._x, self.settings.clip)
        self._optimizer.step()
        return self._x

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._optimizer.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(copy.deepcopy(dict(state)))
