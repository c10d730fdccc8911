"""Homes that learn together, beside homes that learn alone and a rule; other environments; sparse W1.

python -m analysis.homes homes|gym|w1 [--seeds 0 1 2] [--fresh] [--only TEXT]... [--out DIR]

A seed fixes a run's result, so each is kept in homes.json and not run again without --fresh.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from analysis import accuracy
from analysis.harness import ROOT, SEEDS, W1, Kept, print_row, run
from decentralized.runner.experiment import Experiment
from decentralized.tasks.rl.environments import maker
from decentralized.tasks.rl.home.devices import COMFORT, DEGREES_PER_KW, HEAT_PUMP_KW, INERTIA

RESULTS = Path(__file__).with_suffix(".json")
HOMES = ROOT / "run" / "homes.toml"
NONE, FULL, MASKED = ({"sharing.method": method} for method in ("none", "full", "masked"))
HOME_METHODS: dict[str, dict[str, Any]] = {
    "alone": NONE,
    # With nobody to average with, a home's steps are noisier, and smaller ones may suit it.
    "alone at half the rates": NONE | {"agent.lr": 0.01, "agent.actor_lr": 0.006},
    "alone at a quarter of the rates": NONE | {"agent.lr": 0.005, "agent.actor_lr": 0.003},
    "full": FULL,
    "masked": MASKED,
}

Result = dict[str, Any]
Controller = Callable[[Any], Any]  # from the bare environment to an action


def at_random(env: Any) -> Any:
    return env.action_space.sample()


def two_cycles(home: Any) -> Any:
    """An exact thermostat, the washer at noon, the car from 02:00, and the battery cycled twice."""
    hour = home.state.hour
    drift = INERTIA * home.state.indoor + (1 - INERTIA) * home.weather.outdoor
    heat = (min(max(drift, COMFORT[0]), COMFORT[1]) - drift) / ((1 - INERTIA) * DEGREES_PER_KW)
    battery = (hour in (2, 3, 4, 12, 13, 14)) - (hour in (7, 8, 9, 18, 19, 20))
    return hour == 12, [heat / HEAT_PUMP_KW, 1 if hour >= 2 else -1, battery]


def control(path: Path, controller: Controller, seed: int) -> Result:
    """A controller's mean reward and cost in the very episodes on which the agents are scored."""
    experiment = Experiment.read(path, {"seed": seed})
    tables: Any = experiment.tables
    nodes, episodes = experiment.nodes, tables.eval.episodes
    rewards, cost = [0.0] * nodes, 0.0
    for node in range(nodes):
        env = maker(tables.env, node=node, nodes=nodes, seed=seed)(True)
        env.action_space.seed(seed * nodes + node)
        for episode in range(episodes):
            env.reset(seed=episode)
            over = False
            while not over:
                _, reward, terminated, truncated, info = env.step(controller(env.unwrapped))
                rewards[node] += float(reward) / episodes
                cost, over = cost + info.get("cost", 0) / episodes, terminated or truncated
    return {"reward": statistics.fmean(rewards), "cost": cost / nodes, "nodes": rewards}


def train(path: Path, settings: Mapping[str, Any], seed: int, out: Path | None) -> Result:
    kept = {"log.save_shared": True} if out else {}  # for `plot masks`
    summary = run(path, {**settings, **kept}, seed, simulated=True, **({"out": out} if out else {})).summary
    if summary["status"] != "complete":
        raise SystemExit(f"{path.name}, seed {seed}: {summary['status']}")
    result = {key: summary[key] for key in ("reward", "cost", "accuracy", "bytes_sent") if summary.get(key)}
    return result | ({"nodes": [node["reward"] for node in summary["nodes"]]} if "reward" in summary else {})


@dataclass
class Bench:
    """Each method gives a result for every seed, or none at all if `--only` leaves one out."""

    kept: Kept
    seeds: Sequence[int]
    out: Path | None

    def controlled(self, path: Path, name: str, controller: Controller) -> list[Result]:
        return self._each(f"{path.stem} / {name}", partial(control, path, controller))

    def trained(self, path: Path, name: str, settings: Mapping[str, Any]) -> list[Result]:
        def work(seed: int) -> Result:
            folder = self.out and self.out / f"{path.stem}-{name.replace(' ', '-')}-{seed}"
            return train(path, settings, seed, folder)

        return self._each(f"{path.stem} / {name}", work)

    def header(self, title: str, *more: str) -> None:
        print_row([title, *(f"Seed {seed}" for seed in self.seeds), *more], header=True)

    def _each(self, name: str, work: Callable[[int], Result]) -> list[Result]:
        found = [self.kept.get(f"{name} / seed {seed}", partial(work, seed)) for seed in self.seeds]
        return [result for result in found if result] if all(found) else []


def homes(bench: Bench) -> None:
    rule = bench.controlled(HOMES, "rule", two_cycles)
    runs = {name: bench.trained(HOMES, name, settings) for name, settings in HOME_METHODS.items()}
    bench.header("Reward of a day", "Bill", "Over the rule", "Homes ahead of alone", "Bytes")
    for name, results in {"rule": rule, **runs}.items():
        if results:
            row = [name, *each(results, "reward", ".2f"), f"{mean(results, 'cost'):.2f}"]
            row.append(f"{mean(results, 'reward') - mean(rule, 'reward'):+.2f}" if rule else "")
            print_row([*row, ahead(results, runs["alone"]), share_of_bytes(results, runs["full"])])


def gym(bench: Bench) -> None:
    bench.header("Reward of an episode", "Random")
    for name in ("cartpole", "pendulum"):
        path = ROOT / "run" / f"{name}.toml"
        chance, results = bench.controlled(path, "random", at_random), bench.trained(path, "full", {})
        if chance and results:
            print_row([name, *each(results, "reward", ".0f"), f"{mean(chance, 'reward'):.0f}"])


def w1(bench: Bench) -> None:
    """The dense runs are those of accuracy.json. Twice the rate is their answer to the boost."""
    known = accuracy.Results(only=[], fresh=False)
    rows: dict[str, Any] = {
        name: [known.get(accuracy.Trial("IID", "full", lr, seed=seed)) for seed in bench.seeds]
        for name, lr in (("full", 1), ("full at twice the rate", 2))
    }
    sparse, nodes = bench.trained(W1, "masked", MASKED | {"data.partition": "iid"}), Experiment.read(W1).nodes
    rows["masked"] = [result | {"bytes": result["bytes_sent"] / nodes} for result in sparse]
    bench.header("Accuracy on W1, IID", "Bytes")
    for name, results in rows.items():
        if results:
            share = mean(results, "bytes") / mean(rows["full"], "bytes")
            print_row([name, *each(results, "accuracy", ".1%"), f"{share:.1%}"])


def mean(results: Sequence[Result], key: str) -> float:
    return statistics.fmean(result[key] for result in results)


def each(results: Sequence[Result], key: str, spec: str) -> list[str]:
    return [format(result[key], spec) for result in results]


def ahead(results: Sequence[Result], alone: Sequence[Result]) -> str:
    if not alone or results is alone:
        return ""
    ours, theirs = ([reward for result in some for reward in result["nodes"]] for some in (results, alone))
    return f"{sum(a > b for a, b in zip(ours, theirs, strict=True))} of {len(ours)}"


def share_of_bytes(results: Sequence[Result], full: Sequence[Result]) -> str:
    if not full or "bytes_sent" not in results[0]:
        return ""
    return f"{mean(results, 'bytes_sent') / mean(full, 'bytes_sent'):.1%}"


if __name__ == "__main__":
    tables = {table.__name__: table for table in (homes, gym, w1)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--fresh", action="store_true", help="run again what homes.json has")
    parser.add_argument("--only", action="append", default=[], help="run only what has this in its name")
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    given = parser.parse_args()
    tables[given.table](Bench(Kept(RESULTS, given.only, given.fresh), given.seeds, given.out))
