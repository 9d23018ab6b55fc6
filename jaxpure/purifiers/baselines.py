"""Purifiers without a network, which serve as baselines."""

import dataclasses
import math
from typing import Any

import jax

from jaxpure.contracts.arguments import checks_arguments
from jaxpure.protocols import Images, Keys, Purify, Score, static
from jaxpure.purifiers.filters import gaussian
from jaxpure.purifiers.options import PurifierOptions
from jaxpure.settings import Range, setting


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Identity:
    """The purifier that returns its input unchanged."""

    random, network_calls = False, ()

    @checks_arguments
    def __call__(self, keys: Keys, x: Images) -> Images:
        return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blur:
    """A Gaussian blur with a standard deviation of `sigma` pixels."""

    sigma: float = static()

    random, network_calls = False, ()

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        return gaussian(x, self.sigma, math.ceil(4 * self.sigma), mirrored=True).clip(0, 1)


@dataclasses.dataclass(kw_only=True)
class IdentityOptions(PurifierOptions):
    """Applies no purification, so the classifier sees the input unchanged"""

    def make(self, score: Score | None, network: Any) -> Purify:
        return Identity()


@dataclasses.dataclass(kw_only=True)
class BlurOptions(PurifierOptions):
    """Applies a Gaussian blur, as a baseline"""

    sigma: float = setting(0.7, "The standard deviation of the Gaussian blur, in pixels.", within=Range(0.01, 32))

    def make(self, score: Score | None, network: Any) -> Purify:
        return Blur(self.sigma)
