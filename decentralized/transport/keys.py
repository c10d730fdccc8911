"""CURVE keys, each bound to one node id, and the files that hold them."""

import hmac
import os
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from decentralized.errors import InputError, WireError
from decentralized.protocol.actions import Answer
from decentralized.protocol.message import is_count
from decentralized.textfile import read_text

_FORMAT = "1"


@dataclass(frozen=True)
class Keyring:
    """One node's secret key, and the public keys of itself and its neighbours; 32 raw bytes each."""

    secret: bytes = field(repr=False)
    public: dict[int, bytes]

    @classmethod
    def derive(cls, shared: bytes, node: int, neighbours: Iterable[int]) -> "Keyring":
        """From a secret that all nodes share. Whoever holds it can act as any node."""

        def secret_of(owner: int) -> bytes:
            return hmac.digest(shared, f"decentralized node {owner}".encode(), "sha256")

        return cls(secret_of(node), {owner: public_key(secret_of(owner)) for owner in (node, *neighbours)})

    @classmethod
    def read(cls, path: Path, node: int, neighbours: Iterable[int]) -> "Keyring":
        """From the file of a shared secret, or a folder with `<node>.key` and each `<neighbour>.pub`."""
        if not path.is_dir():
            return cls.derive(_read_key(path, "shared"), node, neighbours)
        secret = _read_key(path / f"{node}.key", "secret")
        public = {other: _read_key(path / f"{other}.pub", "public") for other in neighbours}
        public[node] = public_key(secret)
        if len(set(public.values())) < len(public):
            raise InputError(f"{path}: two nodes have the same key; each needs its own")
        return cls(secret, public)


def new_secret() -> bytes:
    return secrets.token_bytes(32)


def write_shared_secret(path: Path) -> None:
    _write_keys({path: ("shared", new_secret())})


def write_key_pairs(folder: Path, nodes: Iterable[int]) -> None:
    files = {}
    for node in nodes:
        secret = new_secret()
        files[folder / f"{node}.key"] = ("secret", secret)
        files[folder / f"{node}.pub"] = ("public", public_key(secret))
    _write_keys(files)


def public_key(secret: bytes) -> bytes:
    return z85.decode(zmq.curve_public(z85.encode(secret)))


def _write_keys(files: dict[Path, tuple[str, bytes]]) -> None:
    for path in files:
        if path.exists():
            raise InputError(f"{path} exists, and keys are never overwritten")
    for path, (kind, key) in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            mode = 0o644 if kind == "public" else 0o600
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                file.write(f"decentralized-key {_FORMAT} {kind} {key.hex()}\n")
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror})") from None


def _read_key(path: Path, kind: str) -> bytes:
    """No message quotes the file, which may hold a secret."""
    match read_text(path, max_bytes=4096).split():
        case ["decentralized-key", version, *_] if version != _FORMAT:
            raise InputError(f"{path}: a key in a newer format; upgrade decentralized")
        case ["decentralized-key", _, found, digits] if found == kind and len(digits) == 64:
            if all(digit in "0123456789abcdefABCDEF" for digit in digits):
                return bytes.fromhex(digits)
    raise InputError(f"{path}: not a {kind} key, as `decentralized keys` writes it")


class KeyGate:
    """Admits the neighbours in a fixed graph. With no `keys`, anyone can claim any id."""

    def __init__(self, node: int, neighbours: Collection[int], keys: Keyring | None) -> None:
        self._node, self._neighbours, self._keys = node, neighbours, keys

    def greeting(self) -> Any:
        return self._node

    def answer(self, key: bytes | None, greeting: Any, date: float) -> Answer:
        if not is_count(greeting):
            raise WireError("a greeting of the wrong shape")
        if greeting not in self._neighbours:
            return Answer(None, f"in its graph, node {greeting} is no neighbour of node {self._node}")
        if self._keys and key != self._keys.public[greeting]:
            return Answer(None, f"it has another public key for node {greeting}")
        return Answer(greeting)

    def hear_answer(self, payload: Any) -> None:
        """It has none."""
