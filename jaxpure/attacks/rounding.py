"""Rounding an attacked image to 8 bits without leaving the budget."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.diffusion.noise import norms
from jaxpure.protocols import Images

LEVELS = 255
_SLACK = 1e-3
"""In pixel steps. It allows for float32's rounding, so that a budget of 8/255 holds eight steps."""
_BISECTIONS = 30
_TIE_BREAK = 0.05


def round_within_linf(clean: Images, z: Images, budget: float) -> Images:
    """Give each pixel of `z` the nearest 8-bit value that lies within `budget` of the clean pixel."""
    lowest = jnp.ceil((clean - budget) * LEVELS - _SLACK)
    highest = jnp.floor((clean + budget) * LEVELS + _SLACK)
    return jnp.round(z * LEVELS).clip(lowest, highest).clip(0, LEVELS) / LEVELS


def round_within_l2(clean: Images, z: Images) -> Images:
    """Return the 8-bit image that goes farthest toward `z`, and is no farther from the clean image than `z` is.

    Plain rounding erases a perturbation of under half a step a pixel, and lengthens a larger one. So the perturbation
    is scaled before it is rounded, by the largest factor that does not lengthen it. This is the Lagrangian solution to
    maximising the inner product of the two perturbations. An image that has 8 bits already stays as it is.
    """
    change, pixels = (z - clean) * LEVELS, clean[0].size
    length = norms(change)[:, None, None, None]
    # Pixels with equal perturbations would otherwise all take their step at the same factor.
    change *= 1 + _TIE_BREAK * jnp.linspace(0, 1, pixels, dtype=z.dtype).reshape(clean.shape[1:])

    def levels_at(factor: Array) -> Images:
        return jnp.round(clean * LEVELS + factor * change).clip(0, LEVELS)

    def halve(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        # The very image that was measured is kept. Computed again, it could round another way at the threshold.
        low, high, kept, at_middle = state
        fits = norms(at_middle - clean * LEVELS)[:, None, None, None] <= length + _SLACK
        low, high = jnp.where(fits, (low + high) / 2, low), jnp.where(fits, high, (low + high) / 2)
        return low, high, jnp.where(fits, at_middle, kept), levels_at((low + high) / 2)

    largest = 2 + pixels**0.5 / jnp.maximum(length, 1)
    start = (0 * largest, largest, levels_at(0 * largest), levels_at(largest / 2))
    levels = jax.lax.fori_loop(0, _BISECTIONS, halve, start)[2]
    nearest = jnp.round(z * LEVELS)
    has_8_bits = (jnp.abs(z * LEVELS - nearest) < _SLACK).all((1, 2, 3), keepdims=True)
    return jnp.where(has_8_bits, nearest, levels) / LEVELS
