"""Runs that differ only by seed, taken together and labelled by what sets them apart from the others."""

import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from decentralized.errors import InputError
from decentralized.plots.series import curve, logged_rounds, spans
from decentralized.records.run import Run
from decentralized.records.sweep import VARIANT

# The value of such a key says what it is: "topk", "ring", "dirichlet".
_SELF_EVIDENT = (
    *(VARIANT, "sharing.method", "graph.spec", "graph.schedule", "mixing.rule", "data.partition"),
    *("data.name", "model.name", "train.optimizer", "network.mode", "task", "clock"),
)
_FILES = ("graph.file", "data.path", "script.path")
_SEED_FLAG = re.compile(r"(?:^| )--seed[ =]\d+(?= |$)")


@dataclass(frozen=True)
class SeedCurve:
    """One metric of a group. Point p averages what was logged from round `first[p]` to `last[p]`."""

    first: np.ndarray
    last: np.ndarray
    values: np.ndarray  # [seed, point]: the mean over that run's nodes, NaN where it logged nothing
    x: dict[str, np.ndarray]  # for each axis that all these runs have, the mean over the same seeds

    @property
    def seeds(self) -> np.ndarray:
        """How many runs count in each point. One that has stopped counts in no later point."""
        return np.isfinite(self.values).sum(axis=0)

    @property
    def mean(self) -> np.ndarray:
        return np.nanmean(self.values, axis=0)

    @property
    def spread(self) -> np.ndarray:
        """The sample standard deviation over the seeds, and 0 where there is only one."""
        return np.sqrt(np.nansum((self.values - self.mean) ** 2, axis=0) / np.maximum(self.seeds - 1, 1))


@dataclass
class SeedGroup:
    label: str
    runs: list[Run]

    @property
    def simulated(self) -> bool:
        return self.runs[0].simulated

    def curve(self, metric: str, most_points: int) -> SeedCurve | None:
        """None if no run logged `metric`."""
        rounds = np.unique(np.concatenate([logged_rounds(run, metric) for run in self.runs]))
        curves = [points for run in self.runs if (points := curve(run, metric, most_points, rounds))]
        if not curves:
            return None
        axes = [axis for axis in curves[0].x if all(axis in points.x for points in curves)]
        x = {axis: _mean([points.x[axis] for points in curves]) for axis in axes}
        values = np.array([_mean(points.values) for points in curves])
        return SeedCurve(*spans(rounds, most_points), values, x)


def group_runs(runs: Sequence[Run], labels: Sequence[str] = ()) -> list[SeedGroup]:
    """In the order of their first runs. The user's `labels`, if any, are one for each group.

    Runs with no settings, and repeats of one seed, stay apart: they may be different experiments.
    """
    alike: dict[str, list[list[Run]]] = defaultdict(list)
    groups: list[list[Run]] = []
    for run in runs:
        candidates = alike[json.dumps(_settings(run), sort_keys=True)]
        group = next((group for group in candidates if _seed(run) not in map(_seed, group)), None)
        if group is None:
            candidates.append(group := [])
            groups.append(group)
        group.append(run)
    own = _labels(groups)
    if labels and len(labels) != len(groups):
        raise InputError(
            f"--label: give one for each of the {len(groups)} curves, not {len(labels)}. "
            f"In their order they are: {'; '.join(own)}"
        )
    return [SeedGroup(label, group) for label, group in zip(labels or own, groups, strict=True)]


def with_clocks(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Beside real runs, the simulated ones say that they are."""
    mixed = not all(group.simulated for group in groups)
    return [
        replace(group, label=f"{group.label} (simulated)")
        if mixed and group.simulated and "simulated" not in group.label
        else group
        for group in groups
    ]


def _settings(run: Run) -> dict[str, str]:
    """As text and without the seed. What a sweep varied comes first."""
    values = run.settings | run.point
    order = [*run.point, *_SELF_EVIDENT, *run.settings]
    settings = {key: as_text(values[key]) for key in order if key in values and key != "seed"}
    if "script.args" in settings:
        settings["script.args"] = _SEED_FLAG.sub("", _arguments(run)).strip()
    if "graph.file" in settings and run.graph:  # two files may have one name
        settings["graph"] = f"{zlib.crc32(run.graph.read_bytes()):08x}"
    if settings:  # a mean of simulated and real times would mean nothing
        settings["clock"] = "simulated" if run.simulated else "real"
    return settings


def _seed(run: Run) -> tuple[Any, list[str]]:
    """A script may take a seed of its own."""
    return run.settings.get("seed"), _SEED_FLAG.findall(_arguments(run))


def _arguments(run: Run) -> str:
    arguments = run.settings.get("script.args", [])
    return " ".join(map(str, arguments)) if isinstance(arguments, list) else str(arguments)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _labels(groups: list[list[Run]]) -> list[str]:
    firsts = [group[0] for group in groups]
    if (
        _named_by_the_user([run for group in groups for run in group])
        and max(map(len, groups), default=1) == 1
    ):
        return [run.name for run in firsts]
    settings = [_settings(run) for run in firsts]
    keys = _telling_keys(settings)
    short = Counter(key.rpartition(".")[2] for key in set().union(*keys))
    labels = [
        ", ".join(_phrase(key, own.get(key), short[key.rpartition(".")[2]] > 1) for key in telling)
        or own.get(VARIANT)
        or own.get("sharing.method")
        or run.name
        for run, own, telling in zip(firsts, settings, keys, strict=True)
    ]
    labels = [label if own else run.name for label, own, run in zip(labels, settings, firsts, strict=True)]
    taken = Counter(labels)
    return [
        f"{label} ({run.name})" if taken[label] > 1 else label
        for label, run in zip(labels, firsts, strict=True)
    ]


def _named_by_the_user(runs: list[Run]) -> bool:
    """Not by a sweep, and not as `demo`, `demo-2` and so on for want of --out."""
    stems = {re.sub(r"-\d+$", "", run.name) for run in runs}
    return len(stems) == len(runs) and not any(run.point or "seed=" in run.name for run in runs)


def _telling_keys(settings: list[dict[str, str]]) -> list[list[str]]:
    """For each group, the keys that tell it from those which the keys before left it confused with.

    The method comes early, so its name stays, and the settings that merely follow from it are left out.
    """
    telling: list[list[str]] = [[] for _ in settings]
    confused = [[place for place, own in enumerate(settings) if own]]
    for key in dict.fromkeys([VARIANT, "sharing.method", *(key for own in settings for key in own)]):
        finer: list[list[int]] = []
        for places in confused:
            by_value = defaultdict(list)
            for place in places:
                by_value[settings[place].get(key)].append(place)
            for place in places if len(by_value) > 1 else ():
                telling[place] += [key] * (key != VARIANT or key in settings[place])
            finer += by_value.values()
        confused = finer
    return telling


def _phrase(key: str, value: str | None, ambiguous: bool) -> str:
    table, _, name = key.rpartition(".")
    name = table if name in ("method", "name", "kind") else key if ambiguous else name
    if not value:
        return f"no {name}"
    if key in _FILES:
        return re.split(r"[/\\]", value)[-1]
    return value if key in _SELF_EVIDENT or key == "script.args" else f"{name} {value}"


def _mean(rows: Any) -> np.ndarray:
    """Of each column's numbers, and NaN where it has none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(rows, axis=0) / np.isfinite(rows).sum(axis=0)
