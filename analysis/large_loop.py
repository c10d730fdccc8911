"""A plain training loop that measures itself. analysis/large.py starts it under `decentralized launch`."""

import argparse
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import decentralized

sys.path.insert(0, str(Path(__file__).parents[1]))
from analysis.device import DEVICE, Accelerator

WARM_UP = 1  # rounds


def build(name: str) -> tuple[nn.Module, Callable[[], Tensor], torch.optim.Optimizer]:
    """A model, its loss on a random batch, and its optimizer. The values do not change the cost."""
    if name == "wide":
        model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(16))).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return model, lambda: (model(torch.randn(8, 1000, device=device)) - 1).square().mean(), optimizer
    if name == "huge":
        model = nn.Embedding(2**19, 1000, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return model, lambda: model(torch.randint(2**19, (256,))).square().sum(), optimizer
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    if name == "gpt":
        model, shape = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), (8, 128)
    else:  # of W2's size, with its batches
        sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
        model, shape = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)), (8, 32)

    def loss() -> Tensor:
        return model(tokens := torch.randint(model.config.vocab_size, shape), labels=tokens).loss

    return model, loss, torch.optim.AdamW(model.parameters(), 5e-5, fused=True)


class PeakMemory(threading.Thread):
    """Of the process's own memory. Pages of mapped files do not count: the system can drop them."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.bytes = 0

    def run(self) -> None:
        while True:
            now = int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])
            self.bytes = max(self.bytes, 1024 * now)
            time.sleep(0.002)


def step() -> None:
    clocks[:] = time.thread_time(), time.perf_counter()
    optimizer.zero_grad()
    loss().backward()
    lap()
    optimizer.step()


def lap(*_: object) -> None:
    spent.update(step_cpu=time.thread_time() - clocks[0], step_seconds=time.perf_counter() - clocks[1])


def restart_clocks(*_: object) -> None:
    clocks[:] = time.thread_time(), time.perf_counter()


def meet(stack: ExitStack) -> decentralized.Peer | None:
    if args.peer == "join":
        lean = {"sharing": {"alpha": 0.001}, "correction": "none"} if args.model == "huge" else {}
        own = {"rounds": args.rounds, "checkpoint": {"every": 1000} if args.checkpoints else None}
        own |= {"save": lambda folder: None} if args.device else {}
        return stack.enter_context(
            decentralized.join(model, optimizer, local_steps=args.local_steps, **own, **lean)
        )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if args.peer == "torchft":
        from analysis.torchft_peer import diloco

        stack.enter_context(diloco(model, optimizer, args.local_steps, args.out))
        return None
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    place = {"rank": decentralized.rank(), "world_size": decentralized.size()}
    dist.init_process_group("gloo", (args.out / "meeting").as_uri(), **place)
    averager = PeriodicModelAverager(args.local_steps)
    optimizer.register_step_post_hook(lambda *_: averager.average_parameters(model.parameters()))
    return None


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--model", choices=["wide", "gpt", "w2", "huge"])
parser.add_argument("--peer", choices=["join", "gloo", "torchft"], default="join")
parser.add_argument("--rounds", type=int)
parser.add_argument("--local-steps", type=int, default=5)
parser.add_argument("--device", action="store_true", help="on a stand-in for an accelerator")
parser.add_argument("--checkpoints", action="store_true", help="write one at the end, and measure memory")
args = parser.parse_args()

spent, clocks, memory, accelerator = Counter[str](), [0.0, 0.0], PeakMemory(), Accelerator()
device = DEVICE if args.device else torch.device("cpu")
with ExitStack() as stack:
    if args.device:
        stack.enter_context(accelerator)
    model, loss, optimizer = build(args.model)
    if args.checkpoints:
        memory.start()
    for _ in range(3 if args.checkpoints else 1):
        step()
    alone, size = memory.bytes, 4 * sum(parameter.numel() for parameter in model.parameters())
    optimizer.register_step_post_hook(lap)  # before the gossip's hook, and the next after it
    peer = meet(stack)
    optimizer.register_step_pre_hook(restart_clocks)

    def readings() -> Counter[str]:
        own = {
            "cpu": time.process_time(),
            "seconds": time.perf_counter(),
            "crossed": accelerator.crossed / size,
        }
        return Counter({**own, **spent, "bytes": peer.bytes_sent if peer else 0})

    first, before = peer.round if peer else 0, readings()
    for round in range(first, args.rounds):
        before = readings() if round == WARM_UP else before
        for _ in range(args.local_steps):
            step()
    after = readings()
    if peer:
        peer.checkpoint()

found = {key: (after[key] - before[key]) / (args.rounds - WARM_UP) for key in after}
(args.out / f"{decentralized.rank()}.json").write_text(
    json.dumps(found | {"copies": (memory.bytes - alone) / size})
)
