"""A node's place in a run: all that it must know before it can reach its neighbours."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from decentralized.peer.progress import ProgressTable
from decentralized.protocol.actions import Contact
from decentralized.protocol.machine import Driver
from decentralized.protocol.roster import Enrolment, Roster
from decentralized.protocol.settings import NetworkSettings
from decentralized.records.folder import NodeFolder
from decentralized.topology import Schedule
from decentralized.transport.emulation import EmulatedTransport
from decentralized.transport.hosts import Address
from decentralized.transport.keys import KeyGate, Keyring
from decentralized.transport.sockets import ZmqTransport
from decentralized.transport.transport import SocketDriver, Transport


class Host(Protocol):
    """What a node runs on: a process with sockets, or a thread of a simulation."""

    is_whole: bool  # all nodes of the network run here

    def now(self) -> float:
        """Seconds since the run began."""

    def sleep(self, seconds: float) -> None: ...

    def stepped(self, steps: int) -> None:
        """The node has taken these steps. On a virtual clock, that is what makes time pass."""

    def open(self, settings: NetworkSettings, roster: Roster | None) -> Driver:
        """Listen, and dial the neighbours. It waits for none of them."""


@dataclass(frozen=True)
class NodeConfig:
    node: int
    schedule: Schedule
    seed: int
    folder: NodeFolder | None
    progress: ProgressTable
    host: Host
    enrolment: Enrolment | None = None

    @property
    def place(self) -> tuple[int, int]:
        """Its `rank()` and `size()`, by which it finds its share of the data."""
        if self.enrolment:  # each site has data of its own, for its own nodes
            return self.progress.nodes.index(self.node), len(self.progress)
        return self.node, self.schedule.size


@dataclass
class SocketHost:
    node: int
    schedule: Schedule
    seed: int
    addresses: Mapping[
        int, Address
    ]  # of the node and its neighbours; in an open network, of this site's listener
    keys: Keyring | None  # None is plain text
    ended: Callable[[int], bool]
    started_at: float  # of the run, on the wall clock
    is_whole: bool = False

    def __post_init__(self) -> None:
        self._zero = time.perf_counter() - (time.time() - self.started_at)

    def now(self) -> float:
        return time.perf_counter() - self._zero

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def stepped(self, steps: int) -> None:
        """They have taken their time already."""

    def open(self, settings: NetworkSettings, roster: Roster | None) -> Driver:
        own, keys, neighbours = self.addresses.get(self.node), self.keys, self.schedule.neighbours(self.node)
        if roster:
            roster.shortcuts = {node: address.nearby()[:2] for node, address in self.addresses.items()}
            transport: Transport = ZmqTransport(own, roster.signer.curve_secret, roster, settings.timeout)
        elif neighbours:
            gate = KeyGate(self.node, neighbours, keys)
            transport = ZmqTransport(own, keys.secret if keys else None, gate, settings.timeout)
            transport.dial(
                {n: Contact(*self.addresses[n][:2], keys.public[n] if keys else None) for n in neighbours}
            )
        else:
            return SocketDriver(None, self.now, self.ended)
        transport = EmulatedTransport(transport, settings, self.seed * self.schedule.size + self.node)
        return SocketDriver(transport, self.now, self.ended)
