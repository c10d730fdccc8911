"""`decentralized init`: a starting point for one's own experiment."""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli import flags
from decentralized.errors import InputError
from decentralized.records.atomic import output_file

_FILES = ("experiment.toml", "mine.py")


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", parser=flags.at_home, help="By default this one.")
    ] = Path(),
) -> None:
    """Write a working, commented experiment with a model and data of its own.

    Example: decentralized init my-experiment
    """
    for name in _FILES:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists. Choose another folder.")
    for name in _FILES:
        with output_file(folder / name) as temporary:
            temporary.write_bytes((resources.files(__package__) / "starter" / name).read_bytes())
    print(f"Wrote {' and '.join(_FILES)}. Next: decentralized run {folder / _FILES[0]}")
