"""The choice of parts for a round."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import networkx as nx
import torch
from torch import nn

from decentralized.algorithms import corrections, mixing, sharing
from decentralized.algorithms.model import FlatModel
from decentralized.algorithms.participation import ParticipationSettings
from decentralized.algorithms.privacy import layers
from decentralized.algorithms.privacy.settings import PrivacySettings
from decentralized.errors import InputError
from decentralized.peer.tables import ValidationSettings
from decentralized.protocol.settings import NetworkSettings
from decentralized.topology import Schedule, Static

REGISTRIES = (sharing.REGISTRY, mixing.REGISTRY, corrections.REGISTRY)
MOST_BY_DEFAULT = 128  # nodes under `broadcast`, whose work in a round grows with their number
_ON_ANY_DEVICE = (corrections.Correction, corrections.Drift, corrections.Proximal)
_FIXED = "needs a fixed set of nodes, as a hosts file gives, and no invite"
_ONE_WAY_KAPPA = 0.1  # at 0.5, 32 nodes diverge; at 0.2, a thousand are on the edge


@dataclass(frozen=True)
class PeerSettings:
    sharing: sharing.Method.Settings
    mixing: mixing.Mixing.Settings
    correction: corrections.Correction.Settings
    network: NetworkSettings
    init: str
    privacy: PrivacySettings | None = None
    participation: ParticipationSettings | None = None
    private: tuple[str, ...] = ()  # patterns that name the layers which stay home
    validation: ValidationSettings | None = None
    is_open: bool = False  # members come and go
    saved: tuple[str, ...] = ()  # the names of the tensors in the state that it goes on from

    @classmethod
    def parse(
        cls,
        *,
        schedule: Schedule | None = None,
        earlier: str | None = None,
        init: str = "adopt",
        private: Sequence[str] = (),
        **tables: Any,
    ) -> Self:
        """Each table is a dict, typed settings or None. `earlier` is the method of a run that goes on."""
        if init not in ("adopt", "keep"):
            raise InputError(f"init: should be 'adopt' or 'keep', not {init!r}")
        schedule = schedule or Static(nx.empty_graph(1))
        network = NetworkSettings.parse(tables.get("network"), "network")
        is_secure = PrivacySettings.parse(tables.get("privacy"), "privacy").secure
        usual = (
            "broadcast"
            if schedule.is_open or network.overlap or is_secure
            else _default_method(tables, init, schedule.size)
        )
        method = earlier if earlier in ("broadcast", "delta") else usual
        shares = sharing.REGISTRY.parse(tables.get("sharing"), {"method": method})
        settings = cls(
            shares,
            mixing.REGISTRY.parse(tables.get("mixing"), {"rule": "metropolis"}),
            corrections.REGISTRY.parse(tables.get("correction"), shares.correction()),
            network,
            init,
            PrivacySettings.parse(privacy, "privacy") if (privacy := tables.get("privacy")) else None,
            ParticipationSettings.parse(who, "participation")
            if (who := tables.get("participation"))
            else None,
            tuple(private),
            None
            if (checks := tables.get("validation")) is None
            else ValidationSettings.parse(checks, "validation"),
            schedule.is_open,
        )
        shares.check(settings.mixing, settings.correction)
        for reason in _refusals(settings, schedule.changes, schedule.directed):
            raise InputError(reason)
        return settings

    def describe(self) -> dict[str, dict[str, Any]]:
        """The tables that neighbours must agree on."""
        return {
            registry.table: registry.describe(getattr(self, registry.table)) for registry in REGISTRIES
        } | self._optional()

    def repeatable(self) -> dict[str, dict[str, Any]]:
        """Those tables that a file can hold: the ones with no class or function of the user's."""
        tables = {}
        for registry in REGISTRIES:
            chosen, described = (
                getattr(self, registry.table),
                registry.describe(getattr(self, registry.table)),
            )
            if chosen.part in registry.parts.values() and all(
                described.get(key) == value for key, value in chosen
            ):
                tables[registry.table] = described
        return tables | self._optional()

    @property
    def symmetric(self) -> bool:
        """Whether the correction needs W_ij = W_ji."""
        return self.correction.part.sums_pulls or self.correction.part.tracks

    @property
    def is_secure(self) -> bool:
        return bool(self.privacy and self.privacy.secure)

    def needs(self) -> dict[str, str]:
        """The fields of `Local` that the parts use, each with the setting that asks for it."""
        tables = (self.sharing, self.mixing, self.correction, self.privacy)
        return {field: asker for table in tables if table for field, asker in table.needs().items()}

    def flatten(self, model: nn.Module) -> FlatModel:
        """Without the tensors that stay home."""
        buffers_stay = self.sharing.buffers == "local" or bool(self.privacy and self.privacy.protects)
        return FlatModel(
            model, self.private, buffers_stay, self.sharing.part.common, self.saved, self.is_secure
        )

    def first_vector(self, model: FlatModel) -> torch.Tensor:
        """x. Plug-ins, and methods that average with neighbours, need it in main memory."""
        weights, common = model.weights, self.sharing.part.common
        home = weights.tensors[0].device if common and self.correction.part in _ON_ANY_DEVICE else "cpu"
        return weights.copy(home, None if common else torch.float32)

    def check_run(self, nodes: int, rounds: int | None) -> None:
        for registry in REGISTRIES:
            getattr(self, registry.table).check_nodes(nodes)
        if self.participation:
            self.participation.bounds(nodes)
        if self.privacy and self.is_secure and 1 < nodes < self.privacy.contributors:
            raise InputError(f"privacy.secure needs {self.privacy.contributors} nodes or more, not {nodes}")
        if self.privacy:
            self.privacy.check_run(rounds)

    def check_model(self, model: nn.Module, neighbours: int, nodes: int) -> None:
        self.sharing.check_model(self.flatten(model), neighbours, nodes)
        if self.privacy and self.privacy.per_example:
            layers.refuse_leaks(layers.suspects(model))

    def refuse_without_optimizer(self) -> None:
        for registry in REGISTRIES:
            if (chosen := getattr(self, registry.table)).needs_steps(self.symmetric):
                name = registry.name(chosen.part)
                raise InputError(f"{registry.table}: {name!r} acts on each step, so join needs the optimizer")
        if self.privacy and self.privacy.gated:
            raise InputError("privacy.gate undoes the optimizer's moments too, so join needs the optimizer")

    def refuse_consolidation(self) -> None:
        if self.is_open:
            raise InputError(f"consolidate {_FIXED}. With broadcast, all members end with one model anyway.")
        if self.private or (self.privacy and self.privacy.hides_weights):
            raise InputError(
                "consolidate cannot go with private layers, privacy noise, a gate or privacy.secure: it "
                "hands out whole models as they stand, with their buffers and sample counts"
            )

    def _optional(self) -> dict[str, dict[str, Any]]:
        tables = {"privacy": self.privacy.describe()} if self.privacy else {}
        who = self.participation
        return tables | ({"participation": who.model_dump(exclude_none=True)} if who else {})


def _default_method(tables: Mapping[str, Any], init: str, nodes: int) -> str:
    """`delta` for settings that are about averaging with neighbours, and else `broadcast`."""
    correction = tables.get("correction")
    uncorrected = (
        not correction
        or corrections.REGISTRY.parse(correction, {"method": "drift"}).part is corrections.Correction
    )
    rule = mixing.REGISTRY.parse(tables.get("mixing"), {"rule": "metropolis"})
    if _needs_all_updates(rule):
        return "broadcast"
    averages = not (uncorrected and _is_plain(rule))
    by_node = tables.get("privacy") and not PrivacySettings.parse(tables["privacy"], "privacy").per_example
    others = by_node or tables.get("participation")
    return "delta" if averages or others or init == "keep" or nodes > MOST_BY_DEFAULT else "broadcast"


def _is_plain(rule: mixing.Mixing.Settings) -> bool:
    return rule.part is mixing.Metropolis and not any(value for _, value in rule)


def _needs_all_updates(rule: mixing.Mixing.Settings) -> bool:
    return issubclass(rule.part, mixing.Aggregator) and not rule.part.averages


def _refusals(settings: PeerSettings, changing_graph: bool, directed_graph: bool) -> Iterator[str]:
    """The combinations of parts that are unsound, each with its reason."""
    method, rule, correction = settings.sharing.part, settings.mixing.part, settings.correction.part
    shares = f"sharing.method = {sharing.REGISTRY.name(method)!r}"
    mixes = f"mixing.rule = {mixing.REGISTRY.name(rule)!r}"
    corrects = f"correction.method = {corrections.REGISTRY.name(correction)!r}"
    unsynced = not settings.network.lockstep

    if settings.is_secure:
        yield from _secure_refusals(settings, shares, mixes)
    if settings.network.overlap and not (method.common and settings.network.mode == "sync"):
        yield "network.overlap needs sharing.method = 'broadcast' and network.mode = 'sync'"
    if settings.is_open and settings.participation:
        yield f"[participation] {_FIXED}"
    if settings.is_open and method.replicated:
        yield f"{shares} {_FIXED}. Use broadcast, full, topk, random or jwins."
    if changing_graph and method.replicated:
        yield (
            f"{shares} needs graph.schedule = 'static': each message builds on all earlier ones, so a new "
            "neighbour would first need a whole model. Use broadcast, full, topk, random or jwins."
        )
    if method.common and not _is_plain(settings.mixing):
        yield from _aggregator_refusals(settings, shares, mixes)
    if not method.common and _needs_all_updates(settings.mixing):
        yield f"{mixes} compares all nodes' updates, so it needs sharing.method = 'broadcast'"
    if method.common and (correction.steers or correction.tracks):
        yield f"{corrects} needs averaging with neighbours, which {shares} does not do. Use delta or full."
    if method.common and settings.init == "keep":
        yield f"{shares} keeps one common model, so it cannot go with init = 'keep'. Use delta."
    if (
        directed_graph
        and not method.common
        and correction.sums_pulls
        and getattr(settings.correction, "kappa", 0) > _ONE_WAY_KAPPA
    ):
        yield (
            f"{corrects} needs correction.kappa = {_ONE_WAY_KAPPA} or less with graph.schedule = 'one-peer': "
            "on links that go one way, a stronger correction oscillates ever more. Or use tracking."
        )
    if changing_graph and not method.common and settings.network.mode == "async":
        yield "network.mode = 'async' needs graph.schedule = 'static': a schedule needs common rounds"
    if correction.tracks and unsynced:
        yield (
            f"{corrects} needs network.mode = 'sync' and no deadline: it compares the steps of one and "
            "the same round. Use drift."
        )
    if correction.sums_pulls and method.partial:
        yield (
            f"{corrects} does not converge with {shares}, which fills a neighbour's gaps with the receiver's "
            "own values. Use delta or full."
        )
    if correction.steers and method.acts_on_steps():
        yield f"{corrects} would move weights that {shares} holds at zero"

    if method.partial and (reason := settings.mixing.needs_whole_views()):
        yield f"{mixes} {reason}, and {shares} sends only some values. Use delta, choco or full."
    if rule.judges and correction.tracks:
        yield f"{mixes} does not judge the second vector that {corrects} sends. Use drift."
    if rule.judges and correction.sums_pulls and unsynced:
        yield (
            f"{mixes} with {corrects} needs network.mode = 'sync' and no deadline: otherwise each "
            "neighbour books pulls here that pass the rule by. Or set correction.method = 'none'."
        )
    if rule.judges and correction.sums_pulls and getattr(settings.correction, "leak", None) == 0:
        yield f"{mixes} needs correction.leak above 0: its pulls do not cancel, and would add up for ever"

    if settings.privacy and settings.privacy.protects and method.acts_on_steps():
        yield f"privacy cannot protect {shares}: the masks that it sends follow the raw gradients"
    if settings.privacy and settings.privacy.noisy:
        for asker in (settings.mixing.needs() | settings.correction.needs()).values():
            yield f"{asker} would void the guarantee of privacy noise: it uses the node's data unprotected"

    if settings.validation and settings.validation.steers:
        steering = "validation.plateau, stop and fall_back"
        if settings.network.mode == "async":
            yield f"{steering} need network.mode = 'sync': all nodes decide in one and the same round"
        if promise := settings.privacy and settings.privacy.promise:
            yield f"{steering} would void the guarantee of {promise}: the nodes tell their scores"


def _aggregator_refusals(settings: PeerSettings, shares: str, mixes: str) -> Iterator[str]:
    rule = settings.mixing
    for key in ("weights", "agreement"):
        if getattr(rule, key, None):
            yield f"mixing.{key} is about neighbours, and {shares} has one common model. Use delta."
    if not issubclass(rule.part, mixing.Aggregator):
        yield f"{mixes} weighs neighbours, and {shares} has one common model. Use delta, or 'screened'."
    if rule.part.state:
        yield f"{mixes} has a `state`, which a late node would lack under {shares}. Use `heard.notes`."
    if not settings.network.lockstep or settings.network.overlap or settings.participation:
        yield (
            f"{mixes} with {shares} needs network.mode = 'sync', with no deadline, no overlap and no "
            "[participation]: all nodes must compare the same updates, of most nodes, in each round"
        )


def _secure_refusals(settings: PeerSettings, shares: str, mixes: str) -> Iterator[str]:
    if settings.sharing.part is not sharing.Broadcast:
        yield f"privacy.secure needs sharing.method = 'broadcast': {shares} reads each neighbour's message"
    if not _is_plain(settings.mixing):
        yield f"privacy.secure takes no [mixing]: {mixes} needs single updates, and nodes see only their sum"
    if not settings.network.lockstep or settings.network.overlap:
        yield (
            "privacy.secure needs network.mode = 'sync', with no deadline and no overlap: "
            "masks cancel only in a whole round, and the next round builds on its sum"
        )
    if settings.participation:
        yield "privacy.secure cannot go with [participation]: sums of changing groups give nodes away"
    for asker in settings.correction.needs().values():
        yield f"privacy.secure cannot go with {asker}: each node would tell a number about its own data"
