"""Who belongs to an open network, and the gate that lets them connect."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from decentralized.errors import WireError
from decentralized.protocol.actions import Answer, Contact
from decentralized.protocol.credentials import WITHDRAWN, Card, Notice, Policy
from decentralized.protocol.signatures import KEY, Signer, curve_key, has_signed
from decentralized.protocol.streams import VERSION
from decentralized.topology.open import FOUNDER, MOST_MEMBERS

_MOST_NAMED = 8  # listeners that a visitor is told of


class Forgery(WireError):
    """Something that the member in whose name it comes has not signed."""


class Roster:
    """Cards are kept for good, so that the updates of a former member can still be checked."""

    def __init__(self, network: bytes, secret: bytes, card: Card, policy: Policy) -> None:
        self.network, self.secret, self.card, self.policy = network, secret, card, policy
        self.signer = Signer(secret)
        self.cards = {card.id: card}
        self.changes = 0  # in who is a member, and where it listens
        self.notices = {card.id: Notice().signed(self.signer)}
        self.news: set[int] = set()  # the members of which there is any, for the overlay to take
        self.shortcuts: dict[int, tuple[str, int]] = {}  # to the listener on this machine
        self.present: frozenset[int] = frozenset()  # those that can be reached, as the overlay last saw it

    @classmethod
    def found(cls, secret: bytes, invite: Signer, expires: int) -> Self:
        founder = Signer(secret)
        card = Card.make(founder.key, founder.key, invite).granted(founder, FOUNDER)
        return cls(founder.key, secret, card, Policy().amended(founder, invites=((invite.key, expires),)))

    @classmethod
    def restore(cls, state: Any) -> Self:
        match state:
            case [bytes() as network, bytes() as secret, card, papers] if len(secret) == KEY:
                roster = cls(network, secret, Card.read(card, network), Policy())
                roster.hear(papers)
                return roster
        raise WireError("a roster of the wrong shape")

    def state(self) -> list[Any]:
        """It holds the node's secret."""
        return [self.network, self.secret, self.card, self.papers(self.cards)]

    def __reduce__(self) -> tuple[Any, ...]:
        """For a node's process that is spawned."""
        return self.restore, (self.state(),)

    def sign(self, *facts: Any) -> bytes:
        return self.signer.sign(*facts)

    def has_signed(self, node: int, signature: bytes, *facts: Any) -> bool:
        return node in self.cards and has_signed(self.cards[node].key, signature, *facts)

    def tell(self, **changes: Any) -> None:
        node = self.card.id
        if (changed := (own := self.notices[node])._replace(**changes)) != own:
            version = max(changed.version, own.version + 1)
            self.notices[node] = changed._replace(version=version).signed(self.signer)
            self.news.add(node)

    def objection(self, card: Card) -> str:
        """Why it is no member, or nothing."""
        if card.id in self.policy.removed:
            return f"node {card.id} has been removed from the network"
        if (expires := dict(self.policy.invites).get(card.invite)) is None:
            return "the invite is unknown there"
        return (
            "the invite has been withdrawn"
            if expires == WITHDRAWN and card.id not in self.policy.kept
            else ""
        )

    def listeners(self) -> list[int]:
        """The members that can be dialled, unless they have crashed."""
        listening = (node for node, notice in self.notices.items() if notice.host and not notice.left)
        return [node for node in listening if not self.objection(self.cards[node])]

    def contact(self, node: int) -> Contact:
        host, port = self.shortcuts.get(node) or (self.notices[node].host, self.notices[node].port)
        return Contact(host, port, curve_key(self.cards[node].key))

    def papers(self, nodes: Iterable[int]) -> list[Any]:
        """As they travel, and are stored."""
        return [self.policy, [[self.cards[node], self.notices.get(node)] for node in nodes]]

    def hear(self, papers: Any) -> dict[int, int]:
        """Take what is sound and new. Returns the version of each notice, or −1 for a card that has none."""
        match papers:
            case [[int() as version, *_] as policy, [*members]] if len(members) <= MOST_MEMBERS:
                if version > self.policy.version:
                    self.policy, self.changes = Policy.read(policy, self.network), self.changes + 1
                    self.news.add(self.card.id)
                return dict(map(self._hear_member, members))
        raise WireError("a list of members of the wrong shape")

    def enrol(self, card: Card) -> Card:
        """The founder gives it the next small id."""
        known = next((each for each in self.cards.values() if each.key == card.key), None)
        if not known and self.card.id == FOUNDER and not card.grant:
            card = card.granted(self.signer, 1 + max(n for n, each in self.cards.items() if each.grant))
        self._keep(known or card)
        return known or card

    def greeting(self) -> Any:
        return [VERSION, "link", self.papers([self.card.id])]

    def visit(self) -> Any:
        """The greeting of one who only wants the answer."""
        return [VERSION, "visit", self.papers([self.card.id])]

    def enrolled(self, papers: Any) -> Self:
        """The roster of a newcomer, from the answer to its visit."""
        self.hear(papers)
        card = min(card for card in self.cards.values() if card.key == self.card.key)
        roster = type(self)(self.network, self.secret, card, Policy())
        roster.hear(papers)
        return roster

    def answer(self, key: bytes | None, greeting: Any, date: float) -> Answer:
        """A visitor gets its card, and leaves its policy. Nobody learns of other members without a card."""
        match greeting:
            case [int() as version, *_] if version != VERSION:
                return Answer(
                    None, f"it has wire version {VERSION}, and this site {version}. Upgrade the older"
                )
            case [_, "link" | "visit" as purpose, [policy, [[fields, _]]] as papers]:
                card = Card.read(fields, self.network)
                with suppress(WireError):  # a newcomer has none yet
                    self.hear([policy, []])
                if refusal := self._refusal(card, key, date):
                    return Answer(None, refusal, self.papers([]))
                if purpose == "link":
                    self.hear([self.policy, papers[1]])
                    return Answer(card.id, "", self.papers([self.card.id]))
                others = [node for node in self.listeners() if node in self.present][-_MOST_NAMED:]
                return Answer(None, "", self.papers({self.enrol(card).id, self.card.id, *others}))
        raise WireError("a greeting of the wrong shape")

    def hear_answer(self, payload: Any) -> None:
        if payload is not None:
            self.hear(payload)

    def _refusal(self, card: Card, key: bytes | None, date: float) -> str:
        if key != curve_key(card.key) or self.cards.get(card.id, card).key != card.key:
            return "the card is another member's"
        if objection := self.objection(card):
            return objection
        if card.grant or card.id in self.cards:  # it was let in before
            return ""
        if date > dict(self.policy.invites)[card.invite]:
            return "the invite has expired"
        return f"the network has had {MOST_MEMBERS:,} members" if len(self.cards) >= MOST_MEMBERS else ""

    def _keep(self, card: Card) -> None:
        if card.id not in self.cards:
            if card.invite not in dict(self.policy.invites) or len(self.cards) >= MOST_MEMBERS:
                raise WireError("a member that came by no invite, or one too many")
            self.cards[card.id], self.changes = card, self.changes + 1
            self.news.add(card.id)

    def _hear_member(self, member: Any) -> tuple[int, int]:
        match member:
            case [[int() as node, *_] as card, None | [int(), *_] as fields]:
                if node not in self.cards:
                    self._keep(Card.read(card, self.network))
                if fields is None:
                    return node, -1
                if node not in self.notices or fields[0] > self.notices[node].version:
                    notice = Notice.read(fields, self.cards[node].key)
                    if node == self.card.id and self.notices[node].version:  # said in an earlier life
                        self.tell(version=notice.version + 1)
                    else:
                        self.changes += notice.whereabouts != self.notices.get(node, Notice()).whereabouts
                        self.notices[node] = notice
                        self.news.add(node)
                return node, fields[0]
        raise WireError("a member of the wrong shape")


class Enrolment(NamedTuple):
    """A node's place in an open network."""

    roster: Roster
    wait_for: int  # members, before the first round
