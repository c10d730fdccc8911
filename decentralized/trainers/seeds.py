"""A trainer seeds every process alike. Here each node gets a seed of its own again."""

from collections.abc import Iterator
from typing import Any

import torch

from decentralized.algorithms.randomness import node_seed, seed_all

_SEEDS = 2**32


class Seeds:
    """Moves the script's seeds by an offset, which is the same at all of a node's `processes`.

    Node 0 under seed 0 has none, so a script that runs by itself equals plain training.
    """

    def __init__(self, seed: int, node: int, processes: int) -> None:
        self.offset = (node_seed(seed, node) - node_seed(0, 0)) % _SEEDS
        self._processes = processes

    def move_global(self) -> None:
        """For dropout, and for the samplers that have no generator of their own."""
        if self.offset:
            seed_all(self._moved(torch.initial_seed()))

    def move_order(self, loader: Any) -> None:
        """A sampler that deals one order out among the nodes is left alone: their shares would overlap."""
        parts = list({id(part): part for part in _samplers(loader)}.values())
        if not self.offset or any(getattr(part, "num_replicas", 1) > self._processes for part in parts):
            return
        for generator in {getattr(part, "generator", None) for part in parts}:
            if isinstance(generator, torch.Generator):
                generator.manual_seed(self._moved(generator.initial_seed()))
        for part in filter(_is_known, parts):
            for name in vars(part).keys() & {"seed", "initial_seed"}:
                setattr(part, name, self._moved(getattr(part, name)))

    def _moved(self, seed: int) -> int:
        return (seed + self.offset) % _SEEDS


def _samplers(part: Any) -> Iterator[Any]:
    yield part
    for name in ("batch_sampler", "sampler"):
        if (inner := getattr(part, name, None)) is not None:
            yield from _samplers(inner)


def _is_known(part: Any) -> bool:
    """The seed of a user's own sampler may say which samples are the node's."""
    return type(part).__module__.partition(".")[0] in ("torch", "accelerate", "transformers", "lightning")
