"""Fashion-MNIST as a scattering transform: fixed wavelet filters, which have learnt nothing from any data.

Under privacy noise, a linear model on such features does better than a network that must learn its own
(Tramèr and Boneh, arXiv 2011.11660). Each image is transformed by itself, so that costs no privacy.
"""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from decentralized.tasks.data.cache import cached
from decentralized.tasks.data.mnist import read_mnist

SIDE, CELLS, ANGLES = 28, 7, 8


def fashion_mnist() -> list[tuple[np.ndarray, np.ndarray]]:
    """The first call takes about a minute, and leaves 560 MB in the cache."""

    def features(images: np.ndarray) -> np.ndarray:
        def work() -> np.ndarray:
            return np.concatenate([transform(some) for some in np.array_split(images, len(images) // 50)])

        return cached(f"scattering of {len(images)} images\n{Path(__file__).read_text()}", [], work)

    return [(features(part.x), part.y) for part in read_mnist("fashion-mnist", None)]


def transform(images: np.ndarray) -> np.ndarray:
    """81 channels of 7 × 7, as one vector of length 10 for each image, so that a bias adds little."""
    pixels = torch.tensor(images).reshape(-1, 1, SIDE, SIDE) / 255
    fine = edges(pixels, 0)
    channels = torch.cat([blurred(each) for each in (pixels, fine, edges(pixels, 1), edges(fine, 1))], 1)
    channels = functional.instance_norm(channels.sqrt(), eps=1e-8)
    channels -= 0.8 * channels.mean(1, keepdim=True)  # the outline, which every channel repeats
    return (10 * functional.normalize(channels.flatten(1))).half().numpy()


def edges(maps: Tensor, octave: int) -> Tensor:
    """The modulus of each map under a Morlet wavelet at each angle."""
    stride, steps = 2**octave, torch.arange(-3 * 2**octave, 3 * 2**octave + 1) / 2**octave
    y, x, angle = steps[:, None], steps, torch.arange(ANGLES)[:, None, None] * math.pi / ANGLES
    across, along = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    window = torch.exp(-(across**2 + (along / 2) ** 2) / (2 * 0.8**2))
    window /= window.sum((1, 2), keepdim=True)
    wave = window * torch.exp(0.75j * math.pi * across)
    wave -= window * wave.sum((1, 2), keepdim=True)
    filters = torch.cat([wave.real, wave.imag])[:, None]
    parts = functional.conv2d(maps.reshape(-1, 1, SIDE, SIDE), filters, stride=stride, padding=3 * stride)
    real, imaginary = parts.chunk(2, 1)
    return (real.square() + imaginary.square()).sqrt().reshape(len(maps), -1, *real.shape[2:])


def blurred(maps: Tensor) -> Tensor:
    """A Gaussian mean around the middle of each cell."""
    side = maps.shape[-1]
    middles, places = (torch.arange(CELLS) + 0.5) * SIDE / CELLS - 0.5, torch.arange(side) * SIDE / side
    weights = (-((middles[:, None] - places) ** 2) / (2 * 1.6**2)).softmax(1)
    return weights @ maps @ weights.T
