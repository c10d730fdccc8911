"""The live view, driven in Chromium."""

import re
import threading
from contextlib import closing
from http.client import HTTPConnection

import pytest

from decentralized.plots.report import server as serving
from decentralized.records.folder import RunFolder, write_versioned
from decentralized.records.metrics import MetricsLog
from tests.runner.running import running, until

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)

SCRIPT = """
import time, torch, decentralized

with decentralized.join(torch.nn.Linear(2, 1), sharing={"method": "full"}, network={"timeout": 5}) as peer:
    while True:
        time.sleep(0.2)
        peer.sync({"reward": [1, 3, 101][decentralized.rank()]})
"""


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder.create(tmp_path / "live")
    folder.write_summary({"status": "running", "nodes": []})
    return folder


def log(folder, round, reward, node=0):
    with closing(MetricsLog(folder.node(node).metrics)) as metrics:
        metrics.write({"round": round, "time": round / 2, "reward": reward})


def test_a_real_node_is_marked_when_it_restarts_dies_and_has_no_launcher_left(serve, page, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    alerts, score = page.locator(".alert"), page.locator("#overview b")
    with running(tmp_path, "launch", "--nodes=3", "--restarts=1", "script.py") as run:
        until(lambda: run.round(2))
        page.goto(serve(run.out).url)
        expect(score).to_have_text("35")
        expect(alerts).to_have_count(0)

        run.node(2).kill()
        expect(alerts).to_have_text([re.compile(r"Node 2 was restarted. It had failed after round \d+, at ")])
        until(lambda: ("joined", None) in run.events(2) and "reward" in run.rows(2)[-1])
        expect(score).to_have_text("35")

        run.node(2).kill()
        told = r"Node 2 failed after round (\d+), [\d.]+ s into training, at .*\d:\d\d.*: killed by SIGKILL"
        expect(alerts).to_have_text([re.compile(told)])
        assert int(re.match(told, alerts.inner_text())[1]) in (run.round(2), run.round(2) + 1)
        expect(score).to_have_text("2")
        expect(page.locator("#overview")).to_contain_text("running2 of 3")
        expect(page.locator("#events tbody")).to_contain_text("lost")
        assert set(page.locator("#events tr:has(.bad) td:nth-child(2)").all_inner_texts()) == {"2"}

        run.process.kill()  # its nodes die with it, and nobody writes that down
        for node in (0, 1):  # they share a line if they stopped in the same round
            silent = re.compile(rf"(Node {node}|Each of nodes 0, 1) fell silent after round")
            expect(alerts.filter(has_text=silent)).to_have_count(1)
        expect(page.locator("#overview")).to_contain_text("silent0 of 3")


def test_updates_go_on_under_the_pointer_and_keep_focus_and_selection(serve, page, folder):
    page.goto(serve(folder.path).url)
    expect(page.locator("#curves")).to_contain_text("No metrics yet")
    log(folder, 1, -12.5)
    chart, score = page.locator("#curves .chart"), page.locator("#overview b")
    chart.hover(position={"x": 700, "y": 20})
    expect(chart).to_contain_text("live: -12.5")
    expect(score).to_have_text("-12.5")
    page.get_by_role("button", name="Time", exact=True).focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#overview b'))")

    log(folder, 2, -7.5)
    expect(chart).to_contain_text("live: -7.5")
    expect(page.locator("#nodes tbody")).to_contain_text("-7.5")
    expect(page.get_by_role("button", name="Time", exact=True)).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "-12.5"
    page.evaluate("getSelection().removeAllRanges()")
    expect(score).to_have_text("-7.5")

    page.get_by_label("Target", exact=True).fill("-")
    log(folder, 3, -2.5)
    expect(score).to_have_text("-2.5")
    page.keyboard.type("8")
    expect(page.locator("#target tbody")).to_have_text("liveyes–1 s2")


def test_a_slow_update_hides_no_failure_and_is_followed_by_no_long_pause(serve, page, folder, monkeypatch):
    log(folder, 1, 1)
    page.goto(serve(folder.path).url)
    began, go_on, read = threading.Event(), threading.Event(), serving.read_run
    monkeypatch.setattr(serving, "read_run", lambda path: (began.set(), go_on.wait(120), read(path))[-1])
    try:
        assert began.wait(60)
        write_versioned(folder.node(0).result, {"status": "failed", "rounds": 1, "reason": "no memory"})
        expect(page.locator(".alert")).to_contain_text("no memory")
        # For the page, this update has now taken 100 s.
        page.evaluate(
            "{ const now = performance.now.bind(performance); performance.now = () => now() + 1e5 }"
        )
    finally:
        go_on.set()
    for round in (2, 3):
        log(folder, round, 10 * round)
        expect(page.locator("#overview b")).to_have_text(str(10 * round))


@pytest.mark.parametrize(
    ("path", "host", "status"),
    [
        ("/status.json", "localhost:9", 200),
        ("/status.json", "example.invalid", 403),
        ("/summary.json", "localhost", 404),
    ],
)
def test_the_server_gives_only_the_report_and_only_under_a_local_name(serve, folder, path, host, status):
    server = serve(folder.path)
    assert server.server_address[0] == "127.0.0.1"
    with closing(HTTPConnection(*server.server_address)) as connection:
        connection.request("GET", path, headers={"Host": host})
        assert connection.getresponse().status == status
