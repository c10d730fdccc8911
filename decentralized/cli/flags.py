"""The flags that commands have in common, above all `run`, `launch`, `node` and `sweep`."""

import functools
import inspect
import itertools
import math
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

_PORT = "Of a machine's first node; by default 29600 with --hosts, else any."
_ENGINE = (
    "local: a process for each node. simulate: all in this one, on a virtual clock. "
    "ray: on the cluster at RAY_ADDRESS."
)
_WAIT_FOR = "Nodes to wait for before the first round, this site's included; by default one more than those."
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class StartMethod(StrEnum):
    fork = "fork"
    spawn = "spawn"


class EngineName(StrEnum):
    local = "local"
    simulate = "simulate"
    ray = "ray"


def at_home(path: str | Path) -> Path:
    """The shell leaves the ~ in `--out=~/run`, and in quotes."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for a name like ~plot.png)


def duration(text: str) -> float:
    if text.strip().lower() == "never":
        return math.inf
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", text.strip().lower())):
        raise BadParameter("should be a time such as 30m, 12h or 7d, or never")
    return float(found[1]) * _UNITS[found[2]]


def output(metavar: str, help: str) -> Any:
    """The option -o, which is the same in every command."""
    return Option("--out", "--output", "-o", metavar=metavar, help=help, parser=at_home)


def new_folder(name: str) -> Path:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())


ExperimentFile = Annotated[Path | None, Argument(metavar="[EXPERIMENT.toml]", help="Without one, the demo.")]
Expires = Annotated[
    float | None, Option(metavar="TIME", parser=duration, help="How long a new invite holds; by default 7d.")
]


@dataclass(frozen=True)
class ExperimentFlags:
    """What is run, and into which folder. Each field is a flag."""

    nodes: Annotated[
        int | None,
        Option(
            "--nodes",
            "-n",
            min=1,
            metavar="N",
            help="How many, on all machines. With an invite, at this site.",
        ),
    ] = None
    graph: Annotated[
        str | None, Option(metavar="FILE|SPEC", help="A graph file, or a SPEC such as ring or regular:4.")
    ] = None
    rounds: Annotated[
        int | None, Option(min=1, metavar="R", help="Each is some local steps and one exchange.")
    ] = None
    seed: Annotated[
        int | None, Option(min=0, metavar="S", help="Fixes the graph, the data and the weights.")
    ] = None
    out: Annotated[Path | None, output("DIR", "The run folder; by default a new one in runs/.")] = None
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="TABLE.KEY=VALUE", help="Change a setting. May be repeated."),
    ] = None
    resume: Annotated[bool, Option("--resume", help="Go on with what is in --out, from checkpoints.")] = False

    def overrides(self) -> dict[str, Any]:
        """The settings that they change, by dotted key."""
        from decentralized.peer.overrides import parse_assignments
        from decentralized.topology import GraphSettings

        flags: dict[str, Any] = {"graph.nodes": self.nodes, "rounds": self.rounds, "seed": self.seed}
        if self.graph is not None:
            key = GraphSettings.key_for(self.graph)
            flags[f"graph.{key}"] = self.graph if key == "spec" else str(at_home(self.graph).absolute())
        given = {key: value for key, value in flags.items() if value is not None}
        return parse_assignments(self.assignments or []) | given


@dataclass(frozen=True)
class RunFlags(ExperimentFlags):
    """And how and where it is run."""

    restarts: Annotated[int, Option(min=0, metavar="N", help="How often to restart a node that crashes.")] = 0
    hosts: Annotated[
        Path | None, Option(metavar="FILE", help="The machines, one per line: host[:port] [nodes].")
    ] = None
    machine_id: Annotated[
        int | None, Option(min=0, metavar="I", help="Which machine of --hosts this is, from 0.")
    ] = None
    port: Annotated[int | None, Option(min=1, max=65535, metavar="P", help=_PORT)] = None
    keys: Annotated[
        Path | None,
        Option(metavar="PATH", envvar="DECENTRALIZED_KEYS", help="What `decentralized keys` wrote."),
    ] = None
    insecure: Annotated[
        bool, Option("--insecure", help="Plain text: no encryption, and anyone may connect.")
    ] = False
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where other sites reach this one, with --invite or --join."),
    ] = None
    invite: Annotated[
        Path | None, Option(metavar="FILE", parser=at_home, help="Found a network, and write its invite.")
    ] = None
    join: Annotated[
        Path | None, Option(metavar="FILE", parser=at_home, help="Join the network of this invite.")
    ] = None
    wait_for: Annotated[int | None, Option(min=1, max=4096, metavar="N", help=_WAIT_FOR)] = None
    expires: Expires = None
    engine: Annotated[EngineName, Option(help=_ENGINE)] = EngineName.local
    start_method: Annotated[StartMethod | None, Option(help="By default fork, where that is safe.")] = None


def with_flags(*, without: Collection[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For a command whose first parameter is one of these classes. Typer sees the fields in its place."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        first, *own = inspect.signature(command).parameters.values()
        fields = inspect.signature(first.annotation).parameters
        taken = {name: field for name, field in fields.items() if name not in without}

        @functools.wraps(command)
        def gathered(**given: Any) -> None:
            command(first.annotation(**{name: given.pop(name) for name in taken}), **given)

        vars(gathered)["__signature__"] = inspect.Signature([*own, *taken.values()])
        return gathered

    return decorate
