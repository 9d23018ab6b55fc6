"""The threat model: a norm ball around each image, within the pixel range."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.diffusion.noise import norms, unit
from jaxpure.protocols import Images, static


def per_image(values: Array) -> Array:
    """One value per image, shaped to broadcast against images."""
    return values[:, None, None, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ball:
    """All images within `budget` of a clean one."""

    budget: float
    norm: str = static()

    def length(self, change: Images) -> Float[Array, " batch"]:
        """Each change's size in this norm."""
        return jnp.abs(change).max((1, 2, 3)) if self.norm == "linf" else norms(change)

    def direction(self, gradient: Images) -> Images:
        """The steepest ascent of length 1."""
        return jnp.sign(gradient) if self.norm == "linf" else unit(gradient)

    def project(self, clean: Images, z: Images) -> Images:
        """Onto the ball, then into [0, 1]."""
        change = z - clean
        if self.norm == "linf":
            return (clean + change.clip(-self.budget, self.budget)).clip(0, 1)
        return (clean + unit(change) * per_image(jnp.minimum(norms(change), self.budget))).clip(0, 1)
