"""Taking a run folder: a new one, or one to resume."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import networkx as nx
import tomli_w

from decentralized.atomic import output_file
from decentralized.errors import InputError
from decentralized.peer.charter import is_unused
from decentralized.records.earlier import earlier_summary, has_content
from decentralized.records.folder import RunFolder
from decentralized.records.graph import save_graph
from decentralized.runner.experiment import Experiment
from decentralized.runner.options import Options
from decentralized.settings import flatten
from decentralized.topology import read_graph

_GRAPH = ("graph.file", "graph.spec", "graph.nodes")  # the graphs themselves are compared
_MAY_CHANGE = (
    "rounds",
    "eval.",
    "checkpoint.",
    "log.",
    "network.",
    "script.",
    "simulation.",
    "profile",
    *("data.numeric", "data.classes", "data.encoding"),  # the checkpoints know the encoding that they give
    *_GRAPH,
)


def lock_run(
    options: Options,
    tables: Mapping[str, Any],
    graph: nx.Graph | None,
    stack: ExitStack,
    check: Callable[[RunFolder], None] | None = None,
) -> RunFolder:
    """Other launchers are kept out of the folder until `stack` closes. `check` may refuse a resume."""
    folder = RunFolder(options.out)
    is_retry = is_unused(folder)
    holds_run = holds_a_run(folder)
    resuming = options.resume and holds_run and not is_retry
    if not (resuming or is_retry):
        if holds_run:
            raise InputError(f"{folder.path} holds a run. Choose another --out, or go on with --resume.")
        RunFolder.create(folder.path)
    folder.lock(stack)
    if resuming:
        require_same(folder, tables, graph)
        if check:
            check(folder)
    folder.heartbeat.unlink(missing_ok=True)
    if graph is not None:
        save_graph(folder, graph)
    write_experiment(folder, tables)
    return folder


def holds_a_run(folder: RunFolder) -> bool:
    """Also one whose launcher was killed before it had written its settings."""
    if folder.experiment.is_file():
        return True
    names = {path.name for path in folder.path.glob("[!.]*")}
    return folder.nodes.is_dir() and (
        bool(folder.node_ids()) or names <= {"nodes", folder.graph.name, folder.names.name}
    )


def write_experiment(folder: RunFolder, tables: Mapping[str, Any]) -> None:
    """It names the folder's own copy of a graph file, which outlives the original."""
    if "file" in tables["graph"]:
        tables = {**tables, "graph": {**tables["graph"], "file": folder.graph.name}}
    with output_file(folder.experiment) as temporary:
        temporary.write_text(tomli_w.dumps(tables), encoding="utf-8")


def require_same(folder: RunFolder, tables: Mapping[str, Any], graph: nx.Graph | None) -> None:
    """As far as the folder's files still tell. The checkpoints know the model, the method and the data."""
    if has_content(folder.experiment):
        _require_same_settings(folder, tables)
        if (graph is None) == folder.graph.exists():
            raise InputError(
                f"--resume: {folder.path} was run {'on a fixed graph' if graph is None else 'by invite'}"
            )
    done = earlier_summary(folder).get("rounds", 0)
    if tables.get("rounds", done) < done:
        raise InputError(f"--resume: {folder.path} has {done} rounds already, more than {tables['rounds']}")
    if (
        graph is not None
        and has_content(folder.graph)
        and not nx.utils.graphs_equal(nx.Graph(read_graph(folder.graph).edges), nx.Graph(graph.edges))
    ):
        raise InputError(f"--resume: {folder.path} was run on another graph")


def _require_same_settings(folder: RunFolder, tables: Mapping[str, Any]) -> None:
    """The folder's experiment is resolved anew, so that a key which a later version added has its default."""
    saved = Experiment.read(folder.experiment)
    before, now = flatten(saved.resolved()), flatten(tables)
    if bool(saved.run.script) != ("script" in tables):
        raise InputError(
            f"--resume: {folder.path} holds the run of {'a script' if saved.run.script else 'an experiment'}"
        )
    # A script's folder also has the settings that it gave to `join`.
    for key in sorted(now.keys() & before.keys() if saved.run.script else now.keys() | before.keys()):
        if before.get(key) != now.get(key) and (
            not key.startswith(_MAY_CHANGE) or key in ("network.mode", "network.overlap")
        ):
            was, wanted = (repr(values[key]) if key in values else "unset" for values in (before, now))
            raise InputError(f"--resume: {folder.path} was run with {key} = {was}, not {wanted}")
