"""An own loop as users of Opacus write it."""

import warnings

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

import decentralized

BATCHES = 4


def plain(model=None):
    torch.manual_seed(0)
    model = model or torch.nn.Sequential(torch.nn.Linear(4, 2))
    x = torch.randn(200, 4, generator=torch.Generator().manual_seed(decentralized.rank()))
    loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), len(x) // BATCHES)
    return model, torch.optim.SGD(model.parameters(), lr=0.5), loader


def wrapped(model=None, **options):
    model, optimizer, loader = plain(model)
    options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, **options}
    with warnings.catch_warnings(action="ignore"):
        return PrivacyEngine().make_private(module=model, optimizer=optimizer, data_loader=loader, **options)


def epoch(model, optimizer, loader, loss=torch.nn.functional.cross_entropy):
    for x, y in loader:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
