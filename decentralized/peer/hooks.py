"""A node's parts and callbacks, in the order in which their hooks are called."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from decentralized.algorithms.corrections import Correction, WarmUp
from decentralized.algorithms.hooks import Hooks, Note, Update
from decentralized.algorithms.mixing import Aggregator, Mixing
from decentralized.algorithms.participation import Participation
from decentralized.algorithms.parts import Context
from decentralized.algorithms.privacy import privacy_parts
from decentralized.algorithms.safeguards import RUNAWAY, Damping, RunawayGuard
from decentralized.algorithms.sharing import Method
from decentralized.algorithms.sharing.aggregated import AggregatedBroadcast
from decentralized.algorithms.sharing.secure import SecureBroadcast
from decentralized.peer.settings import PeerSettings


class HookList:
    """`callbacks` get every hook too, but their state is not in `state_dict`."""

    def __init__(
        self, settings: PeerSettings, context: Context, x: Tensor, callbacks: Sequence[Hooks]
    ) -> None:
        self.mixing: Mixing = settings.mixing.part(settings.mixing, context, x)
        method: Any = SecureBroadcast if settings.is_secure else settings.sharing.part
        if method.common and isinstance(self.mixing, Aggregator):
            method = partial(AggregatedBroadcast, rule=self.mixing)
        self.sharing: Method = method(settings.sharing, context, x)
        correction = WarmUp if settings.correction.warmup else settings.correction.part
        self.correction: Correction = correction(settings.correction, context, x)
        self.privacy = privacy_parts(settings.privacy, context, x) if settings.privacy else {}
        self.participation = (
            Participation(settings.participation, context) if settings.participation else None
        )
        chosen = {"sharing": self.sharing, "mixing": self.mixing, "correction": self.correction}
        factor = getattr(settings.sharing, "guard", None)
        usual = 0.0 if self.mixing.judges else RUNAWAY  # such a rule is a defence of its own
        self.guard, self.damping = RunawayGuard(usual if factor is None else factor), Damping()
        self._saved = {**chosen, **self.privacy, "guard": self.guard, "damping": self.damping}
        self.all: list[Hooks] = [
            *filter(None, [self.participation]),
            *self.privacy.values(),
            *callbacks,
            *chosen.values(),
            *settings.mixing.gauges(context, x),
        ]
        protectors = (
            settings.correction.part if part is self.correction else type(part) for part in self.all
        )
        self.protects = any(kind.protect is not Hooks.protect for kind in protectors)

    @property
    def learner(self) -> Correction:
        """The correction itself, also while it warms up."""
        return self.correction.correction if isinstance(self.correction, WarmUp) else self.correction

    def why_layers_are_fixed(self) -> str | None:
        """The setting that keeps the shared vector from growing, if any does."""
        if self.privacy:
            return "[privacy]"
        if not self.sharing.common:
            return "a sharing method other than 'broadcast'"
        return "this correction" if set(self.learner.state) - {"shift"} else None

    def begin(self, round: int) -> None:
        for part in self.all:
            part.begin(round)

    def protect(self, round: int, x: Tensor, y: Tensor, shifted: bool) -> Tensor:
        """The y to go on with, which is x if a part withholds the update."""
        shift = self.correction.shift if shifted or self.privacy else None
        shift = shift if shift is None else shift.cpu().float()
        for part in self.all:
            if (passed := part.protect(Update(round, x, y, shift))) is None:
                return x
            y = passed
        return y

    def note(self, change: Tensor) -> Note:
        return {key: value for part in self.all for key, value in part.note(change).items()}

    def hear(self, notes: Mapping[int, Note]) -> None:
        for part in self.all:
            part.hear(notes)

    def metrics(self) -> dict[str, float]:
        return {name: value for part in self.all for name, value in part.metrics().items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._saved.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._saved.items():
            part.load_state_dict(state[name])
