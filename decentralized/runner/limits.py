"""Refusing at once a run that this machine cannot hold."""

import os
from contextlib import suppress

from decentralized.errors import InputError

_PROCESS, _SIMULATED = 20 * 2**20, 2**19  # bytes that even a node with a tiny model takes
_SIMULATE = "To run them all in one process, pass --engine simulate."


def allow_processes(nodes: int) -> None:
    if nodes > (most := _memory() // _PROCESS):
        advice = _SIMULATE if nodes <= _memory() // _SIMULATED else _fewer()
        raise InputError(
            f"{nodes:,} nodes are too many: this machine has memory for {most:,} processes. {advice}"
        )


def allow_simulated(nodes: int) -> None:
    if nodes > _memory() // _SIMULATED:
        raise InputError(f"{nodes:,} nodes are too many for this machine's memory. {_fewer()}")


def allow_files(nodes: int, neighbours: int, wanted: int = 0) -> None:
    """Raise the limit on open files, for the launcher of so many nodes and for each of them."""
    needed = 40 + 3 * nodes + 6 * neighbours
    with suppress(ImportError):  # Windows has no such limit
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= hard < needed:
            raise InputError(
                f"these nodes need {needed} open files, and the hard limit is {hard}. "
                f"Raise it (ulimit -Hn), or start fewer. {_SIMULATE}"
            )
        if 0 <= soft < (wanted := max(wanted, 2 * needed)):
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _fewer() -> str:
    return f"With --engine simulate it can hold up to {_memory() // _SIMULATED:,}."


def _memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**40
