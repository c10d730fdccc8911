"""The files of an open network: an invite, and what a site keeps to itself. Both hold secrets."""

import base64
import json
import textwrap
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import msgpack

from decentralized.atomic import replacing
from decentralized.errors import InputError
from decentralized.protocol.actions import Contact
from decentralized.protocol.message import unpack
from decentralized.protocol.signatures import KEY, curve_key
from decentralized.textfile import MIB, read_json, read_text
from decentralized.transport.hosts import Address, parse_address

T = TypeVar("T")

FORMAT = 1
NEVER = 2**40  # as an expiry
_MARK = "decentralized-invite"


@dataclass(frozen=True)
class Invite:
    network: bytes  # the founder's public key
    secret: bytes = field(repr=False)
    expires: int  # in seconds since 1970. The listeners judge that, by their own clocks.
    listeners: list[Contact]
    tables: dict[str, Any]  # of the experiment
    own_keys: list[str]  # the settings that each site must give itself

    @classmethod
    def read(cls, path: Path) -> Self:
        """Line breaks and spaces that a mail program has added do no harm. No message quotes the file."""
        lines = [line.partition("#")[0] for line in read_text(path, max_bytes=MIB).splitlines()]
        match " ".join(lines).replace("\ufeff", " ").split():
            case [mark, version, *_] if mark == _MARK and version.isdecimal() and int(version) > FORMAT:
                raise InputError(f"{path}: an invite in a newer format; upgrade decentralized")
            case [mark, _, *words] if mark == _MARK:
                try:
                    data = base64.b32decode(text := "".join(words).upper()) if words else b""
                    if not text or zlib.crc32(data[4:]).to_bytes(4) != data[:4]:
                        raise ValueError
                    return cls.of(unpack(data[4:]))
                except ValueError:
                    raise InputError(f"{path}: the invite is cut short or changed. Copy it again.") from None
        raise InputError(f"{path}: not an invite, as `--invite` writes it")

    @classmethod
    def of(cls, fields: Any) -> Self:
        """Raises ValueError."""
        match fields:
            case [
                bytes() as network,
                bytes() as secret,
                int() as expires,
                [*places],
                dict() as tables,
                [*keys],
            ]:
                if (
                    places
                    and curve_key(network)
                    and len(secret) == KEY
                    and all(isinstance(key, str) for key in keys)
                ):
                    return cls(network, secret, expires, list(map(_read_contact, places)), tables, keys)
        raise ValueError("an invite of the wrong shape")

    def fields(self) -> list[Any]:
        return list(vars(self).values())

    def write(self, path: Path) -> None:
        """It replaces no file but an invite."""
        check_invite_path(path)
        data = msgpack.packb(self.fields())
        text = base64.b32encode(zlib.crc32(data).to_bytes(4) + data).decode()
        places = ", ".join(str(Address(*contact[:2])) for contact in self.listeners[:2])
        lines = [
            f"# Whoever has this file can join the network at {places}. Keep it secret.",
            f"# It {describe_expiry(self.expires)}. To use it: decentralized run --join FILE",
            f"{_MARK} {FORMAT}",
            *textwrap.wrap(text, 72),
        ]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _write_secret(path, "\n".join(lines) + "\n")
        except OSError as error:
            raise InputError(f"{path}: cannot write: {error.strerror}") from None


def check_invite_path(path: Path) -> None:
    if path.exists() and not (
        path.is_file() and path.stat().st_size < MIB and _MARK.encode() in path.read_bytes()
    ):
        raise InputError(f"{path} exists and is not an invite. Choose another name.")


def describe_expiry(expires: int) -> str:
    return (
        "never expires"
        if expires >= NEVER
        else time.strftime("expires on %F at %R UTC", time.gmtime(expires))
    )


def save_private(path: Path, content: Any) -> None:
    """Raises OSError."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    _write_secret(path, json.dumps({"format": FORMAT, "content": msgpack.packb(content).hex()}) + "\n")


def load_private(path: Path, build: Callable[[Any], T]) -> T:
    stored = read_json(path, max_bytes=16 * MIB)
    if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise InputError(f"{path}: is in a newer format; upgrade decentralized")
    try:
        return build(unpack(bytes.fromhex(stored["content"])))
    except (ValueError, TypeError, LookupError):
        raise InputError(f"{path}: is damaged. Join again, into a new folder.") from None


def _write_secret(path: Path, text: str) -> None:
    with replacing(path, durable=True) as draft:
        draft.touch(0o600, exist_ok=False)
        draft.write_text(text, encoding="utf-8")


def _read_contact(fields: Any) -> Contact:
    match fields:
        case [str() as host, int() as port, bytes() as key] if len(key) == KEY:
            return Contact(*parse_address(str(Address(host, port)))[:2], key)
    raise ValueError("a listener of the wrong shape")
