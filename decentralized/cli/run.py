"""`decentralized run`, `launch` and `node`: from flags to a finished run."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from decentralized.cli.flags import EngineName, ExperimentFile, RunFlags, new_folder, with_flags
from decentralized.errors import InputError
from decentralized.runner.options import Options

STARTED_AT = time.time()


@with_flags()
def run(
    flags: RunFlags,
    file: ExperimentFile = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Write a profile into each node's folder.")
    ] = False,
) -> None:
    """Run an experiment, or with no arguments the demo.

    Example: decentralized run experiment.toml --nodes 16 --graph ring --set sharing.method=topk
    """
    file, out = _locate(flags, file)
    _start(flags, file, out, {"profile": True} if profile else {})


@with_flags(without=["rounds"])
def launch(
    flags: RunFlags,
    script: Annotated[Path, typer.Argument(metavar="SCRIPT.py", help="It calls decentralized.join.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="For the script.")
    ] = None,
) -> None:
    """Run your own training script as N nodes. Flags after the script are the script's.

    Example: decentralized launch --nodes 4 --graph ring train.py --epochs 3
    """
    if flags.resume and flags.out is None:
        raise InputError("--resume needs the run folder: pass it as --out DIR")
    own_loop = {"script.path": str(script), "script.args": arguments or []}
    _start(flags, None, flags.out or new_folder(script.stem), own_loop)


@with_flags(
    without=["machine_id", "engine", "start_method", "listen", "invite", "join", "wait_for", "expires"]
)
def node(
    flags: RunFlags,
    node_id: Annotated[
        int, typer.Option("--id", min=0, metavar="ID", help="Which node of the graph this is.")
    ],
    file: Annotated[
        Path | None, typer.Argument(metavar="[EXPERIMENT.toml|SCRIPT.py]", help="The same on every node.")
    ] = None,
) -> None:
    """Run one node, whose neighbours run elsewhere. It may join late, or again.

    Example: decentralized node experiment.toml --id 2 --hosts hosts.txt --keys run.key
    """
    file, out = _locate(flags, file, f"node-{node_id}")
    if file and file.suffix.lower() == ".py":
        _start(flags, None, out, {"script.path": str(file)}, node_id)
    _start(flags, file, out, {}, node_id)


def _locate(flags: RunFlags, file: Path | None, name: str = "") -> tuple[Path | None, Path]:
    """The experiment file and the run folder. To resume, either one is enough if it is the folder's own."""
    if file and file.is_dir():
        file = file / "experiment.toml"
    if not flags.resume:
        return file, flags.out or new_folder(name or (file.stem if file else "demo"))
    if flags.out is None:
        if not (file and (file.parent / "nodes").is_dir()):
            raise InputError("--resume needs the run folder: pass it as --out DIR")
        return file, file.parent
    from decentralized.records.earlier import has_content

    if file is None and has_content(own := flags.out / "experiment.toml"):
        return own, flags.out
    if file is None and not (flags.out / "nodes").is_dir():
        raise InputError(f"--resume: {flags.out} holds no run")
    if file is None and not flags.overrides():
        raise InputError(
            f"--resume: {flags.out} has lost its experiment.toml. "
            "Give the experiment file or the settings that the run began with."
        )
    return file, flags.out


def _invited(
    flags: RunFlags, file: Path | None, out: Path, overrides: dict[str, Any]
) -> dict[str, Any] | None:
    """For a site of an open network, the tables that its invite brings."""
    from decentralized.peer.charter import Charter
    from decentralized.peer.invitation import to_take
    from decentralized.records.folder import RunFolder
    from decentralized.transport.invites import Invite

    returns = flags.resume and Charter.file(RunFolder(out)).exists()
    if not (flags.invite or flags.join or returns):
        if flags.listen or flags.wait_for or flags.expires is not None:
            raise InputError("--listen, --wait-for and --expires go with --invite FILE, or with --join FILE")
        return None
    fixed = {"--hosts": flags.hosts, "--machine-id": flags.machine_id is not None, "--port": flags.port}
    fixed |= {"--insecure": flags.insecure, "--engine": flags.engine != EngineName.local}
    fixed |= {"--keys": flags.keys and not os.environ.get("DECENTRALIZED_KEYS")}
    fixed |= {"--graph": any(key.lower().startswith("graph.") and key != "graph.nodes" for key in overrides)}
    for flag in filter(fixed.get, fixed):
        raise InputError(
            f"{flag} is not for sites with an invite: they find each other and make their own keys"
        )
    if flags.invite and flags.join:
        raise InputError("give --invite at the first site, and --join at the others")
    if flags.invite and not (flags.listen or returns):
        raise InputError("--invite needs --listen HOST:PORT, at which the other sites reach this one")
    if not (flags.join or returns):
        return {}
    invite = Charter.load(RunFolder(out)).invite if returns else Invite.read(flags.join or Path())
    is_script = "script.path" in overrides
    for key in () if file or is_script else invite.own_keys:
        if key not in map(str.lower, overrides):
            way = "Use `decentralized launch`" if key == "script.path" else "Name an experiment file"
            way += f", or pass --set {key:.60}=..." * (key not in ("task", "script.path"))
            raise InputError(f"{flags.join}: this network's {key!r:.60} is not in its invite. {way}")
    return to_take(invite.tables, has_file=file is not None, is_script=is_script)


def _start(
    flags: RunFlags, file: Path | None, out: Path, settings: dict[str, Any], node_id: int | None = None
) -> NoReturn:
    from decentralized.cli.ending import print_summary
    from decentralized.records.summary import EXIT_CODES
    from decentralized.runner.experiment import Experiment

    overrides = flags.overrides() | settings
    experiment = Experiment.read(file, overrides, _invited(flags, file, out, overrides))
    experiment = experiment.resuming(out / "experiment.toml") if flags.resume else experiment
    if flags.engine == EngineName.ray:
        from decentralized.runner.ray_engine import launch
    else:
        from decentralized.runner.local import launch

    simulated = flags.engine == EngineName.simulate
    if simulated and (flags.hosts or flags.machine_id is not None or flags.port or flags.start_method):
        raise InputError(
            "--engine simulate runs all nodes in this process, with no sockets: "
            "leave out --hosts, --machine-id, --port and --start-method"
        )
    alike = {name: value for name, value in vars(flags).items() if name in Options.__annotations__}
    options = replace(Options(**alike), out=out, node_id=node_id, simulated=simulated)
    summary = launch(experiment, options, STARTED_AT)
    print_summary(summary, out, script=experiment.run.script is not None)
    raise typer.Exit(EXIT_CODES[summary["status"]])
