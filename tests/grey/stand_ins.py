"""Grey images, and functions that take one channel or three alone."""

import jax.numpy as jnp
import numpy as np
import torch

from tests import support

X = support.images(3)[..., :1]
IN_THREE = np.repeat(X, 3, 3)
LABELS = np.array([0, 1, 0])


def logits(x):
    """The brighter half. Any other number of channels fails in the reshaping."""
    return 20 * x.reshape(len(x), 2, support.SIZE**2 // 2).mean(2)


def score(x, s):
    return support.score(x.reshape(len(x), support.SIZE, support.SIZE, 1), s)


def colour_score(x, s):
    return support.gaussian_score(jnp.array([0.02, 0.05, 0.2]))(x, s)


def colour_purifier(keys, x):
    return x ** jnp.array([0.5, 1, 2])


def module(channels=1):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(channels, 2, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(72, 2)
    return torch.nn.Sequential(*layers).eval()
