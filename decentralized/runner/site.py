"""This machine's part in a run: its nodes, their ports and their keys."""

import hashlib
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from decentralized.errors import InputError
from decentralized.protocol.roster import Enrolment
from decentralized.runner import limits
from decentralized.runner.options import DEFAULT_PORT, Options
from decentralized.topology import Schedule
from decentralized.transport.hosts import LOOPBACK, Address, HostEntry, place, read_hosts, reserve
from decentralized.transport.keys import Keyring, new_secret


@dataclass
class Site:
    nodes: list[int]
    addresses: dict[int, Address]  # of all nodes, wherever they run
    keyrings: dict[int, Keyring | None]
    sockets: list[socket.socket]  # they hold the ports

    @classmethod
    def reserve(cls, schedule: Schedule, options: Options, stack: ExitStack) -> "Site":
        """The ports stay reserved until `stack` closes, so that a node can restart on its own."""
        nodes, addresses = _place(schedule.size, options)
        keyrings = _keyrings(schedule, nodes, options)
        limits.allow_processes(len(nodes))
        limits.allow_files(len(nodes), max(len(schedule.neighbours(node)) for node in nodes))
        sockets = []
        for node in nodes:
            try:
                addresses[node], holder = reserve(addresses[node])
            except OSError as error:
                hint = "Choose another --port" + (
                    ", or a bind= address in the hosts file." if options.hosts else "."
                )
                raise InputError(
                    f"node {node} cannot listen on {addresses[node]}: {error.strerror}. {hint}"
                ) from None
            sockets.append(stack.enter_context(holder))
        return cls(nodes, addresses, keyrings, sockets)

    def run_id(self, settings: object) -> str:
        """The same on every machine of a run, though they have never spoken."""
        where = [(address.host, address.port) for address in self.addresses.values()]
        return hashlib.sha256(repr((settings, where)).encode()).hexdigest()[:16]

    def settle(self, tables: dict[str, Any]) -> None:
        """The run folder is there, with these settings."""

    def enrolment(self, node: int) -> Enrolment | None:
        """For a node that is about to start in an open network."""

    def refresh(self) -> None:
        """Called now and then while the nodes run."""


def check_size(size: int | None, options: Options) -> None:
    """Before a graph of that size is made, which takes long if it is huge."""
    if size and options.simulated:
        limits.allow_simulated(size)
    elif size:
        limits.allow_processes(len(_place(size, options)[0]) if options.hosts else size)


def _place(size: int, options: Options) -> tuple[list[int], dict[int, Address]]:
    if options.hosts is None:
        if options.machine_id or options.node_id is not None:
            raise InputError("--hosts is missing: it names the file that says where the other nodes run")
        if options.port is None:
            return list(range(size)), dict.fromkeys(range(size), Address(LOOPBACK, 0))
    machines = read_hosts(options.hosts) if options.hosts else [HostEntry(LOOPBACK)]
    placements = place(machines, size, options.port or DEFAULT_PORT)
    if options.node_id is not None:
        if options.node_id >= size:
            raise InputError(f"--id {options.node_id}: the graph's nodes are 0 to {size - 1}")
        nodes = [options.node_id]
    else:
        if (options.machine_id is None and len(machines) > 1) or (options.machine_id or 0) >= len(machines):
            raise InputError(
                f"--machine-id should say which of {options.hosts} this is: 0 to {len(machines) - 1}"
            )
        nodes = [spot.node for spot in placements if spot.machine == (options.machine_id or 0)]
    if not nodes:
        raise InputError(f"{options.hosts} places no node on machine {options.machine_id}")
    return nodes, {spot.node: Address(spot.host, spot.port, spot.bind) for spot in placements}


def _keyrings(schedule: Schedule, nodes: list[int], options: Options) -> dict[int, Keyring | None]:
    if options.insecure:
        if options.keys:
            raise InputError("give either --keys or --insecure, not both")
        return dict.fromkeys(nodes)
    if options.keys:
        return {node: Keyring.read(options.keys, node, schedule.neighbours(node)) for node in nodes}
    if len(nodes) < schedule.size:
        raise InputError(
            "nodes on several machines need keys: run `decentralized keys -o run.key`, copy it to each, "
            "and pass --keys run.key. For plain text, pass --insecure."
        )
    secret = new_secret()  # never leaves this machine's memory
    return {node: Keyring.derive(secret, node, schedule.neighbours(node)) for node in nodes}
