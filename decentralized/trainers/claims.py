"""Keeping nodes out of each other's checkpoints."""

import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout


class _Holders(threading.local):
    """Each simulated node is a thread."""

    def __init__(self) -> None:
        self.by_folder: WeakValueDictionary[Path, Claims] = WeakValueDictionary()


_holders = _Holders()


class Claims:
    """The folders that a node writes checkpoints into. Two nodes in one would overwrite each other's."""

    def __init__(self, abandon: Callable[[], None] | None = None) -> None:
        """`abandon` is called if this node's next run takes a folder that was never released."""
        self._locks: dict[Path, FileLock] = {}
        self._abandon = abandon

    def take(self, folder: str | Path) -> bool:
        """False if another node has it. A file system with no locks cannot tell."""
        if (path := Path(folder).expanduser().resolve()) in self._locks:
            return True
        if earlier := _holders.by_folder.get(path):
            earlier.release()
            if earlier._abandon:
                earlier._abandon()
        lock = FileLock(path / ".decentralized.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        except (OSError, NotImplementedError):
            return True
        self._locks[path], _holders.by_folder[path] = lock, self
        return True

    def release(self) -> None:
        while self._locks:
            path, lock = self._locks.popitem()
            _holders.by_folder.pop(path, None)
            lock.release()
