"""Where each file of a run lies."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from decentralized.atomic import replacing
from decentralized.errors import InputError
from decentralized.textfile import read_json

FORMAT = 1


class NodeFolder:
    """The files of one node. Nothing is created until something is written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.log = path / "node.log"
        self.model = path / "model.safetensors"
        self.result = path / "result.json"
        self.finished = path / "finished.json"
        self.faults = path / "faults.json"
        self.gathered = path / "gathered.json"
        self.roster = path.parent.parent / "private" / f"{path.name}.json"
        self.status = path / "status.json"
        self.heartbeat = path / "heartbeat.json"
        self.restarts = path / "restarts.json"
        self.checkpoints = path / "checkpoints"
        self.shared = path / "shared"
        self.tensorboard = path / "tensorboard"


class RunFolder:
    """The files of one run, or of the part of it that one machine holds."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.summary = self.path / "summary.json"
        self.experiment = self.path / "experiment.toml"
        self.graph = self.path / "graph.edges"
        self.names = self.path / "names.json"  # of the graph's file, and of its nodes
        self.heartbeat = self.path / "heartbeat.json"  # of a simulation, whose nodes have none
        self.nodes = self.path / "nodes"
        self.private = self.path / "private"  # in an open network: the site's keys

    @classmethod
    def create(cls, path: Path | str) -> Self:
        """Claim a new or empty folder. Of two callers at once, only one can make its `nodes`."""
        folder = cls(path)
        taken = InputError(f"{path} exists and is not an empty folder. Choose another, or remove it.")
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            if any(folder.path.iterdir()):
                raise taken
            folder.nodes.mkdir()
        except FileExistsError:
            raise taken from None
        except OSError as error:
            raise InputError(f"{path}: cannot create the run folder: {error.strerror}") from None
        return folder

    def lock(self, stack: ExitStack) -> None:
        """Until `stack` closes. Two runs in one folder would take each other's files and links."""
        try:
            stack.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout:
            raise InputError(f"{self.path} is in use by a run that is still going") from None
        except (OSError, NotImplementedError):
            pass  # some network file systems have no locks

    def node(self, node: int) -> NodeFolder:
        return NodeFolder(self.nodes / str(node))

    def node_ids(self) -> list[int]:
        """The nodes that have a folder here."""
        names = (path.name for path in self.nodes.glob("*") if path.is_dir())
        return sorted(int(name) for name in names if name.isdecimal())

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_versioned(self.summary, summary, indent=2)

    def read_summary(self) -> dict[str, Any]:
        return read_versioned(self.summary)


def write_versioned(path: Path, content: dict[str, Any], indent: int | None = None) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(plain({"format": FORMAT, **content}), indent=indent) + "\n")


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON object whose `format` this version understands."""
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path}: has no format number, so decentralized did not write it")
    if content["format"] > FORMAT:
        raise InputError(
            f"{path}: has format {content['format']}, and this version reads up to {FORMAT}. "
            "Upgrade decentralized."
        )
    return content


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it: arrays and tensors become lists, and NaN and infinity None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
