"""Which updates a node's common model holds.

The model is a base plus, for each life of each node, the first so many of its updates. None is ever skipped,
so two nodes with the same base and the same counts have the same model: bit for bit, unless a fault made
them add the updates in another order.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import msgpack

from decentralized.codecs.entropy import Buffer
from decentralized.errors import WireError
from decentralized.protocol.message import is_count
from decentralized.protocol.signatures import SIGNATURE
from decentralized.topology import Schedule

_SMALL, _LEAST_DEPTH = 2**19, 3  # of rounds with more bytes than that, fewer are kept

Life = tuple[int, int]  # a node, and a number that changes when it restarts or takes another's model


class Entry(NamedTuple):
    """One update. The protocol passes its two parts on unread."""

    origin: int
    life: int
    number: int  # among those of this life, from 1
    round: int
    peers: int  # how many nodes its origin was training with, itself included; 0 if it holds no change
    size: float  # of the steps behind it, for the guard against runaways
    indices: Buffer
    values: Buffer
    signature: bytes = b""  # its origin's, in an open network

    @property
    def worth(self) -> int:
        """Where two histories cannot be merged, many nodes outweigh few fast ones."""
        return self.peers**4

    @classmethod
    def read(cls, fields: Any, nodes: Schedule, largest: int) -> Self:
        match fields:
            case [
                origin,
                _,
                _,
                _,
                peers,
                float(),
                bytes() | memoryview() as indices,
                bytes() | memoryview() as values,
                bytes() as signature,
            ]:
                if (
                    all(map(is_count, fields[:5]))
                    and origin in nodes
                    and peers <= nodes.most
                    and len(signature) <= SIGNATURE
                    and len(indices) + len(values) <= largest
                ):
                    return cls(*fields)
        raise WireError("an update of the wrong shape, or too large")


class Base(NamedTuple):
    generation: int  # how often the weights have been set by hand
    digest: bytes
    round: int  # the first that builds on it

    @classmethod
    def read(cls, fields: Any) -> Self:
        match fields:
            case [generation, bytes() as digest, round] if is_count(generation) and is_count(round):
                return cls(generation, digest[:32], round)
        raise WireError("a model's base of the wrong shape")


@dataclass
class Chain:
    count: int = 0  # of the updates that have arrived
    taken: int = 0  # and of those that the model holds
    log: deque[Entry] = field(default_factory=deque)  # the latest

    def since(self, count: int) -> list[Entry] | None:
        """The updates after the first `count`, or None if some are no longer here."""
        missing = self.count - count
        return [self.log[-back] for back in range(missing, 0, -1)] if missing <= len(self.log) else None


class History:
    """It keeps the last `depth` updates of each life, for neighbours that have missed them."""

    def __init__(self, base: Base, depth: int) -> None:
        self.base, self.depth = base, depth
        self.chains: dict[Life, Chain] = {}
        self.worth = 0
        self.latest: dict[int, Entry] = {}  # of each node
        self._name = b""  # a hash of the counts, until they change

    def count(self, life: Life) -> int:
        return self.chains[life].count if life in self.chains else 0

    def add(self, entry: Entry) -> bool:
        """Returns whether it was the next of its life."""
        if entry.number != self.count(life := entry[:2]) + 1:
            return False
        chain = self.chains.setdefault(life, Chain())
        if chain.log and entry.round < chain.log[-1].round:
            raise WireError(f"an update of node {entry.origin} that goes back to an earlier round")
        chain.count, self.worth = entry.number, self.worth + entry.worth
        chain.log.append(entry)
        self._name = b""
        self._note(entry)
        return True

    def take(self, until: float) -> Iterator[Entry]:
        """The updates up to that round which the model does not hold yet, in an order common to all nodes."""
        due = [
            e for chain in self.chains.values() for e in chain.since(chain.taken) or () if e.round <= until
        ]
        for entry in sorted(due, key=lambda entry: (entry.round, *entry[:3])):
            chain = self.chains[entry[:2]]
            chain.taken += 1
            yield entry
            depth = self.depth if len(entry.indices) * len(due) < _SMALL else _LEAST_DEPTH
            while len(chain.log) > max(depth, chain.count - chain.taken):
                chain.log.popleft()

    def rank(self) -> list[Any]:
        """Of two histories that cannot be merged, the higher stays. Setting weights beats all training."""
        generation, digest, _ = self.base
        if not self._name:
            counts = sorted((*life, chain.count) for life, chain in self.chains.items())
            self._name = hashlib.sha256(msgpack.packb([digest, counts])).digest()[:8]
        return [generation, digest if generation else b"", min(self.worth, 2**63 - 1), self._name]

    def state(self, until: float | None = None) -> list[Any]:
        """All of it. Or that of the model as it stands, with just its missing updates `until` a round."""
        worth, counts, logs = self.worth, [], list[Entry]()
        for life, chain in sorted(self.chains.items()):
            untaken = chain.since(chain.taken) or []
            later = [] if until is None else [entry for entry in untaken if entry.round > until]
            logs += chain.log if until is None else untaken[: len(untaken) - len(later)]
            counts.append([*life, chain.count - len(later), chain.taken])
            worth -= sum(entry.worth for entry in later)
        return [list(self.base), min(worth, 2**63 - 1), counts, logs]

    @classmethod
    def read(cls, state: Any, depth: int, nodes: Schedule, largest: int) -> Self:
        match state:
            case [base, worth, list() as counts, list() as logs] if is_count(worth):
                history = cls(Base.read(base), depth)
                history.worth = worth
                rows = read_counts(counts, 4, nodes)
                history.chains = {(node, life): Chain(count, taken) for node, life, count, taken in rows}
                history._fill(Entry.read(fields, nodes, largest) for fields in logs)
                return history
        raise WireError("a model's history of the wrong shape")

    def _fill(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.chains.setdefault(entry[:2], Chain()).log.append(entry)
            self._note(entry)
        for chain in self.chains.values():
            numbers = [entry.number for entry in chain.log]
            is_whole = numbers == list(range(chain.count - len(numbers) + 1, chain.count + 1))
            is_whole &= all(one.round <= other.round for one, other in pairwise(chain.log))
            if not (is_whole and 0 <= chain.count - chain.taken <= len(numbers)):
                raise WireError("a model's history with gaps")

    def _note(self, entry: Entry) -> None:
        if entry.round >= self.latest.get(entry.origin, entry).round:
            self.latest[entry.origin] = entry


def read_counts(rows: Any, width: int, nodes: Schedule) -> list[list[int]]:
    """Rows of whole numbers, each beginning with a node."""
    if isinstance(rows, list) and all(
        isinstance(row, list) and len(row) == width and all(map(is_count, row)) and row[0] in nodes
        for row in rows
    ):
        return rows
    raise WireError("counts of updates of the wrong shape")
