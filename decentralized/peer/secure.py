"""Rounds under secure aggregation: who masks with whom, and which sums count.

A round's *group* is the nodes that said in the round before that they would take part. Each masks its update
with all the others, so only the sum of the whole group can ever be read. If one update is missing, the round
is *void*: nothing is unmasked, what was sent is dropped, and the next group is without that node.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any, NamedTuple

import msgpack
from torch import Tensor

from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.privacy.masks import Masks, add_up, pack
from decentralized.algorithms.safeguards import WITHHELD
from decentralized.algorithms.sharing.secure import SecureBroadcast
from decentralized.errors import NodeError, WireError
from decentralized.peer.common import CommonExchange
from decentralized.peer.connection import Connection
from decentralized.peer.exchange import NOTHING
from decentralized.peer.hooks import HookList
from decentralized.protocol.actions import Request, Wanted
from decentralized.protocol.history import Base, Entry, History
from decentralized.protocol.message import unpack_unwalked
from decentralized.protocol.transfer import MODEL
from decentralized.records.groups import GroupFile

_NO_STEPS = b"only buffers"  # after a group's digest. Such a term must not count as one of three updates.
_MOST_VOID = 5  # rounds in a row, before that is worth a word


class Term(NamedTuple):
    """A node's update, as it travels."""

    key: bytes  # public
    chain: bytes  # of the model that it builds on
    group: bytes  # a digest of the members and their keys
    masked: bytes  # empty if the node is in no group


class SecureExchange(CommonExchange):
    _sharing: SecureBroadcast

    def __init__(self, model: FlatModel, hooks: HookList, connection: Connection, least: int) -> None:
        """No group has fewer than `least` members."""
        super().__init__(model, hooks, connection)
        self._least, self._masks, self._file = least, Masks(self._node), GroupFile(connection.config.folder)
        self._sharing.moments.is_secret = hooks.protects
        self._keys: dict[int, bytes] = {}
        self._willing: set[int] | None = None  # the next group; None is all who have come to the start
        self._contributors = 0  # to the last sum
        self._void = 0  # rounds since the last sum
        self._averaged: list[slice] = []  # of the buffers, in this round

    def meet(self) -> None:
        if self.alone:
            return
        flood = self._machine.broadcast
        keys = flood.by_node(self.wait(flood.all_gather("secure keys", self._masks.key)))
        self._keys = {node: key for node, key in keys.items() if self._masks.accepts(key)}
        if self._willing is None and not self.is_new and len(self._keys) < self._least:
            raise NodeError(
                f"privacy.secure needs {self._least} nodes, and only {sorted(self._keys)} have started"
                + f". Give the first site --wait-for {self._least}." * self._schedule.is_open
            )

    def act(self, action: Request) -> None:
        """A new node gets the common buffers, and not this one's."""
        lends = isinstance(action, Wanted) and action.kind == MODEL
        with self.model.buffers.holding(self._buffers.vector) if lends else nullcontext():
            super().act(action)

    @contextmanager
    def meeting(self) -> Iterator[None]:
        """Nodes that have waited there go on with the others."""
        with super().meeting():
            yield
        self._willing = self._machine.meetings.rounds.keys() - self._idle_nodes

    def conclude(self, closing: bool) -> None:
        """Buffers in float64 have kept what their common values cannot tell."""
        super().conclude(closing)
        buffers, travelling = self.model.buffers, self._sharing.travelling()
        for tensor, span in zip(buffers.tensors, buffers.spans, strict=True):
            if span in travelling:
                tensor.copy_(tensor.float())

    def state_dict(self) -> dict[str, Any]:
        willing = None if self._willing is None else sorted(self._willing)
        return super().state_dict() | {"secure": {"willing": willing, "void": self._void}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        willing, self._void = state["secure"]["willing"], state["secure"]["void"]
        self._willing = None if willing is None else set(willing)

    def _harmless(self) -> Tensor:
        """x may hold a part of the accumulator."""
        return self._sharing.z

    def _guard(
        self, round: int, steps: int, layer_norms: Callable[[], tuple[Sequence[float], Sequence[float]]]
    ) -> float:
        """The usual size is that of the sums, so the node neither asks nor tells."""
        guard, size = self.hooks.guard, self._size(steps)
        if (
            guard.usual
            and guard.is_unusual(size)
            and guard.could_harm(self._sharing.segments, *layer_norms())
        ):
            return self._withhold(size)
        return size

    def _send(self, round: int, size: float, owed: float) -> None:
        """The others learn of `size` only whether the node takes part."""
        self._machine.membership.size = round, (told := WITHHELD if size < 0 else float(size > 0))
        self._expect_pull()
        has_news = not self._was_replaced and (size > 0 or (not size and self._buffers.differ()))
        group, damping = self._group(round) if has_news else {}, self.hooks.damping
        if group and size:
            self._accumulate(owed)
        self._is_open, self._was_replaced = True, False
        term = Term(self._masks.key, self._sharing.chain, _digest(group) + _NO_STEPS * (not size), b"")
        if group:
            own, common = self.model.buffers.read(), self._buffers.vector
            numbers = self._sharing.numbers(size, damping.told, damping.weight, own, common)
            hidden = self._masks.hide(numbers, group, round, term.chain + term.group)
            term = term._replace(masked=pack(hidden, self._sharing.fields(len(group))))
        self.indices = None if group else NOTHING
        self._lap("encode")
        self.connection.send_update(round, self._peers[-1], told, b"", msgpack.packb(term))
        self._lap("send")

    def _group(self, round: int) -> dict[int, bytes]:
        """Empty if this node must sit the round out."""
        keys = self._keys | {self._node: self._masks.key}
        group = {node: keys[node] for node in keys if self._willing is None or node in self._willing}
        return (
            group
            if len(group) >= self._least and self._node in group and self._file.admit(round, group)
            else {}
        )

    def _finish(self, round: int) -> dict[int, float]:
        """A buffer keeps its own values until a sum has held them."""
        own, self._averaged = self.model.buffers.read().clone(), []
        weights = super()._finish(round)
        for span in self._averaged:
            own[span] = self._buffers.vector[span]
        self.model.buffers.move(own)
        self._metrics["contributors"] = 0 if self._void else self._contributors
        if self._void == _MOST_VOID:
            detail = f"for {self._void} rounds no {self._least} nodes have made a sum, so nothing is learnt"
            self.connection.recorder.event("unshared", None, detail)
        return weights

    def _take(self, until: float) -> None:
        """A node that has missed a sum cannot read the later ones, and fetches the model."""
        is_behind = False
        for round, entries in groupby(self._rounds.history.take(until), lambda entry: entry.round):
            heard = [entry for entry in entries if entry.peers]
            terms = {entry.origin: term for entry in heard if (term := self._read(entry))}
            if 2 * sum(entry.size == WITHHELD for entry in heard) > len(heard):
                self.hooks.guard.usual = 0.0  # the learning rate has jumped at all nodes
            is_behind |= any(term.chain > self._sharing.chain for term in terms.values())
            if terms and round >= self._flying:
                self._willing, self._void = terms.keys() - self._idle_nodes, self._void + 1
            groups: dict[bytes, dict[int, Term]] = defaultdict(dict)
            for node, term in terms.items():
                if term.masked and term.chain == self._sharing.chain:
                    groups[term.group][node] = term
            for digest, members in sorted(groups.items()):
                if digest.removesuffix(_NO_STEPS) == _digest(
                    {node: term.key for node, term in members.items()}
                ):
                    self._open(members)
                    break
        self._common.changed()
        if is_behind:
            self._rounds.adopt(
                History(Base(self._rounds.history.base.generation, b"", 0), self._rounds.depth)
            )

    def _read(self, entry: Entry) -> Term | None:
        try:
            match unpack_unwalked(entry.values):
                case [bytes() as key, bytes(), bytes(), bytes()] as fields if self._masks.accepts(key):
                    self._keys[entry.origin] = key
                case _:
                    raise WireError("a masked update of the wrong shape")
        except WireError as error:
            self._machine.links.refuse(entry.origin, error)
            return None
        (self._idle_nodes.discard if entry.size > 0 else self._idle_nodes.add)(entry.origin)
        if entry.size == WITHHELD:
            self._name_runaway(entry.origin)
        return Term(*fields)

    def _open(self, members: Mapping[int, Term]) -> None:
        sharing, nodes = self._sharing, len(members)
        try:
            sums = add_up([term.masked for term in members.values()], sharing.fields(nodes))
        except WireError as error:
            return self.connection.recorder.event("refused", None, str(error))
        is_member = self._node in members and members[self._node].key == self._masks.key
        opened = sharing.open(sums, nodes, self._buffers.vector, is_member, self._pulled())
        self.hooks.guard.learn([opened.size])
        self._heard = dict.fromkeys(members, (round(1 / nodes, 6), opened.skew))
        self._void, self._contributors, self._averaged = 0, nodes, opened.averaged


def _digest(group: Mapping[int, bytes]) -> bytes:
    return hashlib.sha256(msgpack.packb(sorted(group.items()))).digest()[:8]
