"""Protecting a round's update: by clipping, by noise, or by withholding one that reveals too much."""

import copy
import math
from typing import Any

import numpy as np
from torch import Tensor

from decentralized.algorithms.hooks import Step, Update
from decentralized.algorithms.parts import Context, Part
from decentralized.algorithms.privacy.secret import add_noise
from decentralized.algorithms.privacy.settings import PrivacySettings
from decentralized.errors import InputError

_FEWEST = 5  # recent values that make a quantile


class Clip(Part):
    """u ← u · min(1, C / ‖u‖), where u is what training changed. Alone it guarantees nothing."""

    _norm: float | None = None

    def begin(self, round: int) -> None:
        self._norm = None

    def protect(self, update: Update) -> Tensor | None:
        return update.rebuilt(self.clipped(update).float())

    def clipped(self, update: Update) -> Tensor:
        """In float64. An update that is not finite becomes zero: a node that failed on it would tell."""
        trained = update.trained().double()
        self._norm = float(trained.norm())
        if not math.isfinite(self._norm):
            return trained.zero_()
        return trained.mul_(self.settings.clip / max(self._norm, self.settings.clip))

    def metrics(self) -> dict[str, float]:
        return {} if self._norm is None else {"unclipped_norm": self._norm}


class Noise(Clip):
    """u ← clip(u, C) + N(0, (sC)²). Other data can move u by 2C, so the mechanism's multiplier is s / 2.

    With a target ε, each round takes an equal share of what is left. Rounds that a crash repeats thus
    make the later ones noisier, and once nothing is left the node's steps are undone.
    """

    state = ("account",)

    def __init__(self, settings: PrivacySettings, context: Context, x: Tensor) -> None:
        from decentralized.algorithms.privacy.account import (  # it takes a second to import
            Account,
            affordable,
        )

        super().__init__(settings, context, x)
        self.account = Account(settings.delta, context.local.privacy_journal)
        self._budget = affordable(settings.epsilon, settings.delta) if settings.epsilon else None
        self._noise: float | None = None

    def begin(self, round: int) -> None:
        super().begin(round)
        self._noise = None

    def protect(self, update: Update) -> Tensor | None:
        self._noise = self.settings.noise or self._share_of_budget(update.round)
        if self._noise is None:
            return None
        self.account.spend(self._noise / 2)
        return update.rebuilt(add_noise(self.clipped(update), self._noise * self.settings.clip).float())

    def metrics(self) -> dict[str, float]:
        noise = {"noise": self._noise} if self._noise else {}
        return super().metrics() | noise | {"epsilon": self.account.epsilon()}

    def _share_of_budget(self, round: int) -> float | None:
        assert self._budget and self.context.rounds
        left, rounds = self._budget - self.account.load, self.context.rounds - round + 1
        return 2 * math.sqrt(rounds / left) if rounds > 0 and left > 1e-9 * self._budget else None


class Gate(Part):
    """It is no guarantee: it stops only what the audit sees.

    The optimizer is undone along with the weights, or its momentum would take the update out later.
    """

    state = ("recent", "round", "moments")

    def __init__(self, settings: PrivacySettings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.recent: list[float] = []
        self.round = 0
        self.moments: dict[int, Any] | None = None  # the optimizer's state before that round's steps
        self._optimizer: Any = None
        self._measured: dict[str, float] = {}

    def begin(self, round: int) -> None:
        if round != self.round:
            self.round, self.moments, self._measured = round, None, {}

    def before_step(self, step: Step) -> None:
        self._optimizer = step.optimizers
        if self.settings.gated and self.moments is None:
            self.moments = copy.deepcopy(step.optimizers.state_dict()["state"])

    def protect(self, update: Update) -> Tensor | None:
        model, audit = self.context.model, self.context.local.audit
        assert model and audit
        found = audit(model.trainable(update.x), model.trainable(update.y))
        self._measured = {name: float(value) for name, value in found.items()}
        if not (self.settings.gated and found):  # a node with no data has nothing to measure
            return update.y
        if "leakage" not in found:
            raise InputError(f"privacy.gate: the audit should give a 'leakage', and gave only {list(found)}")
        leakage = self._measured["leakage"]
        passes = leakage <= self._threshold()
        self._measured["withheld"] = float(not passes)
        if math.isfinite(leakage):
            self.recent = [*self.recent, leakage][-self.settings.gate_window :]
        if not passes and self._optimizer and self.moments is not None:
            saved = {**self._optimizer.state_dict(), "state": copy.deepcopy(self.moments)}
            self._optimizer.load_state_dict(saved)
        return update.y if passes else None

    def metrics(self) -> dict[str, float]:
        return self._measured

    def _threshold(self) -> float:
        fixed = math.inf if self.settings.gate is None else self.settings.gate
        if self.settings.gate_quantile is None or len(self.recent) < _FEWEST:
            return fixed
        return min(fixed, float(np.quantile(self.recent, self.settings.gate_quantile)))
