"""Where nodes listen: addresses, and the hosts files that name them."""

import errno
import ipaddress
import re
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from decentralized.errors import InputError, suggest
from decentralized.protocol.hosts import normal_host
from decentralized.textfile import MIB, line_error, numbered_lines, parse_json, read_text, split_fields

LOOPBACK = "127.0.0.1"
MAX_PORT = 65535

_LINE = "host[:port] [nodes] [bind=ADDRESS]"
_KEYS = {"host": "host", "nodes": "nodes", "slots": "nodes", "port": "port", "bind": "bind"}
_COLUMNS = _KEYS | dict.fromkeys(["hosts", "hostname", "address", "ip", "machine"], "host")
_COLUMNS |= dict.fromkeys(["count", "procs", "processes"], "nodes")
_HOST_AND_PORT = re.compile(r"(?P<host>\[.*\]|[^:]*):(?P<port>[^:]*)")


class Address(NamedTuple):
    host: str  # what neighbours dial
    port: int
    bind: str | None = None  # what the node listens on, if that is not `host`

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolved(self) -> "Address":
        """With the host as a number, IPv4 if it has both. Raises OSError for an unknown name."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise OSError(errno.EINVAL, "not a host name") from None
        _, _, _, _, (number, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Address(str(number), self.port)

    def listening(self) -> "Address":
        """A machine often knows its own name only as a loopback address, so a name means every interface."""
        host = self.bind or self.host
        try:
            ipaddress.ip_address(host)
        except ValueError:
            if host != "*" and (self.bind or host.lower() == "localhost"):
                return Address(host, self.port).resolved()
            host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        return Address(host, self.port)

    def nearby(self) -> "Address":
        """Where its own machine reaches it, which behind address translation may not be at `host`."""
        host = self.listening().host
        return Address(LOOPBACK if host in ("0.0.0.0", "::") else host, self.port)


def reserve(address: Address) -> tuple[Address, socket.socket]:
    """Check that a node can listen at `address`, or find it a port if that is 0. Raises OSError.

    On Linux the socket keeps others off the port for as long as it is open, but lets ZeroMQ bind it.
    """
    listening = address.listening()
    holder = socket.socket(socket.AF_INET6 if ":" in listening.host else socket.AF_INET)
    try:
        if address.port and sys.platform != "win32":  # connections of an earlier run may linger on it
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((listening.host, listening.port))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    except OSError:
        holder.close()
        raise
    found = address._replace(port=holder.getsockname()[1])
    if sys.platform != "linux":
        holder.close()
    return found, holder


@dataclass(frozen=True)
class HostEntry:
    """One machine of a hosts file."""

    host: str  # what the others connect to; an IPv6 address has no brackets
    nodes: int | None = None
    port: int | None = None  # of its first node
    bind: str | None = None  # what it listens on, where that differs from `host`


@dataclass(frozen=True)
class Placement:
    node: int
    machine: int
    host: str
    port: int
    bind: str | None = None


def read_hosts(path: str | Path) -> list[HostEntry]:
    """The machines in the order of their ids, from lines of text or decentralizepy's address file."""
    text = read_text(path, max_bytes=4 * MIB)
    lines = list(numbered_lines(text))
    is_json = Path(path).suffix.lower() == ".json" or (lines and lines[0][1].startswith("{"))
    machines = _from_json(parse_json(text, path), path) if is_json else _from_lines(lines, path)
    if not machines:
        raise InputError(f"{path}: names no machine. Write one per line, as in 'alpha.example.org 4'.")
    return machines


def place(machines: Sequence[HostEntry], total_nodes: int, base_port: int) -> list[Placement]:
    """Every node's address, in the order of the ids. Each machine gets consecutive ids and ports."""
    placements: list[Placement] = []
    next_port: dict[str, int] = {}
    owners: dict[tuple[str, int], int] = {}
    for index, (machine, count) in enumerate(zip(machines, _counts(machines, total_nodes), strict=True)):
        first = machine.port or next_port.get(machine.host, base_port)
        if machine.port and owners.get((machine.host, first)) is not None:
            same_start = machines[owners[machine.host, first]].port == machine.port
            first = next_port[machine.host] if same_start else first  # a repeated line carries on
        if not 1 <= first <= MAX_PORT - count + 1:
            raise InputError(f"machine {index}: {count} ports from {first} do not fit in 1 to {MAX_PORT}")
        for port in range(first, first + count):
            if (owner := owners.setdefault((machine.host, port), index)) != index:
                raise InputError(f"machines {owner} and {index} both need port {port} on {machine.host}")
            placements.append(Placement(len(placements), index, machine.host, port, machine.bind))
        next_port[machine.host] = max(first + count, next_port.get(machine.host, 0))
    return placements


def parse_address(text: str) -> Address:
    """From HOST:PORT. Raises ValueError."""
    if not (found := _HOST_AND_PORT.fullmatch(text.strip())):
        raise ValueError("should be HOST:PORT, such as alpha.example.org:29600 or [2001:db8::1]:29600")
    if found["host"] in ("", "*") or normal_host(found["host"]) in ("0.0.0.0", "::"):
        raise ValueError("name this machine as the other sites reach it, by its public name or address")
    return Address(
        normal_host(found["host"]), 0 if found["port"] == "0" else _number(found["port"], "port") or 0
    )


def _counts(machines: Sequence[HostEntry], total: int) -> list[int]:
    stated = sum(machine.nodes or 0 for machine in machines)
    uncounted = sum(machine.nodes is None for machine in machines)
    if stated > total or (stated < total and not uncounted):
        raise InputError(f"the hosts file places {stated} nodes, but the graph has {total}")
    if total - stated < uncounted:
        raise InputError(f"{total} nodes are too few: the hosts file needs at least {stated + uncounted}")
    each, extra = divmod(total - stated, uncounted or 1)
    shares = (each + (index < extra) for index in range(uncounted))
    return [next(shares) if machine.nodes is None else machine.nodes for machine in machines]


def _from_json(table: Any, path: str | Path) -> list[HostEntry]:
    if isinstance(table, list):
        table = {str(index): host for index, host in enumerate(table)}
    if not isinstance(table, dict):
        raise InputError(f'{path}: expected machine ids and hosts, as in {{"0": "localhost"}}')
    if stray := table.keys() - map(str, range(len(table))):
        raise InputError(
            f"{path}: the key {min(stray)!r:.40} is out of place. Machine ids count 0, 1, 2 and so on."
        )
    machines = []
    for index in range(len(table)):
        try:
            if not isinstance(host := table[str(index)], str):
                raise ValueError(f"expected a host in quotes, not {host!r:.60}")
            machines.append(_machine({"host": host.strip()}))
        except ValueError as error:
            raise InputError(f"{path}, machine {index}: {error}") from None
    return machines


def _from_lines(lines: list[tuple[int, str]], path: str | Path) -> list[HostEntry]:
    rows = [(n, split_fields("=".join(part.strip() for part in line.split("=")))) for n, line in lines]
    columns = ["host", "nodes"]
    for at, (_, fields) in enumerate(rows):
        if header := _header(fields):  # only that proves the lines above to be a title
            columns, rows = header, rows[at + 1 :]
            break
        if not _is_prose(fields):
            break
    machines: list[HostEntry] = []
    for number, fields in rows:
        if machines and fields[1:] and fields[0].lower().removesuffix(":") == "total":
            raise line_error(path, number, "this looks like a sum, not a machine. Remove the line.")
        try:
            machines.append(_machine(_name_fields(fields, columns)))
        except ValueError as error:
            hint = ". If this is a title, start it with #." if _is_prose(fields) else ""
            raise line_error(path, number, f"{error}{hint}") from None
    return machines


def _header(fields: list[str]) -> list[str] | None:
    """The columns, if the line names them. Unknown ones are ignored, if known ones are in the majority."""
    names = [_COLUMNS.get(field.lower(), "") for field in fields]
    words = all(re.fullmatch(r"[^\W\d]*", field) for field in fields)
    return names if words and "host" in names and 2 * names.count("") < len(names) else None


def _is_prose(fields: list[str]) -> bool:
    match fields:
        case [first, second, *_] if not any("=" in field for field in fields):
            return first[:1].isupper() and first.removesuffix(":").isalpha() and not second[:1].isdigit()
    return False


def _name_fields(fields: list[str], columns: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for position, field in enumerate(fields):
        key, is_named, value = field.lower().partition("=")
        if is_named and key not in _KEYS:
            raise ValueError(f"unknown key {key!r:.40}. {suggest(key, _KEYS)}")
        if not is_named and position >= len(columns):
            raise ValueError(f"what is {field!r:.40}? Write # before a remark, and a machine as {_LINE}")
        name, value = (_KEYS[key], value.strip("\"'")) if is_named else (columns[position], field)
        if name and value and named.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice")
    return named


def _machine(fields: dict[str, str]) -> HostEntry:
    host, port = fields.get("host", ""), fields.get("port")
    if found := _HOST_AND_PORT.fullmatch(host):
        if port not in (None, found["port"]):
            raise ValueError("port is given twice")
        host, port = found["host"], found["port"]
    host, bind = normal_host(host), fields.get("bind")
    if host in ("0.0.0.0", "::"):
        raise ValueError(f"nobody can connect to {host}. Name the machine, and add bind={host}.")
    return HostEntry(
        host=host,
        nodes=_number(fields.get("nodes"), "number of nodes"),
        port=_number(port, "port"),
        bind=None if bind is None else "0.0.0.0" if bind == "*" else normal_host(bind),
    )


def _number(text: str | None, name: str) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,5})([.,]0{1,2})?", text)
    if not found or not 1 <= int(found[1]) <= MAX_PORT:
        raise ValueError(f"the {name} must be a whole number from 1 to {MAX_PORT}, not {text!r:.40}")
    return int(found[1])
