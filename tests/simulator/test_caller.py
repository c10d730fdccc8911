"""What `simulate` owes to the code that calls it: a script, a notebook or a debugger."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import pytest
import torch

from decentralized import InputError, join, rank, read_run, simulate, size
from tests.network import Vector


def draw():
    return [random.random(), np.random.random(), float(torch.rand(()))]


def wander():
    """Its result depends on all three random generators of every node."""
    with join(model := Vector(torch.zeros(3)), sharing="full") as peer:
        for _ in range(4):
            model.x.data += torch.tensor(draw())
            peer.sync()
    return model.x.tolist()


def fail_in_node_two():
    with join(Vector([0.0])) as peer:
        while True:
            peer.sync()
            if (peer.rank, peer.round) == (2, 3):
                raise LookupError("no such batch")


def surroundings():
    python, numpy, torchs = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:
        in_a_new_thread = pool.submit(torch.get_num_threads).result()
    return {
        "random": (python, numpy[0].tolist(), numpy[1], torchs.tolist()),
        "environment": dict(os.environ),
        "place": (rank(), size(), os.path.realpath("."), list(sys.argv)),
        "torch threads": (torch.get_num_threads(), in_a_new_thread),
        "threads": set(threading.enumerate()),
    }


def test_an_exception_arrives_with_its_traceback_and_is_recorded(tmp_path):
    with pytest.raises(LookupError, match="no such batch") as caught:
        simulate(fail_in_node_two, 4, "ring", out=tmp_path / "run")
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.name, last.line) == ("fail_in_node_two", 'raise LookupError("no such batch")')
    assert caught.traceback[-1].locals["peer"].rank == 2  # for a post-mortem
    assert "in node 2" in caught.value.__notes__[0]
    summary = read_run(tmp_path / "run").summary
    assert summary["status"] == "failed" and summary["nodes"][2]["reason"] == "LookupError: no such batch"
    assert read_run(tmp_path / "run").simulated


def test_it_repeats_itself_from_any_thread_and_inside_an_event_loop():
    def run(seed=0):
        return simulate(wander, 4, "line", seed)

    async def cell():
        return run()

    first = run()
    with ThreadPoolExecutor(1) as pool:
        assert run() == pool.submit(run).result() == asyncio.run(cell()) == first != run(seed=1)


def test_each_node_has_its_own_id_and_random_generators():
    def draws(gossips):
        def script():
            with join(Vector([0.0])) as peer:
                before = draw()
                for _ in range(gossips):
                    peer.sync()
                return rank(), size(), before + draw()

        return simulate(script, 3)

    ids, sizes, drawn = zip(*(found := draws(gossips=2)), strict=True)
    assert (ids, sizes) == ((0, 1, 2), (3, 3, 3)) and len(np.unique(drawn)) == 3 * 6
    assert found == draws(gossips=0)


@pytest.mark.parametrize("script", [wander, fail_in_node_two])
@pytest.mark.parametrize("launched_as", [{}, {"DECENTRALIZED_RANK": "5", "DECENTRALIZED_SIZE": "9"}])
def test_the_caller_finds_everything_as_it_was(script, launched_as, monkeypatch, tmp_path, request):
    def restless():
        threads.append(torch.get_num_threads())
        os.chdir(tmp_path)
        sys.argv = ["node"]
        script()

    for name, value in launched_as.items():
        monkeypatch.setenv(name, value)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    before, threads = surroundings(), []
    with suppress(LookupError):
        simulate(restless, 4)
    assert surroundings() == before and threads == [1] * 4


def test_ctrl_c_unwinds_every_node_and_reaches_the_caller():
    def endless():
        with join(Vector([0.0])) as peer, ExitStack() as stack:
            stack.callback(unwound.add, peer.rank)
            while True:
                peer.sync()
                if (peer.rank, peer.round) == (1, 3):
                    os.kill(os.getpid(), signal.SIGINT)

    before, unwound = surroundings(), set()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt):
        simulate(endless, 4)
    signal.signal(signal.SIGINT, handler)
    assert unwound == {0, 1, 2, 3} and surroundings() == before


def test_a_breakpoint_stops_every_node_and_the_clock():
    script = """
import torch, decentralized
def node():
    with decentralized.join(torch.nn.Linear(1, 1), network={"timeout": 0.1}) as peer:
        for round in range(3):
            if (peer.rank, round) == (1, 1):
                breakpoint()
            peer.sync()
        return peer.round, len(peer.events)
print("result", decentralized.simulate(node, 3))
"""
    typed = [
        "p 'before', peer.rank, peer.round",
        "!import time; time.sleep(0.3)",  # three timeouts
        "next",
        "p 'after', peer.rank, peer.round",
        "continue",
    ]
    said = subprocess.check_output(
        [sys.executable, "-c", script],
        input="\n".join(typed),
        text=True,
        env=os.environ | {"PYTHONBREAKPOINT": "pdb.set_trace"},
        timeout=240,
    )
    assert "('before', 1, 1)" in said and "('after', 1, 2)" in said
    assert "result [(3, 0), (3, 0), (3, 0)]" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"function": "train.py"}, "function should be a function, not 'train.py'"),
        ({"netwrok": {}}, "Did you mean 'network'?"),
        ({"network": {"loss": 1}}, "network.loss: should be less than 1"),
        ({"simulation": "fast"}, "simulation: should be a table"),
        ({"simulation": {"step": 1}}, "simulation.step: unknown key. Did you mean 'step_ms'?"),
        ({"simulation": {"step_ms": -1}}, "simulation.step_ms: should be greater than or equal to 0"),
        ({"simulation": {"step_ms": [1, -1]}}, "simulation.step_ms: should be greater than or equal to 0"),
        ({"simulation": {"step_ms": []}}, "at least 1 item"),
        ({"simulation": {"step_ms": "slow"}}, "'measured'"),
        ({"simulation": {"duplication": 2}}, "simulation.duplication: should be less than or equal to 1"),
        ({"simulation": {"crashes": [{"node": 1}]}}, "simulation.crashes.at: missing"),
        ({"simulation": {"crashes": {"node": 1, "at": 1}}}, "simulation.crashes: should be a valid list"),
        ({"simulation": {"crashes": [{"node": 3, "at": 1}]}}, "simulation.crashes: there is no node 3"),
        ({"simulation": {"crashes": [{"node": 1, "at": 2, "restart": 1}]}}, "cannot be before at = 2"),
        ({"simulation": {"partitions": [{"nodes": [0], "others": [7], "at": 1}]}}, "there is no node 7"),
        ({"simulation": {"partitions": [{"nodes": [0], "at": 2, "heal": 1}]}}, "cannot be before at = 2"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    with pytest.raises(InputError) as caught:
        simulate(**{"function": wander, "nodes": 3} | arguments)
    [line] = str(caught.value).splitlines()
    assert message in line


def test_nodes_that_share_a_model_are_told_so():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(InputError, match="share one model"):
        simulate(lambda: join(model).sync(), 3)


@pytest.mark.parametrize("arguments", [{"seed": -1}, {"graph": [(0, 1)]}])
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(InputError, match=f"^{next(iter(arguments))}: should be"):
        simulate(rank, 2, **arguments)


def test_a_table_of_none_leaves_the_scripts_own():
    def script():
        with join(torch.nn.Linear(2, 2), sharing="none") as peer:
            peer.sync()
        return peer.metrics["neighbours"]

    assert simulate(script, 2, sharing=None) == [0, 0]
