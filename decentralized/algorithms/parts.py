"""What sharing methods, mixing rules and corrections have in common: settings, state, and a name."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from decentralized import settings, usercode
from decentralized.algorithms.flat import Segment
from decentralized.algorithms.hooks import Hooks
from decentralized.algorithms.model import FlatModel
from decentralized.codecs.entropy import Buffer
from decentralized.errors import InputError, suggest

T = TypeVar("T")

Payload = Mapping[str, Buffer]
"""Named byte strings. The one named "indices" counts as such in the logs, and the others as values."""

Audit = Callable[[Tensor, Tensor], Mapping[str, Any]]


class Journal(Protocol):
    """Plain values that outlive a crash."""

    def read(self, parse: Callable[[Any], T]) -> T | None:
        """None if there are none yet. `parse` raises ValueError for damaged ones."""

    def write(self, values: Mapping[str, Any]) -> None: ...


class DpSgd(NamedTuple):
    """A loop that Opacus has wrapped."""

    model: nn.Module
    optimizer: Any
    local_steps: int


@dataclass(frozen=True)
class Local:
    """A part's `Settings.needs` names the fields that it cannot do without."""

    samples: int | None = None
    class_counts: Sequence[int] | None = None
    train_loss: Callable[[], Any] | None = None  # of the latest steps; None before the first
    validation_loss: Callable[[], Any] | None = None  # of the model as it stands; None with no data
    audit: Audit | None = None  # what a change of the trainable parameters reveals
    privacy_journal: Journal | None = None
    dp_sgd: DpSgd | None = None

    @classmethod
    def given(cls, samples: Any, class_counts: Any, loss: Any, audit: Any) -> Self:
        """From the arguments of `join`."""
        for name, function in {"loss": loss, "audit": audit}.items():
            if function is not None and not callable(function):
                raise InputError(f"join: {name} should be a function, not {function!r:.60}")
        counts = (
            None if class_counts is None else _counts(class_counts, "class_counts should be whole numbers")
        )
        if samples is not None:
            (samples,) = _counts([samples], "samples should be a whole number")
        return cls(sum(counts) if counts and samples is None else samples, counts, loss, loss, audit)

    def require(self, needs: Mapping[str, str]) -> None:
        for name, asker in needs.items():
            if getattr(self, name) is None:
                raise InputError(f"{asker} needs join(..., {'loss' if name.endswith('loss') else name}=...)")

    def heterogeneity(self, power: float | None, proportions: bool | None) -> float:
        """h = std(class counts)^p, which is 0 for a node that holds all classes evenly."""
        assert self.class_counts is not None
        total = (sum(self.class_counts) or 1) if proportions else 1
        return (float(np.std(self.class_counts)) / total) ** (power or 0.8)


def _counts(given: Any, rule: str) -> list[int]:
    try:
        counts = [operator.index(count) for count in given]
    except TypeError:
        counts = []
    if isinstance(given, Mapping) or min(counts, default=-1) < 0:
        raise InputError(f"join: {rule} from 0, not {given!r:.60}")
    return counts


@dataclass(frozen=True)
class Context:
    """What a part knows of its node."""

    node: int
    neighbours: tuple[int, ...]  # all that it may ever exchange with
    seed: int  # common to all nodes
    segments: list[Segment]  # the layers of the shared vector
    rounds: int | None = None  # of the whole run, if that is known
    size: int = 1  # the number of nodes
    local: Local = field(default_factory=Local)
    model: FlatModel | None = None
    symmetric: bool = False  # the correction needs W_ij = W_ji
    degree: float = 0  # how many neighbours a node sends to in a round, on average
    protected: bool = False  # nothing may be sent but what the privacy parts have passed
    is_open: bool = False  # members come and go, so `neighbours`, `size` and `degree` are those of the start


class View(NamedTuple):
    """What a node knows of a neighbour's flat vector: all of it, or its values at sorted `indices`."""

    values: Tensor
    indices: Tensor | None = None


class Part(Hooks):
    """Maths on flat tensors, with no socket, file or clock. It declares its keys in a nested `Settings`."""

    class Settings(settings.Settings):
        part: ClassVar[type[Any]]  # the class that these settings build

        def needs(self) -> dict[str, str]:
            """The fields of `Local` that the part uses, each with the setting that asks for it."""
            return {}

        def needs_steps(self, symmetric: bool) -> bool:
            """Whether the part must follow an optimizer. `symmetric` is as in `Context`."""
            return self.part.needs_optimizer

        def check_nodes(self, nodes: int) -> None:
            """Raise InputError if these settings do not fit so many nodes."""

    needs_optimizer: ClassVar[bool] = False  # it cannot do without the hooks around each step

    def __init_subclass__(cls) -> None:
        if not issubclass(cls.Settings, Part.Settings):
            raise InputError(f"{cls.__name__}.Settings: should subclass {cls.__bases__[0].__name__}.Settings")
        if "part" in vars(cls.Settings) or cls.Settings is Part.Settings:  # they are another class's
            names = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.Settings"}
            cls.Settings = type("Settings", (cls.Settings,), names)  # type: ignore[misc, assignment]
        cls.Settings.part = cls

    def __init__(self, settings: Any, context: Context, x: Tensor) -> None:
        """`x` is the model that the node starts from. Copy it to keep it."""
        self.settings, self.context = settings, context

    @classmethod
    def acts_on_steps(cls) -> bool:
        return cls.after_step is not Part.after_step


@dataclass(frozen=True)
class Registry:
    """One table of an experiment, in which one key chooses the part that the other keys set up."""

    table: str
    key: str
    base: type[Part]
    parts: Mapping[str, type[Part]]

    def parse(self, table: Any, default: Mapping[str, Any]) -> Any:
        """The chosen part's typed settings, from a dict, a bare name, or typed settings.

        The keys of `default` apply unless the table chooses another part.
        """
        if isinstance(table, self.base.Settings):
            return table
        if isinstance(table, str | type):
            table = {self.key: table}
        if not isinstance(table, Mapping | None):
            raise InputError(f"{self.table}: should be a table, not {table!r:.60}")
        keys = {str(key).lower(): value for key, value in (table or {}).items()}
        part = self._find(keys.get(self.key, default[self.key]))
        if part is self._find(default[self.key]):
            keys = {**default, **keys}
        del keys[self.key]
        # A sweep over methods sets one method's keys for all. That deserves a word, not a refusal.
        known = {key for other in self.parts.values() for key in other.Settings.model_fields}
        for key in sorted((keys.keys() & known) - part.Settings.model_fields.keys()):
            logging.getLogger(__name__).warning(f"{self.table}.{key} has no effect on {self.name(part)!r}")
            del keys[key]
        for key in keys.keys() - known - part.Settings.model_fields.keys():
            hint = suggest(key, [self.key, *part.Settings.model_fields])
            raise InputError(f"{self.table}.{key}: unknown key. {hint}")
        return part.Settings.parse(keys, self.table)

    def check_keys(self, table: Any) -> None:
        """Refuse what is wrong with a table that another may yet add to."""
        if not isinstance(table, Mapping):
            raise InputError(f"{self.table}: should be a table, not {table!r:.60}")
        parts = [*self.parts.values(), *([self._find(table[self.key])] if self.key in table else [])]
        known = {self.key, *(key for part in parts for key in part.Settings.model_fields)}
        for key in sorted(table.keys() - known):
            raise InputError(f"{self.table}.{key}: unknown key. {suggest(key, known)}")

    def name(self, part: type[Part]) -> str:
        return next((name for name, known in self.parts.items() if known is part), part.__name__)

    def describe(self, chosen: Part.Settings) -> dict[str, Any]:
        """The table in plain values, alike on every machine: a function appears as its name."""
        values = {key: _plain(value) for key, value in chosen if value is not None}
        return {self.key: self.name(chosen.part), **values}

    def _find(self, choice: Any) -> type[Part]:
        where = f"{self.table}.{self.key}"
        if isinstance(choice, str) and usercode.is_reference(choice):
            choice = usercode.load(choice, where)
        elif isinstance(choice, str):
            if choice.lower() not in self.parts:
                raise InputError(f"{where}: {choice!r} is unknown. {suggest(choice, self.parts)}")
            choice = self.parts[choice.lower()]
        if not (isinstance(choice, type) and issubclass(choice, self.base)):
            raise InputError(
                f"{where}: should be a name or a subclass of {self.table.capitalize()}, not {choice!r:.60}"
            )
        return choice


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, str) and usercode.is_reference(value):
        return value.rpartition(":")[2]
    if isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)
