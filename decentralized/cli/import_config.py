"""`decentralized import-config`: an experiment from one of decentralizepy's .ini files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli import flags
from decentralized.errors import InputError


def import_config(
    file: Annotated[Path, typer.Argument(metavar="CONFIG.ini")],
    output: Annotated[Path | None, flags.output("FILE.toml", "Without one, it is printed.")] = None,
) -> None:
    """Turn a decentralizepy .ini file into an experiment, and name what has no counterpart.

    Example: decentralized import-config jwins.ini -o jwins.toml
    """
    import tomli_w

    from decentralized.migrate.convert import convert
    from decentralized.records.atomic import output_file

    if output and output.exists():
        raise InputError(f"{output} exists. Choose another name, or remove it.")
    tables, notes = convert(file)
    remarks = [
        "From decentralizepy. Its flags -is, -gf and -ta are rounds, graph.file and eval.every here.",
        *notes,
    ]
    text = "".join(f"# {remark}\n" for remark in remarks) + "\n" + tomli_w.dumps(tables)
    for note in notes:
        print(f"{file}, {note}", file=sys.stderr)
    if output is None:
        print(text, end="")
        return
    with output_file(output) as temporary:
        temporary.write_text(text, encoding="utf-8")
    print(f"Wrote {output}")
