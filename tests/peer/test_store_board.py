"""The board on which nodes of several machines meet."""

from concurrent.futures import ThreadPoolExecutor

from decentralized.peer import rendezvous
from decentralized.transport.hosts import LOOPBACK, Address, reserve


def test_reading_an_entry_that_is_just_being_removed_does_not_wait(monkeypatch):
    monkeypatch.setattr(rendezvous, "_PATIENCE", 5.0)
    address, holder = reserve(Address(LOOPBACK, 0))
    holder.close()
    host, guest = (rendezvous._Store(address, "meeting", host=is_host) for is_host in (True, False))

    def read():
        return {guest.get("entry") for _ in range(5)}

    with ThreadPoolExecutor(1) as pool:
        for _ in range(200):
            host.put("entry", "here")
            assert host.get("entry") == b"here"
            reading = pool.submit(read)
            host.get("entry")
            host.remove("entry")
            assert reading.result() <= {b"here", b""}
    assert guest.get("entry") == b""
    guest.close()
    host.close()
