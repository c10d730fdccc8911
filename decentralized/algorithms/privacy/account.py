"""The privacy that a node has spent, by Opacus's analysis of Rényi DP.

A Gaussian mechanism whose noise is z times its sensitivity has the divergence α/(2z²) at any order α. So any
series of them equals one whose 1/z² is their sum, the load. Steps on Poisson samples have no such closed
form, and are counted by their sampling rate and noise.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from scipy import optimize

from decentralized.algorithms.parts import Journal
from decentralized.algorithms.privacy.wrapped import import_opacus
from decentralized.errors import InputError

_RDP = import_opacus().accountants.analysis.rdp
_WHOLE_ORDERS = np.array([*range(2, 25), *np.geomspace(28, 1024, 18).round()])
ORDERS = np.union1d(1 + np.geomspace(0.02, 1000, 120), _WHOLE_ORDERS)
_LOGS = math.log(1e-6), math.log(1e12)  # of the noise multipliers that a search may find


class Spent(BaseModel):
    """An account as it is stored."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    load: NonNegativeFloat
    steps: list[tuple[Annotated[float, Field(gt=0, le=1)], PositiveFloat, PositiveInt]] = []
    """Each sampling rate and noise multiplier, with its number of steps."""
    samples: NonNegativeFloat | None = None
    """The node's number of samples with noise. It is drawn once, so that it costs once."""


class Account:
    """It never goes back: a round that is repeated after a crash was shown twice, with other noise."""

    def __init__(self, delta: float, journal: Journal | None) -> None:
        self.delta, self._journal = delta, journal
        self.load = 0.0
        self.samples: float | None = None
        self._steps = Counter[tuple[float, float]]()
        self._sampled = np.zeros(len(ORDERS))  # the divergences of those steps
        if journal and (kept := journal.read(Spent.model_validate)):
            self._raise_to(kept)

    def spend(self, multiplier: float) -> None:
        """On a Gaussian mechanism. Call it before the result leaves."""
        self.load += multiplier**-2
        self._write()

    def spend_step(self, rate: float, multiplier: float) -> None:
        self._steps[rate, multiplier] += 1
        self._sampled += _divergences(rate, multiplier)
        self._write()

    def epsilon(self, *step: float) -> float:
        """So far, or after one more `step` with that rate and multiplier."""
        sampled = self._sampled + (_divergences(*step) if step else 0)
        return _epsilon(self.load, sampled, self.delta) if self.load or self._steps or step else 0.0

    def state_dict(self) -> dict[str, Any]:
        steps = [[*kind, count] for kind, count in self._steps.items()]
        return {"load": self.load, "steps": steps, "samples": self.samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._raise_to(Spent.model_validate(state)) and self._journal:  # one that was kept is never behind
            logging.getLogger(__name__).warning(
                "this node's privacy.json is missing or older than its saved state, "
                "so epsilon leaves out any round that was run after the state was saved"
            )
            self._write()

    def _raise_to(self, spent: Spent) -> bool:
        """Returns whether the account was behind."""
        missing = Counter({(rate, noise): count for rate, noise, count in spent.steps}) - self._steps
        was_behind = bool(missing) or spent.load > self.load
        counted_twice = None not in (self.samples, spent.samples) and self.samples != spent.samples
        self.load = self.load + spent.load if counted_twice else max(self.load, spent.load)
        self._steps += missing
        self._sampled += sum(count * _divergences(*kind) for kind, count in missing.items())
        self.samples = spent.samples if self.samples is None else self.samples
        return was_behind

    def _write(self) -> None:
        if self._journal:
            self._journal.write(self.state_dict())


def require_reachable(epsilon: float, delta: float) -> None:
    """With some room for steps: at the accountant's floor itself, the noise would be endless."""
    if epsilon < (least := 1.1 * _epsilon(0.0, 0.0, delta)):
        raise InputError(
            f"privacy.epsilon: no noise reaches {epsilon:g} at delta = {delta:g}. "
            f"Raise epsilon to {math.ceil(1000 * least) / 1000:g} or more, or raise delta."
        )


def affordable(epsilon: float, delta: float) -> float:
    """The highest load that stays within (ε, δ)."""
    return _least_noise(lambda multiplier: _epsilon(multiplier**-2, 0.0, delta), epsilon) ** -2


@lru_cache
def noise_for(epsilon: float, delta: float, load: float, rate: float, steps: int) -> float:
    """The least multiplier with which so many steps, on top of `load`, stay within (ε, δ)."""
    return _least_noise(lambda noise: _epsilon(load, steps * _divergences(rate, noise), delta), epsilon)


def _least_noise(spent: Callable[[float], float], epsilon: float) -> float:
    def excess(log: float) -> float:
        return math.log(max(spent(math.exp(log)), 1e-300) / epsilon)

    if excess(_LOGS[1]) >= 0:  # an earlier life has spent it all
        return math.exp(_LOGS[1])
    return math.exp(optimize.brentq(excess, *_LOGS, xtol=1e-5) + 1e-4)  # on the safe side of the root


@lru_cache
def _divergences(rate: float, multiplier: float) -> np.ndarray:
    """Opacus's series for other orders than whole ones may fail or never end. (α − 1) times the divergence
    is convex in α, so a straight line bounds it in between. So does the step with no sampling.
    """
    whole = _RDP.compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=_WHOLE_ORDERS.tolist())
    between = np.interp(ORDERS, [1, *_WHOLE_ORDERS], [0, *(whole * (_WHOLE_ORDERS - 1))]) / (ORDERS - 1)
    return between.clip(0, ORDERS / (2 * multiplier**2))


def _epsilon(load: float, sampled: np.ndarray | float, delta: float) -> float:
    divergences = ORDERS * load / 2 + sampled
    # An endless one at each end, or Opacus would warn whenever the best order is the first or the last.
    orders, padded = np.pad(ORDERS, 1, "edge"), np.pad(divergences, 1, constant_values=math.inf)
    epsilon, _ = _RDP.get_privacy_spent(orders=orders, rdp=padded, delta=delta)
    return max(0.0, float(epsilon))
