"""Rounds on one common model: whom a node waits for, when it takes a neighbour's model, and the end."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from decentralized.protocol.actions import Backlog, Fetched, Procedure
from decentralized.protocol.history import Base, Entry, History
from decentralized.protocol.links import Links
from decentralized.protocol.meetings import Meetings
from decentralized.protocol.membership import Membership
from decentralized.protocol.message import Message
from decentralized.protocol.relay import Relay
from decentralized.protocol.roster import Roster
from decentralized.protocol.rounds import AHEAD
from decentralized.protocol.routes import TRAINING, Routes
from decentralized.protocol.transfer import COMMON, Transfer
from decentralized.topology import Schedule


class CommonRounds:
    """It does nothing until `start`. `digests` are of the model's parts, so a fetch can leave some out."""

    def __init__(
        self,
        links: Links,
        membership: Membership,
        transfer: Transfer,
        meetings: Meetings,
        routes: Routes,
        roster: Roster | None,
        schedule: Schedule,
        stream: int,
    ) -> None:
        self.routes, self.relay = routes, Relay(links, routes, schedule, roster)
        self.partners: set[int] = set()  # the nodes whose updates have reached this one
        self.digests = ""
        self.spool: Callable[[], IO[bytes]]  # must be set before `start`
        settings = links.settings
        self.most_fetched = 0  # bytes in a common model
        self.depth = AHEAD + 2 + (0 if settings.lockstep else 2 * settings.staleness)
        self._links, self._membership, self._transfer, self._meetings = links, membership, transfer, meetings
        self._stream, self._lives, self._nodes = stream, 0, schedule
        self._asked: Fetched | None = None  # the neighbour whose model is on its way
        self._early_since: float | None = None  # a neighbour has set its weights in a round that is to come
        self._heard_in: dict[int, int] = {}  # this node's round, when each origin was last heard
        self._excused: set[int] = set()
        self._stirred, self._alone_since, self._roster = 0.0, math.inf, roster
        self._rerouted = self.is_started = False

    @property
    def history(self) -> History:
        return self.relay.history

    def start(self, history: History, late: bool) -> None:
        """`relay.largest` must be set first."""
        self.is_started = True
        self.routes.tell(late=late)
        self.adopt(history)

    def adopt(self, history: History) -> None:
        """Begin a new life on this history. The others may be waiting, so the node says its round."""
        self._lives += 1
        self.relay.begin(history, zlib.crc32(f"{self._stream} {self._lives}".encode()) | 2**31)
        self._heard_in.clear()
        if self._lives > 1 and self.routes[self._links.node].stage == TRAINING:
            self.send(self._membership.next - 1, 0, 0.0, b"", b"")
        self._tell_last()

    def read_history(self, state: Any, largest: int | None = None) -> History:
        history = History.read(state, self.depth, self._nodes, largest or self.relay.largest)
        self.relay.verify((entry for chain in history.chains.values() for entry in chain.log), history.base)
        return history

    def send(self, round: int, peers: int, size: float, indices: bytes, values: bytes) -> None:
        life = self.relay.life
        entry = Entry(*life, self.history.count(life) + 1, round, peers, size, indices, values)
        self.relay.add(self.relay.signed(entry))
        self._membership.next = round + 1

    def finish(self, round: int) -> Procedure[None]:
        """Wait for the round's updates, or in async mode until none is too stale."""
        links, settings = self._links, self._links.settings
        began = links.now
        while (missing := list(self._missing(round))) or links.now < self._cut_off_until():
            end = began + settings.deadline if settings.deadline else links.patient_until(began)
            if links.hurried or links.now >= end:
                break
            yield end if missing else min(end, self._cut_off_until())
        if settings.deadline is None and not links.hurried:
            self._excused.update(missing)
            for neighbour in set(missing).intersection(links.neighbours):
                self.routes.stalled.add(neighbour)
                links.report("stalled", neighbour, f"alive, but sent nothing for {settings.patience:g} s")

    def training(self) -> list[int]:
        """The other nodes that can be reached, and may yet send updates."""
        return [node for node in self.routes.via if not self.has_finished(node)]

    def has_finished(self, node: int) -> bool:
        """Whether its last update is here."""
        status = self.routes[node]
        return bool(status.last) and self.history.count((node, status.last[0])) >= status.last[1]

    def meeting(self, round: int) -> set[int]:
        """The nodes that are in a meeting, and so will not send that round."""
        waiting, is_async = self._meetings.waiting(), self._links.settings.mode == "async"
        return {node for node, last in waiting.items() if self._round_of(node) <= last < round or is_async}

    def await_meeting(self) -> Procedure[None]:
        """After a meeting, until the updates that came before it are here."""
        links, lasts = self._links, self._meetings.rounds
        end = links.now + links.settings.timeout
        while any(self._round_of(node) < lasts.get(node, 0) for node in self.training()):
            if links.now >= end or links.hurried:
                return
            yield end

    def furthest_round(self) -> int:
        return max((self._round_of(node) for node in self.training()), default=0)

    def enter(self, stage: int) -> None:
        """The node sends no more updates."""
        self.routes.tell(stage=stage, digest=b"")
        self._tell_last()
        self._stirred = self._links.now

    def conclude(self, digest: Callable[[], bytes]) -> Procedure[bool]:
        """Wait until all nodes have come to this stage with the same model. Returns whether they have.

        `digest()` is that of the model as it stands, and is only called once it holds every update.
        """
        links, routes = self._links, self.routes
        while not links.hurried and links.now < (end := links.patient_until(self._stirred)):
            stage, others = routes[links.node].stage, [routes[node] for node in routes.via]
            if any(status.stage < stage for status in others):
                self._meetings.sit_out()
            if self.training() or links.now < routes.awaits_until:
                routes.tell(digest=b"")
                end = min(end, routes.awaits_until) if links.now < routes.awaits_until else end
            elif any(chain.taken < chain.count for chain in self.history.chains.values()):
                links.actions.append(Backlog(math.inf))
            else:
                routes.tell(digest=(own := digest()))
                if all(status.stage >= stage and status.digest == own for status in others):
                    return True
            yield end
        return False

    def deserters(self) -> set[int]:
        """In an open network: the partners that are gone before they have finished, and may come back."""
        if not (roster := self._roster):
            return set()
        gone = (n for n in self.partners - self.routes.via.keys() if self.routes[n].stage == TRAINING)
        return {n for n in gone if n != self._links.node and not roster.objection(roster.cards[n])}

    def strangers(self, nodes: Iterable[int]) -> set[int]:
        """After `conclude`: those of `nodes` that have not said that they end with this node's model."""
        own = self.routes[self._links.node].digest
        return {n for n in nodes if n != self._links.node and not (own and self.routes[n].digest == own)}

    def tick(self, ended: Callable[[int], bool]) -> None:
        if self._membership.running and not self._links.leaving:
            if self.is_started:
                self._rerouted |= self.routes.tick(ended)
            else:  # nothing is routed, but all must learn of a split
                self.routes.tell(down=tuple(self._links.missing()))
                self.routes.relay()

    def flush(self, at_once: bool = True) -> float:
        """Tell the neighbours whatever is new. Returns when that is next needed."""
        if not (self.is_started and self._membership.running) or self._links.leaving:
            return math.inf
        routed_at = self.routes.relay(at_once)
        held_until = self.relay.tick(self._rerouted, self.routes[self._links.node].digest, self._is_due)
        self._rerouted = False
        return min(routed_at, held_until, self._fetch())

    def ask_again(self) -> None:
        """A model that came was of no use. The neighbours that are still ahead will offer theirs anew."""
        self.digests = ""
        self.relay.follow_anew()

    def hear_updates(self, neighbour: int, message: Message) -> None:
        self.routes.stalled.discard(neighbour)
        until, most = -1, 0
        for entry in self.relay.hear_updates(neighbour, message):
            self.partners.add(entry.origin)
            self._heard_in[entry.origin], self._stirred = self._membership.next - 1, self._links.now
            self._excused.discard(entry.origin)
            self._membership.hear_size(entry.origin, entry.round, entry.size if entry.peers else None)
            if (chain := self.history.chains[entry[:2]]).count - chain.taken > AHEAD:
                until = max(until, *(each.round for each in list(chain.log)[:-AHEAD]))
                most = max(most, chain.count - chain.taken)
        # Only whole rounds are added in the same order at all nodes.
        if until >= 0 and (
            most > 3 * AHEAD or not (self._links.settings.lockstep and list(self._missing(until)))
        ):
            self._links.actions.append(Backlog(until))

    def _is_due(self, round: int, origins: set[int]) -> bool:
        node, routes = self._links.node, self.routes
        late = [n for n in origins if self._round_of(n) < round and (n == node or n in routes.via)]
        excused = self._excused | self.meeting(round) if late else set()
        return any(n not in excused and not self.has_finished(n) for n in late)

    def _missing(self, round: int) -> Iterator[int]:
        links, settings, waiting = self._links, self._links.settings, self.meeting(round)
        for node in self.routes.via:
            if settings.mode == "sync":
                due = self._round_of(node) < round
            else:  # on a slow link news keeps coming, ever older, so a node waits for its own to arrive too
                most = settings.staleness * self._nodes.size
                clogged = node in links.neighbours and links[node].outbound.in_flight() > most
                due = clogged or round - self._heard_in.setdefault(node, round) > settings.staleness
            if due and not (node in self._excused or node in waiting or self.has_finished(node)):
                yield node

    def _cut_off_until(self) -> float:
        """In an open network, a node that is left with nobody keeps its rounds for a while."""
        links, roster = self._links, self._roster
        if not roster or self.routes.via or not self.deserters():
            self._alone_since = math.inf
            return -math.inf
        if self._alone_since == math.inf:
            self._alone_since = links.now
            links.report(
                "alone", None, f"no member is left, so it waits {links.settings.time_to_start:g} s for one"
            )
        return self._alone_since + links.settings.time_to_start

    def _round_of(self, node: int) -> int:
        return latest.round if (latest := self.history.latest.get(node)) else 0

    def _tell_last(self) -> None:
        if self.routes[self._links.node].stage != TRAINING:
            self.routes.tell(last=(self.relay.life[1], self.history.count(self.relay.life)))

    def _fetch(self) -> float:
        """Ask the best of the neighbours whose history outranks this one for its model."""
        links, offers, own = self._links, self.relay.offers, self.routes[self._links.node]
        if asked := self._asked:
            if (piece := self._transfer.outcome(asked.neighbour, COMMON)) and piece.data is not None:
                links.actions.append(asked)
            elif piece or (not links.alive(asked.neighbour) and any(map(links.alive, offers))):
                self._transfer.drop(asked.neighbour, COMMON)
            else:
                return math.inf
            self._asked = None
        if not offers or any(isinstance(action, Fetched) for action in links.actions):
            return math.inf
        rank = [*self.history.rank(), own.digest]
        for neighbour in [n for n, (theirs, _) in offers.items() if theirs <= rank or not links.alive(n)]:
            del offers[neighbour]
        if not offers:
            self._early_since = None
            return math.inf
        best = max(offers, key=lambda neighbour: offers[neighbour][0])
        if self._is_early(offers[best][1]) and own.stage == TRAINING:
            self._early_since = self._early_since or links.now
            if links.now < (until := self._early_since + links.settings.timeout):
                return until
        del offers[best]
        self._asked, self._early_since = Fetched(best, self.spool()), None
        self._transfer.fetch(best, COMMON, self.digests, self.most_fetched, self._asked.file)
        return math.inf

    def _is_early(self, base: Base) -> bool:
        """This node may well set the same weights when it gets to that round, and then needs none."""
        settings, lead = self._links.settings, base.round - self._membership.next
        return settings.lockstep and 0 <= lead <= bool(settings.overlap) and base.generation > 0
