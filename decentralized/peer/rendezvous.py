"""How nodes that srun or torchrun has started learn each other's addresses.

They post them on a board. On one machine that is a folder of this user's, which can be trusted with public
keys too. Across machines it is torch's key-value store, to which anyone may write: it carries only
addresses, and the user's keys decide who is believed.
"""

import errno
import hashlib
import ipaddress
import os
import re
import secrets
import socket
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel, Field, field_validator
from torch.distributed import DistError, TCPStore

from decentralized.errors import InputError, NodeError
from decentralized.topology import Schedule
from decentralized.transport.hosts import LOOPBACK, MAX_PORT, Address, reserve
from decentralized.transport.keys import Keyring, new_secret, public_key

_PATIENCE = 300.0  # seconds
_MAX_ENTRY = 1024  # bytes
_reserved: list[socket.socket] = []  # the port of each meeting so far, which must outlive it


def meet(
    node: int, schedule: Schedule, keys: Path | None, insecure: bool, processes: int | None = None
) -> tuple[dict[int, Address], Keyring | None]:
    """On one machine, nodes with no `keys` make their own and publish the public halves.

    The job has more `processes` than nodes if several are one node.
    """
    first, neighbours = _first_machine(), schedule.neighbours(node)
    one_machine = _on_one_machine(first, processes or schedule.size)
    if not (keys or insecure or one_machine):
        raise InputError(
            "nodes on several machines need keys: run `decentralized keys -o FILE`. Pass keys=FILE or set "
            "DECENTRALIZED_KEYS=FILE. For plain text, pass insecure=True."
        )
    keyring = Keyring.read(keys, node, neighbours) if keys and not insecure else None
    address, holder = reserve(Address(LOOPBACK if one_machine else _own_host(first), 0))
    job = _job(first, processes or schedule.size) if one_machine else "job"  # a store serves only one
    meeting, deadline = f"{job}.{len(_reserved)}", time.monotonic() + _PATIENCE
    _reserved.append(holder)
    secret = new_secret()
    own = _Entry(nonce=secrets.token_hex(16), host=address.host, port=address.port)
    if one_machine:
        own.key = public_key(secret).hex()
    with _folder(meeting) if one_machine else _store(meeting, first, node, schedule.size, deadline) as board:
        entries = {node: own} | _exchange(board, node, own, neighbours, deadline)
    if one_machine and not (keyring or insecure):
        keyring = Keyring(secret, {n: bytes.fromhex(entry.key) for n, entry in entries.items()})
    return {n: Address(entry.host, entry.port) for n, entry in entries.items()}, keyring


class _Entry(BaseModel, strict=True):
    nonce: str = Field(pattern=r"^[0-9a-f]{32}$")
    host: str = Field(pattern=r"^[0-9A-Za-z_.:%-]+$")
    port: int = Field(ge=1, le=MAX_PORT)
    key: str = Field(default="", pattern=r"^([0-9a-f]{64})?$")

    @field_validator("host")
    @classmethod
    def _can_be_looked_up(cls, host: str) -> str:
        return host.encode("idna").decode()


class _Board(Protocol):
    place: str  # for messages

    def put(self, name: str, value: str) -> None: ...

    def get(self, name: str) -> bytes:
        """Empty if there is none."""

    def remove(self, name: str) -> None: ...


def _exchange(
    board: _Board, node: int, own: _Entry, neighbours: Collection[int], deadline: float
) -> dict[int, _Entry]:
    """Each node posts its entry, and answers each neighbour's with a copy named after that one's nonce.

    Only an answer is believed: an earlier attempt cannot have left one, as it did not know the nonce.
    """
    found: dict[int, _Entry] = {}
    answered: dict[int, str] = {}
    text = own.model_dump_json(exclude_defaults=True)
    board.put(str(node), text)
    try:
        for _ in _looks(deadline):
            for other in set(neighbours) - found.keys():
                answer = _read(board, f"{other}.{own.nonce}")
                entry = answer or _read(board, str(other))
                if entry and answered.get(other) != (name := f"{node}.{entry.nonce}"):
                    board.put(name, text)
                    if other in answered:
                        board.remove(answered[other])
                    answered[other] = name
                if answer:
                    found[other] = answer
                    board.remove(f"{other}.{own.nonce}")
            if len(found) == len(neighbours):
                return found
        raise _silence(node, min(set(neighbours) - found.keys()), board)
    finally:
        for name in (str(node), *(answered[other] for other in answered.keys() - found.keys())):
            board.remove(name)


def _read(board: _Board, name: str) -> _Entry | None:
    """Garbage counts as silence."""
    with suppress(ValueError):
        return _Entry.model_validate_json(board.get(name)[:_MAX_ENTRY])
    return None


def _looks(deadline: float) -> Iterator[None]:
    """At least once, and ever more rarely until the deadline."""
    pause = 0.005
    yield
    while time.monotonic() < deadline:
        time.sleep(pause := min(1.2 * pause, 0.5))
        yield


def _silence(node: int, other: int, board: _Board) -> NodeError:
    return NodeError(f"node {node} heard nothing sound from node {other} at the start, in {board.place}")


class _Folder:
    """Files are reached through the descriptor that was checked, whatever becomes of the folder's name."""

    def __init__(self, path: Path, descriptor: int | None, meeting: str) -> None:
        self.place, self._descriptor = str(path), descriptor
        self._prefix = f"{path / meeting if descriptor is None else meeting}."

    def put(self, name: str, value: str) -> None:
        """A reader may see a part, which is garbage to it, and looks again."""
        with open(self._prefix + name, "w", encoding="utf-8", opener=self._open) as file:
            file.write(value)

    def get(self, name: str) -> bytes:
        with suppress(FileNotFoundError), open(self._prefix + name, "rb", opener=self._open) as file:
            return file.read(_MAX_ENTRY)
        return b""

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError, PermissionError):  # Windows removes no file that is being read
            os.unlink(self._prefix + name, dir_fd=self._descriptor)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o600, dir_fd=self._descriptor)


@contextmanager
def _folder(meeting: str) -> Iterator[_Board]:
    """One folder serves all of a user's jobs, and stays: removing it would race with a node that starts."""
    user = os.geteuid() if os.name == "posix" else None  # on Windows, the temporary folder is the user's own
    path, descriptor = Path(tempfile.gettempdir(), f"decentralized-{user or 0}"), None
    advice = "Remove it, or set TMPDIR to another folder."
    try:
        with suppress(FileExistsError):
            path.mkdir(0o700)
        if user is not None:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            if (status := os.fstat(descriptor)).st_uid != user or status.st_mode & 0o077:
                raise InputError(f"{path}: nodes cannot meet here: it is not yours alone. {advice}")
        yield _Folder(path, descriptor, meeting)
    except OSError as error:
        raise InputError(f"{path}: nodes cannot meet here: {error.strerror}. {advice}") from None
    finally:
        if descriptor is not None:
            os.close(descriptor)


class _Store:
    def __init__(self, first: Address, meeting: str, *, host: bool) -> None:
        self.place, self._prefix = f"the store at {first}", f"decentralized/{meeting}/"
        listener = _listen(first) if host else None
        self.ours = listener is not None  # or else `multi_tenant` finds the one of `init_process_group`
        self._store = TCPStore(
            first.host,
            first.port,
            is_master=host,
            timeout=timedelta(seconds=_PATIENCE),
            wait_for_workers=False,
            multi_tenant=not self.ours,
            master_listen_fd=listener.detach() if listener else None,
        )

    def put(self, name: str, value: str) -> None:
        self._store.set(self._prefix + name, value)

    def get(self, name: str) -> bytes:
        """torch's `get` would wait for a key that has just been removed. This echoes the dash for none."""
        found = self._store.compare_set(self._prefix + name, "-", "-")
        return b"" if found == b"-" else found

    def remove(self, name: str) -> None:
        self._store.delete_key(self._prefix + name)

    def close(self) -> None:
        del self._store  # torch has no other way


@contextmanager
def _store(meeting: str, first: Address, node: int, nodes: int, deadline: float) -> Iterator[_Board]:
    """torchrun's if it offers one, and otherwise node 0 hosts it until all have met.

    The others wait for it to close, or they might take it for the next store on that port.
    """
    torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = node == 0 and not torchruns
    try:
        with ExitStack() as stack:
            line = None if host else stack.enter_context(_dial(first, deadline))
            stack.callback((store := _Store(first, meeting, host=host)).close)
            if host:
                store.put("store", "closes" if store.ours else "stays")
            yield store
            if host:
                for other in range(1, nodes):
                    if not any(store.get(f"{other}.done") for _ in _looks(deadline)):
                        raise _silence(node, other, store)
            elif line and not torchruns:
                fate = next(filter(None, (store.get("store") for _ in _looks(deadline))), None)
                store.put(f"{node}.done", "yes")
                if fate == b"closes":
                    with suppress(OSError):
                        line.recv(1)
    except (DistError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise NodeError(f"node {node} cannot use the store at {first} at the start: {reason}") from None


def _listen(first: Address) -> socket.socket | None:
    """On the one address that the others dial, if this machine can tell which. None if the port is taken."""
    known, everywhere = first.resolved(), first._replace(bind="*").listening()
    narrow = first.listening() if ipaddress.ip_address(known.host).is_loopback else known
    for host, port, _ in (narrow, everywhere):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:  # as behind NAT
                break
    return None


def _dial(first: Address, deadline: float) -> socket.socket:
    """A connection on which nothing is said, and which ends when the store does."""
    for _ in _looks(deadline):
        with suppress(OSError):
            line = socket.create_connection((first.host, first.port), timeout=10)
            line.settimeout(_PATIENCE)
            return line
    raise TimeoutError("it does not answer")


def first_host(nodelist: str) -> str:
    """Of one of Slurm's lists, such as `gpu[03-05,9],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _first_machine() -> Address:
    env = os.environ
    nodelist = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    host = env.get("MASTER_ADDR") or (nodelist and first_host(nodelist))
    if not host:
        raise InputError("the environment names several nodes, but no first machine: set MASTER_ADDR")
    job = re.sub(r"\D", "", env.get("SLURM_JOB_ID", "") + env.get("SLURM_STEP_ID", ""))
    port = env.get("MASTER_PORT") or str(20_000 + int(job or 0) % 9_000)
    if not port.isdecimal() or not 0 < int(port) <= MAX_PORT:
        raise InputError(f"MASTER_PORT={port} is no port")
    return Address(host, int(port))


def _is_slurm_step(nodes: int) -> bool:
    return os.environ.get("SLURM_STEP_NUM_TASKS") == str(nodes)


def _job(first: Address, nodes: int) -> str:
    """The same for all nodes of a job on one machine, and for no other job that runs at the time."""
    names = ["TORCHELASTIC_RUN_ID", *["SLURM_JOB_ID", "SLURM_STEP_ID"] * _is_slurm_step(nodes)]
    marks = [socket.gethostname(), first.port, nodes, *map(os.environ.get, names)]  # TMPDIR may be shared
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


def _on_one_machine(first: Address, nodes: int) -> bool:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return os.environ["LOCAL_WORLD_SIZE"] == str(nodes)
    if _is_slurm_step(nodes):
        return os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    return first.host in ("localhost", LOOPBACK, "::1") or os.environ.get("SLURM_JOB_NUM_NODES") == "1"


def _own_host(first: Address) -> str:
    """This machine's address on its route to the first one. No packet is sent."""
    try:
        target = first.resolved()
        with socket.socket(
            socket.AF_INET6 if ":" in target.host else socket.AF_INET, socket.SOCK_DGRAM
        ) as probe:
            probe.connect((target.host, target.port))
            host = probe.getsockname()[0]
    except OSError as error:
        raise NodeError(f"cannot reach the first machine, {first.host}: {error.strerror}") from None
    return first.host if ipaddress.ip_address(host).is_loopback else host  # then this is the first machine
