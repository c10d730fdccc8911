"""What runs on each machine of a Ray cluster: the ordinary launcher, as a child of a Ray actor."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from decentralized.transport.hosts import Address, reserve
from decentralized.transport.keys import write_key_pairs

CHUNK = 2**24


class Machine:
    """Secret keys are made here and stay here: only public ones pass through Ray."""

    def __init__(self, host: str, nodes: list[int], out: str) -> None:
        self._host, self._nodes, self._out = host, nodes, Path(out)
        self._scratch = Path(tempfile.mkdtemp(prefix="decentralized-"))
        self._ports = ExitStack()
        self._launcher: subprocess.Popen[bytes] | None = None
        self._read = 0
        self._earlier_summary = self._summary_stamp()

    def prepare(self, port: int | None) -> tuple[int, dict[str, str]]:
        """The first of a row of free ports, and the public key files of this machine's nodes."""
        write_key_pairs(self._scratch / "keys", self._nodes)
        public = {path.name: path.read_text() for path in (self._scratch / "keys").glob("*.pub")}
        return port or self._free_ports(), public

    def start(self, files: dict[str, str], flags: list[str]) -> None:
        for name, text in files.items():
            (self._scratch / name).write_text(text, encoding="utf-8")
        command = [
            sys.executable,
            "-m",
            "decentralized",
            "run",
            str(self._scratch / "experiment.toml"),
            *flags,
        ]
        command += [f"--hosts={self._scratch / 'hosts.txt'}", f"--out={self._out}"]
        command += [] if "--insecure" in flags else [f"--keys={self._scratch / 'keys'}"]
        # Ray sets OMP_NUM_THREADS for its actors.
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        with (self._scratch / "output").open("wb") as output:
            self._launcher = subprocess.Popen(command, stdout=output, stderr=output, env=environment)

    def poll(self) -> tuple[int | None, str]:
        """The launcher's exit code, if it has ended, and the whole lines that it has written since."""
        assert self._launcher is not None
        code = self._launcher.poll()
        with (self._scratch / "output").open("rb") as output:
            output.seek(self._read)
            text = output.read(CHUNK)
        text = text[: text.rfind(b"\n") + 1] or text * (len(text) == CHUNK)
        self._read += len(text)
        return code, text.decode(errors="replace")

    def began(self) -> bool:
        """Whether the launcher has taken the run folder. If not, all that lies there is an earlier run's."""
        return self._summary_stamp() != self._earlier_summary

    def interrupt(self) -> None:
        if self._launcher:
            self._launcher.send_signal(signal.SIGINT)

    def results(self) -> dict[str, int]:
        """The size of each file that the run has left, but for checkpoints, which are used here."""
        paths = (
            path
            for path in self._out.rglob("*")
            if path.is_file() and "checkpoints" not in path.parts[len(self._out.parts) :]
        )
        return {path.relative_to(self._out).as_posix(): path.stat().st_size for path in paths}

    def read(self, name: str, start: int) -> bytes:
        with (self._out / name).open("rb") as file:
            file.seek(start)
            return file.read(CHUNK)

    def close(self) -> None:
        if self._launcher:
            self._launcher.kill()
        self._ports.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _summary_stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = (self._out / "summary.json").stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def _free_ports(self) -> int:
        for first in random.sample(range(20_000, 30_000), 50):
            with ExitStack() as held:
                try:
                    for port in range(first, first + len(self._nodes)):
                        held.enter_context(reserve(Address(self._host, port))[1])
                except OSError:
                    continue
                self._ports = held.pop_all()
                return first
        raise OSError(f"{socket.gethostname()} has no {len(self._nodes)} free ports in a row at {self._host}")
