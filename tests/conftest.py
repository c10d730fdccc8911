import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests fork, and run side by side
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def reference():
    """The folder of files made by decentralizepy, which is not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("no reference files beside the checkout")
    return folder


@pytest.fixture
def seeded_secrets(monkeypatch):
    """Privacy noise and batches that repeat, in this process, so that no test of them passes by luck."""
    source = random.Random(0)
    monkeypatch.setattr(
        "decentralized.algorithms.privacy.secret.os", SimpleNamespace(urandom=source.randbytes)
    )
    monkeypatch.setattr("secrets.randbits", source.getrandbits)


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in `tmp_path`, checks its exit code and returns the finished process."""

    def run(*arguments, code=0, **options):
        command = [sys.executable, "-m", "decentralized", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def launched(tmp_path):
    """Runs real nodes from this process, which has imported torch already. Returns the summary.

    `script` is the text of a user's script, and `settings` are dotted keys over those of the demo.
    """
    from decentralized.runner.experiment import Experiment
    from decentralized.runner.local import launch
    from decentralized.runner.options import Options

    def run(settings=None, script=None, out="run", status="complete", **options):
        settings = {"graph.nodes": 3, **(settings or {})}
        if script:
            (tmp_path / "script.py").write_text(textwrap.dedent(script))
            settings["script.path"] = str(tmp_path / "script.py")
        summary = launch(
            Experiment.read(None, settings), Options(Path(os.path.relpath(tmp_path / out)), **options)
        )
        assert summary["status"] == status, summary
        return summary

    return run


QUICK = (
    *("protocol/", "codecs/", "topology/", "records/", "algorithms/corrections/", "algorithms/privacy/"),
    *("algorithms/sharing/test_broadcast", "algorithms/sharing/test_delta", "tasks/data/", "test_textfile"),
    *(
        "peer/test_common",
        "peer/test_loop",
        "peer/test_steps",
        "simulator/test_network",
        "simulator/test_caller",
    ),
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(QUICK):
            item.add_marker("quick")
