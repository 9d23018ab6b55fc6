"""Langevin dynamics on an energy (Hill, Mitchell and Zhu 2021)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.contracts.arguments import check_shape_for, checks_arguments
from jaxpure.diffusion.activations import scan_steps
from jaxpure.diffusion.chain import to_images
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.protocols import Images, Keys, NetworkCalls, Purify, Score, static
from jaxpure.purifiers.cost import parameters
from jaxpure.purifiers.options import MAX_STEPS, TrainedOptions, TrainedPurifier
from jaxpure.settings import Range, setting

TAU = 0.01
Potential = Callable[[Images], Float[Array, " batch"]]


def langevin(energy: Potential, keys: Keys, u: Images, steps: int) -> Images:
    """Repeat u ← u - ∇U(u) + τ z, without clipping. The energy U already includes the factor τ²/2."""

    def step(u: Images, index: Array) -> tuple[Images, None]:
        return u - jax.grad(lambda u: energy(u).sum())(u) + TAU * normal(keys, Stream.REVERSE, index, u), None

    return scan_steps(step, u, jnp.arange(steps))[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EBM(TrainedPurifier):
    """A purifier that runs one Langevin chain of `steps` steps, starting from the image."""

    steps: int = static()

    random = True

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        return to_images(langevin(self.network, keys, 2 * x - 1, self.steps))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse images whose size differs from the size that the energy model was trained on."""
        check_shape_for(self.network, shape)

    @property
    def steps_to_keep(self) -> int:
        """The gradient backpropagates through every step."""
        return self.steps

    @functools.cached_property
    def network_calls(self) -> list[NetworkCalls]:
        """Each step takes one forward and one backward pass of the network."""
        return [NetworkCalls(2 * self.steps, parameters(self.network))]


@dataclasses.dataclass(kw_only=True)
class EBMOptions(TrainedOptions):
    """Runs Langevin dynamics on a trained energy-based model, starting from the image"""

    steps: int = setting(1500, "The number of Langevin steps.", within=Range(0, MAX_STEPS))
    trained_by = ("ebm",)

    def make(self, score: Score | None, network: Any) -> Purify:
        return EBM(network, self.steps)
