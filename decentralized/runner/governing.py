"""The founder's say over who may be a member. It works whether the founder's own nodes run or not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from decentralized.errors import InputError, WireError
from decentralized.peer.charter import Charter, with_listeners
from decentralized.protocol.credentials import MOST_INVITES, WITHDRAWN
from decentralized.protocol.roster import Roster
from decentralized.protocol.signatures import Signer
from decentralized.records.folder import RunFolder
from decentralized.topology.open import FOUNDER
from decentralized.transport.dialling import visit
from decentralized.transport.hosts import LOOPBACK
from decentralized.transport.invites import Invite, check_invite_path
from decentralized.transport.keys import new_secret

_TO_ANSWER = 3.0  # seconds for one listener


def invite(folder: RunFolder, path: Path, expires: int) -> tuple[Invite, bool]:
    """Write a new invite. Like the others, it also returns whether a running member has been told."""
    check_invite_path(path)
    with _governing(folder) as (charter, roster):
        if len(roster.policy.invites) >= MOST_INVITES:
            raise InputError(f"a network can have {MOST_INVITES} invites. One serves any number of sites.")
        charter.invite = with_listeners(replace(charter.invite, secret=new_secret(), expires=expires), roster)
        charter.invite_file = str(path.absolute())
        invites = (*roster.policy.invites, (Signer(charter.invite.secret).key, expires))
        told = _decree(folder, charter, roster, invites=invites)
    charter.invite.write(path)
    return charter.invite, told


def copy_invite(folder: RunFolder, path: Path) -> Invite:
    """At any site: the invite by which it came, with the listeners of today."""
    charter = Charter.load(folder)
    roster = charter.roster(folder)
    if dict(roster.policy.invites).get(Signer(charter.invite.secret).key) == WITHDRAWN:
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
        yield (charter := Charter.load(folder)), charter.roster(folder)


def _without(roster: Roster, keys: set[bytes]) -> dict[str, Any]:
    invites = tuple((key, WITHDRAWN if key in keys else expires) for key, expires in roster.policy.invites)
    kept = (card.id for card in roster.cards.values() if card.invite in keys and not roster.objection(card))
    return {"invites": invites, "kept": tuple(sorted({*roster.policy.kept, *kept}))}


def _decree(folder: RunFolder, charter: Charter, roster: Roster, **changes: Any) -> bool:
    """One listener is enough: it tells the others. This site's own may not answer to its public name."""
    charter.policy = roster.policy = roster.policy.amended(roster.signer, **changes)
    charter.save(folder)
    own = roster.contact(FOUNDER)
    for contact in (own, *with_listeners(charter.invite, roster).listeners[1:], own._replace(host=LOOPBACK)):
        with suppress(ConnectionError, WireError):
            if not visit(contact, roster.signer.curve_secret, roster.visit(), _TO_ANSWER)[0]:
                return True
    return False
