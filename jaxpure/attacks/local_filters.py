"""Edge-preserving filters in which every pixel has a kernel of its own."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.protocols import Images

Window = tuple[int, int]
"""The height and the width of a filter, which are odd."""

_COLOUR_DEVIATION, _FIRST_DEVIATION = 0.05, 0.2
_LEAST_WEIGHT, _MOST_WEIGHT = 1e-5, 0.999999


def first_logits(window: Window) -> Float[np.ndarray, "rows columns"]:
    """One quadrant of a kernel that is nearly the identity, from its centre outward: the log of a narrow Gaussian."""
    rows, columns = (np.arange(side) - side // 2 for side in window)
    gaussian = np.exp(-(rows[:, None] ** 2 + columns**2) / (2 * _FIRST_DEVIATION**2))
    weights = (gaussian / gaussian.sum()).clip(_LEAST_WEIGHT, _MOST_WEIGHT)
    return np.log(weights[window[0] // 2 :, window[1] // 2 :]).astype(np.float32)


def filtered(images: Images, logits: Float[Array, "batch h w rows columns"], guide: Images) -> Images:
    """Replace each pixel by a weighted mean over its window, with reflection at the border.

    The weights are the softmax of the pixel's `logits`, mirrored in both axes, times exp(-d² / (2 · 0.05²)), where d is
    the L1 distance between the two pixels' colours in the `guide`.
    """
    (height, width), (down, across) = images.shape[1:3], (side - 1 for side in logits.shape[3:])
    padding = ((0, 0), (down, down), (across, across), (0, 0))
    padded, padded_guide = (jnp.pad(each, padding, "reflect") for each in (images, guide))
    kernels = jnp.exp(logits - jax.lax.stop_gradient(logits.max((3, 4), keepdims=True)))
    mirrored = np.abs(np.arange(-across, across + 1))

    def window_row(each: Images, row: Array) -> Float[Array, "batch h w columns c"]:
        strip = jax.lax.dynamic_slice_in_dim(each, row, height, axis=1)
        return jnp.stack([strip[:, :, column : column + width] for column in range(2 * across + 1)], 3)

    # The rows of the window are processed in turn, since a large window's pixels would not fit in memory at once.
    @jax.checkpoint
    def add_row(sums: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
        colour_distance = jnp.abs(window_row(padded_guide, row) - guide[:, :, :, None]).sum(-1)
        weights = jnp.take(kernels, jnp.abs(row - down), axis=3)[..., mirrored]
        weights *= jnp.exp(-jnp.square(colour_distance) / (2 * _COLOUR_DEVIATION**2))
        return (sums[0] + (weights[..., None] * window_row(padded, row)).sum(3), sums[1] + weights.sum(3)), None

    start = (jnp.zeros_like(images), jnp.zeros_like(images[..., 0]))
    (weighted, total), _ = jax.lax.scan(add_row, start, jnp.arange(2 * down + 1))
    return weighted / total[..., None]
