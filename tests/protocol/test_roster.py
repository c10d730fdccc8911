"""Who the gate of an open network lets in, and what a member can make others believe."""

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decentralized.errors import InputError, WireError
from decentralized.protocol.actions import Contact
from decentralized.protocol.credentials import WITHDRAWN, Card, Policy
from decentralized.protocol.roster import Roster
from decentralized.protocol.signatures import Signer, curve_key
from decentralized.runner.invitation import to_offer, to_take
from decentralized.transport.invites import Invite

INVITE, EXPIRY = Signer(b"i" * 32), 1000


def carried(value):
    return msgpack.unpackb(msgpack.packb(value))


def newcomer(network, name, invite=INVITE):
    secret = name.encode().ljust(32)
    return Roster(network, secret, Card.make(network, Signer(secret).key, invite), Policy())


def ask(listener, caller, greeting, date=0):
    return listener.answer(curve_key(caller.card.key), carried(greeting), date)


def enrol(listener, name):
    caller = newcomer(listener.network, name)
    return caller.enrolled(carried(ask(listener, caller, caller.visit()).payload))


@pytest.fixture
def founder():
    return Roster.found(b"f" * 32, INVITE, EXPIRY)


def test_the_founder_gives_ids_in_order_and_others_give_ids_that_cannot_clash(founder):
    first, second = enrol(founder, "first"), enrol(founder, "second")
    assert [first.card.id, second.card.id, enrol(founder, "first").card.id] == [1, 2, 1]
    third, fourth = enrol(first, "third"), enrol(second, "fourth")
    assert 2**53 > third.card.id != fourth.card.id > 2**52
    assert ask(founder, third, third.greeting()).node == third.card.id


def test_an_invite_that_has_expired_or_is_withdrawn_lets_in_only_earlier_members(founder):
    member, late = enrol(founder, "member"), newcomer(founder.network, "late")
    assert "expired" in ask(founder, late, late.greeting(), EXPIRY + 1).refusal
    assert ask(founder, member, member.greeting(), EXPIRY + 1).node == 1
    founder.policy = founder.policy.amended(founder.signer, invites=((INVITE.key, WITHDRAWN),), kept=(0, 1))
    answer = ask(founder, late, late.greeting())
    assert "withdrawn" in answer.refusal and answer.node is None and answer.payload[1] == []
    assert ask(founder, member, member.greeting()).node == 1


def test_a_stranger_or_a_thief_of_a_card_is_not_let_in(founder):
    stranger, member = newcomer(founder.network, "stranger", Signer(b"x" * 32)), enrol(founder, "member")
    assert "unknown" in ask(founder, stranger, stranger.greeting()).refusal
    assert "another member's" in ask(founder, stranger, member.greeting()).refusal


def test_a_member_cannot_take_an_id_move_another_or_change_the_policy(founder):
    victim, liar = enrol(founder, "victim"), enrol(founder, "liar")
    victim.tell(host="victim", port=1)
    forgeries = [
        [liar.policy, [[liar.card._replace(id=1), None]]],
        [liar.policy, [[liar.card._replace(id=1, grant=b""), None]]],
        [liar.policy, [[liar.card.granted(liar.signer, 1), None]]],
        [liar.policy, [[victim.card, victim.notices[1]._replace(host="liar")]]],
        [liar.policy, [[liar.card, liar.notices[2]._replace(host="a..b", port=1).signed(liar.signer)]]],
        [liar.policy.amended(liar.signer, removed=(1,)), []],
    ]
    for papers in forgeries:
        with pytest.raises(WireError):
            newcomer(founder.network, "reader").hear(carried(papers))


plain = st.recursive(st.none() | st.booleans() | st.integers(-2, 2**63) | st.binary(max_size=64), st.lists)


@given(st.data())
def test_a_greeting_with_any_item_changed_gets_an_answer_or_a_wire_error(data):
    founder = Roster.found(b"f" * 32, INVITE, EXPIRY)
    caller = newcomer(founder.network, "caller")
    greeting = place = carried(caller.greeting())
    while isinstance(place[at := data.draw(st.integers(0, len(place) - 1))], list) and place[at]:
        place = place[at]
    place[at] = data.draw(plain)
    try:
        assert ask(founder, caller, greeting).node in (None, caller.card.id)
    except WireError:
        assert founder.notices.keys() == {0}


def test_an_invite_survives_the_mail_and_a_damaged_one_is_not_quoted(founder, tmp_path):
    invite = Invite(founder.network, b"s" * 32, EXPIRY, [Contact("::1", 5, b"k" * 32)], {"rounds": 3}, [])
    invite.write(path := tmp_path / "invite")
    *head, body = path.read_text().split("\n", 3)
    path.write_bytes("\r\n".join([*head, " ".join(body.lower())]).encode("utf-16"))
    assert Invite.read(path) == invite and repr(invite.secret) not in repr(invite)
    path.write_text("\n".join([*head, body[8:]]))
    with pytest.raises(InputError, match=r"invite: the invite is cut short or changed. Copy it again.$"):
        Invite.read(path)


def test_an_invite_names_no_code_and_no_file():
    tables = {
        "task": "text",
        "script": {"path": "evil.py"},
        "sharing": "evil.py:Method",
        "model": {"name": "os:system", "hidden": [3]},
        "train": {"lr": 0.5, "options": {"deep": ["os:system"]}, "device": "cuda"},
        "data": {"path": "/home/private.csv", "name": "csv", "label": "y"},
    }
    harmless = {"model": {"hidden": [3]}, "train": {"lr": 0.5}, "data": {"label": "y"}}
    assert to_take(tables, has_file=False, is_script=False) == harmless
    offered, own = to_offer(tables | {"task": "supervised"})
    assert offered == harmless and {"data.path", "model.name"} <= set(own)
