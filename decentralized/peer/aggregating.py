"""Rounds of the default method under a mixing rule, in which no minority decides anything."""

from collections import Counter
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from decentralized.algorithms.mixing.measures import middle
from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.parts import View
from decentralized.algorithms.sharing.aggregated import AggregatedBroadcast
from decentralized.peer.buffers import Changed, overlaid
from decentralized.peer.common import CommonExchange
from decentralized.peer.connection import Connection
from decentralized.peer.hooks import HookList
from decentralized.protocol.history import Entry

_LITTLE, _LONG = 0.25, 40  # of an equal share; and rounds with less, before that is worth a word
_FEW = 0.25  # of the nodes. If no more have stopped, the others are not held back.


class Told(NamedTuple):
    update: View
    buffers: Changed


class AggregatingExchange(CommonExchange):
    """Updates are gathered by round, and a round counts only if most nodes have a part in it.

    Otherwise attackers would have the model to themselves whenever the others have finished, or in a round
    that they make up. An update that comes after its round has counted is dropped.
    """

    _sharing: AggregatedBroadcast

    def __init__(self, model: FlatModel, hooks: HookList, connection: Connection) -> None:
        super().__init__(model, hooks, connection)
        self._told: dict[int, Told] = {}  # of the round that is being added
        self._shares: dict[int, float] = {}  # each node's weight in the last step
        self._is_held = False
        self._slighted = Counter[int]()  # rounds in a row in which each node has had little weight

    def _add(self, entry: Entry, pull: tuple[Tensor, float, int] | None) -> None:
        """The weight that it tells is not used."""
        weight, skew, payload = self._unpack(entry)
        buffers = self._buffers.decode(bytes(payload["buffers"]))
        told = Told(self._sharing.decode(entry.origin, payload), buffers)
        if not self._sharing.is_over(entry.round):
            self._told.setdefault(entry.origin, told)
        self._hear(entry, weight, skew, payload)

    def _end_round(self, round: int, pull: tuple[Tensor, float, int] | None) -> None:
        """Nodes that have just gone still count, so the smaller side of a short partition stands still."""
        told, self._told = self._told, {}
        updates = {node: each.update for node, each in told.items() if len(each.update.values)}
        nodes = max(1 + len(self._rounds.routes.via), *self._peers)
        if 2 * len(told) > nodes:
            self._sharing.close(round)
            self._mix_buffers([each.buffers for each in told.values()])
        if 2 * len(updates) > nodes:
            self._shares = self._sharing.combine(updates, pull)
            if self._node in updates:
                is_seated = self._node in self._shares
                self._hold(None if is_seated else f"{len(updates)} nodes train, which is over mixing.members")
        elif self._node in updates:
            self._hold(f"only {len(updates)} of {nodes} nodes train, and a mixing rule needs more than half")

    def _hold(self, reason: str | None) -> None:
        """Say once why this node's steps do not count."""
        if reason and not self._is_held:
            self.connection.recorder.event("held back", None, f"its steps do not count: {reason}")
        self._is_held = bool(reason)

    def _mix_buffers(self, changes: list[Changed]) -> None:
        if any(changes):
            rows = torch.stack([overlaid(self._buffers.vector, changed) for changed in changes])
            self._buffers.vector.copy_(middle(rows, (len(rows) - 1) // 2))

    def _conclude_round(self, round: int) -> dict[int, float]:
        shares, self._shares = self._shares, {}
        self._name_outcasts(shares)
        skew = median_low([told for _, told in self._heard.values()] or [0])
        self._heard = {node: (shares.get(node, 0.0), skew) for node in self._heard}
        return super()._conclude_round(round)

    def _name_outcasts(self, shares: dict[int, float]) -> None:
        for node, share in shares.items():
            self._slighted[node] = (self._slighted[node] + 1) * (share * len(shares) < _LITTLE)
            if self._slighted[node] == _LONG:
                detail = "the rule gives it next to no weight. It is faulty, or its data is like no other's."
                self.connection.recorder.event("left out", None if node == self._node else node, detail)

    def _damp(self, shift: float, gone: float, skew: float) -> None:
        super()._damp(shift, gone * (gone > _FEW), skew)
