"""The arguments of `join` and `connect` that stand for the launcher's flags."""

import os
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any

from decentralized.errors import InputError
from decentralized.peer.admission import Wish
from decentralized.peer.rank import Place

File = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Flags:
    graph: Any
    seed: int | None
    out: File
    keys: File
    insecure: bool
    listen: str | None
    invite: File
    join: File
    wait_for: int | None
    expires: float | None

    def given(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name)]

    def wish(self, place: Place) -> Wish | None:
        """None for a fixed graph."""
        if not (self.invite or self.join):
            if self.listen or self.wait_for or self.expires is not None:
                raise InputError("listen, wait_for and expires go with invite=FILE, or with join=FILE")
            return None
        self._check_types()
        for name in sorted({"graph", "keys", "insecure"}.intersection(self.given())):
            raise InputError(
                f"{name} is not for sites with an invite: they find each other and make their own keys"
            )
        if self.invite and self.join:
            raise InputError("give invite at the first site, and join at the others")
        if self.invite and not self.listen:
            raise InputError("invite needs listen='HOST:PORT', at which the other sites reach this one")
        if place.nodes > 1:
            raise InputError(
                f"a script with invite or join is one node, and these processes are {place.nodes}. Give join "
                "a model under DDP or FSDP2 over all of them, and no connection. For several nodes at one "
                "site, use `decentralized launch --nodes`."
            )
        invite, join = (Path(file).expanduser() if file else None for file in (self.invite, self.join))
        return Wish(self.listen, invite, join, self.wait_for, self.expires)

    def _check_types(self) -> None:
        wait_for, expires = self.wait_for, self.expires
        for name, fits, wanted in (
            ("listen", isinstance(self.listen, str), "text such as 'alpha.example.org:29600'"),
            ("invite", isinstance(self.invite, str | os.PathLike), "a file"),
            ("join", isinstance(self.join, str | os.PathLike), "a file"),
            ("wait_for", isinstance(wait_for, int) and wait_for >= 1, "a whole number from 1"),
            ("expires", isinstance(expires, Real) and float(expires) > 0, "seconds, or math.inf"),
        ):
            if (value := getattr(self, name)) is not None and not fits:
                raise InputError(f"{name}: should be {wanted}, not {value!r:.60}")
