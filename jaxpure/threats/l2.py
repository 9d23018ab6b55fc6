"""The L2 ball around each image, within the pixel range."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.diffusion.noise import norms, unit
from jaxpure.protocols import Images
from jaxpure.threats.base import LEVEL_SLACK, LEVELS, Distances, ThreatModel, per_image

_BISECTIONS = 30
_TIE_BREAK = 0.05


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class L2Ball(ThreatModel):
    """The L2 threat model: the Euclidean length of the perturbation is at most the budget."""

    def distance(self, clean: Images, z: Images) -> Distances:
        return norms(z - clean)

    def project(self, clean: Images, z: Images) -> Images:
        """Project `z` onto the ball, and then clip it to [0, 1]."""
        return (clean + unit(z - clean) * per_image(jnp.minimum(norms(z - clean), self.budget))).clip(0, 1)

    def direction(self, z: Images, gradient: Images) -> Images:
        return unit(gradient)

    def rounded(self, clean: Images, z: Images) -> Images:
        return _round_without_lengthening(clean, z)

    def largest_budget(self, values: int) -> float:
        return values**0.5

    def pixel_change(self, values: int) -> float:
        return self.budget / values**0.5


def _round_without_lengthening(clean: Images, z: Images) -> Images:
    """Return the 8-bit image that goes farthest toward `z`, and is no farther from the clean image than `z` is.

    Plain rounding erases a perturbation of under half a step a pixel, and lengthens a larger one. So the perturbation
    is scaled before it is rounded, by the largest factor that does not lengthen it. This is the Lagrangian solution to
    maximising the inner product of the two perturbations. An image that has 8 bits already stays as it is.
    """
    change, pixels = (z - clean) * LEVELS, clean[0].size
    length = per_image(norms(change))
    # Pixels with equal perturbations would otherwise all take their step at the same factor.
    change *= 1 + _TIE_BREAK * jnp.linspace(0, 1, pixels, dtype=z.dtype).reshape(clean.shape[1:])

    def levels_at(factor: Array) -> Images:
        return jnp.round(clean * LEVELS + factor * change).clip(0, LEVELS)

    def halve(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        # Keep the image that was measured. If it were computed again, it could round differently at the threshold.
        low, high, kept, at_middle = state
        fits = per_image(norms(at_middle - clean * LEVELS)) <= length + LEVEL_SLACK
        low, high = jnp.where(fits, (low + high) / 2, low), jnp.where(fits, high, (low + high) / 2)
        return low, high, jnp.where(fits, at_middle, kept), levels_at((low + high) / 2)

    largest = 2 + pixels**0.5 / jnp.maximum(length, 1)
    start = (0 * largest, largest, levels_at(0 * largest), levels_at(largest / 2))
    levels = jax.lax.fori_loop(0, _BISECTIONS, halve, start)[2]
    nearest = jnp.round(z * LEVELS)
    has_8_bits = (jnp.abs(z * LEVELS - nearest) < LEVEL_SLACK).all((1, 2, 3), keepdims=True)
    return jnp.where(has_8_bits, nearest, levels) / LEVELS
