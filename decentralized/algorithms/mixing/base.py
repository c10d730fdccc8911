"""The Mixing interface: how neighbours' models combine with a node's own."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.hooks import Hooks, Note
from decentralized.algorithms.parts import Context, Part, View
from decentralized.compiled import Floats, FloatsOut, Ints, compiled, floats, ints

SKETCH = 512  # bytes; a cosine is then off by about 1 / √512 = 0.04


class Mixing(Part):
    """In a round, `weights` runs once, then `check`, and then `pull` for each vector that is mixed."""

    class Settings(Part.Settings):
        agreement: bool | None = None
        """Log how far the neighbours' updates agree with the node's own."""

        def needs_whole_views(self) -> str | None:
            """Why the rule is unsound on views of some coordinates, if it is."""
            return None

        def gauges(self, context: Context, x: Tensor) -> list[Hooks]:
            return [Agreement(context.seed, len(x))] if self.agreement else []

    judges: ClassVar[bool] = False  # the pull depends on what was received, so a link's two ends differ

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "judges" not in vars(cls) and vars(cls).keys() & {"check", "pull"}:
            cls.judges = True

    @abstractmethod
    def weights(self, degree: int, degrees: Mapping[int, int]) -> dict[int, float]:
        """W_ij for the neighbours that were heard, given everyone's number of living neighbours.

        The node keeps the rest of the weight, so the weights are whole whoever is missing.
        """

    def check(self, own: Tensor, views: Mapping[int, View], weights: dict[int, float]) -> dict[int, float]:
        """The weights that the neighbours get, now that their models have been seen."""
        return weights

    def pull(self, own: Tensor, views: Mapping[int, View], weights: Mapping[int, float]) -> Tensor:
        """Σ_j W_ij (view_j − own), in a new tensor. Whole views go first, all by id, so the bits repeat."""
        whole = sorted(neighbour for neighbour, view in views.items() if view.indices is None)
        factors, vectors = [weights[n] for n in whole], [views[n].values for n in whole]
        pull = weighted_sum([-sum(factors), *factors], [own, *vectors]) if whole else zeros(own.numel())
        for neighbour in sorted(views.keys() - whole):
            add_gap(pull, weights[neighbour], views[neighbour], own)
        return pull

    def pull_buffers(self, own: Tensor, views: Mapping[int, View], weights: Mapping[int, float]) -> Tensor:
        """The same for the float buffers, which `check` has not seen."""
        return self.pull(own, views, weights)


def weighted_sum(weights: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    """Σ weight · vector, of two vectors or more. A pass adds four to the sum so far."""
    padding = -(len(vectors) - 1) % 4
    weight, *factors = [*weights, *[0.0] * padding]
    start, *arrays = map(floats, [*vectors, *[vectors[0]] * padding])
    total = np.empty_like(start)
    for at in range(0, len(arrays), 4):
        _add_four(total, weight, start, np.array(factors[at : at + 4], np.float32), *arrays[at : at + 4])
        weight, start = 1.0, total
    return torch.from_numpy(total)


def zeros(length: int) -> Tensor:
    return torch.from_numpy(np.zeros(length, np.float32))


def add_gap(pull: Tensor, weight: float, view: View, own: Tensor) -> None:
    """pull += weight · (view − own), where the view has values."""
    assert view.indices is not None
    _add_gap(pull.numpy(), weight, ints(view.indices), floats(view.values), floats(own))


@compiled("contract")
def _add_four(
    out: FloatsOut, weight: float, start: Floats, weights: Floats, a: Floats, b: Floats, c: Floats, d: Floats
) -> None:
    assert len(out) == len(start) == len(a) == len(b) == len(c) == len(d)
    wa, wb, wc, wd = weights  # each product but the start's fuses with its addition, as in torch's add_
    for i in range(len(out)):
        out[i] = wa * a[i] + weight * start[i] + wb * b[i] + wc * c[i] + wd * d[i]


@compiled()
def _add_gap(pull: FloatsOut, weight: float, indices: Ints, values: Floats, own: Floats) -> None:
    assert len(indices) == len(values)
    for j in range(len(indices)):
        index = np.uint64(indices[j])
        pull[index] += weight * (values[j] - own[index])


class Agreement(Hooks):
    """The mean cosine between the node's y − x and each neighbour's.

    A message does not reveal y − x, so a count sketch of it travels too: sums of coordinates under
    random signs that all nodes share.
    """

    def __init__(self, seed: int, length: int) -> None:
        self._signs = np.random.default_rng([seed, SKETCH]).integers(0, 2, length, np.int8) * 2 - 1
        self._own = np.zeros(SKETCH)
        self._cosines: list[float] = []

    def note(self, change: Tensor) -> Note:
        signed = np.pad(change.numpy() * self._signs, (0, -len(change) % SKETCH))
        self._own = signed.reshape(-1, SKETCH).sum(0, dtype=np.float64)
        levels = np.rint(127 * self._own / (np.abs(self._own).max() or 1))
        return {"sketch": levels.astype(np.int8).tobytes()}

    def hear(self, notes: Mapping[int, Note]) -> None:
        self._cosines = []
        for note in notes.values():
            if isinstance(sketch := note.get("sketch"), bytes) and len(sketch) == SKETCH:
                theirs = np.frombuffer(sketch, np.int8).astype(np.float64)
                if sizes := np.linalg.norm(theirs) * np.linalg.norm(self._own):
                    self._cosines.append(float(theirs @ self._own / sizes))

    def metrics(self) -> dict[str, float]:
        return {"agreement": sum(self._cosines) / len(self._cosines)} if self._cosines else {}
