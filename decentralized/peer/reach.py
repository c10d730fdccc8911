"""Whom a node has been with, once its training is over."""

from collections.abc import Set
from typing import Any

from decentralized.errors import NodeError
from decentralized.peer.connection import Connection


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


def elsewhere(connection: Connection) -> dict[str, int]:
    """For the node's result: how many nodes of other sites or machines have sent it their updates."""
    count = sum(node not in connection.config.progress for node in connection.machine.common.partners)
    return {"elsewhere": count} if count else {}


def apart(connection: Connection) -> dict[str, Any]:
    """For the node's result: its `missing` neighbours, and the nodes that are `apart` from its own `part`."""
    everyone, lost = (_in_an_open_network if connection.machine.overlay else _in_a_fixed_graph)(connection)
    missing = [n for n in connection.machine.links.missing() if n in lost or not connection.machine.overlay]
    found = {"missing": missing, "apart": sorted(lost), "part": sorted(everyone - lost) if lost else []}
    return {key: nodes for key, nodes in found.items() if nodes}


def _in_a_fixed_graph(connection: Connection) -> tuple[Set[int], Set[int]]:
    machine = connection.machine
    everyone = connection.config.schedule.part(connection.config.node)
    return everyone, machine.common.strangers(
        everyone
    ) if machine.common.is_started else machine.routes.unreached()


def _in_an_open_network(connection: Connection) -> tuple[Set[int], Set[int]]:
    """A member that has said goodbye, or was removed, is not missed: unless that has left this site alone."""
    config, machine = connection.config, connection.machine
    overlay = machine.overlay
    assert overlay
    if not machine.common.is_started:
        lost = set(filter(overlay.is_member, machine.links.missing())) - overlay.present()
        return overlay.present() | lost, lost
    strangers = machine.common.strangers(everyone := {config.node, *machine.common.partners})
    lost, part = set(filter(overlay.is_member, strangers)), everyone - strangers
    if all(node in config.progress for node in part):
        lost |= machine.common.deserters()
    return part | lost, lost
