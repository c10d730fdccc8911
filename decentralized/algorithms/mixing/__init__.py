"""How neighbours' models combine with a node's own: the `[mixing]` table."""

from decentralized.algorithms.mixing.aggregator import Aggregator, Heard
from decentralized.algorithms.mixing.base import Mixing
from decentralized.algorithms.mixing.metropolis import Metropolis
from decentralized.algorithms.mixing.robust import Clipped, Loss, Median, Trimmed
from decentralized.algorithms.mixing.screened import Screened
from decentralized.algorithms.parts import Registry

__all__ = ["Aggregator", "Heard", "Metropolis", "Mixing"]

REGISTRY = Registry(
    "mixing",
    "rule",
    Mixing,
    {
        "metropolis": Metropolis,
        "loss": Loss,
        "median": Median,
        "trimmed": Trimmed,
        "clipped": Clipped,
        "screened": Screened,
    },
)
