"""The three signed papers of an open network, which is named by its founder's public key.

The founder signs the policy, an invite's key signs a card, and a member signs its own notice.
"""

import hashlib
from typing import Any, NamedTuple, Self

from decentralized.errors import WireError
from decentralized.protocol.hosts import normal_host
from decentralized.protocol.message import is_count
from decentralized.protocol.signatures import KEY, Signer, curve_key, has_signed
from decentralized.topology.open import MOST_MEMBERS

WITHDRAWN = 0  # in place of an invite's expiry
MOST_INVITES = 256


class Policy(NamedTuple):
    """Who may be a member. A higher version replaces a lower one."""

    version: int = 0
    invites: tuple[tuple[bytes, int], ...] = ()  # each public key, with its expiry in seconds since 1970
    kept: tuple[int, ...] = ()  # members that came by an invite before it was withdrawn
    removed: tuple[int, ...] = ()
    signature: bytes = b""

    def amended(self, founder: Signer, **changes: Any) -> Self:
        policy = self._replace(version=self.version + 1, **changes)
        return policy._replace(signature=founder.sign("policy", policy[:-1]))

    @classmethod
    def read(cls, fields: Any, network: bytes) -> Self:
        match fields:
            case [int() as version, [*invites], [*kept], [*removed], bytes() as signature] if has_signed(
                network, signature, "policy", fields[:-1]
            ):
                return cls(version, tuple(map(tuple, invites)), tuple(kept), tuple(removed), signature)
        raise WireError("a policy that the founder has not signed")


class Card(NamedTuple):
    """Ties an id to a key, so that nobody can take another's.

    The founder grants small ids in order. Where it cannot be reached, an id is a hash of the key.
    """

    id: int
    key: bytes
    invite: bytes  # its public key
    proof: bytes  # that the holder of the invite chose this key
    grant: bytes = b""

    @classmethod
    def make(cls, network: bytes, key: bytes, invite: Signer) -> Self:
        return cls(_own_id(key), key, invite.key, invite.sign("card", network, key))

    def granted(self, founder: Signer, id: int) -> Self:
        return self._replace(id=id, grant=founder.sign("grant", id, self.key))

    @classmethod
    def read(cls, fields: Any, network: bytes) -> Self:
        match fields:
            case [id, bytes() as key, bytes() as invite, bytes() as proof, bytes() as grant] if (
                is_count(id)
                and len(key) == KEY
                and curve_key(key)
                and has_signed(invite, proof, "card", network, key)
                and (has_signed(network, grant, "grant", id, key) if grant else id == _own_id(key))
            ):
                return cls(id, key, invite, proof, grant)
        raise WireError("a member's card that is not sound")


class Notice(NamedTuple):
    """What a member has last said of itself. A higher version replaces a lower one."""

    version: int = 0
    host: str = ""  # empty if it only dials
    port: int = 0
    links: tuple[int, ...] = ()
    trains: bool = False  # it is past its start
    left: bool = False  # on purpose
    signature: bytes = b""

    @property
    def whereabouts(self) -> tuple[str, int, bool]:
        return self.host, self.port, self.left

    def signed(self, member: Signer) -> Self:
        return self._replace(signature=member.sign("notice", self[:-1]))

    @classmethod
    def read(cls, fields: Any, key: bytes) -> Self:
        match fields:
            case [
                version,
                str() as host,
                port,
                [*links],
                bool() as trains,
                bool() as left,
                bytes() as mark,
            ] if (
                all(map(is_count, [version, port, *links]))
                and version < 2**62
                and _is_address(host, port)
                and len(links) <= MOST_MEMBERS
                and has_signed(key, mark, "notice", fields[:-1])
            ):
                return cls(version, host, port, tuple(links), trains, left, mark)
        raise WireError("a notice that its member has not signed")


def _is_address(host: str, port: int) -> bool:
    try:
        is_host = not host or (
            host == normal_host(host) and host not in ("0.0.0.0", "::") and host.isprintable()
        )
        return is_host and bool(host) == (0 < port < 2**16)
    except ValueError:
        return False


def _own_id(key: bytes) -> int:
    """Above all granted ids, and still exact in a browser's numbers."""
    return 2**52 + (int.from_bytes(hashlib.sha256(key).digest()[:7]) >> 4)
