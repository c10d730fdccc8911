"""Does what the tutorials say, with the files and commands that they show."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from PIL import Image
from safetensors.numpy import load_file

from tests.runner.running import hashes, until

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"
BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.fixture
def follow(tmp_path):
    """Saves each file and runs each command. One that listens stays in its own terminal."""
    terminals = []
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def start(commands):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        terminals.append(psutil.Popen(["sh", "-ec", commands], cwd=tmp_path, env=environment, **streams))
        return terminals[-1]

    def finish(terminal):
        said = terminal.communicate(timeout=240)[0]
        assert terminal.returncode == 0, said
        return said

    def run(page):
        text = (TUTORIALS / page).read_text(encoding="utf-8").replace(":29600", f":{free_port()}")
        listening = []
        for name, language, content in BLOCK.findall(text):
            if name:
                (tmp_path / name).write_text(content, encoding="utf-8")
            elif language == "sh" and "--listen" in content:
                listening.append(start(content))
                until(lambda: any(tmp_path.glob("*.invite")) or listening[-1].poll() is not None)
            elif language == "sh":
                printed = [finish(terminal) for terminal in (start(content), *listening)]
                listening.clear()
            else:
                assert language == "text", f"a reader would not know what to do with {content}"
                for said in printed:
                    assert_alike(content, said)
        return {
            path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("runs/*/summary.json")
        }

    yield run
    for terminal in terminals:
        with suppress(psutil.Error):
            for process in (*terminal.children(recursive=True), terminal):
                process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_alike(shown, said):
    """The same words, and nearly the same numbers: another CPU rounds differently."""
    for line in shown.splitlines():
        timeless = line.removesuffix("… s")
        words = re.split(r"\d+(?:\.\d+)?", timeless)
        found = re.search(r"(\d+(?:\.\d+)?)".join(map(re.escape, words)), said)
        assert found, f"{line!r} is not in {said}"
        numbers = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", timeless)]
        tolerance = {"abs": 2} if "%" in line else {"rel": 0 if line.startswith("Complete") else 0.2}
        assert [float(number) for number in found.groups()] == pytest.approx(numbers, **tolerance), said


def test_a_first_experiment(follow, tmp_path):
    runs = follow("first-experiment.md")
    assert runs["together"]["accuracy"] > 0.93 and len(set(hashes(runs["together"]))) == 1
    assert runs["alone"]["accuracy"] < 0.5 and len(set(hashes(runs["alone"]))) == 4
    with Image.open(tmp_path / "curves.png") as picture:
        assert len(picture.getcolors(2**24)) > 50
    assert all(name in (tmp_path / "report.html").read_text(encoding="utf-8") for name in runs)


def test_your_own_loop(follow, tmp_path):
    circle = follow("own-loop.md")["circle"]
    assert circle["accuracy"] > 0.95 and len(circle["nodes"]) == 4 and len(set(hashes(circle))) == 1
    weights = load_file(tmp_path / "runs/circle/nodes/0/model.safetensors")
    assert set(weights) == {"0.weight", "0.bias", "2.weight", "2.bias"}


def test_several_sites(follow, tmp_path):
    runs = follow("sites.md")
    assert "cherry" not in (tmp_path / "alpha.csv").read_text()
    assert "banana" not in (tmp_path / "beta.csv").read_text()
    assert min(runs["alpha"]["accuracy"], runs["beta"]["accuracy"]) > 0.95
    assert hashes(runs["alpha"]) == hashes(runs["beta"])
