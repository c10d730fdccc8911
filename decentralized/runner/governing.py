"""The founder's say over who may be a member. It works whether the founder's own nodes run or not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from decentralized.errors import InputError, WireError
from decentralized.peer.charter import Charter, with_listeners
from decentralized.protocol.credentials import WITHDRAWN
from decentralized.protocol.roster import CENSUS, Roster
from decentralized.protocol.signatures import Signer
from decentralized.records.folder import RunFolder
from decentralized.topology.open import FOUNDER, MOST_MEMBERS
from decentralized.transport.dialling import visit
from decentralized.transport.hosts import LOOPBACK
from decentralized.transport.invites import Invite, check_invite_path

_TO_ANSWER = 3.0  # seconds for one listener


def invite(folder: RunFolder, path: Path, expires: int) -> tuple[Invite, bool]:
    """Write a new invite. Like the others, it also returns whether a running member has been told."""
    check_invite_path(path)
    with _governing(folder) as (charter, roster):
        invites, charter.invite_file = charter.new_invite(roster, expires), str(path.absolute())
        told = _decree(folder, charter, roster, invites=invites)
    charter.invite.write(path)
    return charter.invite, told


def copy_invite(folder: RunFolder, path: Path) -> Invite:
    """At any site: the invite by which it came, with the listeners of today."""
    charter = Charter.load(folder)
    roster = charter.roster(folder)
    if roster.policy.expiry(Signer(charter.invite.secret).key) == WITHDRAWN:
        raise InputError(
            f"{folder.path}: this site's invite is withdrawn, and only the first site makes new ones"
        )
    (current := with_listeners(charter.invite, roster)).write(path)
    return current


def withdraw(folder: RunFolder, only: Path | None = None) -> bool:
    """The members that have come by it stay."""
    with _governing(folder) as (charter, roster):
        keys = set(dict(roster.policy.invites))
        if only and not (keys := keys & {Signer(Invite.read(only).secret).key}):
            raise InputError(f"{only} is not an invite to the network in {folder.path}")
        return _decree(folder, charter, roster, **_without(roster, keys))


def remove(folder: RunFolder, nodes: list[int]) -> bool:
    """Every invite is withdrawn too, since the member may hold any, and could come back under a new key."""
    with _governing(folder) as (charter, roster):
        for node in nodes:
            if node == FOUNDER or node not in roster.cards:
                raise InputError(f"node {node} is {'the founder' if node == FOUNDER else 'no member'}")
        removed = tuple(sorted({*roster.policy.removed, *nodes}))
        return _decree(
            folder, charter, roster, removed=removed, **_without(roster, set(dict(roster.policy.invites)))
        )


@contextmanager
def _governing(folder: RunFolder) -> Iterator[tuple[Charter, Roster]]:
    if Charter.load(folder).nodes[0] != FOUNDER:
        raise InputError(f"{folder.path}: only the first site, which has run with --invite, can do this")
    with FileLock(folder.private / ".lock", timeout=120):
        roster = (charter := Charter.load(folder)).roster(folder)
        for first in range(0, MOST_MEMBERS, CENSUS):  # members may have come while this site was stopped
            if (
                not (papers := _ask(charter, roster, roster.census(first)))
                or len(roster.hear(papers)) < CENSUS
            ):
                break
        yield charter, roster


def _without(roster: Roster, keys: set[bytes]) -> dict[str, Any]:
    invites = tuple((key, WITHDRAWN if key in keys else expires) for key, expires in roster.policy.invites)
    kept = (card.id for card in roster.cards.values() if card.invite in keys and not roster.objection(card))
    return {"invites": invites, "kept": tuple(sorted({*roster.policy.kept, *kept}))}


def _decree(folder: RunFolder, charter: Charter, roster: Roster, **changes: Any) -> bool:
    """One listener is enough: it tells the others."""
    charter.policy = roster.policy = roster.policy.amended(roster.signer, **changes)
    charter.save(folder)
    return _ask(charter, roster, roster.visit()) is not None


def _ask(charter: Charter, roster: Roster, greeting: Any) -> Any:
    """The first answer of any listener. This site's own may not be reachable by its public name."""
    own = roster.contact(FOUNDER)
    others = [contact for contact in with_listeners(charter.invite, roster).listeners if contact != own]
    for contact in (own, own._replace(host=LOOPBACK), *others):
        with suppress(ConnectionError, WireError):
            refusal, papers = visit(contact, roster.signer.curve_secret, greeting, _TO_ANSWER)
            if not refusal:
                return papers
    return None
