"""A whole network in one process: starting its nodes, and the faults that befall them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

import torch

from decentralized.errors import NodeError
from decentralized.simulator.node import Killed, SimulatedNode, World
from decentralized.simulator.open import OpenWorld
from decentralized.simulator.scheduler import Scheduler, Thread
from decentralized.simulator.settings import Partition, SimulationSettings
from decentralized.topology import Schedule

_EPOCH = 2 * 10**12  # milliseconds, so that a stream's number takes as many bytes as a real one


class Simulation:
    """`program` is the whole life of a node, and returns whether all went well. It raises only `Killed`.

    `environment(node)` gives the variables by which a node knows itself.
    """

    def __init__(
        self,
        nodes: int,
        schedule: Schedule,
        settings: SimulationSettings,
        seed: int,
        program: Callable[[SimulatedNode], bool],
        environment: Callable[[int], Mapping[str, str]],
    ) -> None:
        settings.check_nodes(nodes)
        self.scheduler = Scheduler(tuple(environment(0)))
        self.world = (OpenWorld if schedule.is_open else World)(
            nodes, schedule, settings, seed, self.scheduler
        )
        self.nodes = self.world.nodes
        self.running: set[int] = set()  # those that are alive, or are planned to come back
        self.exits: set[int] = set()  # for the caller of `run` to take
        self._program, self._environment = program, environment
        self._lives, self._planned = 0, Counter[int]()
        self._late = settings.late
        for crash in settings.crashes:
            self.scheduler.at(crash.at, self._crash, crash.node, crash.restart)
        for partition in settings.partitions:
            self.scheduler.at(partition.at, self._split, partition, 1)
            if partition.heal is not None:
                self.scheduler.at(partition.heal, self._split, partition, -1)

    def start(self, node: int) -> None:
        self.running.add(node)
        self.world.ended.discard(node)
        if node not in self._late:
            self._lives += 1
            stream = _EPOCH + int(1000 * self.scheduler.now) + 1000 * self._lives
            self.nodes[node] = life = SimulatedNode(
                self.world, node, stream, Thread(self._environment(node), self.scheduler.main)
            )
            self.scheduler.spawn(life.thread, lambda: self._live(life), f"node-{node}")

    def run(self, seconds: float = math.inf) -> None:
        """Until all nodes have ended, one has failed or was killed for good, or the real seconds are up."""
        if self.running and not self.scheduler.run(seconds) and seconds == math.inf:
            raise NodeError(f"nodes {sorted(self.running)} wait for something that will never happen")

    def kill(self) -> None:
        """End every node. Each one's thread unwinds before this returns."""
        self._planned.clear()
        self.exits |= self.running - self.nodes.keys()
        self.running &= self.nodes.keys()
        for life in self.nodes.values():
            life.kill()
        while self.nodes and self.scheduler.run():
            pass

    def _live(self, life: SimulatedNode) -> None:
        node, went_well = life.node, False
        try:
            life.resume()
            torch.set_num_threads(1)
            went_well = self._program(life)
        except Killed:
            pass
        life.close()
        del self.nodes[node]
        if not (life.killed and self._planned[node]):
            self._exit(node)
        if node not in self.running:
            self._retire(node)
            if not went_well:
                self.scheduler.pause()

    def _retire(self, node: int) -> None:
        """Its neighbours need not wait for it, unless the caller of `run` starts it again at once."""
        self.world.ended.add(node)
        for neighbour in self.world.neighbours(node):
            if neighbour in self.nodes:
                self.scheduler.at(self.scheduler.now, self.nodes[neighbour].serve)

    def _exit(self, node: int) -> None:
        self.exits.add(node)
        self.running.discard(node)
        if not self.running:
            self.scheduler.pause()

    def _crash(self, node: int, restart: float | None) -> None:
        self._late.discard(node)
        if node not in self.running:
            return
        if restart is not None:
            self._planned[node] += 1
            self.scheduler.at(restart, self._restart, node)
        if node in self.nodes:
            self.nodes[node].kill()
        elif not self._planned[node]:
            self._exit(node)

    def _restart(self, node: int) -> None:
        if self._planned[node]:
            self._planned[node] -= 1
            if node in self.running and node not in self.nodes:
                self.start(node)

    def _split(self, partition: Partition, change: int) -> None:
        side, others = set(partition.nodes), partition.others
        for node in side:
            for other in self.world.reachable(node):
                if other not in side and (others is None or other in others):
                    for end, far_end in ((node, other), (other, node)):
                        self.world.cuts[end, far_end] += change
                        # Only missing heartbeats show a cut.
                        delay = self.nodes[end].timeout / 2 if change > 0 and end in self.nodes else 0.0
                        self.scheduler.at(self.scheduler.now + delay, self.world.update, end, far_end)
