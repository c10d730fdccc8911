"""How a site comes into an open network: it founds one, joins one, or returns to the one in its folder."""

import errno
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from decentralized.errors import InputError, NodeError, WireError
from decentralized.peer import invitation
from decentralized.peer.charter import Charter, expiry, with_listeners
from decentralized.protocol.credentials import Card, Policy
from decentralized.protocol.roster import Enrolment, Roster
from decentralized.protocol.signatures import Signer
from decentralized.records.folder import RunFolder
from decentralized.topology.open import FOUNDER
from decentralized.transport.dialling import visit
from decentralized.transport.hosts import Address, parse_address, reserve
from decentralized.transport.invites import Invite, check_invite_path, describe_expiry, save_private
from decentralized.transport.keys import new_secret

_TO_ANSWER = 5.0  # seconds for one listener


class Wish(NamedTuple):
    """The launcher's flags of these names."""

    listen: str | None
    invite: Path | None
    join: Path | None
    wait_for: int | None
    expires: float | None


class Admission:
    """A site's nodes have their ids before they start, since their folders are named by them.

    If `folder` has a charter, the site returns with the nodes that it had. A new one has `count`, and tries
    for `seconds` to reach a member. Its port stays reserved until `stack` closes.
    """

    def __init__(
        self, wish: Wish, folder: RunFolder | None, count: int, seconds: float, stack: ExitStack
    ) -> None:
        self._wish, self._folder, self._refreshed = wish, folder, 0
        self._rosters: list[Roster] = []
        self.addresses: dict[int, Address] = {}  # of the node that listens, if one does
        self.sockets: list[socket.socket] = []
        address, listen = None, wish.listen
        if folder and Charter.file(folder).exists():
            self.charter = charter = Charter.load(folder)
            self._rosters = [charter.roster(folder, node) for node in charter.nodes]
            if wish.join and Invite.read(wish.join).network != charter.invite.network:
                raise InputError(f"{wish.join} is for another network than the one in {folder.path}")
            if wish.invite:
                self._renew(wish.invite)
            listen = listen or charter.listen
        if listen:
            address, holder = _listen_at(listen)
            self.sockets.append(stack.enter_context(holder))
        if wish.invite:
            check_invite_path(wish.invite)
        if not self._rosters:
            self.charter = self._found(count) if wish.invite else self._join(count, seconds)
        self.nodes = self.charter.nodes
        self._wait_for = wish.wait_for or len(self.nodes) + 1
        if address:
            self.addresses[self.nodes[0]], self.charter.listen = address, str(address)
            self._rosters[0].tell(host=address.host, port=address.port, left=False)
        for roster in self._rosters[1:]:
            roster.hear(self._rosters[0].papers(self._rosters[0].cards))

    def settle(self, tables: dict[str, Any]) -> None:
        """Write the site's files, now that its run folder is there. The founder's invite offers `tables`."""
        charter, path = self.charter, self._wish.invite
        if self.nodes[0] == FOUNDER:
            offered, own_keys = invitation.to_offer(tables)
            charter.invite = with_listeners(
                replace(charter.invite, tables=offered, own_keys=own_keys), self._rosters[0]
            )
            charter.invite_file = str(path.absolute()) if path else charter.invite_file
        if folder := self._folder:
            charter.save(folder)
            for roster in self._rosters:
                save_private(folder.node(roster.card.id).roster, roster.state())
        if path and self.nodes[0] == FOUNDER:
            charter.invite.write(path)
            print(
                f"Wrote {path}, which {describe_expiry(charter.invite.expires)}. Send it to the other sites "
                f"as you would a password. They pass it as --join {path.name}",
                file=sys.stderr,
            )
        if self.nodes[0] != FOUNDER:
            print(f"This site is node {', '.join(map(str, self.nodes))}.", file=sys.stderr)
        elif self._wait_for > len(self.nodes):
            print(f"Waiting for {self._wait_for} nodes, this site's included.", file=sys.stderr)

    def enrolment(self, node: int) -> Enrolment:
        """The folder has what a node has learnt before a restart."""
        if folder := self._folder:
            return Enrolment(Charter.load(folder).roster(folder, node), self._wait_for)
        return Enrolment(self._rosters[self.nodes.index(node)], self._wait_for)

    def refresh(self) -> None:
        """Add new listeners to the founder's invite, so that a copy of it outlives this site."""
        if not ((folder := self._folder) and self.charter.invite_file):
            return
        with suppress(OSError, InputError):
            if self._refreshed != (changed := folder.node(self.nodes[0]).roster.stat().st_mtime_ns):
                self._refreshed, charter = changed, Charter.load(folder)
                invite = Invite.read(path := Path(charter.invite_file or ""))
                current = with_listeners(invite, charter.roster(folder))
                if invite.secret == charter.invite.secret and set(current.listeners) - set(invite.listeners):
                    current.write(path)

    def _renew(self, path: Path) -> None:
        """A founder that returns keeps the invite in that file if it still holds, or makes a new one."""
        charter, founder = self.charter, self._rosters[0]
        if charter.nodes[0] != FOUNDER:
            raise InputError("--invite: this site has joined, and only the first site makes invites")
        with suppress(InputError):
            earlier = Invite.read(path)
            if self._wish.expires is None and founder.policy.expiry(Signer(earlier.secret).key) > time.time():
                charter.invite = earlier
                return
        invites = charter.new_invite(founder, expiry(self._wish.expires))
        charter.policy = founder.policy = founder.policy.amended(founder.signer, invites=invites)

    def _found(self, count: int) -> Charter:
        secret, expires = new_secret(), expiry(self._wish.expires)
        first = Roster.found(new_secret(), Signer(secret), expires)
        self._rosters = [first]
        for key in (new_secret() for _ in range(count - 1)):
            card = first.enrol(Card.make(first.network, Signer(key).key, Signer(secret)))
            self._rosters.append(Roster(first.network, key, card, first.policy))
        invite = Invite(first.network, secret, expires, [], {}, [])
        return Charter([roster.card.id for roster in self._rosters], invite, first.policy)

    def _join(self, count: int, seconds: float) -> Charter:
        assert self._wish.join
        invite = Invite.read(self._wish.join)
        end = time.monotonic() + seconds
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
                raise InputError(f"{self._wish.join}: {Address(*contact[:2])} refuses: {refusal}{way_out}.")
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
