"""One common model, which every node builds from the same sparse updates."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.hooks import Step, Update
from decentralized.algorithms.parts import Context, Payload, View
from decentralized.algorithms.sharing.base import Rule, Share
from decentralized.algorithms.sharing.moments import SecondMoments
from decentralized.algorithms.sharing.signs import SMALLEST_MESSAGE, SignedTopK
from decentralized.compiled import DoublesOut, Floats, FloatsOut, Ints, compiled

BETA = 0.88  # higher forgets less of what was not sent, and sends it later
MOST_LEAD, MOST_LATER = 0.2, 0.3  # ρ on alike data, and on skewed data
MOST_GAIN = 2.3
FEWER_BYTES = 100  # than whole models to each neighbour
LEAST_BUDGET = 12_000  # bytes a round, so that a small model shares a larger part

_HEADERS = 125  # bytes that an update takes beside its payload, if it travels in a packet of its own
_SIGNATURE = 66  # and in an open network
_OPEN_DEGREE = 4  # there the budget is that of the default graph
_FEW = 500  # values. Beyond these and a quarter of the model, one magnitude would not fit them all.
_MANY = 16  # nodes. With more, updates would get too small, so the budget grows a little.
_GRID = 2.0**-36  # float64 adds multiples of this exactly, up to a sum of 2¹⁷


class Broadcast(SignedTopK):
    """Each node sends the top-k of its accumulated change to all, and all add up the same updates.

        e = β e + (y − x)
        q = signs(top-k(e));  e −= q
        u = g q / n;  send u
        z += Σ_j u_j;  x = z + ρ e

    n counts the nodes that train. β forgets what has waited too long, and g = ‖e‖ / ‖top-k(e)‖ makes up for
    that, up to a limit: it is 1 when all is sent. Starting ahead of z damps what the delay would make
    oscillate, so ρ grows with g. The higher the data's skew s, the more of ρ e waits for the second step.
    z is summed without rounding, so its bits do not depend on the order of the updates.
    """

    class Settings(SignedTopK.Settings):
        def correction(self) -> dict[str, object]:
            return {"method": "drift", "kappa": 0.1, "leak": 0.02}

        def copies(self, neighbours: int, nodes: int) -> int:
            return nodes - 1

    common = True
    settings: Settings
    accumulator: Tensor  # e
    state = ("z", "accumulator", "k", "lead", "later", "skew", "moments")

    def __init__(self, settings: Settings, context: Context, x: Tensor) -> None:
        super().__init__(settings, context, x)
        self.z = x.double()
        self.weight = 1.0  # of this node's next update: 1 / n, or less. The exchange sets it.
        self.skew = 0.0  # s, from 0 to 1; like `weight`
        self.lead = self.later = 0.0  # ρ, in x and after the first step
        self.present = 1.0  # the share of those n whose updates arrive
        self._fixed, self._nodes = settings.alpha and self.k, 0
        if not (settings.alpha or settings.budget):
            self.k = self.most = min(len(x), max(len(x) // 4, _FEW))
        self.moments = SecondMoments(context)
        self.resize(2 if context.is_open else context.size)  # no update is larger than one of two nodes
        self.k = min(self.k, self.room + self.moments.size) if self.room else self.k
        payload = self.room or 2 * self.k + len(x) // 100
        self.largest = payload + self.moments.size + self.signs.smallest  # bytes
        self._before = torch.empty(0)
        self._gain, self._sent = 1.0, View(torch.empty(0), torch.empty(0, dtype=torch.int64))

    @property
    def detour(self) -> tuple[Tensor, float] | None:  # type: ignore[override]
        return (self.accumulator, self.later) if self.later else None

    def resize(self, nodes: int, members: Collection[int] | None = None) -> None:
        """Divide the budget among the updates of so many nodes. `members` are those that are still there."""
        if members is not None:
            self.moments.keep(members)
        if nodes == self._nodes:
            return
        context, others, self._nodes = self.context, max(1, nodes - 1), nodes
        buffers = 4 * len(context.model.buffers) if context.model else 0
        if self._fixed:
            room = 0
        elif budget := self.settings.budget:
            room = max(budget // others - buffers, SMALLEST_MESSAGE)
        else:
            degree = min(others, _OPEN_DEGREE) if context.is_open else context.degree
            total = max(4 * len(self.z) * degree / FEWER_BYTES, LEAST_BUDGET)
            total *= max(1.0, nodes / _MANY) ** 0.25
            each = 0.98 * total / others - _HEADERS - _SIGNATURE * context.is_open
            room = max(int(max(each - buffers, each / 2)), self.signs.smallest)
        self.moments.resize(room or int(self._fixed or 0))
        self.room = room - self.moments.size if room else None

    def before_step(self, step: Step) -> None:
        self.moments.optimizer = step.optimizer

    def protect(self, update: Update) -> Tensor | None:
        return update.rebuilt(self.moments.rescale(update.trained())) if self.moments.are_known else update.y

    def share(self, y: Tensor, change: Tensor, round: int) -> Share:
        """With a `weight` of 0 it sends nothing, and e stays as it is."""
        e, self._before = self.accumulator.numpy(), change
        _accumulate(e, y.numpy(), change.numpy(), self.lead, bool(self.weight))
        payload, indices = self.compress(e if self.weight else e[:0])
        values = e.take(indices)
        self._gain = min(MOST_GAIN, math.sqrt(np.vdot(e, e) / (np.vdot(values, values) or math.inf)) or 1.0)
        if factor := self._gain * self.weight:
            alike = min(1.0, max(0.0, 2.6 - 4 * self.skew))
            delay = (self._gain - 1) / (MOST_GAIN - 1)
            self.lead, self.later = MOST_LEAD * delay * alike, MOST_LATER * delay * (1 - alike)
        payload = {**payload, "scales": self.signs.scales(indices, values * np.float32(factor))}
        sent = self.signs.values(payload, indices) / np.float32(factor or 1)
        e[indices] -= sent
        self._sent = View(torch.from_numpy(sent), torch.from_numpy(indices))
        return Share({**payload, "moments": self.moments.tell(round)}, y, self._sent.indices)

    def receive(self, neighbour: int, payload: Payload) -> View:
        """From any node, this one included. It goes into z at once."""
        indices = self.signs.indices(payload)
        values = self.signs.values(payload, indices)
        self.moments.hear(neighbour, payload["moments"])
        _add_exactly(self.z.numpy(), indices, values)
        return View(torch.from_numpy(values), torch.from_numpy(indices))

    def pull(
        self, own: Tensor, views: Mapping[int, View], weights: Mapping[int, float], rule: Rule
    ) -> Tensor:
        """(1 + 2 s) (mean_j q_j − q), for the correction: skewed data need a stronger one."""
        pull, self._before = self._before, torch.empty(0)
        urgency = 1 + 2 * self.skew
        _moved(self.z.numpy(), pull.numpy(), urgency / self._gain)
        pull.numpy()[np.asarray(self._sent.indices)] -= self._sent.values.numpy() * (urgency * self.present)
        return pull

    def settle(self, own: Tensor, pull: Tensor, y: Tensor) -> Tensor:
        return y.copy_(self.z).add_(self.accumulator, alpha=self.lead)

    def restart(self, x: Tensor) -> None:
        self.z.copy_(x)
        self.accumulator.zero_()


@compiled()
def _accumulate(e: FloatsOut, y: Floats, change: FloatsOut, lead: float, counts: int) -> None:
    """It leaves in `change` the z from which the round started."""
    assert len(e) == len(y) == len(change)
    for i in range(len(e)):
        before = y[i] - change[i] - lead * e[i]
        e[i] = np.float32(BETA) * e[i] + change[i] if counts else e[i]
        change[i] = before


@compiled()
def _moved(z: DoublesOut, before: FloatsOut, factor: float) -> None:
    assert len(z) == len(before)
    for i in range(len(z)):
        before[i] = (np.float32(z[i]) - before[i]) * factor


@compiled()
def _add_exactly(z: DoublesOut, indices: Ints, values: Floats) -> None:
    """A weight comes onto the grid with its first update. Until then it keeps its bits."""
    assert len(indices) == len(values)
    for j in range(len(indices)):
        at = np.uint64(indices[j])
        z[at] = (np.rint(z[at] / _GRID) + np.rint(np.float64(values[j]) / _GRID)) * _GRID + 0.0
