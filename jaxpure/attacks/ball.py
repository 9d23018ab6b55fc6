"""The threat model: a norm ball around each image, within the pixel range."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpure.attacks.rounding import round_within_l2, round_within_linf
from jaxpure.diffusion.noise import Stream, normal, norms, unit
from jaxpure.protocols import Images, Keys, static

_Values = TypeVar("_Values", Array, np.ndarray)


def per_image(values: _Values) -> _Values:
    """One value per image, shaped to broadcast against images."""
    return values[:, None, None, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ball:
    """All images within `budget` of a clean one. If it is `quantized`, an attacker may submit only 8-bit ones."""

    budget: float
    norm: str = static()
    quantized: bool = static(False)

    def length(self, change: Images) -> Float[Array, " batch"]:
        """Each change's size in this norm."""
        return jnp.abs(change).max((1, 2, 3)) if self.norm == "linf" else norms(change)

    def direction(self, gradient: Images) -> Images:
        """The steepest ascent of length 1."""
        return jnp.sign(gradient) if self.norm == "linf" else unit(gradient)

    def random_direction(self, keys: Keys, like: Float[ArrayLike, "batch h w c"]) -> Images:
        """A direction of length 1 as `direction` gives it, for a gradient of pure noise."""
        return self.direction(normal(keys, Stream.DIRECTION, 0, jnp.asarray(like)))

    def project(self, clean: Images, z: Images) -> Images:
        """Onto the ball, then into [0, 1]."""
        change = z - clean
        if self.norm == "linf":
            return (clean + change.clip(-self.budget, self.budget)).clip(0, 1)
        return (clean + unit(change) * per_image(jnp.minimum(norms(change), self.budget))).clip(0, 1)

    @jax.jit
    def rounded(self, clean: Images, z: Images) -> Images:
        """The 8-bit image that stands for `z`. Both lie within the ball."""
        return round_within_linf(clean, z, self.budget) if self.norm == "linf" else round_within_l2(clean, z)
