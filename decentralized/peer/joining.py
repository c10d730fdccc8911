"""From the arguments of `join` to a peer: first the settings, which change nothing, and then the start."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from decentralized.algorithms.privacy.settings import PrivacySettings
from decentralized.errors import InputError
from decentralized.peer.account_file import AccountFile
from decentralized.peer.callback import Callback
from decentralized.peer.checkpoints import CommonCheckpoints, earlier_identity
from decentralized.peer.config import NodeConfig
from decentralized.peer.connection import Connection
from decentralized.peer.loop import Loop
from decentralized.peer.node import Node
from decentralized.peer.overrides import override
from decentralized.peer.peer import Peer
from decentralized.peer.settings import REGISTRIES, PeerSettings
from decentralized.peer.tables import CheckpointSettings
from decentralized.peer.unlaunched import Start
from decentralized.peer.validation import EarlyStopping, Milestones, Validate, Validation
from decentralized.protocol.membership import differences
from decentralized.records.shared import LogSettings
from decentralized.settings import Settings, flatten

logger = logging.getLogger(__name__)

_joined: WeakKeyDictionary[nn.Module, NodeConfig] = WeakKeyDictionary()


class Joining:
    """`origin` is the node that a launcher or `connect` has made, or else what will make one."""

    def __init__(
        self,
        origin: Node | Start,
        given: Mapping[str, Any],
        private: Sequence[str],
        state: Mapping[str, Any] | None,
        connection: Connection | None,
        is_dp_sgd: bool,
    ) -> None:
        self._origin, self._state, self._connection = origin, state, connection
        known = origin.config if isinstance(origin, Node) else origin
        tables = tables_at(origin, given)
        tables |= {"network": connection.settings} if connection else {}
        own = override(_as_tables(given), {})
        for each in (tables, own):
            if is_dp_sgd and isinstance(privacy := each.get("privacy", {}), Mapping):
                each["privacy"] = {"unit": "example", **privacy}
        if known.schedule.is_open and own.get("privacy"):
            _require_own_privacy(own["privacy"], tables["privacy"])
        self._kept = CheckpointSettings.parse(tables.pop("checkpoint", None), "checkpoint")
        self._asked = given["checkpoint"] is not None
        self._logs = LogSettings.parse(tables.pop("log", None), "log")
        self._most = known.schedule.most
        earlier = earlier_identity(state, known.folder.checkpoints if known.folder else None)
        method = earlier.get("sharing.method")
        settings = PeerSettings.parse(schedule=known.schedule, earlier=method, private=private, **tables)
        self.settings = replace(
            settings, saved=tuple(layer.partition(" [")[0] for layer in earlier.get("model", ()))
        )

    def start(
        self,
        loop: Loop,
        validate: Validate | None,
        callbacks: Sequence[Callback],
        build: Callable[..., Peer] = Peer,
    ) -> Node:
        """Returns the node, with its `peer`."""
        settings, kept, state, local = self.settings, self._kept, self._state, loop.local
        settings.check_run(self._most, loop.rounds)
        if validate:
            local = replace(local, validation_loss=lambda: validate().get("loss"))
        elif settings.validation:
            raise InputError("validation needs join(..., validate=...), a function that returns the scores")
        local.require(settings.needs())
        if settings.privacy and settings.privacy.per_example and not local.dp_sgd:
            raise InputError(
                "privacy.unit = 'example' needs one optimizer, which Opacus has wrapped. Before join, call "
                "model, optimizer, loader = opacus.PrivacyEngine().make_private(module=model, "
                "optimizer=optimizer, data_loader=loader, noise_multiplier=1.0, max_grad_norm=1.0)"
            )
        if loop.optimizer is None:
            settings.refuse_without_optimizer()

        node = self._node(loop.model)
        if folder := node.config.folder:
            local = replace(local, privacy_journal=AccountFile(folder))
        loop, schedule = replace(loop, local=local), node.config.schedule
        connection = self._connection or node.connect(settings.network)
        try:
            callbacks = [
                *callbacks,
                *([Milestones(kept.keep_every, loop)] if kept.keep_every else []),
            ]
            if validate and (checks := settings.validation):
                callbacks.append(scores := Validation(checks, validate, loop))
                if checks.steers:
                    callbacks.append(
                        EarlyStopping(checks, scores, loop, connection, settings.sharing.part.silent)
                    )
            checkpoints = folder and CommonCheckpoints(folder, kept.every, schedule, not self._asked)
            node.peer = build(loop, settings, connection, callbacks, checkpoints, state)
        except BaseException as error:
            connection.close(error)
            raise
        return node

    def _node(self, model: nn.Module) -> Node:
        node, settings, asked, state = self._origin, self.settings, self._asked, self._state
        if isinstance(node, Start):
            resuming = None if asked and not state else bool(state) or node.was_broken_off()
            node = node.node(settings.network, resuming)
        other, _joined[model] = _joined.get(model, node.config), node.config
        if other.progress is node.config.progress and other.node != node.config.node:
            raise InputError("two simulated nodes share one model: build it inside the node's function")
        if not node.config.folder and asked and (node.config.enrolment or not node.config.node):
            logger.warning("with no `out` folder, no checkpoint is written")
        if not node.config.folder and state and settings.privacy and settings.privacy.noisy:
            logger.warning(
                "with no `out` folder, epsilon leaves out any round that was run after `state` was saved"
            )
        node.recorder.settings, node.recorder.result["settings"] = self._logs, settings.repeatable()
        return node


def tables_at(origin: Node | Start, given: Mapping[str, Any]) -> dict[str, Any]:
    """The script's tables, under those of its launcher or its invite."""
    return override(override(_as_tables(given), {}), flatten(_as_tables(origin.tables)))


def _require_own_privacy(own: Any, merged: Any) -> None:
    """An invite is another site's word, and may not take this one's protection away."""
    mine, theirs = (PrivacySettings.parse(table, "privacy") for table in (own, merged))
    if mine.promise and mine != theirs:
        found = differences(mine.model_dump(), theirs.model_dump())
        raise InputError(f"privacy: the script differs from its invite or --set in {found}. Make them agree.")


def _as_tables(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _as_table(name, table) for name, table in given.items() if table is not None}


def _as_table(name: str, table: Any) -> Any:
    if not isinstance(table, Settings):
        return table
    chosen = {r.key: table.part for r in REGISTRIES if r.table == name and isinstance(table, r.base.Settings)}
    return chosen | {key: getattr(table, key) for key in table.model_fields_set}
