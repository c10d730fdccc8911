"""One batch in the launcher, so that a mistake shows once and before any node starts."""

import numpy as np
import torch

from decentralized import usercode
from decentralized.errors import InputError
from decentralized.tasks.devices import require_device
from decentralized.tasks.settings import LOSSES
from decentralized.tasks.supervised import Supervised
from decentralized.tasks.workload import Recipe, Share

SAMPLES = 8


def rehearse(recipe: Recipe, share: Share) -> torch.nn.Module:
    """Works on the CPU, with a model of its own. An error in the user's code passes through as it is."""
    require_device(recipe.train.device)
    brief = recipe.train.model_copy(update={"device": "cpu", "local_steps": 1, "local_epochs": None})
    few = share.train.subset(np.arange(SAMPLES) % len(share.train))
    # A metric may need every class to be present, so it gets a larger sample.
    _, test = share.test.split(256 if recipe.eval.metric else SAMPLES)
    task = Supervised(recipe._replace(train=brief), Share(few, test, share.encoding), node=0)

    inputs, targets = task.batch(few, few.rows)
    with torch.no_grad():
        outputs = _forward(task.model, inputs)
        if recipe.train.loss in LOSSES:
            _require_outputs(outputs, targets, share)
        loss = task.loss(outputs, targets)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise InputError("train.loss: should return a tensor of one number, the mean over the batch")
    task.evaluate()
    # With a GPU build of torch, a backward pass wakes the driver and starts threads that forbid a fork.
    if not (torch.backends.cuda.is_built() or getattr(torch.version, "xpu", None)):
        _step(task, recipe.train.optimizer)
    return task.model


def _forward(model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    try:
        return model(inputs)
    except RuntimeError as error:
        error.add_note(f"The model was given a batch of shape {tuple(inputs.shape)} and type {inputs.dtype}.")
        raise


def _step(task: Supervised, optimizer: str) -> None:
    """What goes wrong inside one of torch's optimizers is a matter of its settings."""
    stepping = []
    task.optimizer.register_step_pre_hook(lambda *_: stepping.append(True))
    try:
        task.train()
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        if not stepping or usercode.is_reference(optimizer):
            raise
        raise InputError(f"train.optimizer: {optimizer} cannot take a step: {error}") from None


def _require_outputs(outputs: object, targets: torch.Tensor, share: Share) -> None:
    if not isinstance(outputs, torch.Tensor):
        raise InputError(f"model.name: the model should return a tensor, not {type(outputs).__name__}")
    if share.encoding.classes:
        fits = outputs.ndim == 2 and len(outputs) == SAMPLES and outputs.shape[1] >= share.encoding.outputs
    else:
        fits = outputs.numel() == targets.numel()
    if not fits:
        raise InputError(
            f"model.name: for {SAMPLES} samples the model returns shape {tuple(outputs.shape)}, "
            f"and the data needs {(SAMPLES, share.encoding.outputs)}"
        )
