"""Random numbers from the operating system's cryptographic source, which no seed or saved state reproduces.

Every node knows the run's seed, so it could work out and subtract whatever was drawn from that.
"""

import math
import os

import numpy as np
import torch
from torch import Tensor

_CHUNK = 2**16  # coordinates that get their noise at once


def secret_uniform(count: int) -> Tensor:
    """In float64, and never 0 or 1."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) * 2.0**-52)


def secret_normal(count: int) -> Tensor:
    """By the Box-Muller transform."""
    first, second = secret_uniform(count + count % 2).view(2, -1)
    radius, angle = first.log_().mul_(-2).sqrt_(), second.mul_(2 * math.pi)
    return torch.cat([radius * angle.cos(), radius * angle.sin()])[:count]


def add_noise(vector: Tensor, deviation: float) -> Tensor:
    """In place, to a flat vector of float64."""
    for piece in vector.split(_CHUNK):
        piece.add_(secret_normal(len(piece)), alpha=deviation)
    return vector
