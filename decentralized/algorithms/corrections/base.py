"""The Correction interface: what changes the local steps, or follows the mix."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from pydantic import NonNegativeInt
from torch import Tensor

from decentralized.algorithms.hooks import Mean, Note, Step, Update
from decentralized.algorithms.parts import Context, Part


class Mixed(NamedTuple):
    """How a round ended."""

    before: Tensor  # x, from which its local steps started
    after: Tensor  # the next x
    pull: Tensor  # what mixing added to the node's own side
    tracked: Tensor | None  # Σ_j W_ij (z_j − z_i), for a correction that `tracks`
    held: float = 0.0  # nodes have finished, so this part of what stands in for them should not fade


class Correction(Part):
    """This one corrects nothing.

    A correction moves the model by `shift` over the course of a round, a K-th after each of its K
    steps. Under SGD that equals adding −shift / (Kη) to the gradient, and it needs no η, so it works
    with any optimizer and schedule.
    """

    class Settings(Part.Settings):
        warmup: NonNegativeInt | None = None
        """Rounds at the start in which the correction is off."""

    sums_pulls: ClassVar[bool] = False  # so views must be whole, and both ends of a link must agree
    tracks: ClassVar[bool] = False  # z = y − x travels too, whole
    steers: ClassVar[bool] = False  # the next x is not the mixed model

    shift: Tensor | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.steers = cls.steer is not Correction.steer

    @property
    def acting(self) -> "Correction":
        return self

    def steer(self, before: Tensor, mixed: Tensor) -> Tensor:
        """The next x, given the last one and the mixed model."""
        return mixed

    def follow(self, mixed: Mixed) -> None:
        """Learn from the round."""

    def forget(self) -> None:
        """Drop what it has learnt: the weights were set, the steps have stopped, or the node is alone."""
        if self.shift is not None:
            self.shift.zero_()


class WarmUp(Correction):
    """No correction for the first `warmup` rounds. The real one then starts from its initial state."""

    state = ("correction",)

    def __init__(self, settings: Correction.Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.correction: Correction = settings.part(settings, context, x)
        self._acting = self._idle = Correction(settings, context, x)

    @property
    def shift(self) -> Tensor | None:  # type: ignore[override]
        return self._acting.shift

    @property
    def acting(self) -> Correction:
        return self._acting

    @property
    def pace(self) -> float:  # type: ignore[override]
        return self._acting.pace

    def meet(self, mean: Mean) -> None:
        self.correction.meet(mean)

    def begin(self, round: int) -> None:
        self._acting = self.correction if round > self.settings.warmup else self._idle
        self._acting.begin(round)

    def before_step(self, step: Step) -> None:
        self._acting.before_step(step)

    def on_gradients(self, step: Step) -> None:
        self._acting.on_gradients(step)

    def after_step(self, step: Step) -> None:
        self._acting.after_step(step)

    def protect(self, update: Update) -> Tensor | None:
        return self._acting.protect(update)

    def note(self, change: Tensor) -> Note:
        return self._acting.note(change)

    def hear(self, notes: Mapping[int, Note]) -> None:
        self._acting.hear(notes)

    def steer(self, before: Tensor, mixed: Tensor) -> Tensor:
        return self._acting.steer(before, mixed)

    def follow(self, mixed: Mixed) -> None:
        self._acting.follow(mixed)

    def forget(self) -> None:
        self._acting.forget()

    def metrics(self) -> dict[str, float]:
        return self._acting.metrics()
