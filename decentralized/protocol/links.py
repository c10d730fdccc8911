"""All of a node's links: sending on them, and knowing which neighbours are worth waiting for."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping

from decentralized.errors import WireError
from decentralized.protocol.actions import Action, Contact, Event, Procedure, Send
from decentralized.protocol.link import ACK_EVERY, WINDOW, Link, Traffic
from decentralized.protocol.message import Message
from decentralized.protocol.settings import NetworkSettings
from decentralized.protocol.streams import CHUNK

_MOST_PENDING = 1024  # chunks beyond those of the largest messages
_SLOWEST = 5000  # bytes a second that a link may be expected to carry


class Links:
    """The bottom of the protocol. The layers above call it, and it calls none of them."""

    def __init__(
        self, node: int, neighbours: Iterable[int], settings: NetworkSettings, now: float, stream: int
    ) -> None:
        """`stream` must be above those of the node's earlier lives."""
        self.node, self.settings, self.now = node, settings, now
        self.outbox: deque[Send] = deque()
        self.actions: deque[Action] = deque()
        self.traffic = Traffic()
        self.hurried = False  # once set, as by a signal handler, nothing is waited for
        self.leaving = False  # from then on, who else goes is no news
        self.limit = self._backlog = 2**24
        # For the driver of an open network: whom to dial, and whose connections to end.
        self.wishes: Mapping[int, Contact] = {}
        self.hung_up: deque[int] = deque()
        self._links = {n: Link(n, self.outbox, stream, now) for n in neighbours}
        self._stream, self._window = stream, WINDOW
        self._began = math.inf  # its first tick, before which it could not answer
        self._closed = Link(node, deque(maxlen=0), 0, now)
        self._closed.gone = "left"
        self._refusals: Counter[int] = Counter()

    def __getitem__(self, neighbour: int) -> Link:
        """A link that has been closed looks like one whose neighbour has left."""
        return self._links.get(neighbour, self._closed)

    def open(self, neighbour: int) -> None:
        self._links[neighbour] = link = Link(neighbour, self.outbox, self._stream, self.now)
        link.window = self._window

    def close(self, neighbour: int) -> None:
        self._stream = max(self._stream, self._links.pop(neighbour).outbound.stream) + 1
        self.hung_up.append(neighbour)

    @property
    def neighbours(self) -> Collection[int]:
        return self._links.keys()

    def alive(self, neighbour: int) -> bool:
        return not self[neighbour].gone

    def missing(self) -> list[int]:
        """The neighbours that have not been there to the end, or to theirs."""
        return sorted(n for n, link in self._links.items() if link.gone and link.failed)

    def allow(self, size: int, queued: int) -> int:
        """Accept messages of up to `size` bytes, and let `queued` of them wait for each neighbour.

        Returns how many unread bytes from each neighbour the driver must have room for.
        """
        self.limit = max(self.limit, size)
        self._backlog = max(self._backlog, queued * size)
        self._window = max(self._window, WINDOW + queued * -(-size // CHUNK))
        for link in self._links.values():
            link.window = self._window
        return self._window * CHUNK

    def send(self, neighbours: Iterable[int], message: Message) -> None:
        body = message.encode()
        for link in filter(None, map(self._links.get, neighbours)):
            out = link.outbound
            if out.backlog > self._backlog or len(out.pending) > _MOST_PENDING + self._backlog // CHUNK:
                link.reopen()
            link.send(body, self.now, urgent=message.kind == "bye")

    def sent(self, send: Send, size: int) -> None:
        self.traffic.sent += size
        self[send.neighbour].sent += size
        if not size:
            self[send.neighbour].unread -= 1
        elif chunk := send.chunk:
            chunk.on_wire = True
            self.traffic.values += chunk.values
            self.traffic.indices += chunk.indices

    def wait(self, awaited: Callable[[], Iterable[int]], limit: float | None = None) -> Procedure[list[int]]:
        """Until no living neighbour is `awaited`, for at most `limit` seconds or else `patience`.

        Returns those that are still awaited when the time is up.
        """
        began = self.now
        while (waiting := [n for n in awaited() if self.alive(n)]) and not self.hurried:
            if self.now >= (end := self.patient_until(began) if limit is None else began + limit):
                break
            yield end
        return waiting

    def patient_until(self, began: float) -> float:
        """`patience` counts anew while a long message moves, for as long as the longest may take."""
        moved_at = max((link.moved_at for link in self._links.values()), default=began)
        return min(max(began, moved_at), began + self.limit / _SLOWEST) + self.settings.patience

    def tick(self, troubles: Mapping[int, str], ended: Callable[[int], bool]) -> float:
        """Ask about overdue chunks, and judge who is alive. Returns when that is next needed."""
        due, self._began = math.inf, min(self._began, self.now)
        for neighbour, link in self._links.items():
            if link.outbound.pending:
                if link.ask_at <= self.now:
                    link.ask(self.now)
                due = min(due, link.ask_at)
            if link.gone != "left":
                due = min(due, self._judge(link, troubles.get(neighbour), ended))
        return due

    def give_up(self, link: Link, how: str, reason: str) -> None:
        link.gone_at = self.now
        link.gone, link.failed = how, bool(reason) and not self.leaving
        if link.failed:
            self.report(how, link.neighbour, reason)

    def report(self, kind: str, neighbour: int | None = None, detail: str = "") -> None:
        self.actions.append(Event(kind, neighbour, detail))

    def refuse(self, neighbour: int, error: WireError) -> None:
        self._refusals[neighbour] += 1
        count = self._refusals[neighbour]
        if count.bit_count() == 1:  # the 1st, 2nd, 4th, ...: a flood must not fill the disk
            self.report("refused", neighbour, f"{error}" + f" ({count} refused so far)" * (count > 1))

    def leave(self, reason: str) -> Procedure[None]:
        """Say goodbye, and stay while neighbours still take in what they were sent."""

        def backlog() -> dict[int, int]:
            return {n: link.outbound.backlog for n, link in self._links.items() if link.outbound.backlog}

        self.send(filter(self.alive, self._links), Message("bye", {"reason": reason[:200]}))
        before = None
        while before != backlog():
            unheard = min(max((before := backlog()).values(), default=0), ACK_EVERY * CHUNK)
            limit = self.settings.timeout + unheard / _SLOWEST
            yield from self.wait(lambda: [n for n in backlog() if self[n].answered], limit)

    def _judge(self, link: Link, trouble: str | None, ended: Callable[[int], bool]) -> float:
        """Returns when the verdict would change by itself."""
        if link.answered and trouble is None:
            if link.gone:
                self.report("back", link.neighbour)
            link.gone = link.down_since = None
        elif not link.gone and not link.answered:
            if ended(link.neighbour):
                self.give_up(link, "absent", "it ended before it had answered")
            elif self.now < (start_by := max(link.opened_at, self._began) + self.settings.time_to_start):
                return start_by
            else:
                self.give_up(link, "absent", trouble or "it is connected, but silent")
        elif not link.gone and trouble:
            link.down_since = self.now if link.down_since is None else link.down_since
            if self.now < (lost_at := link.down_since + self.settings.grace):
                return lost_at
            self.give_up(link, "lost", trouble)
        return math.inf
