"""The live view: a server on the loopback interface that keeps the report current."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from decentralized.errors import InputError
from decentralized.plots.groups import group_runs
from decentralized.plots.report.content import content
from decentralized.plots.report.page import as_json, render
from decentralized.plots.report.secrets import without_secrets
from decentralized.plots.report.status import status
from decentralized.records.folder import RunFolder
from decentralized.records.liveness import Watch
from decentralized.records.read import read_run, read_runs
from decentralized.records.run import Run


class Follower:
    """Reading the logs can take long, so `status` does not wait for it, and works from the last reading."""

    def __init__(self, folders: Sequence[Path], labels: Sequence[str] = ()) -> None:
        self._folders, self._labels = folders, labels
        self._watch, self._reading = Watch(), threading.Lock()
        self._ended: dict[Path, tuple[int, Run]] = {}  # with the time of the summary that said so
        self._runs: list[Run] = []
        self._content: dict[str, Any] | None = None  # None once a folder has been read anew
        self.content()

    @property
    def labels(self) -> Sequence[str]:
        """Those of the groups that have started: a sweep's others come later."""
        return self._labels[: len(group_runs(self._runs))]

    def content(self) -> dict[str, Any]:
        with self._reading:
            self._runs = list(map(without_secrets, read_runs(self._folders, self._read)))
            if self._content is None:
                self._content = content(group_runs(self._runs, self.labels))
            return self._content

    def status(self) -> list[dict[str, Any]]:
        return status(self._runs, self._watch)

    def _read(self, path: Path | str) -> Run:
        """A run that has ended is read again only if it is resumed."""
        path, stamp = Path(path), 0
        with suppress(OSError):
            stamp = RunFolder(path).summary.stat().st_mtime_ns
        if path in self._ended and self._ended[path][0] == stamp:
            return self._ended[path][1]
        self._content, run = None, read_run(path)
        if stamp and run.status != "running":
            self._ended[path] = stamp, run
        return run


class ReportServer(ThreadingTCPServer):
    """Serves the page and its data, and no file."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, follower: Follower, port: int = 0) -> None:
        self.follower = follower
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"cannot serve on port {port}: {error.strerror}") from None
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 30

    def do_GET(self) -> None:
        try:
            status, kind, body = self._answer()
        except InputError as error:
            status, kind = HTTPStatus.SERVICE_UNAVAILABLE, "text/plain"
            body = str(error).encode(errors="replace")
        with suppress(ConnectionError):  # the tab was closed
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)

    def _answer(self) -> tuple[HTTPStatus, str, bytes]:
        # A web site can point its own name at 127.0.0.1. The port is left free, for `ssh -L`.
        if self.headers.get("Host", "").rsplit(":", 1)[0] not in ("127.0.0.1", "localhost"):
            return HTTPStatus.FORBIDDEN, "text/plain", b"Open this page as 127.0.0.1 or localhost."
        follower = self.server.follower
        match self.path.partition("?")[0]:
            case "/":
                return HTTPStatus.OK, "text/html", render(follower.content(), follower.status(), follow=True)
            case "/content.json":
                return HTTPStatus.OK, "application/json", as_json(follower.content()).encode()
            case "/status.json":
                return HTTPStatus.OK, "application/json", as_json(follower.status()).encode()
        return HTTPStatus.NOT_FOUND, "text/plain", b"No such page."

    def log_message(self, format: str, *args: Any) -> None:
        """Say nothing: the page asks every second."""
