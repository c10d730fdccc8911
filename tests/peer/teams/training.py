"""What the scripts of test_teams.py share. Each rank of a site has one class of four."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

CENTRES = 3 * torch.eye(4, 6)


def plain():
    """Seven rows do not divide among two ranks. The first layer is frozen."""
    layers = [nn.Linear(6, 32).requires_grad_(False), nn.Linear(32, 7), nn.BatchNorm1d(7), nn.Tanh()]
    return nn.Sequential(*layers, nn.Dropout(0.05), nn.Linear(7, 4))


def build(kind, mesh, seed):
    torch.manual_seed(seed)
    model = plain()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())
    else:
        fully_shard(model[1], mesh=mesh)
        fully_shard(model, mesh=mesh)
    torch.manual_seed(seed + 100 + dist.get_rank())
    return model, torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)


def batch(classes):
    labels = torch.tensor(classes).repeat(8)
    return CENTRES[labels] + 0.3 * torch.randn(len(labels), 6), labels


def step(model, optimizer, classes):
    """BatchNorm sees every class, and the loss only these."""
    inputs, labels = batch(range(4))
    mine = torch.isin(labels, torch.tensor(classes))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model.train()(inputs)[mine], labels[mine]).backward()
    optimizer.step()


@torch.no_grad()
def scores(model, classes):
    labels = torch.tensor(classes)
    logits = model.eval()(CENTRES[labels])
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, labels).item(), "accuracy": accuracy.item()}


def whole(model):
    state = getattr(model, "module", model).state_dict()
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in state.items()}


def bits(state):
    """Of the floats. A node's count of batches is its own."""
    floats = [state[name] for name in sorted(state) if state[name].is_floating_point()]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in floats)).hexdigest()
