"""Joining a network. An experiment does it just as the user's own loop does."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from decentralized.algorithms.parts import Audit, Local
from decentralized.errors import InputError
from decentralized.peer import unlaunched
from decentralized.peer.callback import Callback
from decentralized.peer.checkpoints import CommonCheckpoints, earlier_method
from decentralized.peer.config import NodeConfig
from decentralized.peer.connection import Connection
from decentralized.peer.loop import Loop, Stateful
from decentralized.peer.node import Node, launched
from decentralized.peer.overrides import override
from decentralized.peer.peer import Peer
from decentralized.peer.rank import rank, size
from decentralized.peer.recorder import AccountFile
from decentralized.peer.settings import REGISTRIES, PeerSettings
from decentralized.peer.tables import CheckpointSettings
from decentralized.peer.validation import EarlyStopping, Milestones, Validate, Validation
from decentralized.protocol.settings import NetworkSettings
from decentralized.records.folder import RunFolder
from decentralized.records.shared import LogSettings
from decentralized.settings import Settings, flatten

logger = logging.getLogger(__name__)

Table = Mapping[str, Any] | Settings | str | None
File = str | os.PathLike[str] | None

_connected: dict[Connection, Node] = {}  # from `connect` until `join`
_joined: WeakKeyDictionary[nn.Module, NodeConfig] = WeakKeyDictionary()


def connect(
    *,
    network: Table = None,
    graph: Table = None,
    seed: int | None = None,
    out: File = None,
    keys: File = None,
    insecure: bool = False,
    resume: bool = False,
) -> Connection:
    """Reach the neighbours before there is a model, to `all_gather` such things as the classes.

    Pass the result to `join` as `connection`, in place of these arguments. `resume` lets `out` exist.
    """
    settings = NetworkSettings.parse(_tables(launched.node, network=network).get("network"), "network")
    schedule = (
        launched.node.config.schedule if launched.node else unlaunched.make_schedule(graph, seed or 0, size())
    )
    node = launched.node or unlaunched.start_node(schedule, seed or 0, out, keys, insecure, resume)
    _connected[connection := node.connect(settings)] = node
    return connection


def join(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    local_steps: int | None = None,
    auto_sync: bool = True,
    sharing: Table = None,
    mixing: Table = None,
    correction: Table = None,
    privacy: Table = None,
    participation: Table = None,
    network: Table = None,
    validation: Table = None,
    checkpoint: Table = None,
    log: Table = None,
    init: str = "adopt",
    rounds: int | None = None,
    state: Mapping[str, Any] | None = None,
    stateful: Stateful | Mapping[str, Stateful] | None = None,
    callbacks: Sequence[Callback] = (),
    save: Callable[[Path], object] | None = None,
    private: str | Sequence[str] = (),
    samples: int | None = None,
    class_counts: Sequence[int] | None = None,
    loss: Callable[[], Any] | None = None,
    validate: Validate | None = None,
    audit: Audit | None = None,
    connection: Connection | None = None,
    graph: Table = None,
    seed: int | None = None,
    out: File = None,
    keys: File = None,
    insecure: bool = False,
) -> Peer:
    """Meet the neighbours, and gossip after every `local_steps` steps of `optimizer`; by default 5.

    Without an optimizer, or with `auto_sync=False`, call `peer.sync()` for each round. Use the result in a
    `with` block.

    `sharing` to `log` are the tables of an experiment file. `init="keep"` stops the nodes from adopting
    the weights of the lowest id. `rounds` is the length of the run, for schedules and `peer.done`.

    With `checkpoint`, the node goes on from the latest checkpoint that all have, and `peer.checkpoint()`
    writes them. They hold the model, the optimizer, the gossip, the random state and `stateful`: an object
    with a `state_dict`, or a dict of such. Or keep your own, and pass a saved `peer.state_dict()` as `state`.
    `save(folder)` writes the model, if the plain `model.safetensors` will not do.

    `private` names layers that stay home. The next five are for the settings that ask for them: `samples`
    and `class_counts` describe this node's data, `loss()` gives the loss of the model as it stands,
    `validate()` its scores on held-out samples, and `audit(before, after)` what a change of the trainable
    parameters reveals.

    `graph`, `seed`, `out`, `keys` and `insecure` stand for the launcher's flags under srun or torchrun,
    or in a script that runs by itself. Under `decentralized launch` the flags count instead.
    """
    _check_arguments(model, optimizer, local_steps, callbacks, stateful, save=save, validate=validate)
    node = _connected.pop(connection, None) if connection else launched.node
    if (node and node.peer) or (connection and not node):
        raise InputError("a launched script can join only once")
    if connection and (network or graph or seed or out or keys or insecure):
        raise InputError(
            "join: with a connection, network, graph, seed, out, keys and insecure go to connect"
        )
    tables = _tables(
        node,
        sharing=sharing,
        mixing=mixing,
        correction=correction,
        privacy=privacy,
        participation=participation,
        network=network,
        validation=validation,
        checkpoint=checkpoint,
        log=log,
        init=init,
    )
    tables |= {"network": connection.settings} if connection else {}
    if "checkpoint" in tables and checkpoint is None:
        raise InputError("checkpoint: the script must ask for them, with join(..., checkpoint={})")
    kept = (
        CheckpointSettings.parse(tables.pop("checkpoint"), "checkpoint") if "checkpoint" in tables else None
    )
    logs = LogSettings.parse(tables.pop("log", None), "log")
    schedule = node.config.schedule if node else unlaunched.make_schedule(graph, seed or 0, size())
    folder = node.config.folder if node else RunFolder(Path(out).expanduser()).node(rank()) if out else None
    settings = PeerSettings.parse(
        schedule=schedule,
        earlier=earlier_method(state, folder.checkpoints if kept and folder else None),
        private=_as_patterns(private),
        **tables,
    )
    settings.check_run(schedule.most, rounds)
    local = Local.given(samples, class_counts, loss, audit)
    if validate:
        local = replace(local, validation_loss=lambda: validate().get("loss"))
    elif settings.validation:
        raise InputError("validation needs join(..., validate=...), a function that returns the scores")
    local.require(settings.needs())
    if optimizer is None:
        settings.refuse_without_optimizer()

    resuming = None if kept and not state else bool(state)
    node = node or unlaunched.start_node(schedule, seed or 0, out, keys, insecure, resuming)
    other, _joined[model] = _joined.get(model, node.config), node.config
    if other.progress is node.config.progress and other.node != node.config.node:
        raise InputError("two simulated nodes share one model: build it inside the node's function")
    if folder := node.config.folder:
        local = replace(local, privacy_journal=AccountFile(folder))
    elif kept and not node.config.node:
        logger.warning("with no `out` folder, no checkpoint is written")
    if not folder and state and settings.privacy and settings.privacy.noisy:
        logger.warning(
            "with no `out` folder, epsilon leaves out any round that was run after `state` was saved"
        )
    node.recorder.settings, node.recorder.result["settings"] = logs, settings.repeatable()
    stateful = {} if stateful is None else stateful
    loop = Loop(
        model, optimizer, local_steps or 5 if optimizer else 1, auto_sync, rounds, local, stateful, save
    )
    connection = connection or node.connect(settings.network)
    try:
        callbacks = [*callbacks, *([Milestones(kept.keep_every, loop)] if kept and kept.keep_every else [])]
        if validate and (checks := settings.validation):
            callbacks.append(scores := Validation(checks, validate, loop))
            if checks.steers:
                callbacks.append(
                    EarlyStopping(checks, scores, loop, connection, settings.sharing.part.silent)
                )
        checkpoints = CommonCheckpoints(folder.checkpoints, kept.every, schedule) if kept and folder else None
        node.peer = Peer(loop, settings, connection, callbacks, checkpoints, state)
    except BaseException as error:
        connection.close(error)
        raise
    return node.peer


def _tables(node: Node | None, **given: Any) -> dict[str, Any]:
    """The script's tables, under those of its launcher."""
    return override(override(_as_tables(given), {}), flatten(_as_tables(node.tables)) if node else {})


def _as_tables(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _as_table(name, table) for name, table in given.items() if table is not None}


def _as_table(name: str, table: Any) -> Any:
    if not isinstance(table, Settings):
        return table
    chosen = {r.key: table.part for r in REGISTRIES if r.table == name and isinstance(table, r.base.Settings)}
    return chosen | {key: getattr(table, key) for key in table.model_fields_set}


def _as_patterns(private: Any) -> list[str]:
    patterns = [private] if isinstance(private, str) else private
    if not (isinstance(patterns, Sequence) and all(isinstance(pattern, str) for pattern in patterns)):
        raise InputError(f"join: private should be names of layers, such as ['head'], not {private!r:.60}")
    return list(patterns)


def _check_arguments(
    model: Any, optimizer: Any, local_steps: Any, callbacks: Any, stateful: Any, **functions: Any
) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"join: model should be a torch.nn.Module, not a {type(model).__name__}")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"join: optimizer should be a torch.optim.Optimizer, not a {type(optimizer).__name__}"
        )
    if local_steps is not None and (not isinstance(local_steps, int) or local_steps < 1):
        raise InputError(f"join: local_steps should be a whole number from 1, not {local_steps!r}")
    if local_steps is not None and optimizer is None:
        raise InputError(
            "join: local_steps counts an optimizer's steps. Pass the optimizer, or call peer.sync()."
        )
    if not (isinstance(callbacks, Sequence) and all(isinstance(each, Callback) for each in callbacks)):
        raise InputError(f"join: callbacks should be a list of decentralized.Callback, not {callbacks!r:.60}")
    for each in (
        stateful.values() if isinstance(stateful, Mapping) else [] if stateful is None else [stateful]
    ):
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise InputError(f"join: stateful needs state_dict and load_state_dict, which {each!r:.60} lacks")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise InputError(f"join: {name} should be a function, not {function!r:.60}")
