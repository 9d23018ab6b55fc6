"""Halving and doubling an image, plainly or through score_sde's [1, 3, 3, 1] filter."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxpure.protocols import Images

Resampler = Callable[[Images], Images]


def mean_down(x: Images) -> Images:
    """The mean of each 2x2 block."""
    n, h, w, c = x.shape
    return x.reshape(n, h // 2, 2, w // 2, 2, c).mean((2, 4))


def nearest_up(x: Images) -> Images:
    """Each pixel repeated in a 2x2 block."""
    return x.repeat(2, axis=1).repeat(2, axis=2)


def fir(x: Images, padding: int, stride: int = 1, dilation: int = 1) -> Images:
    """Filter both axes with [1, 3, 3, 1] / 8, keeping the mean when `dilation` inserts zeros."""
    for axis in (1, 2):
        widths = [(padding, padding, dilation - 1) if a == axis else (0, 0, 0) for a in range(4)]
        x = lax.pad(x, jnp.zeros((), x.dtype), widths)
        a, b, c, d = (lax.slice_in_dim(x, i, x.shape[axis] - 3 + i, stride, axis) for i in range(4))
        x = (a + d + 3 * (b + c)) * (dilation / 8)
    return x


def fir_down(x: Images) -> Images:
    """Filter, and keep every second sample."""
    return fir(x, padding=1, stride=2)


def fir_up(x: Images) -> Images:
    """Insert zeros, and filter."""
    return fir(x, padding=2, dilation=2)
