import shutil
import threading
from contextlib import ExitStack, closing

import pytest

from decentralized.plots.report.page import write_report
from decentralized.plots.report.server import Follower, ReportServer
from decentralized.records.read import read_runs

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield (browser := driver.chromium.launch(executable_path=chromium, args=FLAGS))
        browser.close()


@pytest.fixture
def page(browser):
    """A tab, whose test fails if anything reaches its console."""
    problems = []
    with closing(browser.new_page(has_touch=True)) as page:
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        yield page
    assert not problems


@pytest.fixture
def show(page, tmp_path):
    """Opens the report of some folders, and fails the test if it asks for anything but itself."""
    path, requests = tmp_path / "report.html", []
    page.on("request", lambda request: requests.append(request.url))

    def show(*folders, labels=()):
        write_report(read_runs(folders), path, labels)
        page.goto(path.as_uri())

    yield show
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]


@pytest.fixture
def serve():
    """Starts a server that follows some folders."""
    with ExitStack() as stack:

        def serve(*folders):
            server = stack.enter_context(ReportServer(Follower(folders)))
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            stack.callback(server.shutdown)
            return server

        yield serve
