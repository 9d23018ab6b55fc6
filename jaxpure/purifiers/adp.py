"""Adaptive denoising purification (Yoon, Hwang and Lee 2021)."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.contracts.arguments import checks_arguments
from jaxpure.diffusion.activations import scan_steps
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.protocols import Images, Keys, NetworkCalls, Purify, Score, static
from jaxpure.purifiers.cost import parameters
from jaxpure.purifiers.options import MAX_STEPS, TrainedOptions, TrainedPurifier
from jaxpure.settings import Range, setting

_PROBE, _LEAST_STEP, _SHARE = 1e-3, 1e-3, 0.05


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ADP(TrainedPurifier):
    """Adds noise, then takes steps along a learned score, with step sizes that adapt to its curvature.

    `network(2 x - 1)` gives the score multiplied by the noise level.
    """

    sigma: float
    steps: int = static()

    random = True

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        def step(carry: tuple[Images, Array], _: Array) -> tuple[tuple[Images, Array], None]:
            x, going = carry
            d = self.network(2 * x - 1)
            square = jnp.square(d).sum((1, 2, 3))
            # Compute 1 - ρ from the difference itself: ρ is so close to 1 that float32 would round it away.
            fall = (d * (d - self.network(2 * (x + _PROBE * d) - 1))).sum((1, 2, 3)) / jnp.where(square > 0, square, 1)
            size = _SHARE * _PROBE / jnp.maximum(fall, _SHARE * _PROBE / 0.1)
            going &= (square > 0) & (fall >= 0) & (size > _LEAST_STEP)
            moved = (x + size[:, None, None, None] * d).clip(0, 1)
            return (jnp.where(going[:, None, None, None], moved, x), going), None

        start = (x + self.sigma * normal(keys, Stream.FORWARD, 0, x)).clip(0, 1), jnp.ones(len(x), bool)
        return scan_steps(step, start, jnp.arange(self.steps))[0][0]

    @property
    def steps_to_keep(self) -> int:
        """The gradient backpropagates through every step."""
        return self.steps

    @functools.cached_property
    def network_calls(self) -> list[NetworkCalls]:
        """The network runs twice per step, also on images that have stopped."""
        return [NetworkCalls(2 * self.steps, parameters(self.network))]


@dataclasses.dataclass(kw_only=True)
class ADPOptions(TrainedOptions):
    """Adaptive denoising purification adds noise, then denoises with a trained network and adaptive step sizes"""

    sigma: float = setting(0.25, "The standard deviation of the added noise, for images in [0, 1].", within=Range(0, 1))
    steps: int = setting(10, "The maximum number of denoising steps.", within=Range(0, MAX_STEPS))
    trained_by = ("adp",)

    def make(self, score: Score | None, network: Any) -> Purify:
        return ADP(network, self.sigma, self.steps)
