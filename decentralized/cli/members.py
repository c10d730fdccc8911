"""`decentralized status`, `invite`, `withdraw` and `remove`: who is in a network, and who may be."""

from pathlib import Path
from typing import Annotated

import typer

from decentralized.cli import flags
from decentralized.errors import InputError
from decentralized.records.folder import RunFolder

Folder = Annotated[Path, typer.Argument(metavar="RUN_DIR", parser=flags.at_home, help="This site's --out.")]


def status(folder: Folder) -> None:
    """Show the members of a run, their links, rounds and rates, and why any connection fails.

    Example: decentralized status runs/alpha
    """
    from decentralized.cli.status import print_status

    print_status(RunFolder(folder))


def invite(
    folder: Folder,
    output: Annotated[Path, flags.output("FILE", "The invite to write.")],
    expires: flags.Expires = None,
) -> None:
    """Write a new invite. At any site but the first: its own invite, with the sites that listen today.

    Example: decentralized invite runs/alpha -o delta.invite --expires 12h
    """
    from decentralized.peer.charter import Charter, expiry
    from decentralized.runner import governing
    from decentralized.topology.open import FOUNDER
    from decentralized.transport.invites import describe_expiry

    run, told = RunFolder(folder), True
    if Charter.load(run).nodes[0] == FOUNDER:
        written, told = governing.invite(run, output, expiry(expires))
    elif expires is not None:
        raise InputError("--expires: only the first site makes new invites")
    else:
        written = governing.copy_invite(run, output)
    _say(f"Wrote {output}, which {describe_expiry(written.expires)}.", told)


def withdraw(
    folder: Folder,
    file: Annotated[Path | None, typer.Argument(metavar="[INVITE]", help="By default all of them.")] = None,
) -> None:
    """At the first site: let nobody join by an invite any more. Members stay, and may return.

    Example: decentralized withdraw runs/alpha delta.invite
    """
    from decentralized.runner import governing

    _say(f"{file or 'Every invite'} is withdrawn.", governing.withdraw(RunFolder(folder), file))


def remove(
    folder: Folder,
    nodes: Annotated[list[int], typer.Argument(metavar="ID...", help="As `status` shows them.")],
) -> None:
    """At the first site: shut members out. This withdraws every invite too, so that they cannot return.

    Example: decentralized remove runs/alpha 3
    """
    from decentralized.runner import governing

    told = governing.remove(RunFolder(folder), nodes)
    names = ", ".join(map(str, nodes))
    _say(f"Removed node {names}, and withdrew every invite. `decentralized invite` writes a new one.", told)


def _say(text: str, told: bool) -> None:
    print(text)
    if not told:
        print("No running member could be reached. It takes effect when this site goes on with --resume.")
        print("Members that it has not heard of must then join anew.")
