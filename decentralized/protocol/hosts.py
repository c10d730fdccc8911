"""What counts as the name of a machine, in a file and on the network alike."""

import ipaddress
import re

_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")


def normal_host(text: str) -> str:
    """One spelling per host, so that two lines for the same one are seen to be. Raises ValueError."""
    try:
        return str(ipaddress.ip_address(text[1:-1] if text[:1] + text[-1:] == "[]" else text))
    except ValueError:
        labels = text.lower().removesuffix(".").split(".")
    if len(text) > 253 or labels[-1].isdigit() or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError(f"{text!r:.60} is not a host name or an IP address")
    return text.lower()
