"""The commands that read run folders: plot, report and metrics."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.records.synthetic import write_run


@pytest.fixture(autouse=True)
def run(tmp_path):
    write_run(tmp_path / "run", rounds=5)


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("plot curves run --x TIME --metric loss", "curves.png"),
        ("plot shared run --node 3 -o pictures/shared.svg", "pictures/shared.svg"),
        ("report run", "report.html"),
        ("metrics run -o table.csv", "table.csv"),
        ("metrics run --format decentralizepy -o logs", "logs/3_results.json"),
    ],
)
def test_a_command_writes_its_file_without_torch(cli, tmp_path, command, written):
    done = cli(*command.split(), env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert (tmp_path / written).stat().st_size > 100
    assert " numpy\n" in done.stderr
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("report nowhere --follow --wait 0", "nowhere: no such folder"),
        ("report run --label a --label b", "give one for each of the 1 curves"),
        ("report run -o run/summary.json", "should end in .html"),
        ("metrics run --format tensorbord -o out", "Did you mean 'tensorboard'"),
        ("metrics run --format decentralizepy -o run", "not an empty folder"),
    ],
)
def test_bad_input_is_one_line(cli, command, cause):
    (line,) = cli(*command.split(), code=2).stderr.splitlines()
    assert cause in line


def test_the_wait_for_a_folder_has_an_end(cli):
    waiting, error = cli("report", "nowhere", "--follow", "--wait=1", code=2).stderr.splitlines()
    assert "Waiting up to 1 s" in waiting and "nowhere: no such folder" in error


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_following_waits_for_its_folder_and_ends_on_ctrl_c_with_the_file(tmp_path):
    command = [sys.executable, "-m", "decentralized", "report", "late", "--follow", "-o", "last.html"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as server:
        try:
            assert server.stdout.readline() == "Waiting up to 120 s for a run in late\n"
            (tmp_path / "run").rename(tmp_path / "late")
            with closing(HTTPConnection(urlsplit(server.stdout.readline().split()[2]).netloc)) as connection:
                connection.request("GET", "/")
                assert b"Training report" in connection.getresponse().read()
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert (tmp_path / "last.html").is_file()
