"""The task of classifying or continuing text, by training an adapter on a frozen model."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import Module, functional

from decentralized.algorithms.randomness import observing
from decentralized.errors import InputError
from decentralized.records.weights import save_adapters
from decentralized.tasks.data.samples import Samples
from decentralized.tasks.text.base import Base, adapt
from decentralized.tasks.text.tables import TextTables
from decentralized.tasks.text.tokens import Batch, Tokens
from decentralized.tasks.training import SampleTask
from decentralized.tasks.workload import Recipe


class Tuning(SampleTask):
    recipe: Recipe[TextTables]
    few, few_for_a_metric, at_once = 2, 32, 8

    def _build_model(self) -> Module:
        tables, loaded = self.recipe.tables, self.recipe.loaded
        self._base = loaded["base"] = loaded.get("base") or Base(tables.model)
        if tables.model.max_length > (room := self._base.positions - tables.adapter.virtual_tokens):
            raise InputError(f"model.max_length: {tables.model.name} has room for {room} tokens of text")
        self._classes = self.data.encoding.classes if tables.has_classes else None
        return adapt(self._base, tables.adapter, self._classes).to(self._device)

    def _inputs(self, samples: Samples) -> Tokens:
        return Tokens(samples, self._base, self._device)

    def step(self, model: Module, optimizer: torch.optim.Optimizer, tokens: Tokens, rows: np.ndarray) -> Any:
        optimizer.zero_grad()
        loss = self.loss(*tokens.batch(rows).predict(model))
        loss.backward()
        optimizer.step()
        return loss.detach()

    def predict(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._train.batch(rows).predict(self.model)

    def examples(self) -> Sequence[Sequence[int]]:
        return self._train.texts

    def losses(self, rows: np.ndarray) -> Tensor:
        """A causal model's is the mean over the row's own tokens."""
        if self._classes is not None:
            return super().losses(rows)
        counts = [self._train.length(row) - 1 for row in rows]
        return self._losses_of(*(tensor.split(counts) for tensor in self.predict(rows)))

    def score(self, model: Module, tokens: Tokens) -> dict[str, float]:
        if not len(tokens):
            return {}
        with observing(model, self._device):
            found = self._scores(batch.predict(model) for batch in tokens.by_length())
        if self._classes is None:
            found.setdefault("perplexity", math.exp(min(found["loss"], 700)))
        return found

    def shuffle_labels(self) -> None:
        self._train.shuffle_targets(np.random.default_rng([self.recipe.seed, self._node]))

    def audit(self, before: Tensor, after: Tensor) -> dict[str, float]:
        """What the move from `before` to `after` gives away about the batches of the last `train`."""
        if not any(map(len, self.drawn)):
            return {}
        rows = np.unique(np.concatenate(self.drawn))
        with observing(self.model, self._device):
            return audit(self.model, list(self._train.by_length(rows)), before, after)

    def describe(self) -> dict[str, Any]:
        settings = self._base.settings
        return {
            "base": settings.name,
            "revision": settings.revision,
            "dtype": settings.dtype,
            "objective": settings.objective,
            "classes": self._classes,
            "max_length": settings.max_length,
            "pad_token_id": self._base.padding,
        }

    def save(self, folder: Path) -> None:
        # Left to itself, peft asks the hub at each save whether the vocabulary has grown.
        save_adapters(self.model, folder, self.describe(), save_embedding_layers=False)

    def _try(self) -> None:
        """It takes no step: a backward pass may start threads that forbid a fork."""
        tables, name = self.recipe.tables, self.recipe.tables.model.name
        if self._needs_closure:
            raise InputError(f"train.optimizer: {tables.train.optimizer} is not supported for text")
        try:
            if not tables.has_classes:
                _require_causal(self.model, name)
            self.evaluate()
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            if tables.eval.metric or isinstance(error, InputError):
                raise
            raise InputError(
                f"adapter.method: {name} does not run with {tables.adapter.method}: {error!s:.300}"
            ) from None


def _require_causal(model: Module, name: str) -> None:
    """transformers loads an encoder such as BERT as a causal model too, and it then reads the answers."""
    with torch.no_grad():
        first, second = (
            Batch(torch.tensor([[1, last]]), torch.ones(1, 2).long(), None).predict(model.eval())[0]
            for last in (2, 3)
        )
    if not torch.equal(first, second) and (first - second).norm() > 1e-5 * first.norm():
        raise InputError(f"model.objective: {name} looks at later tokens, so it is no causal model")


def audit(model: nn.Module, batches: Sequence[Batch], before: Tensor, after: Tensor) -> dict[str, float]:
    """`before` and `after` hold the trainable parameters, flat. The model's own are not touched."""
    old, new = _by_name(model, before), _by_name(model, after)
    rises = (
        _log_probabilities(model, new, batch) - _log_probabilities(model, old, batch) for batch in batches
    )
    found = {"leakage": max(float(rise.max()) for rise in rises)}
    embedding = model.get_input_embeddings().weight  # type: ignore[operator]
    for name, parameter in model.named_parameters():
        if parameter is embedding and parameter.requires_grad:
            tokens = torch.cat([batch.ids[batch.mask.bool()] for batch in batches])
            found |= recover_tokens(new[name] - old[name], tokens)
    return found


def recover_tokens(change: Tensor, tokens: Tensor) -> dict[str, float]:
    """Guess the rows of the embedding that moved most, as many as there are distinct `tokens`.

    A token is rare if it occurs once. `chance_recovery` is the share that a blind guess would find.
    """
    distinct, counts = tokens.unique(return_counts=True)
    guesses = change.norm(dim=1).topk(len(distinct)).indices
    hit = torch.isin(distinct, guesses).double()
    rare = {"rare_token_recovery": float(hit[counts == 1].mean())} if (counts == 1).any() else {}
    return {"token_recovery": float(hit.mean()), **rare, "chance_recovery": len(distinct) / len(change)}


def _log_probabilities(model: nn.Module, weights: Mapping[str, Tensor], batch: Batch) -> Tensor:
    logits, targets = batch.predict(
        lambda **inputs: torch.func.functional_call(model, dict(weights), (), inputs)
    )
    return -functional.cross_entropy(logits, targets, reduction="none")


def _by_name(model: nn.Module, vector: Tensor) -> dict[str, Tensor]:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    pieces = vector.split([p.numel() for p in trainable.values()])
    return {name: piece.view_as(p).to(p) for (name, p), piece in zip(trainable.items(), pieces, strict=True)}
