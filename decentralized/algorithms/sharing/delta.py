"""The signs of the largest differences between a model and its public copy."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.parts import Context, View
from decentralized.algorithms.selection import count, largest
from decentralized.algorithms.sharing.base import Payload, Share, Sharing
from decentralized.algorithms.sharing.replicas import Replicas
from decentralized.algorithms.sharing.signs import SignedTopK
from decentralized.compiled import Floats, FloatsOut, Ints, compiled

ALPHA = 0.045
FEWEST = 3000  # values in a message by default, so that a small model shares a larger part
BETA = 0.5  # higher loses less of what was left out, and oscillates sooner on a sparse graph
RATE = 0.1  # ω; higher makes up for it sooner, and disturbs the drift correction more


class Delta(SignedTopK, Sharing):
    """Nodes mix their public copies x̂ at full strength, and each message moves a copy toward its model.

        v = y − x̂ + β m
        q = signs(top-k(v));  send q;  x̂ += q
        m = (1 − ω) m + ω (v − q)
        x = Σ_j W_ij x̂_j

    What a message leaves out is dropped from the model. It comes back through m, its running mean, in
    which noise cancels and a steady direction stays. The whole remainder, fed back at once, would repeat
    every mixing step that is not sent yet.
    """

    class Settings(SignedTopK.Settings):
        def correction(self) -> dict[str, object]:
            return {"method": "drift", "kappa": 0.3, "leak": 0.02}

    replicated = True
    replicas: Replicas
    accumulator: Tensor  # m
    state = ("replicas", "accumulator", "k")

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.replicas = Replicas(context.node, context.neighbours, x, self._update)
        if not (settings.alpha or settings.budget):
            self.k = count(max(ALPHA, FEWEST / len(x)), len(x))

    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        v, own = change.numpy(), self.replicas.own.numpy()
        _unsent(y.numpy(), own, self.accumulator.numpy(), v)
        payload, indices = self.fit(partial(self._encode, v))
        q = self.signs.values(payload, indices)
        _add_at(own, indices, q, 1)
        _add_at(v, indices, q, -1)
        self.accumulator.lerp_(change, RATE)
        return Share(
            self.replicas.publish(payload, applied=True), self.replicas.own, torch.from_numpy(indices)
        )

    def receive(self, neighbour: int, payload: Payload) -> View:
        return View(self.replicas.follow(neighbour, payload))

    def settle(self, own: Tensor, pull: Tensor, y: Tensor) -> Tensor:
        return torch.add(own, pull, out=y)

    def restart(self, x: Tensor) -> None:
        self.replicas.restart(x)
        self.accumulator.zero_()

    def _encode(self, v: np.ndarray, k: int) -> tuple[Payload, np.ndarray]:
        values = v.take(indices := largest(v, k) if k else np.empty(0, np.int64))
        if not values.all():  # a zero has no sign
            indices, values = indices[values != 0], values[values != 0]
        return self.signs.encode(
            indices, np.signbit(values), self.signs.sums(indices, np.abs(values))
        ), indices

    def _update(self, copy: Tensor, payload: Payload) -> None:
        indices = self.signs.indices(payload)
        _add_at(copy.numpy(), indices, self.signs.values(payload, indices), 1)


@compiled()
def _unsent(y: Floats, own: Floats, m: Floats, v: FloatsOut) -> None:
    assert len(y) == len(own) == len(m) == len(v)
    for i in range(len(v)):
        v[i] = y[i] - own[i] + np.float32(BETA) * m[i]


@compiled()
def _add_at(vector: FloatsOut, indices: Ints, values: Floats, sign: float) -> None:
    assert len(indices) == len(values)
    for j in range(len(indices)):
        vector[np.uint64(indices[j])] += sign * values[j]  # unsigned, so no time goes to negative indices
