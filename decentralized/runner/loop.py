"""An experiment's loop. It is a client of `join`, and uses nothing that the user's own loop could not."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from decentralized.algorithms.privacy.settings import PrivacySettings
from decentralized.peer.callback import Callback
from decentralized.peer.join import connect, join
from decentralized.peer.peer import Peer
from decentralized.peer.settings import PeerSettings
from decentralized.peer.tables import ConsolidateSettings
from decentralized.records.summary import SCORES
from decentralized.runner.basis import WithBasis, require_known_scale, require_same_basis
from decentralized.runner.callbacks import (
    Collusion,
    GradientClip,
    Personalization,
    RateSchedule,
    Replay,
    Reversal,
    Sabotage,
    TrainLoss,
)
from decentralized.runner.experiment import Experiment
from decentralized.tasks import Task, Workload


def run_experiment(experiment: Experiment, settings: PeerSettings, workload: Workload, node: int) -> None:
    connection = connect(network=settings.network)
    task: Any = workload.task(node, connection.all_gather)  # the experiment has checked what it can do
    basis = task.describe() | workload.facts(node)
    if folder := connection.config.folder:
        require_same_basis(folder, basis)
        if experiment.scales_by_ranges():
            require_known_scale(folder)
    run, needs, train_loss = experiment.run, settings.needs(), TrainLoss()
    if validation := experiment.validation(settings):
        task.hold_out(validation.fraction, validation.samples)
    callbacks = [*_callbacks(experiment, validation.every if validation else 1, task, node), train_loss]
    training = _training(task, settings.privacy)
    with join(
        task.model,
        training.optimizer,
        local_steps=max(1, training.steps),
        auto_sync=False,
        sharing=settings.sharing,
        mixing=settings.mixing,
        correction=settings.correction,
        privacy=settings.privacy,
        participation=settings.participation,
        validation=validation,
        checkpoint=run.checkpoint,
        log=run.log,
        init=run.init,
        rounds=run.rounds,
        stateful=WithBasis(task, basis),
        callbacks=callbacks,
        save=task.save,
        private=settings.private,
        samples=training.samples,
        class_counts=task.class_counts() if "class_counts" in needs else None,
        loss=lambda: train_loss.latest,
        validate=task.validate if validation else None,
        audit=getattr(task, "audit", None),
        connection=connection,
    ) as peer:
        train = task.train if training is task else partial(training.train, peer.mean_samples)
        while not peer.done:
            peer.sync(train() if peer.trains else None)
            if not peer.done and peer.round % experiment.tables.eval.every == 0:
                _evaluate(peer, task)
            peer.checkpoint()
        peer.finish()
        _evaluate(peer, task)  # the node's own model, not a consolidated one
        if (
            getattr(workload, "sites", None) and task.test_samples
        ):  # each has its own, so their scores are pooled
            peer.log(samples=task.test_samples)
        if run.consolidate:
            _consolidate(peer, task, run.consolidate)


def _training(task: Any, privacy: PrivacySettings | None) -> Any:
    """What takes the steps."""
    if not (privacy and privacy.per_example):
        return task
    from decentralized.tasks.dp_sgd import PrivateTraining  # Opacus is optional

    return PrivateTraining(task, privacy.clip or 1.0)


def _callbacks(experiment: Experiment, validate_every: int, task: Any, node: int) -> Iterator[Callback]:
    """In the order in which they act. A faulty node's task may have its labels spoilt."""
    run = experiment.run
    if run.schedule:
        yield RateSchedule(run.schedule, run.rounds, task.optimizer)
    if run.gradient:
        yield GradientClip(run.gradient)
    if getattr(experiment.tables, "replay", None):
        yield Replay(task)
    if run.personal and run.personal.method == "apfl":
        yield Personalization(task.personalize(run.personal.alpha, run.personal.alpha_lr), validate_every)
    if run.faulty and node in run.faulty.nodes:
        if run.faulty.kind == "labels":
            task.shuffle_labels()
        elif run.faulty.forges:
            attack = Reversal if run.faulty.kind == "reverse" else Collusion
            yield attack(run.faulty.strength, run.faulty.nodes)
        else:
            yield Sabotage(run.faulty, node, run.seed)


def _evaluate(peer: Peer, task: Task, prefix: str = "") -> None:
    if scores := task.evaluate():
        peer.log({prefix + name: value for name, value in scores.items()})


def _consolidate(peer: Peer, task: Task, settings: ConsolidateSettings) -> None:
    threshold = settings.threshold or 0.0

    def score(model: object) -> float | None:
        """The first of `SCORES` that it has. A loss is mirrored at the threshold, which is then a ceiling."""
        scores = task.evaluate()
        if (name := next(filter(scores.__contains__, SCORES), None)) is None:
            return None
        return threshold + (threshold - scores[name]) if name == "loss" else scores[name]

    if peer.consolidate(task.samples, **settings.model_dump(), score=score).id:
        _evaluate(peer, task, "consolidated_")
