"""What a node knows of its network, written down for `decentralized status`."""

import logging
import math
import time
from collections import deque
from contextlib import suppress
from typing import Any

from decentralized.peer.config import NodeConfig
from decentralized.protocol.machine import Driver, StateMachine
from decentralized.protocol.routes import TRAINING
from decentralized.records.folder import write_versioned
from decentralized.transport.hosts import Address
from decentralized.transport.invites import save_private

EVERY = 2.0  # seconds
_SPAN = 10  # writes over which rates are taken

logger = logging.getLogger("decentralized")


class StatusFile:
    """It also keeps the roster on disk, from which a site goes on after a stop."""

    def __init__(self, config: NodeConfig, machine: StateMachine, driver: Driver) -> None:
        self._config, self._machine, self._driver = config, machine, driver
        self._written_at, self._changes = -math.inf, 0
        self._is_final = False
        self._past: dict[Any, deque[tuple[float, int]]] = {}  # each counter's last values, with their times

    def refresh(self) -> None:
        """The last word is written as the node begins to leave."""
        was_final, self._is_final = self._is_final, self._machine.links.leaving
        config, now = self._config, self._config.host.now()
        if not (folder := config.folder):
            return
        if (enrolment := config.enrolment) and enrolment.roster.changes != self._changes:
            self._changes = enrolment.roster.changes
            try:
                save_private(folder.roster, enrolment.roster.state())
            except OSError as error:
                logger.warning("cannot write %s: %s", folder.roster, error.strerror)
        if not was_final and (self._is_final or now >= self._written_at + EVERY):
            self._written_at = now
            with suppress(OSError):
                write_versioned(folder.status, self._describe(now) | {"date": time.time()})

    def _describe(self, now: float) -> dict[str, Any]:
        links, troubles = self._machine.links, self._driver.troubles()
        rounds = self._rounds()
        counters: dict[Any, int] = {**rounds}
        for n in links.neighbours:
            counters |= {("sent", n): links[n].sent, ("received", n): links[n].received}
        rates = self._rates(now, counters)
        return {
            "members": [
                self._member(n) | {"round": rounds.get(n), "rate": rates.get(n)} for n in self._nodes()
            ],
            "links": [
                {
                    "node": n,
                    "state": (links[n].gone if n in links.neighbours else None)
                    or ("up" if links[n].answered and n not in troubles else "down"),
                    "cause": troubles.get(n, ""),
                    "sent": rates.get(("sent", n)),
                    "received": rates.get(("received", n)),
                }
                for n in sorted({*links.neighbours, *links.wishes})
            ],
        }

    def _nodes(self) -> list[int]:
        """In a large fixed graph, only the neighbourhood: the file is written often."""
        config, overlay = self._config, self._machine.overlay
        if overlay:
            return sorted(overlay.roster.notices)
        is_small = config.schedule.size <= 128 and len(config.progress) < config.schedule.size
        return sorted(config.schedule.graph if is_small else {config.node, *self._machine.links.neighbours})

    def _rounds(self) -> dict[int, int]:
        membership, common = self._machine.membership, self._machine.common
        rounds = {n: state.next - 1 for n, state in membership.states.items() if state.next}
        if common.is_started:
            rounds |= {node: entry.round for node, entry in common.history.latest.items()}
        return rounds | ({self._config.node: membership.next - 1} if membership.next else {})

    def _member(self, node: int) -> dict[str, Any]:
        machine, schedule = self._machine, self._config.schedule
        status, address = machine.routes[node], ""
        state = "training" if status.stage == TRAINING else "finished"
        if overlay := machine.overlay:
            notice = overlay.roster.notices[node]
            address = str(Address(notice.host, notice.port)) if notice.host else ""
            if overlay.roster.objection(overlay.roster.cards[node]):
                state = "removed"
            elif node != self._config.node and (notice.left or node not in schedule.part(self._config.node)):
                state = "finished" if state == "finished" else "left" if notice.left else "lost"
            elif not notice.trains:
                state = "starting"
        elif state == "training" and node != self._config.node:
            is_routed = machine.common.is_started and machine.membership.running
            gone = machine.links[node].gone if node in machine.links.neighbours else None
            state = (
                state if is_routed and node in machine.routes.via else gone or ("lost" if is_routed else "")
            )
        links = [n for n in schedule.neighbours(node) if n not in status.down]
        return {"id": node, "state": state, "address": address, "links": links}

    def _rates(self, now: float, counters: dict[Any, int]) -> dict[Any, float]:
        """By the second."""
        self._past = {key: self._past.get(key) or deque(maxlen=_SPAN) for key in counters}
        rates = {}
        for key, past in self._past.items():
            past.append((now, counters[key]))
            if now > past[0][0]:
                rates[key] = max(0, counters[key] - past[0][1]) / (now - past[0][0])
        return rates
