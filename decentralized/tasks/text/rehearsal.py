"""A few texts in the launcher, so that a mistake shows once and before any node starts."""

import numpy as np
import torch

from decentralized.errors import InputError
from decentralized.tasks.devices import require_device
from decentralized.tasks.text.tables import Recipe
from decentralized.tasks.text.task import Tuning
from decentralized.tasks.text.tokens import Batch
from decentralized.tasks.workload import Share


def rehearse(recipe: Recipe, share: Share) -> torch.nn.Module:
    """Works on the CPU, and takes no step: a backward pass may start threads that forbid a fork."""
    tables = recipe.tables
    require_device(tables.train.device)
    room = recipe.base.positions - tables.adapter.virtual_tokens
    if tables.model.max_length > room:
        raise InputError(f"model.max_length: {tables.model.name} has room for {room} tokens of text")
    few = share.train.subset(np.arange(2) % len(share.train))
    _, test = share.test.split(32 if tables.eval.metric else 2)
    task = Tuning(recipe, share._replace(train=few, test=test), node=0, device="cpu")
    try:
        if tables.model.objective == "causal":
            _require_causal(task.model, tables.model.name)
        task.evaluate()
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        if tables.eval.metric or isinstance(error, InputError):
            raise
        method, name = tables.adapter.method, tables.model.name
        raise InputError(f"adapter.method: {name} does not run with {method}: {error!s:.300}") from None
    return task.model


def _require_causal(model: torch.nn.Module, name: str) -> None:
    """transformers loads an encoder such as BERT as a causal model too, and it then reads the answers."""
    with torch.no_grad():
        first, second = (
            Batch(torch.tensor([[1, last]]), torch.ones(1, 2).long(), None).predict(model.eval())[0]
            for last in (2, 3)
        )
    if not torch.equal(first, second) and (first - second).norm() > 1e-5 * first.norm():
        raise InputError(f"model.objective: {name} looks at later tokens, so it is no causal model")
