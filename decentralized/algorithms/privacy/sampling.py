"""Following Opacus's Poisson sampler: its draws become secret, and each step must have one of its own."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from weakref import ref

import torch
from torch.overrides import TorchFunctionMode

from decentralized.algorithms.privacy.secret import secret_uniform
from decentralized.algorithms.privacy.wrapped import import_opacus
from decentralized.errors import NodeError

PoissonSampler = import_opacus().utils.uniform_sampler.UniformWithReplacementSampler
_draw_batches = PoissonSampler.__iter__


class Draws:
    """The batches that this thread's samplers have drawn, and no step has used yet.

    A loader draws ahead, and is made anew by BatchMemoryManager and by trainers. So it is the sampler's class
    that reports here, and the loop need not say which loader it uses.
    """

    def __init__(self) -> None:
        self._waiting: dict[Any, deque[int]] = {}  # their sizes, by sampler
        _current.draws, PoissonSampler.__iter__ = ref(self), _followed

    def of(self, sampler: Any) -> Iterator[list[int]]:
        """One epoch. What was left of its last one is dropped."""
        self._waiting.pop(sampler, None)
        batches = _draw_batches(sampler)
        while True:
            with _SecretRand() as source:
                if (batch := next(batches, None)) is None:
                    return
            if source.was_used:
                self._waiting.setdefault(sampler, deque()).append(len(batch))
            # Dropout's masks go by a sample's place in the batch, so they would tell of the others.
            torch.manual_seed(secrets.randbits(63))
            yield batch

    def take(self, gradients: int) -> float:
        """The sampling rate of the batch that a step is about to use. In doubt, the highest."""
        self._waiting = waiting = {sampler: sizes for sampler, sizes in self._waiting.items() if sizes}
        if not waiting:
            raise NodeError(
                "this step has no new batch from Opacus's Poisson sampler, so epsilon would be false. "
                "Take one step for each batch of the loader that make_private returns, with "
                "poisson_sampling=True, and start to read it after join."
            )
        if not (fitting := [sampler for sampler, sizes in waiting.items() if max(sizes) >= gradients]):
            raise NodeError(
                "Opacus has clipped more gradients than this step's batch has examples, so epsilon would be "
                "false. Take one step for each batch, add no rows to it, and keep one row for each example "
                "on the first axis of every layer's input."
            )
        sampler = max(fitting, key=lambda sampler: sampler.sample_rate)
        while waiting[sampler].popleft() < gradients:  # the loop has passed over that batch
            pass
        return min(1.0, float(sampler.sample_rate))


class _Current(threading.local):
    """Each simulated node is a thread."""

    draws: Callable[[], Draws | None] = staticmethod(lambda: None)


_current = _Current()


class _SecretRand(TorchFunctionMode):
    """torch's generators take only 32 bits of a seed, so none will do as a secret one."""

    was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.rand:
            return func(*args, **kwargs or {})
        self.was_used = True
        return secret_uniform(*args)


def _followed(sampler: Any) -> Iterator[list[int]]:
    draws = _current.draws()
    return draws.of(sampler) if draws else _draw_batches(sampler)
