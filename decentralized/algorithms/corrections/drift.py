"""Corrections for data that differs between nodes, where each drifts toward its own optimum."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from decentralized.algorithms.corrections.base import Correction, Mixed
from decentralized.algorithms.flat import real
from decentralized.algorithms.hooks import Mean, Step
from decentralized.algorithms.parts import Context
from decentralized.compiled import Floats, FloatsOut, compiled, floats
from decentralized.errors import InputError, WireError

_PROMPT = 3  # rounds until a neighbour answers; a slower link books less, or the correction would oscillate


class Shifting(Correction):
    shift: Tensor
    state = resident = ("shift",)

    def __init__(self, settings: Correction.Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.shift = torch.zeros_like(x)


class Drift(Shifting):
    """Go where the neighbours keep pulling, before they have to. It costs no bytes.

        c = (1 − λ) c + κ Σ_j W_ij (x̂_j − x̂_i)

    The c of all nodes sum to zero. A node that leaves takes its part along, and λ lets that fade.
    """

    class Settings(Correction.Settings):
        kappa: float = Field(0.5, gt=0, le=1)
        """κ: higher corrects sooner, and oscillates sooner. The default is 0.1 under `broadcast`, and 0.3
        under `delta`."""
        leak: float = Field(0.01, ge=0, lt=1)
        """λ: higher damps oscillation, and leaves more drift. The default is 0.02 under `broadcast` and
        `delta`."""

    sums_pulls = True

    def follow(self, mixed: Mixed) -> None:
        keep = 1 - self.settings.leak * (1 - mixed.held)
        _fade_and_add(self.shift.numpy(), keep, floats(mixed.pull), self.settings.kappa)


@compiled("contract")
def _fade_and_add(c: FloatsOut, keep: float, pull: Floats, kappa: float) -> None:
    assert len(c) == len(pull)
    for i in range(len(c)):
        c[i] = kappa * pull[i] + keep * c[i]


class Tracking(Shifting):
    """Gradient tracking with local steps (K-GT). It sends z whole, beside the model.

    z = y − x;  c = (1 − λ) c + Σ_j W_ij (z_j − z_i)
    """

    class Settings(Correction.Settings):
        leak: float = Field(0.01, ge=0, lt=1)
        """λ, the share of the correction that fades in each round."""

    tracks = True

    def follow(self, mixed: Mixed) -> None:
        assert mixed.tracked is not None
        self.shift.mul_(1 - self.settings.leak).add_(mixed.tracked)


class Momentum(Shifting):
    """Quasi-global momentum: keep going the way that the mixed model went.

    v = β v + (1 − β)(x′ − x), and the shift is β v
    """

    class Settings(Correction.Settings):
        beta: float = Field(0.9, ge=0, lt=1)
        """β, the share of the momentum that a round keeps."""

    def follow(self, mixed: Mixed) -> None:
        beta = self.settings.beta
        self.shift.mul_(beta).add_(mixed.after - mixed.before, alpha=beta * (1 - beta))


class DriftBalance:
    """It keeps the node's own side of up to `depth` past rounds."""

    def __init__(self, node: int, length: int, depth: int) -> None:
        self.entries: list[tuple[int, int, float]] = []  # neighbour, its round, weight; for the next message
        self._node, self._depth = node, depth
        self._own: dict[int, Tensor] = {}
        self._theirs: dict[int, tuple[int, Tensor]] = {}
        self._answered: dict[int, int] = {}  # the latest of this node's rounds that each has compared with
        self._owed = torch.zeros(length, device="cpu")

    def hear(self, neighbour: int, round: int, entries: Any) -> None:
        """Book what a neighbour says of its last round, before its new message replaces that round's view."""
        if not isinstance(entries, list):
            raise WireError("a round's message with no drift balance")
        for entry in entries:
            match entry:
                case [self._node, int() as compared, float() as weight] if 0 <= weight <= 1 and compared >= 0:
                    self._answered[neighbour] = compared
                    seen, view = self._theirs.pop(neighbour, (None, None))
                    if view is not None and seen == round - 1 and compared in self._own:
                        self._owed.add_(view - self._own[compared], alpha=weight)

    def see(self, neighbour: int, round: int, view: Tensor) -> None:
        self._theirs[neighbour] = round, view

    def book(self, round: int, own: Tensor, weights: Mapping[int, float]) -> Tensor:
        """This round's half pulls toward the neighbours just heard, and what they have booked since."""
        booked, self._owed, self.entries = self._owed, torch.zeros_like(own), []
        for neighbour in sorted(weights.keys() & self._theirs.keys()):
            theirs, view = self._theirs[neighbour]
            delay = round - self._answered.setdefault(neighbour, round)
            weight = weights[neighbour] / 2 * _PROMPT / max(delay, _PROMPT)
            booked.add_(view - own, alpha=weight)
            self.entries.append((neighbour, theirs, weight))
        self._own[round] = own.clone()
        oldest = max(round - self._depth, min(self._answered.values(), default=0))
        self._own = {kept: vector for kept, vector in self._own.items() if kept >= oldest}
        return booked


class Proximal(Correction):
    """FedProx: add (μ_i / 2) ‖y − x‖² to the loss, with μ_i = μ or μ h_i / mean(h)."""

    class Settings(Correction.Settings):
        mu: NonNegativeFloat | list[NonNegativeFloat] = 0.1
        """μ, or one for each node: higher holds the local steps closer to where they began."""
        scale: Literal["heterogeneity"] | None = None
        """Multiply each node's μ by its heterogeneity h, over the mean h of all nodes."""
        power: float | None = Field(None, gt=0, le=8)
        """h is the standard deviation of the node's class counts to this power; by default 0.8."""
        proportions: bool | None = None
        """Compute h from the classes' shares in place of their counts."""

        def needs(self) -> dict[str, str]:
            return {"class_counts": "correction.scale = 'heterogeneity'"} if self.scale else {}

        def check_nodes(self, nodes: int) -> None:
            if isinstance(self.mu, list) and len(self.mu) != nodes:
                raise InputError(f"correction.mu: has {len(self.mu)} numbers for {nodes} nodes")

    needs_optimizer = True

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.mu = settings.mu[context.node] if isinstance(settings.mu, list) else settings.mu
        self._anchors: list[Tensor] = []  # x, on the model's device

    def meet(self, mean: Mean) -> None:
        if self.settings.scale:
            own = self.context.local.heterogeneity(self.settings.power, self.settings.proportions)
            if typical := mean("heterogeneity", own):
                self.mu *= own / typical

    def begin(self, round: int) -> None:
        self._anchors = []

    def on_gradients(self, step: Step) -> None:
        tensors = step.weights.tensors
        self._anchors = self._anchors or [
            piece.to(real(tensor)) for tensor, piece in zip(tensors, step.weights.split(step.x), strict=True)
        ]
        trained = step.trained()
        for tensor, anchor in zip(tensors, self._anchors, strict=True):
            if tensor.grad is None or tensor not in trained:
                continue
            if tensor.grad.is_sparse:
                raise InputError("correction.method = 'proximal' needs dense gradients: drop sparse=True")
            real(tensor.grad).add_(real(tensor) - anchor, alpha=self.mu)
