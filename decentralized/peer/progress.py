"""Shared memory in which nodes post their progress, and their launcher asks them to stop."""

import math
import time
from collections.abc import Sequence
from ctypes import Structure, c_bool, c_char, c_double, c_int64
from multiprocessing.sharedctypes import RawArray, RawValue

LONGEST_REASON = 512  # bytes
_DECIDING = -1


class Progress(Structure):
    _fields_ = (
        ("round", c_int64),
        ("bytes_sent", c_int64),
        ("score", c_double),  # NaN until there is one
        ("started_after", c_double),  # seconds until it was ready for its first round, or 0
        ("warnings", c_int64),  # how many the node has put into its log
        ("checkpoints", c_bool),  # it has started, and can stop in step with the others
        ("ended", c_bool),  # for good, as its launcher knows
        ("reason", c_char * LONGEST_REASON),  # why it has failed, if it had no room to write that down
    )


class ProgressTable:
    """It has no lock that a killed process could take along."""

    def __init__(self, nodes: Sequence[int]) -> None:
        self.nodes = list(nodes)
        self._slots = {node: slot for slot, node in enumerate(nodes)}
        self._rows = RawArray(Progress, len(nodes))
        self._stop = RawValue(c_int64, 0)
        for row in self.rows():
            row.score = math.nan

    def __getitem__(self, node: int) -> Progress:
        return self._rows[self._slots[node]]

    def __contains__(self, node: object) -> bool:
        return node in self._slots

    def __len__(self) -> int:
        return len(self._slots)

    def rows(self) -> list[Progress]:
        return list(self._rows)

    def ended(self, node: int) -> bool:
        return node in self._slots and self[node].ended

    def ask_to_stop(self) -> int:
        """Name a round that no node has passed, so that all can write a checkpoint of the same one."""
        self._stop.value = _DECIDING
        self._stop.value = max(row.round for row in self.rows()) + 1
        return self._stop.value

    def stop_round(self) -> int | None:
        """Ask after posting a round, and before starting the next."""
        for _ in range(1000):
            if (round := self._stop.value) != _DECIDING:
                return round or None
            time.sleep(0.001)
        return None
