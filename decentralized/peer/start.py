"""The one way in which a node starts: with the others, late, from a checkpoint, or again after a crash."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

from decentralized.algorithms.flat import fill
from decentralized.algorithms.model import FlatModel, Layer
from decentralized.errors import NodeError, WireError
from decentralized.peer import health
from decentralized.peer.exchange import Exchange
from decentralized.peer.settings import PeerSettings
from decentralized.protocol.broadcast import readable
from decentralized.protocol.message import is_count
from decentralized.protocol.rounds import AHEAD
from decentralized.protocol.transfer import MODEL
from decentralized.topology import Schedule

_LARGEST = 1e300  # of the values in a mean, so that their sum is finite


class Plan(NamedTuple):
    round: int  # of the saved state that this node goes on from; 0 for none
    fetches: bool  # whether it must take a neighbour's model


def identify(model: FlatModel, settings: PeerSettings, schedule: Schedule) -> dict[str, Any]:
    """What two neighbours must have in common."""
    layers = [str(Layer.of(*named)) for named in model.as_joined().items()]
    tables = {f"{t}.{key}": value for t, table in settings.describe().items() for key, value in table.items()}
    return {
        "model": sorted(layers) if settings.sharing.part.common else layers,
        "the base model's hash": health.digest(model.base.values()).hex() if model.base else None,
        "the number of nodes": None if schedule.is_open else schedule.size,
        "the graph, or its seed": schedule.fingerprint,
        "network.mode": settings.network.mode,
        "having a network.deadline": settings.network.deadline is not None,
        "network.overlap": settings.network.overlap or None,
        "init": settings.init,
        **tables,
    }


def agree(exchange: Exchange, identity: dict[str, Any], rounds: list[int], least: int, adopt: bool) -> Plan:
    """Shake hands, and decide with all nodes where to start. This node could from any of `rounds`.

    Only the latest round that all have gives the bits of an unbroken run. Where that is before someone's
    `least`, or the others are already at work, each node takes its own latest, and those behind catch up.
    With `adopt`, fresh nodes take the model of the lowest id.
    """
    connection, tensors = exchange.connection, exchange.starting_tensors()
    machine, node = connection.machine, connection.config.node
    largest = 16 * len(exchange.model.weights) + exchange.model.nbytes
    connection.driver.reserve(machine.links.allow(largest, queued=AHEAD))
    machine.introduce(
        identity | {"the classes and scaling, or other answers of all_gather": machine.agreements.digest()}
    )
    exchange.wait(machine.membership.await_handshakes())
    if overlay := machine.overlay:
        connection.await_members()  # in place of any that have failed the handshake
        exchange.wait(machine.membership.await_handshakes())

    # One digest is enough, and nodes that say the same cost the broadcast nothing more.
    digest = health.digest(tensors) if adopt else None
    schedule, catches_up = connection.config.schedule, not exchange.hooks.sharing.silent
    mine = [rounds, least, digest if node == next(schedule.nodes_in(schedule.part_mask(node))) else None]
    if overlay and overlay.is_training():
        machine.broadcast.publish("start", {node: mine})
        return Plan(rounds[-1], catches_up)
    heard = list(readable(exchange.wait(machine.broadcast.all_gather("start", mine))))
    offers = [offer for offer, _ in heard if _is_offer(offer)]

    if any(state.running for state in machine.membership.states.values()):
        return Plan(rounds[-1], catches_up)
    common = max(set(rounds).intersection(*(theirs for theirs, *_ in offers)), default=-1)
    least = max(min(1, *(theirs[-1] for theirs, *_ in offers)), *(offer[1] for offer in offers))
    if catches_up and connection.settings.mode == "sync" and common >= least:
        round = furthest = common
    else:
        round, furthest = rounds[-1], max(theirs[-1] for theirs, *_ in offers)
    if furthest:
        return Plan(round, catches_up and round < furthest)
    is_lowest = node == next(machine.broadcast.speakers("start"))
    return Plan(0, adopt and not is_lowest and all(offer[2] != digest for offer in offers))


def catch_up(exchange: Exchange, plan: Plan, has_state: bool) -> int | None:
    """Returns the round of the neighbour's model that the node has taken, if it has."""
    connection, links = exchange.connection, exchange.connection.machine.links
    is_lone = not (exchange.alone or any(map(links.alive, links.neighbours)))
    needs_others = not has_state or (exchange.hooks.sharing.common and not connection.machine.overlay)
    if is_lone and connection.recorder.had_rounds and needs_others:
        raise NodeError(
            "it has started again, and no neighbour is left. Alone it would end with another model."
        )
    round = _fetch_model(exchange) if plan.fetches else None
    if plan.fetches and round is None:
        connection.recorder.event(
            "unmatched", None, "no neighbour gave it a model, so it starts from its own"
        )
    elif round:
        connection.recorder.event("joined", None, f"took a neighbour's model at round {round}")
    exchange.is_new, exchange.late = bool(round), bool(round) and not has_state
    return round


def _fetch_model(exchange: Exchange) -> int | None:
    """Take a neighbour's model. Returns the round after which it stands, or None if no neighbour has one."""
    machine, tensors = exchange.connection.machine, exchange.starting_tensors()
    tried: set[int] = set()
    while (source := exchange.wait(machine.membership.find_source(tried))) is not None:
        tried.add(source)
        with exchange.connection.spool() as file:
            machine.transfer.fetch(source, MODEL, "", exchange.model.nbytes, file)
            if (piece := exchange.wait(machine.transfer.next_piece())).data is None:
                continue
            try:
                file.seek(0)
                fill(tensors, file)
            except WireError as error:
                machine.links.refuse(source, error)
                continue
        exchange.restart()
        return piece.round
    return None


def announce(exchange: Exchange, round: int) -> None:
    """The node has its model as of `round`. Let the parts meet, and wait until the neighbours have theirs."""
    machine = exchange.connection.machine

    def mean(name: str, value: float) -> float:
        heard = readable(exchange.wait(machine.broadcast.all_gather(f"mean {name}", float(value))))
        sound = [(v, mask.bit_count()) for v, mask in heard if isinstance(v, float) and 0 <= v < _LARGEST]
        total = float(sum(Fraction(v) * count for v, count in sound))  # exact, so the order does not matter
        return total / sum(count for _, count in sound) if sound else math.nan

    exchange.enter()
    machine.membership.announce(round + 1)
    exchange.meet()
    for part in exchange.hooks.all:
        part.meet(mean)
    exchange.wait(machine.membership.await_models())


def _is_offer(offer: Any) -> bool:
    match offer:
        case [[_, *_] as rounds, least, _]:
            return all(map(is_count, [least, *rounds]))
    return False
