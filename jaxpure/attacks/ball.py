"""The threat model: a norm ball around each image, within the pixel range."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.diffusion.noise import norms, unit
from jaxpure.protocols import Images, static

_Values = TypeVar("_Values", Array, np.ndarray)
_LEVELS = 255
_SLACK = 1e-3
"""The tolerance for float32's rounding, in pixel steps, so that a budget of 8/255 holds eight steps."""
_BISECTIONS = 30
_TIE_BREAK = 0.05


def per_image(values: _Values) -> _Values:
    """Reshape one value per image so that it broadcasts against images."""
    return values[:, None, None, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ball:
    """All images within `budget` of a clean one. If it is `quantized`, an attacker may submit only 8-bit ones."""

    budget: float
    norm: str = static()
    quantized: bool = static(False)

    def length(self, change: Images) -> Float[Array, " batch"]:
        """The length of each perturbation in the ball's norm."""
        return jnp.abs(change).max((1, 2, 3)) if self.norm == "linf" else norms(change)

    def direction(self, gradient: Images) -> Images:
        """The direction of steepest ascent, at length 1 in the ball's norm."""
        return jnp.sign(gradient) if self.norm == "linf" else unit(gradient)

    def project(self, clean: Images, z: Images) -> Images:
        """Project `z` onto the ball around `clean`, and then clip it to [0, 1]."""
        change = z - clean
        if self.norm == "linf":
            return (clean + change.clip(-self.budget, self.budget)).clip(0, 1)
        return (clean + unit(change) * per_image(jnp.minimum(norms(change), self.budget))).clip(0, 1)

    @jax.jit
    def rounded(self, clean: Images, z: Images) -> Images:
        """Round `z`, which lies within the ball, to an 8-bit image that does so too."""
        return _round_within_linf(clean, z, self.budget) if self.norm == "linf" else _round_within_l2(clean, z)


def _round_within_linf(clean: Images, z: Images, budget: float) -> Images:
    """Give each pixel of `z` the nearest 8-bit value that lies within `budget` of the clean pixel."""
    lowest = jnp.ceil((clean - budget) * _LEVELS - _SLACK)
    highest = jnp.floor((clean + budget) * _LEVELS + _SLACK)
    return jnp.round(z * _LEVELS).clip(lowest, highest).clip(0, _LEVELS) / _LEVELS


def _round_within_l2(clean: Images, z: Images) -> Images:
    """Return the 8-bit image that goes farthest toward `z`, and is no farther from the clean image than `z` is.

    Plain rounding erases a perturbation of under half a step a pixel, and lengthens a larger one. So the perturbation
    is scaled before it is rounded, by the largest factor that does not lengthen it. This is the Lagrangian solution to
    maximising the inner product of the two perturbations. An image that has 8 bits already stays as it is.
    """
    change, pixels = (z - clean) * _LEVELS, clean[0].size
    length = per_image(norms(change))
    # Pixels with equal perturbations would otherwise all take their step at the same factor.
    change *= 1 + _TIE_BREAK * jnp.linspace(0, 1, pixels, dtype=z.dtype).reshape(clean.shape[1:])

    def levels_at(factor: Array) -> Images:
        return jnp.round(clean * _LEVELS + factor * change).clip(0, _LEVELS)

    def halve(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        # The very image that was measured is kept. Computed again, it could round another way at the threshold.
        low, high, kept, at_middle = state
        fits = per_image(norms(at_middle - clean * _LEVELS)) <= length + _SLACK
        low, high = jnp.where(fits, (low + high) / 2, low), jnp.where(fits, high, (low + high) / 2)
        return low, high, jnp.where(fits, at_middle, kept), levels_at((low + high) / 2)

    largest = 2 + pixels**0.5 / jnp.maximum(length, 1)
    start = (0 * largest, largest, levels_at(0 * largest), levels_at(largest / 2))
    levels = jax.lax.fori_loop(0, _BISECTIONS, halve, start)[2]
    nearest = jnp.round(z * _LEVELS)
    has_8_bits = (jnp.abs(z * _LEVELS - nearest) < _SLACK).all((1, 2, 3), keepdims=True)
    return jnp.where(has_8_bits, nearest, levels) / _LEVELS
