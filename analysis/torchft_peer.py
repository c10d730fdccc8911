"""torchft's DiLoCo as a peer of large_loop.py. Its servers listen on every interface."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

import decentralized
from decentralized.atomic import replacing

LOOPBACK = "127.0.0.1"


@contextmanager
def diloco(model: torch.nn.Module, inner: torch.optim.Optimizer, steps: int, folder: Path) -> Iterator[None]:
    """All start from their own weights, which costs it nothing and changes no time."""
    node, nodes, note, long = (
        decentralized.rank(),
        decentralized.size(),
        folder / "lighthouse",
        timedelta(minutes=5),
    )
    if not node:
        lighthouse = LighthouseServer(bind=f"{LOOPBACK}:0", min_replicas=nodes)
        with replacing(note) as draft:
            draft.write_text(f"http://{LOOPBACK}:{lighthouse.address().rpartition(':')[2]}")
    for _ in range(3000):
        if note.exists():
            break
        time.sleep(0.1)
    store = torch.distributed.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    place = {
        "rank": 0,
        "world_size": 1,
        "store_addr": LOOPBACK,
        "store_port": store.port,
        "hostname": LOOPBACK,
    }
    manager = Manager(
        ProcessGroupGloo(long),
        model.load_state_dict,
        model.state_dict,
        nodes,
        use_async_quorum=False,
        timeout=long,
        quorum_timeout=long,
        lighthouse_addr=note.read_text(),
        replica_id=str(node),
        init_sync=False,
        **place,
    )
    outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.9, nesterov=True)
    with DiLoCo(manager, [model], inner, outer, steps, pin_memory=False):
        yield
    manager.shutdown(wait=False)
