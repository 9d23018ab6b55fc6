"""An example of a threat model: one shift of the brightness of the whole image."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpure.threats.base import ThreatModel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Brightness(ThreatModel):
    stored_as = "shift"

    def origin(self, clean):
        return 0 * clean[:, :1, :1, :1]

    def image(self, clean, z):
        return (clean + z).clip(0, 1)

    def distance(self, clean, z):
        return jnp.abs(z).max((1, 2, 3))

    def project(self, clean, z):
        return z.clip(-self.budget, self.budget)

    def direction(self, z, gradient):
        return jnp.sign(gradient)

    def is_in_range(self, clean, z):
        return jnp.isfinite(z).all((1, 2, 3))
