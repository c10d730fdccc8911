"""One site of two ranks: `site_script.py SITE ROUNDS DDP_PORT FSDP_PORT`, in a network for each kind."""

import json
import sys
import time
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from training import bits, build, scores, step, whole

import decentralized

site, rounds, *ports = map(int, sys.argv[1:])
dist.init_process_group("gloo")
mesh, seen = init_device_mesh("cpu", (2,)), {}
for kind, port in zip(("ddp", "fsdp"), ports, strict=True):
    model, optimizer = build(kind, mesh, seed=site)
    invite, end = Path(f"{kind}.invite"), time.monotonic() + 200
    while site and not invite.exists() and time.monotonic() < end:
        time.sleep(0.05)
    flags = {"join": invite} if site else {"invite": invite, "listen": f"127.0.0.1:{port}", "seed": 7}
    with decentralized.join(
        model, optimizer, local_steps=2, rounds=rounds, checkpoint={"every": 5}, out=f"{kind}{site}", **flags
    ) as peer:
        began, mine = peer.round, 2 * site + peer.rank
        while not peer.done:
            step(model, optimizer, [mine])
            peer.checkpoint()
        peer.finish()
        seen[kind] = {"began": began, "place": [peer.id, peer.rank, peer.size], "members": peer.members}
        seen[kind] |= peer.average(samples=1 + mine, mine=mine) | scores(model, range(4))
    seen[kind]["bits"] = bits(whole(model))
Path(f"seen{2 * site + dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
