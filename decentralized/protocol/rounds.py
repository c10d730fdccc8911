"""A round on the wire: `begin` sends this node's message, and `finish` waits for the neighbours'."""

import math
from collections import defaultdict, deque
from collections.abc import Callable

from decentralized.errors import WireError
from decentralized.protocol.actions import Deliver, Procedure
from decentralized.protocol.link import ACK_EVERY
from decentralized.protocol.links import Links
from decentralized.protocol.meetings import Meetings
from decentralized.protocol.membership import Membership
from decentralized.protocol.message import Message
from decentralized.topology import Schedule

AHEAD = 4  # messages from later rounds that may wait; with more, the oldest is delivered early


class Rounds:
    """Messages are delivered in order, and no sooner than their round, so arrival order changes nothing."""

    def __init__(self, links: Links, membership: Membership, meetings: Meetings, schedule: Schedule) -> None:
        self._meetings = meetings
        self._links, self._membership, self._schedule = links, membership, schedule
        self._queues: dict[int, deque[Message]] = defaultdict(deque)
        self._silent_since: dict[int, int] = {}  # the first round that has had no news from a neighbour

    def degree(self, round: int) -> int:
        """How many neighbours this node expects to hear from."""
        sources = self._schedule.contacts(self._links.node, round).sources
        return sum(map(self._links.alive, self._membership.ready(sources)))

    def targets(self, round: int) -> list[int]:
        return self._membership.ready(self._schedule.contacts(self._links.node, round).targets)

    def sources(self, round: int) -> list[int]:
        """Those that are worth waiting for."""
        states, waiting = self._membership.states, self._meetings.waiting()
        ready = self._membership.ready(self._schedule.contacts(self._links.node, round).sources)
        is_async = self._links.settings.mode == "async"
        meeting = {n for n in waiting.keys() & ready if is_async or states[n].next - 1 <= waiting[n] < round}
        return [n for n in ready if not states[n].excused and n not in meeting]

    def begin(self, round: int, message: Message | Callable[[int], Message]) -> None:
        """Send one message to all of the round's targets, or to each the one that a function makes for it."""
        targets = self.targets(round)
        if isinstance(message, Message):
            self._links.send(targets, message)
        else:
            for neighbour in targets:
                self._links.send([neighbour], message(neighbour))
        self._membership.next = round + 1

    def finish(self, round: int) -> Procedure[None]:
        """Wait for the round's sources, and deliver all that is due."""
        links, settings, states = self._links, self._links.settings, self._membership.states
        sources = self._schedule.contacts(links.node, round).sources
        # Silence counts only while this node's own rounds go there, or two nodes could wait for each other.
        told = self._membership.ready(sources)
        self._silent_since = {n: since for n, since in self._silent_since.items() if n in told}

        def due(neighbour: int) -> bool:
            if settings.mode == "sync":
                return states[neighbour].next <= round
            silence = round - self._silent_since.get(neighbour, round + 1)
            # On a slow link news keeps coming, ever older. So a node waits for its own to arrive too.
            return max(silence + 1, links[neighbour].outbound.in_flight() - ACK_EVERY) > settings.staleness

        missing = yield from links.wait(lambda: filter(due, self.sources(round)), settings.deadline)
        if settings.deadline is None and not links.hurried:
            for neighbour in missing:
                states[neighbour].excused = True
                links.report("stalled", neighbour, f"alive, but sent nothing for {settings.patience:g} s")
        self._silent_since = dict.fromkeys(told, round + 1) | self._silent_since
        # Reading them all in one go, and just before they are mixed, keeps code and data in the cache.
        until = round if settings.mode == "sync" else math.inf
        for neighbour, queue in sorted(self._queues.items()):
            while queue and queue[0].fields["round"] <= until:
                links.actions.append(Deliver(neighbour, queue.popleft()))

    def hear_round(self, neighbour: int, message: Message) -> None:
        round, state = message.get("round", int), self._membership.states.get(neighbour)
        if state is None:
            return
        if round < state.next:
            raise WireError(f"round {round} again")
        state.next, state.running, state.excused = round + 1, True, False
        self._silent_since.pop(neighbour, None)
        self._membership.hear_size(neighbour, round, message.fields.get("size"))
        self.queue(neighbour, message)

    def queue(self, neighbour: int, message: Message) -> None:
        """For any message that must be read in its place among the neighbour's rounds."""
        message.get("round", int)
        queue = self._queues[neighbour]
        queue.append(message)
        if len(queue) > AHEAD:
            self._links.actions.append(Deliver(neighbour, queue.popleft()))
