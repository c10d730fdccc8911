"""docs/commands.md: each command and flag, with the words of `--help`."""

import inspect
from collections.abc import Iterator
from enum import Enum
from typing import Any, get_args

from typer.main import get_command

from decentralized.cli import app
from tools.reference.markdown import Row, SharedRows, document, link, table

INTRODUCTION = """\
# Commands

`decentralized COMMAND --help` prints the same.
[The exit code](running.md#how-a-run-ends) says how a run went."""

HEADER = ("Flag", "Default", "Meaning")
MANY = 8  # flags. Commands with more share most of them with `run`, and do not repeat those.


def page() -> str:
    contents, body, shared = [], [], SharedRows(HEADER)
    for name, command in _commands(get_command(app)):
        about, _, examples = inspect.cleandoc(command.help).replace("\b", "").partition("Example:")
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        heading, usage = f"`{name}`", " ".join(["decentralized", name, "[FLAGS]", *arguments])
        lines = [usage, *map(str.strip, examples.strip().splitlines())]
        hints = inspect.signature(command.callback).parameters
        rows = [_row(each, hints[each.name].annotation) for each in command.params if each.help]
        contents.append((link(heading), " ".join(about.partition("\n\n")[0].split())))
        body += [f"## {heading}", about.strip(), "\n".join(["```sh", *lines, "```"])]
        body += (shared if len(rows) > MANY else SharedRows(HEADER)).blocks(heading, rows)
    return document([INTRODUCTION, table(("Command", "What it does"), contents), *body])


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _row(parameter: Any, hint: Any) -> Row:
    names = " / ".join(parameter.opts) if parameter.param_type_name == "option" else ""
    value = parameter.metavar or "|".join(_choices(hint))
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    shown = (
        "required" if parameter.required else "" if default is None or default is False else f"`{default}`"
    )
    return f"`{f'{names} {value}'.strip()}`", shown, parameter.help


def _choices(hint: Any) -> list[str]:
    if isinstance(hint, type) and issubclass(hint, Enum):
        return [choice.value for choice in hint]
    return [choice for member in get_args(hint) for choice in _choices(member)]
