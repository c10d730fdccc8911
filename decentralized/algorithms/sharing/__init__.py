"""What travels, and what it tells the receiver: the `[sharing]` table."""

from decentralized.algorithms.parts import Registry
from decentralized.algorithms.sharing.base import Method, Share, Sharing
from decentralized.algorithms.sharing.broadcast import Broadcast
from decentralized.algorithms.sharing.choco import Choco
from decentralized.algorithms.sharing.delta import Delta
from decentralized.algorithms.sharing.full import Alone, Full
from decentralized.algorithms.sharing.masked import Masked
from decentralized.algorithms.sharing.topk import Jwins, RandomSubset, TopK

__all__ = [
    "Alone",
    "Broadcast",
    "Choco",
    "Delta",
    "Full",
    "Jwins",
    "Masked",
    "Method",
    "RandomSubset",
    "Share",
    "Sharing",
    "TopK",
]

REGISTRY = Registry(
    "sharing",
    "method",
    Method,
    {
        "broadcast": Broadcast,
        "delta": Delta,
        "full": Full,
        "none": Alone,
        "topk": TopK,
        "jwins": Jwins,
        "random": RandomSubset,
        "choco": Choco,
        "masked": Masked,
    },
)
