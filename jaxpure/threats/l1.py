"""The L1 ball around each image, within the pixel range."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpure.diffusion.noise import unit_at_any_scale
from jaxpure.protocols import Images
from jaxpure.threats.base import Distances, ThreatModel, per_image

_STRIDE = 0.5
"""The step factor. Of the powers of two from 1/4 to 4, it lowered a CIFAR-10 margin most at budgets of 3 and 12."""


def project_on_l1(clean: Images, z: Images, radius: Float[Array, "*batch"] | float) -> Images:
    """The nearest point to `z` that lies both in the L1 ball and in [0, 1] (Croce and Hein 2021).

    Every change shrinks by one threshold, and is then cut at the edge of [0, 1]. Bisection finds the lowest threshold
    that fits the radius. To project on the ball and clip afterwards would leave part of the radius unused.
    """
    change = z - clean
    size, room = jnp.abs(change), jnp.where(change > 0, 1 - clean, clean)

    def shrunk(threshold: Array) -> Images:
        return jnp.clip(size - per_image(threshold), 0, room)

    def fits(threshold: Array) -> Array:
        return shrunk(threshold).sum((1, 2, 3)) <= radius

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        is_enough = fits(middle := (low + high) / 2)
        return jnp.where(is_enough, low, middle), jnp.where(is_enough, middle, high)

    zero = jnp.zeros(len(z), size.dtype)
    start = (zero, jnp.where(fits(zero), zero, size.max((1, 2, 3))))
    threshold = jax.lax.fori_loop(0, jnp.finfo(size.dtype).nmant + 2, halve, start)[1]
    return (clean + jnp.sign(change) * shrunk(threshold)).clip(0, 1)


def sparse_signs(gradient: Images, count: Int[Array, " batch"]) -> Images:
    """The gradient's signs on its `count` largest magnitudes and zero elsewhere, at an L1 length of 1."""
    ascending = jnp.sort(jnp.abs(gradient).reshape(len(gradient), -1))
    values = ascending.shape[1]
    smallest = jnp.take_along_axis(ascending, jnp.clip(values - count, 0, values - 1)[:, None], 1)[:, 0]
    signs = jnp.sign(gradient) * (jnp.abs(gradient) >= per_image(smallest))
    return signs / jnp.maximum(jnp.abs(signs).sum((1, 2, 3), keepdims=True), 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class L1Ball(ThreatModel):
    """The L1 threat model: the absolute changes of all values sum to at most the budget."""

    def distance(self, clean: Images, z: Images) -> Distances:
        return jnp.abs(z - clean).sum((1, 2, 3))

    def project(self, clean: Images, z: Images) -> Images:
        return project_on_l1(clean, z, self.budget)

    def direction(self, z: Images, gradient: Images) -> Images:
        """The gradient itself, which the projection makes sparse. Its fixed points are those of the optimum.

        A step on a fixed number of values would spread the budget over them permanently. The ball's corners within [0,
        1] lie at an L2 distance of about the square root of the budget, or at the budget if that is below 1.
        """
        return unit_at_any_scale(gradient) * _STRIDE / jnp.sqrt(jnp.maximum(self.budget, 1))

    def largest_budget(self, values: int) -> float:
        return values
