"""A simulated open network: connections are made when a node dials, and a listener's gate admits it."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import msgpack

from decentralized.protocol.actions import Contact
from decentralized.protocol.credentials import Card
from decentralized.protocol.links import Links
from decentralized.protocol.message import unpack
from decentralized.protocol.roster import Enrolment, Roster
from decentralized.protocol.signatures import Signer, curve_key
from decentralized.simulator.node import World
from decentralized.topology import OpenGraph, Schedule
from decentralized.topology.open import FOUNDER
from decentralized.transport.invites import NEVER

_REDIAL = 0.5  # seconds


class OpenWorld(World):
    """A node's id is its number in the simulation. Its invite names listeners that are up at its start."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._invite, self._listeners = Signer(self._secret("invite")), set(self.settings.listeners or ())
        self._rosters = {FOUNDER: Roster.found(self._secret(FOUNDER), self._invite, NEVER)}
        self._rosters[FOUNDER].tell(host=f"node-{FOUNDER}", port=1)
        self._connections: dict[int, set[int]] = defaultdict(set)
        self._wishes: dict[int, Mapping[int, Contact]] = defaultdict(dict)
        self._dialling: set[tuple[int, int]] = set()
        self._first = self.size - len(self.settings.late)

    def place(self, node: int) -> tuple[Schedule, Enrolment]:
        founder = self._rosters[FOUNDER]
        if node not in self._rosters:
            key = Signer(secret := self._secret(node)).key
            card = Card.make(founder.network, key, self._invite).granted(founder.signer, node)
            self._rosters[node] = roster = Roster(founder.network, secret, card, founder.policy)
            if node in self._listeners:
                roster.tell(host=f"node-{node}", port=1)
            for listener in sorted(self._listeners & self.nodes.keys() & self._rosters.keys() - {node})[:4]:
                roster.hear(_carried(self._rosters[listener].papers([listener])))
        for other in self.neighbours(node):  # of an earlier life
            self._end(node, other)
        return OpenGraph(node), Enrolment(self._rosters[node], self._first if node == FOUNDER else 2)

    def neighbours(self, node: int) -> Collection[int]:
        return sorted(self._connections[node])

    def reachable(self, node: int) -> Collection[int]:
        return [other for other in range(self.size) if other != node]

    def dial(self, node: int, links: Links) -> None:
        while links.hung_up:
            self._end(node, links.hung_up.popleft())
        if links.wishes is not self._wishes[node]:
            self._wishes[node] = links.wishes
            for other in links.wishes:
                self._redial(node, other, after=0.0)

    def update(self, node: int, neighbour: int) -> None:
        """A connection that has broken does not come back by itself."""
        if not self._can_talk(node, neighbour):
            self._end(node, neighbour)

    def _can_talk(self, node: int, other: int) -> bool:
        are_up = all((life := self.nodes.get(end)) and life.is_open for end in (node, other))
        return are_up and not self.cuts[node, other]

    def _redial(self, node: int, other: int, after: float) -> None:
        is_needed = other in self._wishes[node] and other not in self._connections[node]
        if is_needed and (node, other) not in self._dialling:
            self._dialling.add((node, other))
            self.scheduler.at(self.scheduler.now + after, self._call, node, other)

    def _call(self, node: int, other: int) -> None:
        self._dialling.remove((node, other))
        if other not in self._wishes[node] or other in self._connections[node] or node not in self.nodes:
            return
        if self._can_talk(node, other):
            caller = self._rosters[node]
            answer = self._rosters[other].answer(curve_key(caller.card.key), _carried(caller.greeting()), 0.0)
            caller.hear_answer(_carried(answer.payload))
            if answer.node is not None:
                self._connections[node].add(other)
                self._connections[other].add(node)
                self._tell(node, other)
        self._redial(node, other, _REDIAL)

    def _end(self, node: int, other: int) -> None:
        if other in self._connections[node]:
            self._connections[node].remove(other)
            self._connections[other].remove(node)
            self._tell(node, other)
            self._redial(node, other, _REDIAL)
            self._redial(other, node, _REDIAL)

    def _tell(self, *ends: int) -> None:
        for end, far_end in (ends, ends[::-1]):
            if (life := self.nodes.get(end)) and life.is_open:
                self.scheduler.at(self.scheduler.now, life.notice, far_end, far_end in self._connections[end])

    def _secret(self, name: object) -> bytes:
        return hashlib.sha256(f"{self.seed} {name}".encode()).digest()


def _carried(value: Any) -> Any:
    return unpack(msgpack.packb(value))
