"""The threat model: a norm ball around each image, within the pixel range."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.diffusion.noise import norms, unit
from jaxpure.errors import InputError
from jaxpure.protocols import Images, static

NORMS = ("linf", "l2")


def check_attack(norm: str, budget: float, iterations: int, step: float | None) -> None:
    """Refuse settings that make no sense for images in [0, 1]."""
    if not (0 <= budget < math.inf and iterations >= 0 and (step is None or 0 <= step < math.inf)):
        raise InputError(f"The budget, iterations and step must be 0 or more, not {budget:g}, {iterations}, {step}.")
    for name, size in (("budget", budget), ("step", step or 0)):
        if norm == "linf" and size >= 1:
            raise InputError(f"An L∞ {name} of {size:g} spans the whole pixel range [0, 1]. Did you mean {size:g}/255?")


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
