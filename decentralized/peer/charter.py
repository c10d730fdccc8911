"""What a site of an open network keeps in its run folder, and the invites that it makes from that."""

import hashlib
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from decentralized.errors import InputError
from decentralized.protocol.credentials import MOST_INVITES
from decentralized.protocol.roster import Roster
from decentralized.protocol.signatures import Signer
from decentralized.records.folder import RunFolder
from decentralized.topology.open import FOUNDER
from decentralized.transport.invites import NEVER, Invite, load_private, save_private
from decentralized.transport.keys import new_secret

_MOST_LISTED = 16  # listeners in an invite
_WEEK = 7 * 86_400.0


@dataclass
class Charter:
    """What a site keeps beside its nodes' rosters. They never write it, so commands can while they run."""

    nodes: list[int]  # the first is the one that may listen
    invite: Invite  # by which it came, or the founder's latest
    policy: Any
    listen: str | None = None
    invite_file: str | None = None  # at the founder, which keeps its listeners up to date

    @property
    def run_id(self) -> str:
        return hashlib.sha256(self.invite.network).hexdigest()[:16]

    @staticmethod
    def file(folder: RunFolder) -> Path:
        return folder.private / "site.json"

    @classmethod
    def load(cls, folder: RunFolder) -> Self:
        if not cls.file(folder).exists():
            raise InputError(f"{folder.path}: not the run folder of a site with --invite or --join")
        return load_private(cls.file(folder), lambda f: cls(f[0], Invite.of(f[1]), *f[2:]))

    def save(self, folder: RunFolder) -> None:
        fields = [self.nodes, self.invite.fields(), self.policy, self.listen, self.invite_file]
        try:
            save_private(self.file(folder), fields)
        except OSError as error:
            raise InputError(f"{self.file(folder)}: cannot write: {error.strerror}") from None

    def new_invite(self, founder: Roster, expires: int) -> tuple[tuple[bytes, int], ...]:
        """Returns the invites of the policy that makes it hold."""
        if len(founder.policy.invites) >= MOST_INVITES:
            raise InputError(f"a network can have {MOST_INVITES} invites. One serves any number of sites.")
        self.invite = with_listeners(replace(self.invite, secret=new_secret(), expires=expires), founder)
        return (*founder.policy.invites, (Signer(self.invite.secret).key, expires))

    def roster(self, folder: RunFolder, node: int | None = None) -> Roster:
        roster = load_private(folder.node(self.nodes[0] if node is None else node).roster, Roster.restore)
        roster.hear([self.policy, []])
        return roster


def is_unused(folder: RunFolder) -> bool:
    """Whether the site has failed before its first round. Then it may try again, with other settings."""
    with suppress(InputError):
        summary = folder.read_summary()
        has_trained = summary.get("rounds") or any(folder.nodes.glob("*/checkpoints/*"))
        return Charter.file(folder).exists() and summary.get("status") == "failed" and not has_trained
    return False


def with_listeners(invite: Invite, roster: Roster) -> Invite:
    """The founder stays first, since it gives the small ids. Of the others, the latest come first."""
    nodes = sorted(roster.listeners(), key=lambda node: (node != FOUNDER, -roster.notices[node].version))
    return replace(invite, listeners=[roster.contact(n) for n in nodes[:_MOST_LISTED]] or invite.listeners)


def expiry(seconds: float | None) -> int:
    """Of an invite that is made now, in seconds since 1970."""
    return int(min(math.ceil(time.time()) + (_WEEK if seconds is None else seconds), NEVER))
