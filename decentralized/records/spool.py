"""Room for a model on its way to or from a neighbour: in memory if it is small, and else on disk."""

from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from decentralized.errors import NodeError

_IN_MEMORY = 2**20  # bytes


class Spool(SpooledTemporaryFile[bytes]):
    """The file has no name, so nothing is left of it, however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__(_IN_MEMORY, dir=str(folder) if folder else None)
        self._place = folder or "the folder for temporary files"

    def write(self, data: Any) -> int:
        try:
            written = super().write(data)
            self.flush()
        except OSError as error:
            raise NodeError(f"no room for a copy of the model in {self._place}: {error.strerror}") from None
        return written
