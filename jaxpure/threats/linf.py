"""The L∞ ball around each image, within the pixel range."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpure.protocols import Images
from jaxpure.threats.base import LEVEL_SLACK, LEVELS, Distances, ThreatModel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinfBall(ThreatModel):
    """The L∞ threat model: no value of the image changes by more than the budget."""

    def distance(self, clean: Images, z: Images) -> Distances:
        return jnp.abs(z - clean).max((1, 2, 3))

    def project(self, clean: Images, z: Images) -> Images:
        return (clean + (z - clean).clip(-self.budget, self.budget)).clip(0, 1)

    def direction(self, z: Images, gradient: Images) -> Images:
        return jnp.sign(gradient)

    def rounded(self, clean: Images, z: Images) -> Images:
        """Give each pixel of `z` the nearest 8-bit value that lies within the budget of the clean pixel."""
        lowest = jnp.ceil((clean - self.budget) * LEVELS - LEVEL_SLACK)
        highest = jnp.floor((clean + self.budget) * LEVELS + LEVEL_SLACK)
        return jnp.round(z * LEVELS).clip(lowest, highest).clip(0, LEVELS) / LEVELS

    def pixel_change(self, values: int) -> float:
        return self.budget
