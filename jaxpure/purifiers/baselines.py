"""Purifiers without a network, to compare the others with."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxpure.protocols import Images, Keys, static
from jaxpure.purifiers.filters import gaussian


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Identity:
    """No defence."""

    random, uses = False, ()

    def __call__(self, keys: Keys, x: Images) -> Images:
        return jnp.asarray(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blur:
    """A Gaussian of `sigma` pixels."""

    sigma: float = static()

    random, uses = False, ()

    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        return gaussian(x, self.sigma, math.ceil(4 * self.sigma), mirrored=True).clip(0, 1)
