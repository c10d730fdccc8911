"""An attack on privacy for each example, which gives a lower bound on the true ε.

Each canary is in one node's data or not, by a coin, and its gradient moves one weight of its own. A neighbour
that takes no steps guesses the coins from its final model. Weights get their noise and their samples
independently, so one run gives a trial for each canary.
"""

import warnings
from typing import Any

import numpy as np
import torch
from opacus import PrivacyEngine
from scipy import stats
from torch.utils.data import DataLoader

import decentralized

BATCHES, EPOCHS, DELTA = 4, 2, 1e-5


class Total(torch.nn.Module):
    reduction = "mean"

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        """Its gradient is a hundred times the clip, so a failure to clip would show too."""
        return -100 * outputs.flatten()


def audit(privacy: dict[str, Any], canaries: int, seed: int) -> dict[str, float]:
    """The ε that the node claims, and the one that the attack proves."""
    coins = np.random.default_rng(seed).random(canaries) < 0.5
    members = torch.from_numpy(np.flatnonzero(coins))[:, None]

    def node() -> tuple[np.ndarray, float]:
        model = torch.nn.Embedding.from_pretrained(torch.zeros(canaries, 1), freeze=False)
        with warnings.catch_warnings(action="ignore"):
            private, optimizer, loss, loader = PrivacyEngine().make_private(
                module=model,
                optimizer=torch.optim.SGD(model.parameters(), lr=1),
                criterion=Total(),
                data_loader=DataLoader(members, -(-len(members) // BATCHES)),
                noise_multiplier=1,
                max_grad_norm=1,
                grad_sample_mode="ghost",
            )
        tables = {"sharing": "full", "privacy": {"delta": DELTA, **privacy}}
        with decentralized.join(private, optimizer, local_steps=BATCHES, rounds=EPOCHS, **tables) as peer:
            while peer.id and not peer.done:
                peer.sync()
            while not peer.done:
                for batch in loader:
                    optimizer.zero_grad()
                    loss(private(batch)).backward()
                    optimizer.step()
        return model.weight.detach().flatten().numpy(), peer.epsilon

    (_, claimed), (seen, _) = decentralized.simulate(node, 2, seed=seed)
    return {"claimed": claimed, "proved": lower_bound(seen, coins)}


def lower_bound(scores: np.ndarray, coins: np.ndarray) -> float:
    """With 95% confidence. One half of the canaries chooses the threshold, and the other is tested at it."""
    thresholds = np.quantile(scores[::2], np.linspace(0.02, 0.999, 200))
    best = thresholds[np.argmax(_bounds(scores[::2], coins[::2], thresholds))]
    return float(_bounds(scores[1::2], coins[1::2], best[None])[0])


def _bounds(scores: np.ndarray, coins: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """(ε, δ)-privacy demands TPR ≤ e^ε FPR + δ. Both rates are taken at their Clopper-Pearson limits."""
    hits, false = ((scores[side, None] > thresholds).sum(0) for side in (coins, ~coins))
    least_true = np.nan_to_num(stats.beta.ppf(0.025, hits, coins.sum() - hits + 1))
    most_false = np.nan_to_num(stats.beta.ppf(0.975, false + 1, (~coins).sum() - false), nan=1)
    return np.log(np.maximum((least_true - DELTA) / most_false, 1))
