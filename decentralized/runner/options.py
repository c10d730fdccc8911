"""How and where a run is started. None of it changes the result, so none of it is in the experiment."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_PORT = 29600


@dataclass(frozen=True)
class Options:
    out: Path
    resume: bool = False
    restarts: int = 0  # for each node
    start_method: str | None = None

    hosts: Path | None = None
    machine_id: int | None = None
    node_id: int | None = None  # just this one, in place of a machine's nodes
    port: int | None = None  # of the first node
    keys: Path | None = None
    insecure: bool = False
    simulated: bool = False

    listen: str | None = None
    invite: Path | None = None
    join: Path | None = None
    wait_for: int | None = None
    expires: float | None = None  # seconds for which a new invite holds
