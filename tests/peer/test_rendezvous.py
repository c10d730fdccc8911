"""How nodes under srun or torchrun find each other. Each node is a thread here."""

import json
import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from torch.distributed import TCPStore

from decentralized.errors import InputError, NodeError
from decentralized.peer import rendezvous
from decentralized.peer.rendezvous import first_host, meet
from decentralized.peer.unlaunched import make_schedule
from decentralized.transport.keys import Keyring, public_key, write_shared_secret
from tests.runner.running import until

pytestmark = pytest.mark.quick
LINE = make_schedule("line", 0, 3)
STALE = {"nonce": "0" * 32, "host": "127.0.0.1", "port": 1, "key": "ab" * 32}


class FirstMeeting:
    """Threads share the list by which a process counts its meetings."""

    def __len__(self):
        return 0

    def append(self, holder):
        holder.close()


@pytest.fixture(autouse=True)
def port(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(rendezvous, "_reserved", FirstMeeting())
    monkeypatch.setattr(rendezvous, "_PATIENCE", 60.0)
    return port


@pytest.fixture
def folder(tmp_path):
    return tmp_path / f"decentralized-{os.geteuid()}"


@pytest.fixture
def keys(tmp_path, monkeypatch):
    """And the nodes are on several machines."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    write_shared_secret(tmp_path / "run.key")
    return tmp_path / "run.key"


@pytest.fixture
def torchruns(port, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    listener = socket.create_server(("127.0.0.1", port)).detach()
    return TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener)


def meet_all(keys=None, meanwhile=lambda: None):
    """Node 0 comes first, and the others after `meanwhile`. Returns the keyrings."""
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(meet, 0, LINE, keys, False)]
        meanwhile()
        futures += [pool.submit(meet, node, LINE, keys, False) for node in (1, 2)]
        addresses, keyrings = zip(*(future.result() for future in futures), strict=True)
    for node, known in enumerate(addresses):
        assert known == {other: addresses[other][other] for other in (node, *LINE.neighbours(node))}
    return keyrings


def listening(port):
    sockets = psutil.Process().net_connections()
    return [found.laddr.ip for found in sockets if found.status == "LISTEN" and found.laddr.port == port]


def test_one_machine_opens_no_store_believes_nothing_stale_and_leaves_no_file(folder, port):
    def leave_an_earlier_attempt():
        [own] = until(lambda: list(folder.glob("*.0")))
        own.with_suffix(".1").write_text(json.dumps(STALE))
        until(lambda: list(folder.glob(f"*.{STALE['nonce']}")))  # node 0 has seen it
        assert not listening(port)

    keyrings = meet_all(meanwhile=leave_an_earlier_attempt)
    public = {node: public_key(keyring.secret) for node, keyring in enumerate(keyrings)}
    assert keyrings[1].public == public and keyrings[0].public == {0: public[0], 1: public[1]}
    assert not list(folder.iterdir())


@pytest.mark.parametrize("fault", ["open", "link", "another's"])
def test_a_folder_that_others_could_write_to_is_refused(fault, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(rendezvous, "_PATIENCE", 0.1)
    if fault == "link":
        (tmp_path / "elsewhere").mkdir(0o700)
        folder.symlink_to(tmp_path / "elsewhere")
    elif fault == "open":
        folder.mkdir()
        folder.chmod(0o770)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
        (tmp_path / "decentralized-54321").mkdir(0o700)
    with pytest.raises(InputError, match="cannot meet here"):
        meet(0, LINE, None, False)


def test_two_steps_of_a_slurm_job_do_not_meet(folder, monkeypatch):
    monkeypatch.setattr(rendezvous, "_PATIENCE", 1.0)
    for name, value in {"STEP_NUM_TASKS": "2", "STEP_NUM_NODES": "1", "STEP_ID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    pair = make_schedule("line", 0, 2)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(meet, 0, pair, None, False)
        until(lambda: list(folder.glob("*.0")) or first.done())
        monkeypatch.setenv("SLURM_STEP_ID", "1")
        with pytest.raises(NodeError, match="node 1 heard nothing sound from node 0"):
            meet(1, pair, None, False)
    assert not list(folder.iterdir())


def test_several_machines_need_keys(keys):
    with pytest.raises(InputError, match="need keys"):
        meet(1, LINE, None, False)


def test_our_store_listens_on_one_address_until_all_have_met(keys, port):
    seen = []
    meet_all(keys, lambda: seen.extend(until(lambda: listening(port))))
    assert seen == ["127.0.0.1"] and not listening(port)


def test_our_store_closes_if_a_node_never_comes(keys, port, monkeypatch):
    monkeypatch.setattr(rendezvous, "_PATIENCE", 0.5)
    with pytest.raises(NodeError, match="nothing sound from node 1") as raised:
        meet(0, LINE, keys, False)
    assert raised.traceback and not listening(port)
    with pytest.raises(NodeError, match="does not answer"):
        meet(1, LINE, keys, False)


def test_a_port_that_is_taken_is_named(keys, port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(NodeError, match=f"{port}.*already in use"):
        meet(0, LINE, keys, False)


def test_a_store_has_no_say_in_who_is_trusted(keys, torchruns):
    def leave_an_earlier_attempt():
        own = json.loads(torchruns.get("decentralized/job.0/0"))
        torchruns.set("decentralized/job.0/1", json.dumps(STALE))
        torchruns.wait([f"decentralized/job.0/0.{STALE['nonce']}"])
        assert own.keys() == {"nonce", "host", "port"}

    keyrings = meet_all(keys, leave_an_earlier_attempt)
    assert list(keyrings) == [Keyring.read(keys, node, LINE.neighbours(node)) for node in range(3)]
    assert torchruns.num_keys() == 0


@pytest.mark.parametrize(
    "garbage",
    [
        b"\xff\x00",
        b"[" * 100_000,
        b"null",
        *(
            json.dumps(STALE | wrong)
            for wrong in ({"port": 1e400}, {"port": 2**16}, {"host": "a..b"}, {"host": ""}, {"nonce": "../x"})
        ),
    ],
    ids=range(8),
)
def test_garbage_in_a_store_counts_as_silence(garbage, keys, torchruns, monkeypatch):
    monkeypatch.setattr(rendezvous, "_PATIENCE", 0.5)
    monkeypatch.setattr(rendezvous, "_looks", lambda deadline: range(2))
    monkeypatch.setattr(rendezvous.secrets, "token_hex", lambda size: "1" * 32)
    answer = f"decentralized/job.0/1.{'1' * 32}"
    torchruns.set(answer, garbage)
    with pytest.raises(NodeError, match="nothing sound from node 1"):
        meet(0, LINE, keys, False)
    torchruns.set(answer, json.dumps(STALE))
    addresses, keyring = meet(0, LINE, keys, False)
    assert addresses[1].port == 1 and keyring == Keyring.read(keys, 0, [1])


@pytest.mark.parametrize(
    ("nodelist", "host"), [("a", "a"), ("gpu[03-05,9],cpu1", "gpu03"), ("r[1-2]n[7,8]", "r1n7")]
)
def test_the_first_host_of_a_slurm_list(nodelist, host):
    assert first_host(nodelist) == host
