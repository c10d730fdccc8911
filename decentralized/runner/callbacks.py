"""What an experiment does around its steps and rounds, beyond what every peer can."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.attacks import Collude, Reverse
from decentralized.algorithms.hooks import Step, Update
from decentralized.peer.callback import Callback
from decentralized.peer.loop import save_into
from decentralized.peer.peer import Peer
from decentralized.runner.tables import FaultySettings, GradientSettings, ScheduleSettings, rate_by_round
from decentralized.tasks.supervised import Apfl
from decentralized.tasks.training import SampleTask


class RateSchedule(Callback):
    def __init__(self, settings: ScheduleSettings, rounds: int, optimizer: torch.optim.Optimizer) -> None:
        self._share, self._optimizer = rate_by_round(settings, rounds), optimizer

    def begin(self, round: int) -> None:
        self.pace = self._share(round)

    def metrics(self) -> dict[str, float]:
        return {"lr": float(self._optimizer.param_groups[0]["lr"]) * self.pace}


class GradientClip(Callback):
    def __init__(self, settings: GradientSettings) -> None:
        self._clip = settings.clip
        self._norms: list[torch.Tensor] = []

    def begin(self, round: int) -> None:
        self._norms = []

    def on_gradients(self, step: Step) -> None:
        parameters = [parameter for group in step.optimizer.param_groups for parameter in group["params"]]
        self._norms.append(torch.nn.utils.clip_grad_norm_(parameters, self._clip))

    def metrics(self) -> dict[str, float]:
        return {"gradient_norm": float(max(self._norms))} if self._norms else {}


class Replay(Callback):
    """Steps on trusted data, after the mix. What they change travels with the next round's update."""

    def __init__(self, task: SampleTask) -> None:
        self._task = task

    def after_round(self, peer: Peer) -> None:
        peer.log(self._task.replay(peer.round))


class Personalization(Callback):
    """Steps for a private model, after the mix."""

    state = ("personal",)

    def __init__(self, personal: Apfl, validate_every: int) -> None:
        self.personal, self._every = personal, validate_every

    def after_round(self, peer: Peer) -> None:
        self.personal.train()
        if peer.round % self._every == 0:
            self._validate(peer)

    def finish(self, peer: Peer) -> None:
        if peer.round % self._every:
            self._validate(peer)
        if peer.folder:
            save_into(peer.folder / "personal", self.personal.save)

    def _validate(self, peer: Peer) -> None:
        peer.log({f"personal_{name}": value for name, value in self.personal.validate().items()})


class Sabotage(Callback):
    """A node that harms the others, to see how well a mixing rule bears it.

    In place of its update u it takes −f u (flip), f u (scale), or u plus noise of length f ‖u‖.
    """

    def __init__(self, settings: FaultySettings, node: int, seed: int) -> None:
        self._kind, self._seed = settings.kind, [seed, node]
        self._factor = settings.strength

    def protect(self, update: Update) -> Tensor | None:
        trained = update.trained()
        if self._kind == "noise":
            draw = np.random.default_rng([*self._seed, update.round])
            noise = torch.from_numpy(draw.standard_normal(len(trained), np.float32))
            return update.rebuilt(trained + noise * (self._factor * trained.norm() / noise.norm()))
        return update.rebuilt(trained * (-self._factor if self._kind == "flip" else self._factor))


class Reversal(Reverse, Callback):
    """As a callback, its state is saved."""


class Collusion(Collude, Callback):
    """As a callback, its state is saved."""


class TrainLoss(Callback):
    """Remembers it through the rounds that the node sits out."""

    state = ("latest",)
    latest: float | None = None

    def after_steps(self, metrics: Mapping[str, float]) -> None:
        self.latest = metrics.get("train_loss", self.latest)
