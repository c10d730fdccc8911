"""A site of an open network: founding one, joining one, and going on from a run folder."""

import errno
import hashlib
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from decentralized.errors import InputError, NodeError, WireError
from decentralized.protocol.credentials import Card, Policy
from decentralized.protocol.roster import Enrolment, Roster
from decentralized.protocol.signatures import Signer
from decentralized.records.folder import RunFolder
from decentralized.runner import invitation, limits
from decentralized.runner.experiment import Experiment
from decentralized.runner.options import Options, expiry
from decentralized.runner.site import Site
from decentralized.topology.open import FOUNDER, MOST_MEMBERS
from decentralized.transport.dialling import visit
from decentralized.transport.hosts import Address, parse_address, reserve
from decentralized.transport.invites import (
    Invite,
    check_invite_path,
    describe_expiry,
    load_private,
    save_private,
)
from decentralized.transport.keys import new_secret

_TO_ANSWER = 5.0  # seconds for one listener
_MOST_LISTED = 16  # listeners in an invite


@dataclass
class Charter:
    """What a site keeps beside its nodes' rosters. They never write it, so commands can while they run."""

    nodes: list[int]  # the first is the one that may listen
    invite: Invite  # by which it came, or the founder's latest
    policy: Any
    listen: str | None = None
    invite_file: str | None = None  # at the founder, which keeps its listeners up to date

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

    def roster(self, folder: RunFolder, node: int | None = None) -> Roster:
        roster = load_private(folder.node(self.nodes[0] if node is None else node).roster, Roster.restore)
        roster.hear([self.policy, []])
        return roster


def with_listeners(invite: Invite, roster: Roster) -> Invite:
    """The founder stays first, since it gives the small ids. Of the others, the latest come first."""
    nodes = sorted(roster.listeners(), key=lambda node: (node != FOUNDER, -roster.notices[node].version))
    return replace(invite, listeners=[roster.contact(n) for n in nodes[:_MOST_LISTED]] or invite.listeners)


class OpenSite(Site):
    """Its nodes have their ids before they start, since their folders are named by them."""

    def __init__(self, experiment: Experiment, options: Options, stack: ExitStack) -> None:
        super().__init__([], {}, {}, [])
        self._folder, self._options = RunFolder(options.out.absolute()), options
        self._refreshed = 0
        count = experiment.run.graph.nodes or 1
        if options.resume and Charter.file(self._folder).exists():
            self._charter = charter = Charter.load(self._folder)
            self._rosters = [charter.roster(self._folder, node) for node in charter.nodes]
            if options.join and Invite.read(options.join).network != charter.invite.network:
                raise InputError(f"{options.join} is for another network than the one in {options.out}")
            count, listen = len(charter.nodes), options.listen or charter.listen
        elif self._folder.experiment.exists():
            raise InputError(f"{options.out} holds a run. Choose another --out, or go on with --resume.")
        else:
            self._rosters, listen = [], options.listen
        limits.allow_files(count, neighbours=8, wanted=2 * MOST_MEMBERS * bool(listen))
        address = None
        if listen:
            address, holder = _listen_at(listen)
            self.sockets.append(stack.enter_context(holder))
        if options.invite:
            check_invite_path(options.invite)
        if not self._rosters:
            self._charter = self._found(count) if options.invite else self._join(count, experiment)
        self.nodes = self._charter.nodes
        self.keyrings = dict.fromkeys(self.nodes)
        self.wait_for = options.wait_for or count + 1
        if address:
            self.addresses[self.nodes[0]], self._charter.listen = address, str(address)
            self._rosters[0].tell(host=address.host, port=address.port, left=False)
        for roster in self._rosters[1:]:
            roster.hear(self._rosters[0].papers(self._rosters[0].cards))

    def run_id(self, settings: object) -> str:
        return hashlib.sha256(self._charter.invite.network).hexdigest()[:16]

    def settle(self, tables: dict[str, Any]) -> None:
        charter, path = self._charter, self._options.invite
        if self.nodes[0] == FOUNDER:
            offered, own_keys = invitation.to_offer(tables)
            charter.invite = with_listeners(
                replace(charter.invite, tables=offered, own_keys=own_keys), self._rosters[0]
            )
            charter.invite_file = str(path.absolute()) if path else charter.invite_file
        charter.save(self._folder)
        for roster in self._rosters:
            save_private(self._folder.node(roster.card.id).roster, roster.state())
        if path and self.nodes[0] == FOUNDER:
            charter.invite.write(path)
            print(
                f"Wrote {path}, which {describe_expiry(charter.invite.expires)}. Send it to the other sites "
                f"as you would a password. They pass it as --join {path.name}",
                file=sys.stderr,
            )
        if self.nodes[0] != FOUNDER:
            print(f"This site is node {', '.join(map(str, self.nodes))}.", file=sys.stderr)
        elif self.wait_for > len(self.nodes):
            print(f"Waiting for {self.wait_for} nodes, this site's included.", file=sys.stderr)

    def enrolment(self, node: int) -> Enrolment:
        return Enrolment(Charter.load(self._folder).roster(self._folder, node), self.wait_for)

    def refresh(self) -> None:
        """Add new listeners to the founder's invite, so that a copy of it outlives this site."""
        with suppress(OSError, InputError):
            changed = self._folder.node(self.nodes[0]).roster.stat().st_mtime_ns
            if self._charter.invite_file and self._refreshed != changed:
                self._refreshed, charter = changed, Charter.load(self._folder)
                invite = Invite.read(path := Path(charter.invite_file or ""))
                current = with_listeners(invite, charter.roster(self._folder))
                if invite.secret == charter.invite.secret and set(current.listeners) - set(invite.listeners):
                    current.write(path)

    def _found(self, count: int) -> Charter:
        secret, expires = new_secret(), expiry(self._options.expires)
        first = Roster.found(new_secret(), Signer(secret), expires)
        self._rosters = [first]
        for key in (new_secret() for _ in range(count - 1)):
            card = first.enrol(Card.make(first.network, Signer(key).key, Signer(secret)))
            self._rosters.append(Roster(first.network, key, card, first.policy))
        invite = Invite(first.network, secret, expires, [], {}, [])
        return Charter([roster.card.id for roster in self._rosters], invite, first.policy)

    def _join(self, count: int, experiment: Experiment) -> Charter:
        assert self._options.join
        invite = Invite.read(self._options.join)
        end = time.monotonic() + experiment.run.network.time_to_start
        self._rosters = [self._enrol(invite, end) for _ in range(count)]
        return Charter([roster.card.id for roster in self._rosters], invite, self._rosters[0].policy)

    def _enrol(self, invite: Invite, end: float) -> Roster:
        """Ask each listener in turn, until one answers or the time is up."""
        secret, causes, has_warned = new_secret(), dict[Any, str](), False
        card = Card.make(invite.network, Signer(secret).key, Signer(invite.secret))
        visitor = Roster(invite.network, secret, card, Policy())
        while not causes or time.monotonic() < end:
            for contact in invite.listeners:
                try:
                    refusal, papers = visit(contact, visitor.signer.curve_secret, visitor.visit(), _TO_ANSWER)
                    if not refusal:
                        return visitor.enrolled(papers)
                except (ConnectionError, WireError) as error:
                    causes[contact] = str(error)
                    continue
                way_out = ". Ask for a new one" * ("invite" in refusal)
                raise InputError(
                    f"{self._options.join}: {Address(*contact[:2])} refuses: {refusal}{way_out}."
                )
            if not has_warned and time.monotonic() < end:
                print(f"Not through yet, and trying on: {'; '.join(causes.values())}", file=sys.stderr)
                has_warned = True
            time.sleep(0.5)
        raise NodeError(f"this site reached no member of the network: {'; '.join(causes.values())}")


def _listen_at(text: str) -> tuple[Address, socket.socket]:
    """An address that is not this machine's own may be forwarded to it, so then it listens on all of them."""
    try:
        try:
            return reserve(address := parse_address(text))
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
            return reserve(address._replace(bind="*"))
    except (ValueError, OSError) as error:
        raise InputError(f"--listen {text}: {getattr(error, 'strerror', error)}") from None
