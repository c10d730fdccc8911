"""The default method under a mixing rule: a round's updates are compared before any of them counts."""

from collections.abc import Collection, Mapping
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.mixing.aggregator import KEEP, NOTES, Aggregator, Heard
from decentralized.algorithms.mixing.measures import length
from decentralized.algorithms.parts import Context, Payload, View
from decentralized.algorithms.sharing.broadcast import Broadcast
from decentralized.compiled import FloatsOut, compiled
from decentralized.errors import NodeError

LONGEST = 4.0  # times the median length of a round's updates; and times the median of a second moment
MEMBERS = 16  # rows in an open network
_TINY = 1e-30  # a sum that has faded to this becomes zero, because subnormal numbers are slow
_FREE = -1


class AggregatedBroadcast(Broadcast):
    """All nodes keep the same fading sums: one of each node's updates, and one of the model's steps.

        u_j = n u_j, shortened to 4 times the median length;  S_j = 0.99 S_j + u_j;  T = 0.99 T
        a = rule(u, S, T);  z += a;  T += a

    n counts the updates. Whatever gain and weight a sender has chosen are part of its u, and judged with it.
    The sums stay in main memory, in float32.
    """

    state = (*Broadcast.state, "sums", "total", "notes", "seats", "clock")
    resident = (*Broadcast.resident, "sums", "total", "notes", "seats", "clock")

    def __init__(self, settings: Broadcast.Settings, context: Context, x: Tensor, rule: Aggregator) -> None:
        self._rule = rule
        super().__init__(settings, context, x)

    def lay_out(self, x: Tensor) -> None:
        super().lay_out(x)
        rows = (self._rule.settings.members or MEMBERS) if self.context.is_open else self.context.size
        self.moments.most = LONGEST
        with torch.device("cpu"):
            self.sums = torch.zeros(rows, len(x), dtype=torch.float32)
            self.total = torch.zeros(len(x), dtype=torch.float32)
            self.notes = torch.zeros(rows, NOTES, dtype=torch.float32)
            self.seats = torch.full((rows, 2), _FREE)  # each row's node, and when it was last heard
            self.clock = torch.zeros(2, dtype=torch.int64)  # the last round, and how many were combined

    def public(self) -> list[Tensor]:
        return [self.sums, self.total, self.notes, self.seats, self.clock]

    def restart(self) -> None:
        super().restart()
        for tensor in self.public():
            tensor.fill_(_FREE if tensor is self.seats else 0)

    def decode(self, node: int, update: Payload) -> View:
        """Raises WireError, with nothing changed, unless it is sound."""
        self.moments.check(update["moments"])
        values = self.signs.values(update, indices := self.signs.indices(update))
        self.moments.hear(node, update["moments"])
        return View(torch.from_numpy(values), torch.from_numpy(indices))

    def is_over(self, round: int) -> bool:
        return round <= int(self.clock[0])

    def close(self, round: int) -> None:
        """Its updates count for nothing from now on."""
        self.clock[0] = round

    def combine(
        self, updates: Mapping[int, View], pull: tuple[Tensor, float, int] | None
    ) -> dict[int, float]:
        """Take the rule's step, and return each node's weight in it. `pull` is as in `receive`."""
        self.clock[1] += 1
        nodes = self._seat(updates)
        rows, shortened = list(nodes), _shortened([updates[node] for node in nodes.values()])
        sums, total, notes = self.sums.numpy(), self.total.numpy(), self.notes[rows]
        _fade(total, KEEP)
        for row, (values, indices) in zip(rows, shortened, strict=True):
            assert indices is not None
            _fade(sums[row], KEEP)
            sums[row][indices.numpy()] += values.numpy()
        theirs = self.sums[: len(rows)] if rows[-1] < len(rows) else self.sums[rows]
        heard = Heard(list(nodes.values()), shortened, theirs, self.total, notes, int(self.clock[1]))
        step, trust = self._ask(heard)
        self.notes[rows] = notes
        total += step.numpy()
        for row in (self.seats[:, 0] != _FREE).nonzero().view(-1).tolist():
            if row not in nodes:  # it keeps its distance while it is away
                _fade(sums[row], KEEP)
                sums[row] += step.numpy()
        self.z += step.to(self.z)
        if pull:
            self._pull(step, updates.get(self.context.node), *pull)
        shares = [round(weight / (sum(trust) or 1.0), 6) for weight in trust]
        return dict(zip(heard.nodes, shares, strict=True))

    def _ask(self, heard: Heard) -> tuple[Tensor, list[float]]:
        name, trust = type(self._rule).__name__, [float(weight) for weight in self._rule.trust(heard)]
        if len(trust) != len(heard.nodes) or not all(0 <= weight <= 1 for weight in trust):
            raise NodeError(f"{name}.trust should give each of {len(heard.nodes)} nodes a weight from 0 to 1")
        step = self._rule.combine(heard, trust)
        if not (
            isinstance(step, Tensor) and step.shape == self.total.shape and np.isfinite(step.numpy()).all()
        ):
            raise NodeError(f"{name}.combine should give a tensor of {len(self.total)} finite numbers")
        return step.float(), trust

    def _pull(self, step: Tensor, own: View | None, vector: Tensor, factor: float, round: int) -> None:
        """The correction learns from the step that was taken, and not from the plain mean."""
        if sent := self.sent.get(round):
            factor *= 1 + 2 * self.skew
            vector.add_(step.to(vector), alpha=factor / sent.gain)
            if own and own.indices is not None:
                vector.index_add_(
                    0, own.indices.to(vector.device), own.values.to(vector) * (-factor * sent.own)
                )

    def _seat(self, heard: Collection[int]) -> dict[int, int]:
        """The nodes by row. A new one starts level with the model, in the longest idle row, if any."""
        seats = self.seats.numpy()
        for node in sorted(set(heard) - set(seats[:, 0].tolist())):
            if idle := [row for row, seated in enumerate(seats[:, 0]) if seated not in heard]:
                row = min(idle, key=lambda row: seats[row, 1])
                seats[row, 0], self.sums[row], self.notes[row] = node, self.total, 0
        nodes = {row: node for row, node in enumerate(seats[:, 0].tolist()) if node in heard}
        seats[list(nodes), 1] = int(self.clock[1])
        return nodes


def _shortened(updates: list[View]) -> list[View]:
    lengths = [length(update.values.numpy()) for update in updates]
    most = LONGEST * median_low(lengths)
    return [
        View(values * (len(updates) * (most / size if size > most else 1.0)), indices)
        for (values, indices), size in zip(updates, lengths, strict=True)
    ]


@compiled()
def _fade(vector: FloatsOut, keep: float) -> None:
    for i in range(len(vector)):
        vector[i] = keep * vector[i] if abs(vector[i]) > np.float32(_TINY) else np.float32(0)
