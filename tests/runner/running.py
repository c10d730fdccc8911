"""The real command in the background, for tests that disturb it."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from decentralized.records.metrics import read_rows

# Dropout draws random numbers, and the pause keeps rounds slow enough to break into.
PACED = """
import time
from torch import nn

def model(pause=0.004):
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(0.1), nn.Linear(9, 10))
    net.register_forward_hook(lambda *_: time.sleep(pause * net.training))
    return net
"""


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return found


class Running:
    def __init__(self, process, out):
        self.process, self.out = process, out

    def rows(self, node):
        return list(read_rows(self.out / f"nodes/{node}/metrics.jsonl"))

    def round(self, node):
        return max((row["round"] for row in self.rows(node)), default=0)

    def events(self, node):
        return [(row["event"], row["neighbour"]) for row in self.rows(node) if "event" in row]

    def node(self, node):
        return psutil.Process(
            int(re.findall(r"is process (\d+)", (self.out / f"nodes/{node}/node.log").read_text())[-1])
        )

    def family(self):
        return self.process.children(recursive=True)

    def end(self, code):
        """The summary, once the command has ended with `code`."""
        self.said = self.process.communicate(timeout=200)[0]
        assert self.process.returncode == code, self.said
        return json.loads((self.out / "summary.json").read_text())


@contextmanager
def running(folder, verb, *arguments, out="run", prefix=()):
    command = [*prefix, sys.executable, "-m", "decentralized", verb, "--out", out, *map(str, arguments)]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield Running(process, folder / out)
    finally:
        with suppress(psutil.Error):
            for member in (*process.children(recursive=True), process):
                member.kill()


def all_gone(processes):
    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return until(lambda: all(map(gone, processes)), 20)


def hashes(summary):
    found = [node["model_sha256"] for node in summary["nodes"]]
    assert all(found)
    return found


def contents(out):
    """Of a run folder's files, apart from those in which a node says what it is doing."""
    passing = ("node.log", "status.json", "heartbeat.json", ".lock")
    files = (path for path in out.rglob("*") if path.name not in passing)
    return {path: path.read_bytes() for path in files if path.is_file()}
