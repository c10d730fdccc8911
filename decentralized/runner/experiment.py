"""An experiment file: the tables of every part, put together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from decentralized import usercode
from decentralized.errors import InputError, suggest
from decentralized.peer.overrides import override
from decentralized.peer.tables import ValidationSettings
from decentralized.runner.tables import RunSettings, rate_by_round
from decentralized.settings import Settings
from decentralized.tasks.task import Placement, TaskTables, Workload, tables_of, task_class
from decentralized.textfile import read_toml
from decentralized.topology import OpenGraph, Schedule
from decentralized.topology.settings import DEFAULT_NODES

if TYPE_CHECKING:
    from decentralized.peer.settings import PeerSettings

# Their parts need torch, so they are checked last.
PEER_TABLES = ("sharing", "mixing", "correction", "privacy", "participation")
_LOOP_KEYS = ("rounds", "task", "schedule", "gradient", "personal", "faulty", "replay", "profile")
# The task's method that gives each field of Local.
_METHODS = {"class_counts": "class_counts", "validation_loss": "validate", "audit": "audit"}
_LACKS = {
    "class_counts": "counts no classes",
    "shuffle_labels": "cannot shuffle labels",
    "validate": "holds no samples out for validation",
    "personalize": "trains no private model",
    "examples": "has no fixed set of examples",
    "audit": "does not measure what an update reveals",
}


@dataclass(frozen=True)
class Experiment:
    run: RunSettings
    tables: TaskTables
    peer_tables: dict[str, Any]
    origin: str = field(default="", compare=False)  # how a message about it begins
    earlier: str | None = field(default=None, compare=False)  # the sharing method of the run that it resumes
    is_open: bool = False  # sites join by invite. Then `graph.nodes` counts this site's.

    @classmethod
    def read(
        cls,
        path: Path | None,
        overrides: Mapping[str, Any] | None = None,
        base: Mapping[str, Any] | None = None,
    ) -> Self:
        """With no file, the defaults, which are the demo. Files are relative to the one that names them.

        An open network has a `base`: the tables that count where the file has none.
        """
        tables = read_toml(path) if path else {}
        if path and not tables:
            raise InputError(f"{path}: has no settings. Was it saved? For the demo, name no file.")
        origin = f"{path}: " if path else ""
        try:
            if base is not None:
                tables = {**base, **override(tables, {}), "graph": {"nodes": 1}}
            read = cls._parse(override(tables, overrides or {}), path.parent if path else Path(), origin)
            return replace(read, is_open=base is not None)
        except InputError as error:
            from_flag = str(error).lower().startswith(tuple(f"{key.lower()}:" for key in overrides or {}))
            raise InputError(f"{'' if from_flag else origin}{error}") from None

    @classmethod
    def _parse(cls, tables: dict[str, Any], folder: Path, origin: str) -> Self:
        kind = tables_of(str(tables.get("task", "supervised")))
        known = [*RunSettings.model_fields, *kind.model_fields, *PEER_TABLES]
        if "replay" in tables.keys() - known:
            raise InputError(f"replay cannot go with task = {tables['task']!r}, which reads no trusted data")
        for name in sorted(tables.keys() - known):
            raise InputError(f"{name}: unknown key. {suggest(name, known)}")
        run = RunSettings.parse({name: tables[name] for name in tables if name in RunSettings.model_fields})
        if run.script and run.consolidate:
            raise InputError("consolidate: a script does this itself, by calling peer.consolidate()")
        of_the_loop = {*_LOOP_KEYS, *kind.model_fields}
        for name in sorted(tables.keys() & of_the_loop) if run.script else ():
            raise InputError(f"{name}: belongs to an experiment's loop, and a script has a loop of its own")
        task = kind.parse({name: tables[name] for name in tables if name in kind.model_fields})
        peer = {name: _anchored(tables[name], folder) for name in PEER_TABLES if name in tables}
        return cls(_with_absolute_files(run, folder), task.anchored(folder), peer, origin)

    @cached_property
    def schedule(self) -> Schedule:
        if self.is_open or (self.run.simulation and self.run.simulation.listeners):
            return OpenGraph()
        return self.run.graph.make_schedule(self.run.graph.build(self.run.seed), self.run.seed)

    @property
    def nodes(self) -> int:
        """How many the launchers start: in an open network, this one."""
        return self.run.graph.nodes or DEFAULT_NODES if self.schedule.is_open else self.schedule.size

    def workload(self, site: Sequence[int], only: int | None = None) -> Workload:
        """Reads the data of the `site`'s nodes, or `only` of one of them."""
        placement = Placement.of(site, self.nodes)
        if self.is_open:
            placement = Placement({node: at for at, node in enumerate(site)}, len(site), True, True)
        if only is not None:
            placement = placement._replace(shares={only: placement.shares[only]})
        return self.tables.prepare(placement._replace(private=self._hides_rows()), self.run.seed)

    def scales_by_ranges(self) -> bool:
        """Whether privacy keeps it from measuring a table that it would otherwise standardize."""
        data: Any = getattr(self.tables, "data", None)
        is_table = self.run.task.lower() == "supervised" and data.name == "csv"
        return is_table and data.scale != "none" and not data.encoding and self._hides_rows()

    def _hides_rows(self) -> bool:
        """Whether sites must agree on classes and scaling without a word about their rows. Imports torch."""
        from decentralized.algorithms.privacy.settings import PrivacySettings

        privacy = PrivacySettings.parse(self.peer_tables.get("privacy"), "privacy")
        return bool(privacy.promise) or privacy.clip is not None

    def resuming(self, file: Path) -> Self:
        """If it names no sharing method, it goes on with that of the run which `file` describes."""
        table = read_toml(file).get("sharing") if file.is_file() else None
        return replace(self, earlier=table.get("method")) if isinstance(table, dict) else self

    def check_peer_keys(self) -> None:
        """For a script, whose own arguments to `join` are not known yet. Imports torch."""
        from decentralized.peer.settings import REGISTRIES

        for registry in REGISTRIES:
            registry.check_keys(self.peer_tables.get(registry.table, {}))

    def peer_settings(self) -> "PeerSettings":
        """Imports torch."""
        from decentralized.peer.settings import PeerSettings

        try:
            settings = PeerSettings.parse(
                schedule=self.schedule,
                earlier=self.earlier,
                init=self.run.init,
                network=self.run.network,
                validation=self.run.validation,
                private=self.run.personal.layers if self.run.personal else (),
                **self.peer_tables,
            )
            settings.check_run(self.schedule.most, self.run.rounds)
            if self.run.consolidate:
                settings.refuse_consolidation()
            for reason in _refusals(self.run, self.tables, settings, self.schedule.most):
                raise InputError(reason)
        except InputError as error:
            raise InputError(f"{self.origin}{error}") from None
        return settings

    def validation(self, peer: "PeerSettings") -> ValidationSettings | None:
        """The table, or its defaults if something else needs held-out samples."""
        personal = self.run.personal and self.run.personal.method == "apfl"
        needed = personal or "validation_loss" in peer.needs()
        return self.run.validation or (ValidationSettings() if needed else None)

    def resolved(self, peer: "PeerSettings | None" = None) -> dict[str, Any]:
        """Every setting, as tables that repeat the run. A script has its own, and only those given count."""
        if self.run.script:
            given = self.run.model_dump(exclude_none=True, exclude_unset=True)
            return (
                given | self.run.model_dump(exclude_none=True, include={"seed", "graph"}) | self.peer_tables
            )
        described = (peer or self.peer_settings()).describe()
        for name in self.peer_tables.keys() & described:  # these leave out where the user's code is
            table = self.peer_tables[name]
            described[name] |= {
                k: v for k, v in table.items() if isinstance(v, str) and usercode.is_reference(v)
            }
        tables = self.run.model_dump(exclude_none=True) | self.tables.model_dump(exclude_none=True)
        tables["graph"]["nodes"] = self.nodes
        return tables | described


def _refusals(run: RunSettings, tables: TaskTables, settings: "PeerSettings", nodes: int) -> Iterator[str]:
    """What an experiment asks for and cannot have, found before any node starts."""
    for method, asker in _abilities(run, settings).items():
        if not hasattr(task_class(run.task), method):
            yield f"{asker} cannot go with task = {run.task!r}, which {_LACKS[method]}"
    if "class_counts" in settings.needs() and not getattr(tables, "has_classes", True):
        asker = settings.needs()["class_counts"]
        yield f"{asker} needs classes, which neither a train.loss for quantities nor a causal model has"
    if run.faulty and (unknown := [node for node in run.faulty.nodes if node >= nodes]):
        yield f"faulty.nodes: there is no node {unknown[0]}: the ids go from 0 to {nodes - 1}"
    if run.faulty and run.faulty.forges and (settings.is_secure or not settings.sharing.part.common):
        yield f"faulty.kind = {run.faulty.kind!r} needs sharing.method = 'broadcast', without privacy.secure"
    if replay := getattr(tables, "replay", None):
        if settings.sharing.part.acts_on_steps():
            yield "replay would move weights that the sharing method holds at zero"
        if (promise := settings.privacy and settings.privacy.promise) and not replay.path:
            yield f"replay.path: missing. A draw from the nodes' data would void the guarantee of {promise}."
    if settings.privacy and settings.privacy.per_example:
        if not (settings.privacy.epsilon or settings.privacy.noise):
            yield "privacy.epsilon: missing. Give it, such as 3, or else privacy.noise."
        if getattr(getattr(tables, "train", None), "local_epochs", None):
            yield "train.local_epochs would show how many examples a node has. Use train.local_steps."
    if run.schedule:
        rate_by_round(run.schedule, run.rounds)(1)  # the user's function may be missing, or give no number


def _abilities(run: RunSettings, settings: "PeerSettings") -> dict[str, str]:
    """The optional methods of the task that will be called, each with the setting that asks for it."""
    wanted = {_METHODS[field]: asker for field, asker in settings.needs().items() if field in _METHODS}
    if run.personal and run.personal.method == "apfl":
        wanted["personalize"] = "personal.method = 'apfl'"
    if settings.privacy and settings.privacy.per_example:
        wanted["examples"] = "privacy.unit = 'example'"
    if run.validation:
        wanted["validate"] = "[validation]"
    if run.faulty and run.faulty.kind == "labels":
        wanted["shuffle_labels"] = "faulty.kind = 'labels'"
    return wanted


def _anchored(table: Any, folder: Path) -> Any:
    if not isinstance(table, Mapping):
        return table
    return {
        key: usercode.anchor(value, folder) if isinstance(value, str) else value
        for key, value in table.items()
    }


def _with_absolute_files(run: RunSettings, folder: Path) -> RunSettings:
    def absolute(table: Settings | None, key: str) -> Settings | None:
        if table is None or getattr(table, key) is None:
            return table
        return table.model_copy(
            update={key: str((folder / Path(getattr(table, key)).expanduser()).absolute())}
        )

    return run.model_copy(
        update={"graph": absolute(run.graph, "file"), "script": absolute(run.script, "path")}
        | ({"schedule": run.schedule.anchored(folder)} if run.schedule else {})
    )
