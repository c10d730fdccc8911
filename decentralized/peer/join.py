"""Joining a network. An experiment does it just as the user's own loop does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from decentralized.algorithms.parts import Audit, DpSgd, Local
from decentralized.algorithms.privacy.wrapped import inner_model, inner_optimizer, is_dp_optimizer
from decentralized.errors import InputError
from decentralized.peer.callback import Callback
from decentralized.peer.connection import Connection
from decentralized.peer.flags import File, Flags
from decentralized.peer.joining import Joining, tables_at
from decentralized.peer.loop import Loop, Stateful
from decentralized.peer.node import Node, launched
from decentralized.peer.optimizers import Optimizers, unwrapped
from decentralized.peer.peer import Peer
from decentralized.peer.rank import Place, own_place
from decentralized.peer.team.layout import Layout
from decentralized.peer.team.peer import TeamPeer
from decentralized.peer.unlaunched import Start
from decentralized.peer.validation import Validate
from decentralized.protocol.settings import NetworkSettings
from decentralized.settings import Settings, plain

Table = Mapping[str, Any] | Settings | str | None

_connected: dict[Connection, Node] = {}  # from `connect` until `join`


def connect(
    *,
    network: Table = None,
    graph: Table = None,
    seed: int | None = None,
    out: File = None,
    keys: File = None,
    insecure: bool = False,
    listen: str | None = None,
    invite: File = None,
    join: File = None,
    wait_for: int | None = None,
    expires: float | None = None,
    resume: bool = False,
) -> Connection:
    """Reach the neighbours before there is a model, to `all_gather` such things as the classes.

    Pass the result to `join` as `connection`, in place of these arguments. `resume` lets `out` exist.
    """
    flags = Flags(graph, plain(seed), out, keys, insecure, listen, invite, join, plain(wait_for), expires)
    origin = launched.node or Start(flags, own_place())
    settings = NetworkSettings.parse(tables_at(origin, {"network": network}).get("network"), "network")
    node = origin if isinstance(origin, Node) else origin.node(settings, resume)
    _connected[connection := node.connect(settings)] = node
    return connection


def join(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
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
    private: str | Sequence[str | Tensor | nn.Module] = (),
    samples: int | None = None,
    class_counts: Sequence[int] | None = None,
    loss: Callable[[], Any] | None = None,
    validate: Validate | None = None,
    audit: Audit | None = None,
    connection: Connection | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    graph: Table = None,
    seed: int | None = None,
    out: File = None,
    keys: File = None,
    insecure: bool = False,
    listen: str | None = None,
    invite: File = None,
    join: File = None,
    wait_for: int | None = None,
    expires: float | None = None,
) -> Peer:
    """Meet the neighbours, and gossip after every `local_steps` steps of `optimizer`; by default 5.

    It may be a list, as in a GAN. Optimizers that the loop makes later are followed too.
    Without an optimizer, or with `auto_sync=False`, call `peer.sync()` for each round. Use the result in a
    `with` block. An optimizer from Opacus's `make_private` turns on privacy for each example.

    `sharing` to `log` are the tables of an experiment file. `init="keep"` stops the nodes from adopting
    the weights of the lowest id. `rounds` is the length of the run, for schedules and `peer.done`.

    With `checkpoint`, the node goes on from the latest checkpoint that all have, and `peer.checkpoint()`
    writes them. They hold the model, the optimizer, the gossip, the random state and `stateful`: an object
    with a `state_dict`, or a dict of such. Or keep your own, and pass a saved `peer.state_dict()` as `state`.
    `save(folder)` writes the model, if the plain `model.safetensors` will not do.

    `private` has what stays home: names, tensors or modules.

    The next five are for the settings that ask for them: `samples` and `class_counts` describe this node's
    data, `loss()` gives the loss of the model as it stands, `validate()` its scores on held-out samples, and
    `audit(before, after)` what a change of the trainable parameters reveals.

    The processes that share a model under DDP or FSDP2 are one node, and each calls `join`. `group` names
    them if the model does not tell.

    `graph` to `expires` stand for the launcher's flags under srun or torchrun, or in a script that runs by
    itself; `expires` is in seconds. Under `decentralized launch` the flags count instead.
    """
    several = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    outer = [unwrapped(each) for each in several if each is not None]
    given, is_dp_sgd = list(map(inner_optimizer, outer)), any(map(is_dp_optimizer, outer))
    local_steps, rounds, seed, wait_for = plain([local_steps, rounds, seed, wait_for])
    _check_arguments(model, given, local_steps, callbacks, stateful, save=save, validate=validate)
    flags = Flags(graph, seed, out, keys, insecure, listen, invite, join, wait_for, expires)
    layout = Layout.of(inner_model(model), group)
    patterns, outside = _read_private(layout.model, private)
    optimizers = Optimizers(layout.model, given, outside) if given else None
    node = _connected.pop(connection, None) if connection else launched.node
    if (node and node.peer) or (connection and not node):
        raise InputError(
            "a launched script can join only once, and so fit or train only once. Put all stages into that "
            "one: layers may be unfrozen and optimizers replaced meanwhile. Or launch one for each stage."
        )
    if connection and (misplaced := ["network"] * bool(network) + flags.given()):
        raise InputError(f"join: with a connection, network and the flags go to connect: {misplaced[0]} too")
    if node and len(layout.ranks) > 1:
        raise InputError(
            f"join: the model's {len(layout.ranks)} processes are one node, but "
            + (
                "`decentralized launch` has made each a node. Start the script with torchrun."
                if launched.node
                else "connect has made each a node. Leave out connect, and give its arguments to join."
            )
        )
    tables = {
        "sharing": sharing,
        "mixing": mixing,
        "correction": correction,
        "privacy": privacy,
        "participation": participation,
        "network": network,
        "validation": validation,
        "checkpoint": checkpoint,
        "log": log,
        "init": init,
    }
    steps, local = local_steps or 5 if given else 1, Local.given(samples, class_counts, loss, audit)
    if is_dp_sgd and len(outer) == 1:
        local = replace(local, dp_sgd=DpSgd(layout.model, outer[0], steps))
    stateful = {} if stateful is None else stateful
    loop = Loop(layout.model, optimizers, steps, auto_sync, rounds, local, stateful, save)

    def joining(place: Place) -> Joining:
        return Joining(node or Start(flags, place), tables, patterns, state, connection, is_dp_sgd)

    if layout.is_team:
        return cast(Peer, TeamPeer(layout, loop, validate, callbacks, joining))
    return cast(Peer, joining(own_place()).start(loop, validate, callbacks).peer)


def _read_private(model: nn.Module, private: Any) -> tuple[list[str], list[Tensor | nn.Module]]:
    """The patterns, with the names of the tensors that are the model's; and all tensors and modules."""
    given = [private] if isinstance(private, str | Tensor | nn.Module) else private
    if not (
        isinstance(given, Sequence) and all(isinstance(each, str | Tensor | nn.Module) for each in given)
    ):
        raise InputError(f"join: private should be names of layers, such as ['head'], not {private!r:.60}")
    tensors = [each for each in given if isinstance(each, Tensor)]
    tensors += [
        t for each in given if isinstance(each, nn.Module) for t in (*each.parameters(), *each.buffers())
    ]
    model, home = getattr(model, "_orig_mod", model), set(tensors)
    names = [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor in home]
    modules = [
        name
        for name, module in model.named_modules()
        if any(module is each for each in given) and name and module.state_dict()
    ]
    names = [name for name in names if not any(name.startswith(f"{module}.") for module in modules)]
    patterns = [each for each in given if isinstance(each, str)]
    return [*patterns, *modules, *names], [*tensors, *(each for each in given if isinstance(each, nn.Module))]


def _check_arguments(
    model: Any, optimizers: list[Any], local_steps: Any, callbacks: Any, stateful: Any, **functions: Any
) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"join: model should be a torch.nn.Module, not a {type(model).__name__}")
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"join: optimizer should be a torch.optim.Optimizer, not a {type(optimizer).__name__}"
            )
    if local_steps is not None and (not isinstance(local_steps, int) or local_steps < 1):
        raise InputError(f"join: local_steps should be a whole number from 1, not {local_steps!r}")
    if local_steps is not None and not optimizers:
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
