"""Which node this process is, from what its launcher put into the environment."""

import os
from typing import NamedTuple

from decentralized.errors import InputError

_OURS = ("DECENTRALIZED_RANK", "DECENTRALIZED_SIZE")
_TORCHRUN = ("RANK", "WORLD_SIZE")
# Not SLURM_NTASKS: a batch script and the shell of salloc have that too, and each is one process.
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


class Place(NamedTuple):
    """A process's node among those of its job. A node may be several of the job's processes."""

    node: int
    nodes: int
    processes: int


def own_place() -> Place:
    """If each process is a node."""
    return Place(rank(), size(), size())


def rank() -> int:
    """This process's number, from 0. It works before `join`, and in a DataLoader's workers."""
    return _place()[0]


def size() -> int:
    """The number of processes: with an invite, at this site. It is 1 in a script that runs by itself."""
    return _place()[1]


def environment(node: int, nodes: int) -> dict[str, str]:
    """What our own launcher sets."""
    return dict(zip(_OURS, (str(node), str(nodes)), strict=True))


def _place() -> tuple[int, int]:
    for names in (_OURS, _TORCHRUN, _SRUN):
        if all(name in os.environ for name in names):
            node, nodes = (os.environ[name].strip() for name in names)
            if not (node.isdecimal() and nodes.isdecimal() and int(node) < int(nodes)):
                raise InputError(f"{names[0]}={node} and {names[1]}={nodes} do not name one of the nodes")
            return int(node), int(nodes)
    return 0, 1
