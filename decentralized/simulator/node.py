"""One life of a simulated node: its clock, and the driver that runs its protocol over virtual links."""

import math
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

from decentralized.codecs.entropy import Buffer
from decentralized.protocol.links import Links
from decentralized.protocol.machine import StateMachine
from decentralized.protocol.roster import Enrolment, Roster
from decentralized.protocol.settings import NetworkSettings
from decentralized.simulator.scheduler import Scheduler, Thread
from decentralized.simulator.settings import SimulationSettings
from decentralized.topology import Schedule
from decentralized.transport.emulation import LinkModel
from decentralized.transport.framing import slice_size, sliced, wire_size
from decentralized.transport.transport import Arrival

_LOOPBACK = 1e-4  # seconds that a packet takes at least


class Killed(BaseException):
    """Unwinds the thread of a node that has crashed. Whatever it does on the way, it sends nothing."""


class World:
    """What the nodes of a simulation share. Its connections are the edges of a fixed graph."""

    def __init__(
        self, nodes: int, schedule: Schedule, settings: SimulationSettings, seed: int, scheduler: Scheduler
    ) -> None:
        self.size, self.schedule, self.settings, self.seed = nodes, schedule, settings, seed
        self.scheduler = scheduler
        self.nodes: dict[int, SimulatedNode] = {}  # those that are alive
        self.ended: set[int] = set()  # for good
        self.cuts: Counter[tuple[int, int]] = Counter()
        self.random = random.Random(seed)

    def place(self, node: int) -> tuple[Schedule, Enrolment | None]:
        """For a node that starts."""
        return self.schedule, None

    def neighbours(self, node: int) -> Collection[int]:
        """Those with which it has a connection, or would have if both were up."""
        return self.schedule.neighbours(node)

    def reachable(self, node: int) -> Collection[int]:
        """Those with which it could ever have one."""
        return self.schedule.neighbours(node)

    def dial(self, node: int, links: Links) -> None:
        """Make and end connections as the node wishes."""

    def update(self, node: int, neighbour: int) -> None:
        """Let a node notice whether its connection to a neighbour is up."""
        if (life := self.nodes.get(node)) and life.is_open:
            other = self.nodes.get(neighbour)
            life.notice(neighbour, up=bool(other and other.is_open and not self.cuts[node, neighbour]))


class SimulatedNode:
    """Steps only move its own clock ahead. Without overlap, it reads packets only while it waits."""

    is_whole = True

    def __init__(self, world: World, node: int, stream: int, thread: Thread) -> None:
        self.node, self.stream, self.thread = node, stream, thread
        self.is_open = self.killed = False
        self.timeout = 0.0
        self.inbox: deque[Arrival] = deque()
        self._world, self._scheduler = world, world.scheduler
        self._step = world.settings.step_seconds(node)
        self._time = self._cpu = 0.0
        self._troubles = dict.fromkeys(world.reachable(node), "no connection")
        self._machine: StateMachine | None = None  # while it waits for packets
        self._attended: StateMachine | None = None
        self._asleep, self._is_napping, self._naps = False, False, 0
        self._timer = math.inf
        self._error: BaseException | None = None

    def now(self) -> float:
        return self._time + (time.thread_time() - self._cpu if self._step is None else 0.0)

    def stepped(self, steps: int) -> None:
        self._time += steps * (self._step or 0.0)
        if self._attended and self.is_open:  # the world catches up, and the node relays meanwhile
            self._suspend(self.now())
        else:
            self._scheduler.give_way(self.thread)
            self._raise_news()

    def sleep(self, seconds: float) -> None:
        self._suspend(self.now() + seconds)

    def open(self, settings: NetworkSettings, roster: Roster | None) -> Self:
        world = self._world
        self._links = LinkModel(settings, world.seed * world.size + self.node)
        self.sleep(0)
        self.is_open, self.timeout = True, settings.timeout
        for neighbour in world.neighbours(self.node):
            self._scheduler.at(self._time, world.update, self.node, neighbour)
            self._scheduler.at(self._time, world.update, neighbour, self.node)
        return self

    def attend(self, machine: StateMachine, lock: Any, chores: Callable[[], None]) -> None:
        """With overlap, it relays during its steps. Without, nobody gains by that."""
        self._attended = machine if machine.links.settings.overlap else None

    def troubles(self) -> Mapping[int, str]:
        return {}

    def drive(self, machine: StateMachine) -> None:
        self._suspend(self.now(), machine)

    def flush(self, machine: StateMachine) -> None:
        self._scheduler.at(self.now(), self._send, machine)

    def reserve(self, size: int) -> None:
        """The protocol's window bounds the inbox."""

    def close(self) -> None:
        if self.is_open:
            self.is_open, now = False, self._scheduler.now
            self.inbox.clear()
            for neighbour in self._world.neighbours(self.node):
                drained = self._links.carry(neighbour, [], now)[0] + self._world.settings.jitter_ms / 1000
                self._scheduler.at(drained + 2 * _LOOPBACK, self._world.update, neighbour, self.node)

    def kill(self) -> None:
        self.killed = True
        self.close()
        self._wake()

    def interrupt(self) -> None:
        """As Ctrl-C would, once it has begun."""
        self._error = KeyboardInterrupt()
        self._wake()

    def resume(self) -> None:
        """Its thread has the turn."""
        self._time, self._cpu = self._scheduler.now, time.thread_time() if self._step is None else 0.0
        self._raise_news()

    def notice(self, neighbour: int, up: bool) -> None:
        if up:
            self._troubles.pop(neighbour, None)
            self.inbox.append(Arrival(neighbour, []))
        else:
            self._troubles[neighbour] = "no connection"
        self.serve()

    def serve(self) -> None:
        """Run the protocol, on whichever thread has the turn. The node's own wakes only when it is needed."""
        if not (machine := self._machine or (self._asleep and self._is_napping and self._attended)):
            return
        now = self._scheduler.now
        try:
            while self.inbox:
                machine.receive(now, *self.inbox.popleft())
            machine.tick(now, self._troubles, self._world.ended.__contains__)
        except Exception as error:
            self._error = error
        self._send(machine)
        if self._error or (machine.needs_peer and self._machine):
            self._wake()
        elif machine.wake_at < self._timer:
            self._timer = max(now, machine.wake_at)
            self._scheduler.at(self._timer, self._ring)

    def _raise_news(self) -> None:
        if self.killed:
            raise Killed
        if self._error:
            error, self._error = self._error, None
            raise error

    def _suspend(self, until: float, machine: StateMachine | None = None) -> None:
        if not self.killed:
            self._asleep, self._is_napping = True, machine is None
            self._naps += 1
            self._scheduler.at(until, self._end_nap, self._naps, machine)
            if self._attended and self._is_napping:
                self._scheduler.at(self._scheduler.now, self.serve)
            self._scheduler.wait(self.thread)
        self.resume()

    def _wake(self) -> None:
        if self._asleep:
            self._asleep, self._machine = False, None
            self._scheduler.wake(self.thread)

    def _end_nap(self, nap: int, machine: StateMachine | None) -> None:
        """The world has caught up with the node's own clock."""
        if self._asleep and nap == self._naps:
            self._machine = machine
            self.serve() if machine else self._wake()

    def _ring(self) -> None:
        if self._scheduler.now >= self._timer:
            self._timer = math.inf
            self.serve()

    def _send(self, machine: StateMachine) -> None:
        while machine.outbox and self.is_open:
            send = machine.outbox.popleft()
            connected = send.neighbour not in self._troubles
            size = wire_size(sliced(send.frames, slice_size(self.timeout)), encrypted=True)
            machine.sent(send, size * connected)
            if connected:
                self._carry(send.neighbour, send.frames)
        if machine.overlay and self.is_open:
            self._world.dial(self.node, machine.links)

    def _carry(self, neighbour: int, frames: Sequence[Buffer]) -> None:
        world, draw = self._world, self._world.random.random
        due, lost = self._links.carry(neighbour, frames, self._scheduler.now)
        if (receiver := world.nodes.get(neighbour)) and not world.cuts[self.node, neighbour]:
            for _ in range((not lost) + (draw() < world.settings.duplication)):
                late = _LOOPBACK + draw() * world.settings.jitter_ms / 1000
                self._scheduler.at(due + late, receiver._arrive, Arrival(self.node, frames))

    def _arrive(self, arrival: Arrival) -> None:
        """Packets that arrive at the same moment are read together."""
        if self.is_open:
            if not self.inbox:
                self._scheduler.at(self._scheduler.now, self.serve)
            self.inbox.append(arrival)
