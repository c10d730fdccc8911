"""Bounding what one connection can make ZeroMQ hold.

ZeroMQ's own bound counts whole packets, so one endless packet gets past it, and libzmq 4.3 can abort behind
a full queue. So its queues are never full. The kernel knows how many bytes a connection has brought, and one
that is too far ahead of what has been read is ended.
"""

import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's tcp_info


class Meter:
    """Of one TCP connection, whose descriptor belongs to ZeroMQ and may be closed and reused at any time."""

    def __init__(self, descriptor: int) -> None:
        self.read = 0  # bytes
        self.is_admitted = self.overflowed = False
        self._descriptor, self._ends = descriptor, None
        with suppress(OSError), self._borrowed() as connection:
            self._ends = connection.getsockname(), connection.getpeername()

    @property
    def far_end(self) -> str:
        return self._ends[1][0].removeprefix("::ffff:") if self._ends else ""

    def limit(self, room: int) -> None:
        if sys.platform == "linux":
            with suppress(OSError, struct.error), self._borrowed() as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                if _BYTES_RECEIVED.unpack(info)[0] - self.read > room:
                    self.overflowed = True
                    self.end()

    def end(self) -> None:
        """ZeroMQ sees a connection that has broken."""
        with suppress(OSError), socket.socket(fileno=socket.dup(self._descriptor)) as connection:
            if self._ends == (connection.getsockname(), connection.getpeername()):
                connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _borrowed(self) -> Iterator[socket.socket]:
        connection = socket.socket(fileno=self._descriptor)
        try:
            yield connection
        finally:
            connection.detach()
