"""What acts on gradients must see them as they are: unscaled, finite, and once for each step."""

from functools import partial

import pytest
import torch

import decentralized
from decentralized.algorithms.mixing import Metropolis, Mixing
from decentralized.errors import InputError

PROXIMAL = {"sharing": "full", "correction": {"method": "proximal", "mu": 5.0}}
MASKED = {"sharing": {"method": "masked", "every": 1, "sparsity": 0.5}}


class Norms(decentralized.Callback):
    def __init__(self):
        self.seen = []

    def on_gradients(self, step):
        self.seen.append(float(step.weights.tensors[0].grad.norm()))


def train(tables, scaled, overflow_at=None):
    """With no `tables`, a callback is all that acts on the gradients."""

    def script():
        model, norms = torch.nn.Linear(8, 8), Norms()
        options = tables or {"sharing": "full", "callbacks": [norms]}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        with decentralized.join(model, optimizer, auto_sync=False, **options) as peer:
            for step, x in enumerate(torch.randn(12, 4, 8), start=1):
                for factor in [torch.inf] * (step == overflow_at) + [1]:
                    optimizer.zero_grad()
                    scaler.scale(model(x).square().mean() * factor).backward()
                    scaler.step(optimizer), scaler.update()
                if step % 4 == 0:
                    peer.sync()
        return model.weight.detach(), norms.seen

    return decentralized.simulate(script, 2)[0]


@pytest.mark.parametrize("overflow_at", [None, 3])
@pytest.mark.parametrize(
    "tables",
    [PROXIMAL, MASKED, None],
    ids=["proximal", "masked", "callback"],
)
def test_a_scaler_with_a_fused_optimizer_changes_nothing(tables, overflow_at):
    torch.testing.assert_close(train(tables, True, overflow_at), train(tables, False))


@pytest.mark.parametrize("tables", [PROXIMAL, MASKED], ids=["proximal", "masked"])
def test_two_optimizers_that_split_a_model_equal_one(tables):
    def script(split):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model if split else [model])]
        with decentralized.join(model, optimizers, local_steps=3, auto_sync=False, **tables) as peer:
            for x in torch.randn(3, 4, 8):
                model.zero_grad()
                model(x).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
            peer.sync()
        return model.state_dict()

    torch.testing.assert_close(*(decentralized.simulate(partial(script, split), 2) for split in (0, 1)))


class Lazy(Mixing):
    def weights(self, degree, degrees):
        return dict.fromkeys(degrees, 0.01)


class Timid(Metropolis):
    weights = Lazy.weights


@pytest.mark.parametrize("rule", [Lazy, Timid])
def test_masked_refuses_a_rule_that_it_would_ignore(rule):
    model = torch.nn.Linear(8, 8)
    with pytest.raises(InputError, match="its own averaging"):
        decentralized.join(model, sharing="masked", mixing={"rule": rule})
