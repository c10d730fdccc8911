"""What gossip costs a large model, in the plain loop of large_loop.py, on real processes and sockets.

    python -m analysis.large [memory] [gpt] [crossing] [overlap] [sooner] [huge]

`huge` needs 14 GiB of memory. Where torchft is installed, `memory` and `gpt` have its DiLoCo as a peer too.
Its servers listen on every interface, so run those in a network namespace.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from analysis.harness import ROOT, SEEDS, print_row, run

LOOP = ROOT / "analysis" / "large_loop.py"
PEERS = ["gloo", *["torchft"] * bool(find_spec("torchft"))]


def loop(nodes: int, *arguments: str, flags: tuple[str, ...] = ()) -> list[dict[str, float]]:
    """What each node has measured."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "decentralized", "launch", f"--nodes={nodes}", "--graph=complete"]
        command += [f"--out={out}/run", *flags, str(LOOP), out, *arguments]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        return [json.loads(path.read_text()) for path in sorted(Path(out).glob("*.json"))]


def memory() -> None:
    print_row(["16M parameters", "Neighbours", "Peak over training alone, in float32 copies"], header=True)
    for peer, nodes in (*((peer, 2) for peer in PEERS), ("join", 2), ("join", 5), ("join", 12)):
        found = loop(nodes, "--model=wide", f"--peer={peer}", "--rounds=10", "--checkpoints")
        print_row([peer, nodes - 1, f"{max(node['copies'] for node in found):.2f}"])


def gpt() -> None:
    print_row(["distilgpt2", "CPU s of a round", "Of its steps", "Ratio", "MB sent"], header=True)
    for peer in ("join", *PEERS):
        found = loop(2, "--model=gpt", f"--peer={peer}", "--rounds=3")
        total, steps = (statistics.fmean(node[key] for node in found) for key in ("cpu", "step_cpu"))
        sent = f"{found[0]['bytes'] / 1e6:.1f}" if peer == "join" else ""
        print_row([peer, f"{total:.2f}", f"{steps:.2f}", f"{total / steps:.3f}x", sent])


def crossing() -> None:
    print_row(["Neighbours", "Bytes to and from the device in a round, over the model's"], header=True)
    for nodes in (2, 5):
        found = loop(nodes, "--model=wide", "--rounds=4", "--device", "--local-steps=2")
        print_row([nodes - 1, f"{max(node['crossed'] for node in found):.3f}"])


def overlap() -> None:
    """Half of a message's time is latency, and half is bandwidth."""
    print_row(["Model", "overlap", "Steps, ms", "Round, ms", "Share of the time in steps"], header=True)
    for model, rounds, steps in (("w2", 100, 5), ("gpt", 4, 2)):
        arguments = f"--model={model}", f"--rounds={rounds}", f"--local-steps={steps}"
        [free, _] = loop(2, *arguments)
        half = free["step_seconds"] / 2
        links = (
            f"--set=network.latency_ms={1000 * half}",
            f"--set=network.bandwidth_mbit={8e-6 * free['bytes'] / half}",
        )
        for setting in ("false", "true"):
            found = loop(2, *arguments, flags=(*links, f"--set=network.overlap={setting}"))
            busy, total = (
                statistics.fmean(node[key] for node in found) for key in ("step_seconds", "seconds")
            )
            print_row([model, setting, f"{1000 * busy:.1f}", f"{1000 * total:.1f}", f"{busy / total:.1%}"])


def sooner() -> None:
    """W2 on the simulator's clock. A round's steps take 50 ms, and so do its messages."""
    print_row(["overlap", "Steps", "Loss by seed", "Mean", "Seconds"], header=True)
    common = {"script.path": str(ROOT / "run/w2.py"), "graph.nodes": 8, "graph.spec": "regular:3"}
    for setting, steps in ((False, 800), (True, 800), (True, 1050)):
        summaries = []
        for seed in SEEDS:
            hops = _diameter(seed)
            own = {"script.args": [f"--seed={seed}", f"--steps={steps}"], "network.overlap": setting}
            summaries.append(
                run(None, common | own | {"network.latency_ms": 50 / hops}, seed, simulated=True).summary
            )
        losses, seconds = ([summary[key] for summary in summaries] for key in ("loss", "seconds"))
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print_row(
            [setting, steps, each, f"{statistics.fmean(losses):.3f}", f"{statistics.fmean(seconds):.2f}"]
        )


def huge() -> None:
    """The nodes start from different weights, so one fetches the other's. Then both resume."""
    print_row(["2.1 GB", "Rounds", "One model", "Peak memory, in copies with the model"], header=True)
    with tempfile.TemporaryDirectory() as out:
        for rounds in (2, 3):
            arguments = "--model=huge", f"--rounds={rounds}", "--checkpoints"
            found = loop(2, *arguments, flags=(f"--out={out}", "--resume")[: 2 if rounds > 2 else 1])
            models = {
                node["model_sha256"] for node in json.loads(Path(out, "summary.json").read_text())["nodes"]
            }
            peak = 1 + max(node["copies"] for node in found)
            print_row(["resumed" if rounds > 2 else "fresh", rounds, len(models) == 1, f"{peak:.2f}"])


def _diameter(seed: int) -> int:
    import networkx as nx

    from decentralized.topology import make_graph

    return nx.diameter(make_graph("regular:3", 8, seed))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, gpt, crossing, overlap, sooner, huge)}
    for name in sys.argv[1:] or parts:
        parts[name]()
