"""The protocol of one node. Packets and the time go in, and packets and actions come out."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from decentralized.codecs.entropy import Buffer
from decentralized.errors import HandshakeError, WireError
from decentralized.protocol.actions import Procedure, Send
from decentralized.protocol.agreements import Agreements
from decentralized.protocol.broadcast import Flood, GroupFlood
from decentralized.protocol.common import CommonRounds
from decentralized.protocol.links import Links
from decentralized.protocol.meetings import Meetings
from decentralized.protocol.membership import Membership
from decentralized.protocol.message import Message
from decentralized.protocol.overlay import Overlay
from decentralized.protocol.roster import Forgery, Roster
from decentralized.protocol.rounds import Rounds
from decentralized.protocol.routes import Routes
from decentralized.protocol.settings import NetworkSettings
from decentralized.protocol.streams import VersionError
from decentralized.protocol.transfer import REPLICA, Transfer
from decentralized.topology import Schedule

_MOST_EARLY = 8  # messages of a neighbour that wait until this node has a peer


class StateMachine:
    """It has no socket, file or clock, and never blocks.

    A driver calls `receive` and `tick`, and empties `outbox`. The peer calls `start` with a procedure of
    one of the layers, and empties `actions`.
    """

    def __init__(
        self,
        node: int,
        schedule: Schedule,
        settings: NetworkSettings,
        now: float,
        stream: int,
        roster: Roster | None = None,
    ) -> None:
        """An open network has a `roster`, and an `OpenGraph` that this machine keeps up to date."""
        self.links = links = Links(node, schedule.neighbours(node), settings, now, stream)
        self.outbox, self.actions = links.outbox, links.actions
        self.membership = Membership(links, schedule.is_open)
        self.overlay = Overlay(links, self.membership, roster, schedule, stream) if roster else None
        self.transfer = Transfer(links, self.membership)
        self.broadcast, self.group = Flood(links, schedule, roster), GroupFlood(links, schedule)
        self.agreements = Agreements(links, self.broadcast, self.overlay)
        self.meetings = Meetings(links, self.broadcast)
        self.rounds = Rounds(links, self.membership, self.meetings, schedule)
        self.routes = Routes(links, self.membership, schedule)
        self.common = CommonRounds(
            links, self.membership, self.transfer, self.meetings, self.routes, roster, schedule, stream
        )
        self.wake_at = math.inf  # when `tick` is needed, if no packet comes sooner
        self.result: Any = None
        self.procedure: Procedure[Any] | None = None  # None once it has its result
        self._early: dict[int, deque[Message]] = defaultdict(lambda: deque(maxlen=_MOST_EARLY))
        self._sessions = {n: links[n].session for n in links.neighbours}

    @property
    def needs_peer(self) -> bool:
        return self.procedure is None or bool(self.actions)

    def start(self, procedure: Procedure[Any]) -> None:
        self.procedure, self.result = procedure, None

    def introduce(self, identity: dict[str, Any]) -> None:
        """From now on the node takes part in more than broadcasts."""
        self.membership.introduce(identity)
        for neighbour, early in list(self._early.items()):
            while early:
                self._read(neighbour, early.popleft())

    def begin_round(self, now: float, round: int, message: Message | Callable[[int], Message]) -> None:
        """Broadcasts go first, so that they spread by at least one hop in each round."""
        self.links.now = now
        self.broadcast.relay()
        self.rounds.begin(round, message)

    def send_update(
        self, now: float, round: int, peers: int, size: float, indices: bytes, values: bytes
    ) -> None:
        """The same for a round on the common model."""
        self.links.now = now
        self.broadcast.relay()
        self.common.send(round, peers, size, indices, values)
        self.common.flush()

    def receive(self, now: float, neighbour: int, frames: Sequence[Buffer]) -> None:
        """A packet from an authenticated neighbour. No frames means that it can now be sent to."""
        links = self.links
        links.now = now
        if neighbour not in links.neighbours:
            if frames or not self.overlay or links.leaving:
                return
            links.open(neighbour)
            self._sessions[neighbour] = 0, 0
            self._follow_streams(neighbour)
        link = links[neighbour]
        if not frames:
            link.ask(now)
            return
        try:
            messages = link.receive(frames, links.limit, now)
        except WireError as error:
            is_first = not (self.overlay or any(links[n].answered for n in links.neighbours))
            if isinstance(error, VersionError) and is_first:
                link.ask(now)  # so that the other end learns it too
                raise HandshakeError(f"node {links.node} and node {neighbour} differ in {error}") from None
            links.refuse(neighbour, error)
            return
        self._follow_streams(neighbour)
        for message in messages:
            self._read(neighbour, message)

    def tick(self, now: float, troubles: Mapping[int, str], ended: Callable[[int], bool]) -> None:
        """Fire the timers, and let the procedure go on.

        `troubles` says why a neighbour's connection is down. `ended` knows who will never start again.
        """
        self.links.now, waits_until = now, math.inf
        self.links.tick(troubles, ended)
        for neighbour in self._sessions:
            self._follow_streams(neighbour)
        if self.overlay:  # first, so that a neighbour knows of a member before it hears from it
            for neighbour in self.overlay.tick():
                self._close(neighbour)
            waits_until = self.overlay.wake_at
        self.transfer.tick()
        self.meetings.tick()
        self.common.tick(ended)
        if self.procedure:
            try:
                waits_until = min(waits_until, next(self.procedure))
            except StopIteration as end:
                self.procedure, self.result = None, end.value
        relay_at = min(
            self.common.flush(at_once=not self.procedure), self.broadcast.tick(), self.group.tick()
        )
        self.wake_at = min(waits_until, relay_at, self.links.tick(troubles, ended))

    def sent(self, send: Send, size: int) -> None:
        """`size` bytes went onto the wire: 0 if there was no connection to take them."""
        self.links.sent(send, size)

    def _follow_streams(self, neighbour: int) -> None:
        (out, back), (new_out, new_back) = self._sessions[neighbour], self.links[neighbour].session
        if (out, back) == (new_out, new_back):
            return
        self._sessions[neighbour] = new_out, new_back
        if restarted := back not in (0, new_back):
            self._forget(neighbour)
        if out != new_out and not self.links.leaving:
            self.membership.greet([neighbour], introduce=True)
        if out != new_out or restarted:
            self.broadcast.retell(neighbour)
            self.routes.retell(neighbour)
            self.agreements.ask_again(neighbour)
            if self.overlay:
                self.overlay.retell(neighbour)

    def _close(self, neighbour: int) -> None:
        self._forget(neighbour)
        self.links.close(neighbour)
        self.broadcast.retell(neighbour)
        self.routes.forget(neighbour)
        self.common.relay.forget(neighbour)
        del self._sessions[neighbour]

    def _forget(self, neighbour: int) -> None:
        """What the neighbour has said of itself no longer holds."""
        self._early.pop(neighbour, None)
        self.membership.states.pop(neighbour, None)
        self.group.hear_pause(neighbour, False)

    def _read(self, neighbour: int, item: Message | Buffer | WireError) -> None:
        try:
            if isinstance(item, WireError):
                raise item
            self._dispatch(neighbour, item if isinstance(item, Message) else Message.decode(item))
        except WireError as error:
            self.links.refuse(neighbour, error)
            if isinstance(error, Forgery):
                self.routes.forgers.add(neighbour)
            self.membership.excuse(neighbour)  # it may have been the message that is awaited

    def _dispatch(self, neighbour: int, message: Message) -> None:
        match message.kind:
            case "bye":
                reason = message.get("reason", str)[:200]
                self.links.give_up(
                    self.links[neighbour], "left", reason if reason.isprintable() else repr(reason)
                )
                self._forget(neighbour)
            case _ if self.links.leaving:
                pass
            case "broadcast":
                self.broadcast.hear(neighbour, message)
            case "members" if self.overlay:
                self.overlay.hear(neighbour, message)
            case "agreed":
                self.agreements.hear(neighbour, message)
            case _ if not self.membership.identity:
                self._early[neighbour].append(message)
            case "round":
                self.rounds.hear_round(neighbour, message)
            case "size":
                self.membership.hear_question(neighbour, message)
            case "updates":
                self.common.hear_updates(neighbour, message)
            case "follow":
                self.common.relay.hear_follow(neighbour, message)
            case "offer":
                self.common.relay.hear_offer(neighbour, message)
            case "status":
                self.routes.hear(neighbour, message)
            case "hello":
                self.membership.hear_hello(neighbour, message)
            case "want":
                self.transfer.hear_want(neighbour, message)
            case "piece" if message.fields.get("kind") == REPLICA:
                self.rounds.queue(neighbour, message)
            case "piece":
                self.transfer.hear_piece(neighbour, message)
            case "lack":
                self.transfer.hear_lack(neighbour, message)
            case "pause":
                self.group.hear_pause(neighbour, paused := message.get("paused", bool))
                self.membership.excuse(neighbour, paused)  # or it and this node would wait for each other
            case "group":
                self.group.hear(neighbour, message)
            case kind:
                raise WireError(f"a message of the unknown kind {kind!r:.20}")


class Driver(Protocol):
    """Runs a state machine, over sockets or in a simulation. Packets may be lost, late or doubled."""

    stream: int  # a number above those of the node's earlier lives

    def attend(self, machine: StateMachine, lock: Any, chores: Callable[[], None]) -> None:
        """From now on it may run the machine whenever `lock` is free. It calls `chores` often."""

    def drive(self, machine: StateMachine) -> None:
        """Take in what has arrived, and go on until `machine.needs_peer`."""

    def flush(self, machine: StateMachine) -> None:
        """Send what is in the outbox, without waiting."""

    def troubles(self) -> Mapping[int, str]:
        """Why there is no connection with the nodes that have none."""

    def reserve(self, size: int) -> None:
        """Make room for this many unread bytes from each neighbour."""

    def close(self) -> None: ...
