"""Whom a node has been with, once its training is over."""

from typing import Any

from decentralized.errors import NodeError
from decentralized.peer.connection import Connection
from decentralized.protocol.routes import CLOSING


def require_others(connection: Connection) -> None:
    """A site that was to train with others, and has heard of none, has no result."""
    config, machine = connection.config, connection.machine
    if config.enrolment:
        expects_others = config.enrolment.wait_for > len(config.progress)
    else:
        expects_others = len(config.progress) < config.schedule.size and not all(
            node in config.progress for node in config.schedule.part(config.node)
        )
    if expects_others and all(node in config.progress for node in machine.broadcast.speakers("start")):
        raise NodeError(
            f"it never reached another site, so its model is not the network's{connection.causes()}"
        )


def apart(connection: Connection) -> dict[str, Any]:
    """For the node's result: its `missing` neighbours, and the nodes that are `apart` from its own `part`.

    In an open network, a member that has said goodbye or has been removed is not missed.
    """
    machine, node, schedule = connection.machine, connection.config.node, connection.config.schedule
    common, overlay = machine.common, machine.overlay
    missing, everyone = machine.links.missing(), schedule.part(node)
    if overlay:
        missing = list(filter(overlay.is_member, missing))
        everyone = frozenset({node, *missing, *(common.partners if common.is_started else everyone)})
    if common.is_started and machine.routes[node].stage == CLOSING:
        lost = common.strangers(everyone)
    else:
        lost = set(missing if overlay else machine.routes.unreached())
    part = sorted(everyone - lost) if lost else []
    if overlay:
        lost = set(filter(overlay.is_member, lost))
        missing = [neighbour for neighbour in missing if neighbour in lost]
    return ({"missing": missing} if missing else {}) | ({"apart": sorted(lost), "part": part} if lost else {})
