"""Keeping nodes out of each other's checkpoints."""

from pathlib import Path

from filelock import FileLock, Timeout


class Claims:
    """The folders that a node writes checkpoints into. Two nodes in one would overwrite each other's."""

    def __init__(self) -> None:
        self._locks: dict[Path, FileLock] = {}

    def take(self, folder: str | Path) -> bool:
        """False if another node has it. A file system with no locks cannot tell."""
        if (path := Path(folder).expanduser().resolve()) in self._locks:
            return True
        lock = FileLock(path / ".decentralized.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        except (OSError, NotImplementedError):
            return True
        self._locks[path] = lock
        return True

    def release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()
