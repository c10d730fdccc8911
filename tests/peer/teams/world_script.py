"""Four ranks as two nodes of a fixed graph. Each writes what it has seen of every story."""

import copy
import json
import math
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from training import bits, build, plain, scores, step, whole

import decentralized

dist.init_process_group("gloo")
rank = dist.get_rank()
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("inside", "nodes"))
mesh = grid["inside"]  # ranks 0 and 2 are one node, and 1 and 3 the other


class Position:
    def __init__(self):
        self.steps, self.rank = 0, None

    def state_dict(self):
        return {"steps": self.steps, "rank": rank}

    def load_state_dict(self, state):
        vars(self).update(state)


def resume(kind):
    """The checkpoint is one step into a round."""

    def run(out, steps):
        (model, optimizer), position = build(kind, mesh, 0), Position()
        options = {"local_steps": 3, "checkpoint": {"every": 2}, "stateful": position, "out": kind + out}
        with decentralized.join(model, optimizer, **options) as peer:
            began = position.steps
            while position.steps < steps:
                step(model, optimizer, [rank])
                position.steps += 1
                if position.steps == 7:
                    peer.checkpoint()
        return {"began": began, "loaded": position.rank, "bits": bits(whole(model)), "id": peer.id}

    return [run("-whole", 14), run("-broken", 9), run("-broken", 14)]


def load(kind):
    model, optimizer = build(kind, mesh, rank % 2)
    with decentralized.join(model, optimizer, local_steps=3) as peer:
        first, seen = copy.deepcopy(model.state_dict()), {"joined": bits(whole(model))}
        for _ in range(4):
            step(model, optimizer, [rank])
        model.load_state_dict(first)
        optimizer.param_groups[0]["lr"] = 0
        for _ in range(5):
            step(model, optimizer, [rank])
        peer.finish()
        now = whole(model)["5.weight"].clone()
        model.load_state_dict(first)
        return seen | {"back": torch.equal(now, whole(model)["5.weight"]), "round": peer.round}


def unfreeze(kind):
    """It passes no `checkpoint`, and fails after its automatic one."""
    seen = []
    for fails in (True, False):
        model, optimizer = build(kind, mesh, 0)
        with (
            suppress(ZeroDivisionError),
            decentralized.join(model, optimizer, local_steps=1, out=f"{kind}-auto") as peer,
        ):
            first = whole(model)["0.weight"].clone()
            seen.append(peer.round)
            if kind == "fsdp" and not fails:  # DDP itself cannot average a layer that was frozen
                optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
            for _ in range(101 if fails else 3):
                step(model, optimizer, [rank])
            1 / (not fails)
    return {
        "began": seen,
        "moved": not torch.equal(first, whole(model)["0.weight"]),
        "bits": bits(whole(model)),
    }


def validate(kind):
    """Its loss is the rank's number, so it never improves."""
    (model, optimizer), rates, losses = build(kind, mesh, 0), [], []

    def validation():
        losses.append(scores(model, range(4))["loss"])
        return {"loss": rank, "samples": 1 + rank}

    table = {"every": 1, "plateau": 1, "stop": 3, "fall_back": 0.5}
    with decentralized.join(
        model, optimizer, validate=validation, validation=table, out=f"{kind}-best"
    ) as peer:
        optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
        while not peer.done and peer.round < 50:
            step(model, optimizer, [rank])
    return {"round": peer.round, "rates": sorted(set(rates)), "losses": losses}


def consolidate(kind):
    model, optimizer = build(kind, mesh, rank % 2)
    with decentralized.join(model, optimizer, sharing="topk") as peer:
        for _ in range(7):
            step(model, optimizer, [rank])
        outcome = peer.consolidate(threshold=0.0, score=lambda net: scores(net, range(4))["accuracy"])
    return {"id": outcome.id, "bits": bits(whole(model))}


def errors(kind):
    class Scorer(decentralized.Callback):
        def after_round(self, peer):
            scores(model, [0])

    def fail():
        raise ZeroDivisionError("here")

    stories = {
        "diverged": ({}, lambda: ([p.data.mul_(math.nan) for p in model.parameters()], peer.sync())),
        "one fails": ({}, lambda: fail() if rank >= 2 else peer.sync()),
        "other calls": ({}, lambda: peer.average(x=1) if rank >= 2 else peer.sync()),
        "callback": ({"callbacks": [Scorer()]}, lambda: peer.sync()),
        "each step": ({"sharing": "masked"}, None),
        "invite": ({"invite": "invite", "listen": "127.0.0.1:0"}, None),
    }
    seen = {}
    for name, (options, story) in stories.items():
        model, optimizer = build(kind, mesh, 0)
        try:
            with decentralized.join(model, optimizer, **options) as peer:
                step(model, optimizer, [rank])
                story()
        except Exception as error:
            seen[name] = f"{type(error).__name__}: {error}"
    return seen


def whole_world():
    """HSDP and a compiled DDP model are one node each, and have all that a plain peer has."""
    compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(plain()), backend="eager")
    with decentralized.join(compiled, out="compiled") as peer:
        seen = {"compiled": peer.members}
    model, optimizer = build("fsdp", grid, rank)
    with decentralized.join(model, optimizer, local_steps=1) as peer:
        step(model, optimizer, [rank])
    lacks = [name for name in dir(decentralized.Peer) if name[0] != "_" and not hasattr(peer, name)]
    return seen | {"hsdp": [peer.members, peer.round, bits(whole(model))], "lacks": lacks}


stories = (resume, load, unfreeze, validate, consolidate, errors)
seen = {kind: {story.__name__: story(kind) for story in stories} for kind in ("ddp", "fsdp")}
Path(f"seen{rank}.json").write_text(json.dumps(seen | whole_world()))
dist.destroy_process_group()
