"""The golden runs. A change to a case needs a new recording, made by the code whose bits are promised."""

import random
from typing import NamedTuple

from tests.golden.command import HERE

SCRIPTS = HERE / "scripts"
BASE = "rounds=12 graph.nodes=4 graph.spec=ring model.hidden=[16] train.lr=0.3 eval.every=4"
BATCH_NORM = "model.name=models.py:batch_norm"


class Case(NamedTuple):
    settings: str  # for --set; in a supervised experiment, over BASE
    script: str = ""  # in scripts/, with its arguments. It runs under `launch`.


CASES = {
    "defaults": Case("graph.nodes=5 graph.spec=regular:4 model.hidden=[128] train.lr=0.1"),
    "delta-buffers-consolidation": Case(
        f"{BATCH_NORM} graph.nodes=5 graph.spec=line sharing.budget=600 data.partition=quantity "
        "mixing.weights=samples consolidate.group_size=2 consolidate.threshold=0.1"
    ),
    "delta-adam-schedule": Case(
        "seed=7 sharing.alpha=0.2 data.partition=shards train.optimizer=adam train.lr=0.02 "
        "schedule.shape=cosine schedule.warmup=3 gradient.clip=0.5 participation.count=[2,3] "
        "checkpoint.keep_every=5"
    ),
    "delta-steering": Case(
        "seed=2 rounds=60 sharing.alpha=0.3 data.partition=dirichlet train.momentum=0.9 validation.every=3 "
        "validation.metric=accuracy validation.plateau=2 validation.stop=3 validation.fall_back=0.3"
    ),
    "delta-clipped-noisy-node": Case(
        f"{BATCH_NORM} graph.nodes=5 graph.spec=complete sharing.alpha=0.2 mixing.rule=clipped "
        "mixing.cutoff=2 faulty.nodes=[1] faulty.kind=noise mixing.agreement=true"
    ),
    "full-tracking-one-peer": Case(
        "sharing.method=full graph.schedule=one-peer graph.nodes=5 correction.method=tracking "
        "correction.warmup=2 data.partition=shards participation.fraction=0.6"
    ),
    "full-outer-median": Case(
        "sharing.method=full sharing.precision=bf16 graph.spec=complete mixing.rule=median "
        "correction.method=outer correction.optimizer=adam correction.lr=0.02 correction.clip=1 "
        "faulty.nodes=[0] faulty.kind=flip"
    ),
    "full-drift-trimmed": Case(
        "sharing.method=full sharing.precision=fp16 graph.nodes=5 graph.spec=complete mixing.rule=trimmed "
        "correction.method=drift faulty.nodes=[4] faulty.kind=scale faulty.factor=3"
    ),
    "full-measured-loss": Case(
        "sharing.method=full graph.spec=star mixing.rule=loss validation.every=4 validation.samples=32 "
        "faulty.nodes=[2] faulty.kind=labels replay.samples=64 replay.steps=2"
    ),
    "topk-matching-proximal": Case(
        "sharing.method=topk graph.schedule=matching graph.nodes=5 data.partition=dirichlet "
        "mixing.weights=heterogeneity correction.method=proximal correction.scale=heterogeneity"
    ),
    "topk-fft-clip": Case(
        "sharing.method=topk sharing.transform=fft sharing.precision=int8 sharing.accumulation=false "
        "privacy.clip=0.2 train.local_epochs=1 schedule.shape=step schedule.every=4"
    ),
    "jwins-random-regular": Case(
        "sharing.method=jwins graph.schedule=random-regular graph.nodes=5 graph.degree=2 "
        "correction.method=momentum correction.beta=0.5 validation.every=2 validation.metric=accuracy "
        "validation.plateau=1 validation.samples=4 rounds=42 train.lr=0.6"
    ),
    "random-reported-loss-sites": Case(
        "sharing.method=random sharing.alpha=0.3 graph.nodes=3 data.path=site{node}.csv "
        "mixing.rule=loss mixing.source=reported"
    ),
    "choco-topk-personal": Case(
        f"{BATCH_NORM} sharing.method=choco sharing.buffers=local data.partition=dirichlet "
        'personal.layers=["head"] personal.method=apfl'
    ),
    "choco-threshold": Case(
        "sharing.method=choco sharing.compressor=threshold sharing.annealing=0.95 correction.method=outer"
    ),
    "choco-random-overflow": Case(
        "sharing.method=choco sharing.compressor=random sharing.alpha=0.5 graph.nodes=3 train.lr=1e8 "
        "validation.every=2 validation.fall_back=0.5 validation.plateau=1 validation.factor=3e-9"
    ),
    "masked": Case(
        "sharing.method=masked sharing.masks=own sharing.sparsity=0.6 sharing.every=3 train.momentum=0.5"
    ),
    "none-consolidation": Case("sharing.method=none graph.nodes=3 consolidate.group_size=3"),
    "own-loop": Case("seed=3 graph.nodes=4 graph.spec=line", "steps.py --steps 38 --consolidate"),
    "own-loop-sync": Case("graph.nodes=3 sharing.compressor=sign", "syncs.py"),
    "rl": Case(
        "task=rl rounds=8 graph.nodes=3 env.name=home agent.hidden=[16] agent.envs=2 agent.warmup=48 "
        "agent.local_steps=4 agent.batch_size=16 sharing.alpha=0.2 eval.every=4 eval.episodes=1"
    ),
}


def run(case, command, folder, *flags):
    """Runs `case` in the empty `folder`, and returns the run folder."""
    supervised = not case.script and "task=rl" not in case.settings
    pairs = f"{BASE if supervised else ''} {case.settings}".split()
    pairs = (
        pairs if case.script == "syncs.py" else ["sharing.method=delta", *pairs]
    )  # the default at the recording
    settings = dict(pair.split("=", 1) for pair in pairs)
    flags = [*flags, "--out", "run", *(f"--set={key}={value}" for key, value in settings.items())]
    for script in SCRIPTS.glob("*.py"):
        (folder / script.name).write_bytes(script.read_bytes())
    if "data.path" in settings:
        write_sites(folder)
    command(folder, "launch" if case.script else "run", *flags, *case.script.split())
    return folder / "run"


def write_sites(folder):
    """Three tables that differ in size, classes and the order of their columns."""
    draw = random.Random(0).random
    for node, labels in enumerate([["ash", "elm"], ["elm", "oak"], ["ash", "elm", "oak"]]):
        rows = [["a", "b", "c", "label"]]
        for row in range(60 + 30 * node):
            label = labels[row % len(labels)]
            rows.append([*(f"{ord(letter) * (1 + draw() / 10):.3f}" for letter in label), label])
        lines = (",".join(row[node:] + row[:node]) + "\n" for row in rows)
        (folder / f"site{node}.csv").write_text("".join(lines))
