"""Mending a replica that has fallen out of step with its neighbour's public copy."""

from decentralized.algorithms.sharing.replicas import Replicas
from decentralized.protocol.actions import Wanted
from decentralized.protocol.machine import StateMachine
from decentralized.protocol.message import Message
from decentralized.protocol.transfer import REPLICA


class Resync:
    """A node asks a neighbour for its public copy unless that has the replica's tag, and gets a snapshot."""

    def __init__(self, machine: StateMachine, replicas: Replicas) -> None:
        self.loaded_at = 0  # the round of the replicas' saved state; a snapshot from before would spoil them
        self._links, self._transfer, self._replicas = machine.links, machine.transfer, replicas
        self._asked: dict[int, tuple[int, int]] = {}  # for a snapshot, and in which session

    def compare(self) -> None:
        for neighbour in self._links.neighbours:
            self._transfer.want(neighbour, REPLICA, str(self._replicas.tags[neighbour]))

    def ask(self, neighbour: int) -> None:
        """Its replica here is known to be wrong."""
        if self._asked.get(neighbour) != (session := self._links[neighbour].session):
            self._asked[neighbour] = session
            self._transfer.want(neighbour, REPLICA, "")

    def serve(self, wanted: Wanted) -> None:
        """A neighbour gets at most one snapshot a round."""
        if wanted.name != str(self._replicas.own_tag) and not self._transfer.repeats(wanted):
            snapshot = self._replicas.snapshot()
            self._transfer.give(wanted, snapshot, len(snapshot))

    def take(self, neighbour: int, snapshot: Message) -> None:
        if self._asked.pop(neighbour, None) or snapshot.fields["round"] >= self.loaded_at:
            self._replicas.restore(neighbour, snapshot.parts["values"])
