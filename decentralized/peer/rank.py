"""Which node this process is, from what its launcher put into the environment."""

import os

from decentralized.errors import InputError

_OURS = ("DECENTRALIZED_RANK", "DECENTRALIZED_SIZE")
_TORCHRUN = ("RANK", "WORLD_SIZE")
# Not SLURM_NTASKS: a batch script and the shell of salloc have that too, and each is one process.
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


def rank() -> int:
    """This node's number, from 0. It works before `join`, and in a DataLoader's workers."""
    return _place()[0]


def size() -> int:
    """The number of nodes: with an invite, at this site. It is 1 in a script that was started by itself."""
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
