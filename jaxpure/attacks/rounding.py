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

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        fits = norms(levels_at(middle) - clean * LEVELS)[:, None, None, None] <= length + _SLACK
        return jnp.where(fits, middle, ends[0]), jnp.where(fits, ends[1], middle)

    largest = 2 + pixels**0.5 / jnp.maximum(length, 1)
    factor, _ = jax.lax.fori_loop(0, _BISECTIONS, halve, (jnp.zeros_like(largest), largest))
    nearest = jnp.round(z * LEVELS)
    has_8_bits = (jnp.abs(z * LEVELS - nearest) < _SLACK).all((1, 2, 3), keepdims=True)
    return jnp.where(has_8_bits, nearest, levels_at(factor)) / LEVELS
