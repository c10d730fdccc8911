"""What an earlier run has left in a folder, and a resume must not lose."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from decentralized.atomic import replacing
from decentralized.errors import InputError
from decentralized.records.folder import NodeFolder, RunFolder
from decentralized.records.summary import read_result, summarize
from decentralized.textfile import read_json


class ResumeError(InputError):
    """A node will not go on from what its folder holds. It has overwritten nothing."""


def has_result(folder: NodeFolder) -> bool:
    """A script's own `save` may have given the model any name."""
    return folder.model.exists() or folder.finished.exists() or _has_finished(folder)


def retire_result(folder: NodeFolder) -> None:
    """The node starts again, so how it ended no longer holds. That it has finished once still does."""
    if _has_finished(folder):
        folder.result.replace(folder.finished)
    folder.result.unlink(missing_ok=True)
    folder.heartbeat.unlink(missing_ok=True)


def earlier_summary(folder: RunFolder) -> dict[str, Any]:
    """One that is missing or damaged is put together again from the nodes' results."""
    try:
        read_json(folder.summary)
    except InputError:
        results = [read_result(folder.node(node)) for node in folder.node_ids()]
        ended = [result for result in results if result]
        return summarize(ended) | ({} if ended and all(results) else {"status": "interrupted"})
    return folder.read_summary()


def has_content(path: Path) -> bool:
    """A power cut can leave a new file empty, or full of zeros."""
    return path.is_file() and bool(path.read_bytes().strip(b"\0 \r\n"))


class Records:
    """The small files that a launcher replaces before it knows whether its nodes will go on."""

    def __init__(self, folder: RunFolder, nodes: Iterable[int]) -> None:
        own = [path for node in map(folder.node, nodes) for path in (node.result, node.finished)]
        paths = (folder.summary, folder.experiment, *own)
        self._contents = {path: path.read_bytes() if path.is_file() else None for path in paths}

    def restore(self) -> None:
        for path, content in self._contents.items():
            with suppress(OSError):
                if content is None:
                    path.unlink()
                    continue
                with replacing(path) as temporary:
                    temporary.write_bytes(content)


def _has_finished(folder: NodeFolder) -> bool:
    result = read_result(folder) or {}
    return result.get("status") == "complete" and bool(result.get("rounds"))
