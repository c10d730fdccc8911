"""A node's protocol with its driver. This is the one place where a node waits for the network."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import TracebackType
from typing import IO, Any, Concatenate, NoReturn, ParamSpec, Self, TypeVar

import msgpack

from decentralized.errors import HandshakeError, InputError, NodeError
from decentralized.peer.config import NodeConfig, SocketHost
from decentralized.peer.recorder import Recorder
from decentralized.peer.status import StatusFile
from decentralized.protocol.actions import Event, Procedure, Request
from decentralized.protocol.agreements import Fits
from decentralized.protocol.broadcast import LARGEST_VALUE
from decentralized.protocol.machine import StateMachine
from decentralized.protocol.message import Message
from decentralized.protocol.settings import NetworkSettings
from decentralized.records.gathered import read_gathered
from decentralized.records.heartbeat import Heartbeat
from decentralized.records.spool import Spool
from decentralized.settings import plain

T = TypeVar("T")
P = ParamSpec("P")
Act = Callable[[Request], None]


def exclusive(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """For every method by which the user's code reaches the protocol: it holds its object's `lock`."""

    @wraps(method)
    def locked(self: Any, /, *args: P.args, **options: P.kwargs) -> T:
        with self.lock:
            return method(self, *args, **options)

    return locked


class Connection:
    """`decentralized.connect` makes it, for nodes that must agree on something before they have a model."""

    def __init__(self, config: NodeConfig, settings: NetworkSettings, recorder: Recorder) -> None:
        self.config, self.settings, self.recorder = config, settings, recorder
        self.lock = threading.RLock()  # while it is free, the driver may run the protocol in the background
        roster = config.enrolment and config.enrolment.roster
        self.driver = config.host.open(settings, roster)
        self.machine = StateMachine(
            config.node, config.schedule, settings, config.host.now(), self.driver.stream, roster
        )
        self.driver.attend(self.machine, self.lock, StatusFile(config, self.machine, self.driver).refresh)
        self._heartbeat = None
        if config.folder and isinstance(config.host, SocketHost):
            self._heartbeat = Heartbeat(
                config.folder.heartbeat, lambda: (recorder.row.round, self.machine.procedure is not None)
            )

    @exclusive
    def all_gather(self, name: str, value: Any, fits: Fits | None = None) -> dict[int, Any]:
        """Every node's `value`, by id. All must call it before `join`, with the same names in turn.

        A value is made of numbers, text, bytes, lists and dicts with text keys. All nodes get the same
        answer: one that comes late gets that of the first ones, without its own value. The others' values
        come from the network, so check them.

        With an invite, `fits(first, other)` may say whether a value goes with the first site's. The network
        then waits for enough that do, and a node whose own does not gets just the first site's.
        """
        agreements, folder = self.machine.agreements, self.config.folder
        if self.machine.membership.identity or name[:100] in agreements.settled:
            raise InputError(f"all_gather({name!r}): call it before join, and once for each name")
        try:
            if len(packed := msgpack.packb([True, value], default=plain)) > LARGEST_VALUE:
                raise ValueError(f"it takes more than {LARGEST_VALUE:,} bytes")
            _, value = msgpack.unpackb(packed)  # the keys of a dict must be text
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"all_gather({name!r}): cannot send this value: {error}") from None
        self.await_members()
        earlier, enrolment = read_gathered(folder).get(name[:100]) if folder else None, self.config.enrolment
        least, fits = (enrolment.wait_for, fits) if enrolment else (0, None)
        if (answer := self.wait(agreements.agree(name[:100], value, earlier, least, fits))) is None:
            self._give_up()
        return answer

    def await_members(self) -> None:
        """In an open network, until as many are there as this node was told to wait for."""
        overlay, enrolment = self.machine.overlay, self.config.enrolment
        if (
            overlay
            and enrolment
            and not self.wait(overlay.wait_until(lambda: len(overlay.present()) >= enrolment.wait_for))
        ):
            self._give_up()

    def _give_up(self) -> NoReturn:
        if self.machine.links.hurried:
            raise KeyboardInterrupt
        there = sorted(self.config.schedule.part(self.config.node))
        raise NodeError(f"the network has not started: only nodes {there[:20]} are there{self.causes()}")

    def spool(self) -> IO[bytes]:
        folder = self.config.folder
        return Spool(folder.path if folder else None)

    def causes(self) -> str:
        """Of the connections that fail, to end a sentence."""
        troubles = list(self.driver.troubles().items())[:3]
        return "".join(f". Node {node}: {trouble}" for node, trouble in troubles)

    def begin_round(self, round: int, message: Message | Callable[[int], Message]) -> None:
        self.machine.begin_round(self.config.host.now(), round, message)
        self.driver.flush(self.machine)

    def send_update(self, round: int, peers: int, size: float, indices: bytes, values: bytes) -> None:
        self.machine.send_update(self.config.host.now(), round, peers, size, indices, values)
        self.driver.flush(self.machine)

    def wait(self, procedure: Procedure[T], act: Act | None = None) -> T:
        """Run one of the protocol's procedures to its end. `act` does what it asks of the peer meanwhile."""
        machine = self.machine
        machine.start(procedure)
        try:
            while machine.procedure:
                self.driver.drive(machine)
                while machine.actions:
                    if isinstance(action := machine.actions.popleft(), Event):
                        self.recorder.event(*action)
                    elif act:
                        act(action)
        finally:
            machine.procedure = None
        if machine.outbox:
            self.driver.flush(machine)
        return machine.result

    @exclusive
    def close(self, error: BaseException | None = None) -> None:
        """Leave, once the neighbours have what they were sent."""
        links = self.machine.links
        if links.leaving:
            return
        if self.machine.overlay:
            self.machine.overlay.leave()
        links.leaving, interrupted = True, isinstance(error, KeyboardInterrupt)
        links.hurried |= interrupted
        # Only our own messages are known to hold none of the user's data.
        reason = str(error) if isinstance(error, NodeError) else type(error).__name__
        try:
            with suppress(HandshakeError):  # it is why this node is leaving
                self.wait(links.leave(reason if error and not interrupted else ""))
        finally:
            if self._heartbeat:
                self._heartbeat.stop()
            self.driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)
