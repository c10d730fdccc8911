"""docs/settings.md: each key of an experiment, from the field and the docstring under it."""

import ast
import functools
import inspect
import itertools
import json
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from decentralized.algorithms.participation import ParticipationSettings
from decentralized.algorithms.parts import Registry
from decentralized.algorithms.privacy.settings import PrivacySettings
from decentralized.peer.settings import REGISTRIES
from decentralized.runner.tables import RunSettings
from decentralized.tasks.rl.home.env import HomeOptions
from decentralized.tasks.task import _KINDS, tables_of
from tools.reference.markdown import Row, SharedRows, anchor, document, link, table

INTRODUCTION = """\
# Settings

These are the keys of an [experiment file](running.md#the-experiment-file). `--set table.key=value` changes
any of them, and [`join`](own-loop.md#join) takes tables as dicts. Keys and fixed choices may be in any
letter case. A key with no default here is off, unless its meaning says otherwise."""

CHOICES = {
    "sharing": "`broadcast`, [or `delta`](broadcast.md#when-to-average-with-neighbours)",
    "mixing": "`metropolis`",
    "correction": "`drift` under `broadcast` and `delta`, and else `none`",
}
GUIDES = {
    "running.md": ["", "script"],
    "graphs.md": ["graph"],
    "data.md": ["data", "model", "train", "eval"],
    "text.md": ["adapter"],
    "rl.md": ["env", "agent"],
    "sharing.md": ["sharing"],
    "robustness.md": ["mixing", "faulty"],
    "corrections.md": ["correction", "participation"],
    "privacy.md": ["privacy", "personal"],
    "faults.md": ["network", "checkpoint"],
    "long-runs.md": ["validation", "schedule", "gradient", "replay"],
    "consolidation.md": ["consolidate"],
    "simulator.md": ["simulation"],
    "results.md": ["log"],
}
TYPES = {bool: "boolean", int: "integer", float: "number", str: "text", dict: "table"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


class Section(NamedTuple):
    heading: str
    table: str  # dotted, and empty at the top of the file
    settings: type[BaseModel]
    text: str = ""
    without: Collection[str] = ()  # keys that the chapter has listed for all its sections

    @property
    def keys(self) -> dict[str, FieldInfo]:
        """Without the tables inside it, which have sections of their own."""
        fields = self.settings.model_fields.items()
        return {
            key: field for key, field in fields if key not in self.without and not _table_in(field.annotation)
        }


def chapters() -> dict[str, list[Section]]:
    common = [Section("Top level", "", RunSettings), *_inside(RunSettings)]
    common += [*_sections("privacy", PrivacySettings), *_sections("participation", ParticipationSettings)]
    found = {"Every run": common}
    for kind in _KINDS:
        suffix = "" if kind == RunSettings().task else f" for `{kind}`"
        found[f"The task `{kind}`"] = list(_inside(tables_of(kind), suffix=suffix))
    found["The task `rl`"] += _sections("env.options", HomeOptions, " for `home`")
    return found | {f"The choice of {registry.table}": list(_parts(registry)) for registry in REGISTRIES}


def page() -> str:
    contents, body = [], []
    tables: dict[str, SharedRows] = defaultdict(lambda: SharedRows(("Key", "Type", "Default", "Meaning")))
    for title, sections in chapters().items():
        contents.append((link(title), ", ".join(_short_link(section.heading) for section in sections)))
        body.append(f"## {title}")
        for section in sections:
            guide = "" if section.table in tables else _guide(section.table)
            rows = [_row(section.settings, key, field) for key, field in section.keys.items()]
            body += [f"### {section.heading}", f"{section.text} {guide}".strip()]
            body += tables[section.table].blocks(section.heading, rows) if rows else ["No keys of its own."]
    return document([INTRODUCTION, table(("Chapter", "Sections"), contents), *body])


def meaning(settings: type[BaseModel], key: str) -> str:
    """A subclass that only changes a default keeps its parent's words."""
    owners = (kind for kind in settings.__mro__ if key in inspect.get_annotations(kind))
    return next((text for owner in owners if (text := _docstrings(owner).get(key))), "")


@functools.cache
def _docstrings(settings: type) -> dict[str, str]:
    """pydantic can read these too, but every node would then pay for that as it starts."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(settings))).body
    found = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found


def _parts(registry: Registry) -> Iterator[Section]:
    name, base = registry.table, registry.base.Settings
    text = (
        f"`{registry.key}` is one of the names below, or [a class of your own](plug-ins.md). "
        f"The default is {CHOICES[name]}. All of them take these keys."
    )
    yield Section(f"`[{name}]`", name, base, text)
    for choice, part in registry.parts.items():
        yield Section(f"`{choice}` {name}", name, part.Settings, without=base.model_fields)


def _sections(
    name: str, settings: type[BaseModel], suffix: str = "", repeated: bool = False
) -> Iterator[Section]:
    yield Section((f"`[[{name}]]`" if repeated else f"`[{name}]`") + suffix, name, settings)
    yield from _inside(settings, f"{name}.", suffix)


def _inside(settings: type[BaseModel], prefix: str = "", suffix: str = "") -> Iterator[Section]:
    for key, field in settings.model_fields.items():
        if inner := _table_in(field.annotation):
            yield from _sections(prefix + key, inner, suffix, get_origin(field.annotation) is list)


def _table_in(annotation: Any) -> type[BaseModel] | None:
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _short_link(heading: str) -> str:
    """By the heading's first name in backticks."""
    return f"[{''.join(heading.split('`')[1:2]).strip('[]') or heading}](#{anchor(heading)})"


def _guide(name: str) -> str:
    return "".join(f"Guide: [{page}]({page})" for page, tables in GUIDES.items() if name in tables)


def _row(settings: type[BaseModel], key: str, field: FieldInfo) -> Row:
    return f"`{key}`", _type(field.annotation, field.metadata), _default(field), meaning(settings, key)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value is None else f"`{json.dumps(value, ensure_ascii=False)}`"


def _type(annotation: Any, constraints: Sequence[Any] = ()) -> str:
    origin, members = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        inner = [each for member in members[1:] for each in getattr(member, "metadata", [member])]
        return _type(members[0], [*constraints, *inner])
    if origin in (Union, UnionType):
        return " or ".join(_type(member, constraints) for member in members if member is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{json.dumps(member)}`" for member in members)
    if origin in (list, tuple):
        return f"list ({_type(members[0])})"
    if origin.__name__ == "Callable":
        return "function"
    bounds = [
        f"{sign} {_number(bound)}"
        for name, sign in BOUNDS.items()
        for constraint in constraints
        if (bound := getattr(constraint, name, None)) is not None
    ]
    return f"{TYPES[origin]} {' and '.join(bounds)}".strip()


def _number(bound: float) -> str:
    if bound > 1e6 and int(bound).bit_count() == 1:
        return f"2^{int(bound).bit_length() - 1}"
    return f"{bound:,.10g}"
