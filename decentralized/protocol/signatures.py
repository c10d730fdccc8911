"""Ed25519 signatures. A member has one secret, from which its signing key and its CURVE key both follow."""

import hashlib
from functools import lru_cache
from typing import Any

import msgpack
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

KEY, SIGNATURE = 32, 64  # bytes


class Signer:
    def __init__(self, secret: bytes) -> None:
        self._key = SigningKey(secret)
        self.key = bytes(self._key.verify_key)
        self.curve_secret = bytes(self._key.to_curve25519_private_key())

    def sign(self, *facts: Any) -> bytes:
        """The first fact names the purpose, so that no signature serves another."""
        return self._key.sign(_digest(facts)).signature


def has_signed(key: bytes, signature: bytes, *facts: Any) -> bool:
    return _holds(key, signature, _digest(facts))


@lru_cache(4096)
def curve_key(key: bytes) -> bytes | None:
    """None if `key` is not a point of the curve."""
    try:
        return bytes(VerifyKey(key).to_curve25519_public_key())
    except CryptoError:
        return None


def _digest(facts: tuple[Any, ...]) -> bytes:
    return hashlib.sha256(msgpack.packb(facts)).digest()


@lru_cache(2**14)  # simulated nodes all check the same signatures
def _holds(key: bytes, signature: bytes, digest: bytes) -> bool:
    try:
        return bool(VerifyKey(key).verify(digest, signature))
    except CryptoError:
        return False
