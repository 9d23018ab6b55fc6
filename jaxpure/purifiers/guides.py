"""Guides, which modify the ancestral step rule.

Guides draw noise from a stream of their own, so switching a guide off leaves the chain's other noise unchanged. The
papers give strengths for a step of one noise level. A longer step is guided as much as all the levels that it crosses.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.sampler import Anchor, Rule
from jaxpure.diffusion.schedule import at_level, log_alpha_bar
from jaxpure.diffusion.step import Step
from jaxpure.protocols import Images, static
from jaxpure.purifiers.filters import gaussian, low_pass


def _noised_input(anchor: Anchor, step: Step, level: Array) -> Images:
    return at_level(anchor.image, level, normal(anchor.keys, Stream.GUIDE, step.t, anchor.image))


def ssim(a: Images, b: Images) -> Float[Array, " batch"]:
    """The mean structural similarity (Wang et al. 2004) in an 11x11 Gaussian window, padded with zeros."""
    moments = gaussian(jnp.concatenate([a, b, a * a + b * b, a * b]), 1.5, 5, mirrored=False)
    mean_a, mean_b, squares, product = jnp.split(moments, 4)
    means, cross = mean_a**2 + mean_b**2, mean_a * mean_b
    luminance = (2 * cross + 0.01**2) / (means + 0.01**2)
    return (luminance * (2 * (product - cross) + 0.03**2) / (squares - means + 0.03**2)).mean((1, 2, 3))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GDMP:
    """Wang et al. 2022: shift each mean down the gradient of the distance to the noised input."""

    strength: float
    distance: str = static()

    def __call__(self, rule: Rule, x: Images, step: Step, anchor: Anchor) -> Images:
        target = _noised_input(anchor, step, step.level)

        def distance(x: Images) -> Array:
            return (-ssim(x, target) if self.distance == "ssim" else jnp.square(x - target).mean((1, 2, 3))).sum()

        # From logarithms, so that 1 - ᾱ keeps its digits at low levels in float32.
        now, then = log_alpha_bar(step.level, x), log_alpha_bar(step.after, x)
        scale = 3 * self.strength * jnp.sqrt(jnp.expm1(-now)) / (16 / 255)
        return rule(x)[0] + jnp.expm1(now - then) * scale * jax.grad(distance)(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ILVR:
    """Choi et al. 2021: above the level `stop`, take the low frequencies from the noised input."""

    stop: int
    factor: int = static()

    def __call__(self, rule: Rule, x: Images, step: Step, anchor: Anchor) -> Images:
        moved = rule(x)[0]
        return moved + (step.level > self.stop) * low_pass(_noised_input(anchor, step, step.after) - moved, self.factor)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DDA:
    """Gao et al. 2023: match the low frequencies of the estimate of x₀ to the input's, by a gradient step."""

    strength: float
    factor: int = static()

    def calls_per_step(self) -> tuple[int, None]:
        """The gradient of the distance passes through the score network."""
        return 1, None

    def __call__(self, rule: Rule, x: Images, step: Step, anchor: Anchor) -> Images:
        def distance(x: Images) -> tuple[Array, Images]:
            moved, estimate = rule(x)
            gap = low_pass(anchor.image - estimate, self.factor)
            return jnp.sqrt(jnp.square(gap).sum((1, 2, 3)) + 1e-12).sum(), moved

        gradient, moved = jax.grad(distance, has_aux=True)(x)
        return moved - self.strength * (step.level - step.after) * gradient


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OppositePath:
    """Yeh, Yu and Lu 2024, reconstructed: move a fraction `strength` of the way to a trained purifier's output."""

    strength: float
    network: Callable[[Images], Images]

    def calls_per_step(self) -> tuple[int, Callable[[Images], Images]]:
        """Each step calls the guide's own network once, and adds no pass through the score network."""
        return 0, self.network

    def __call__(self, rule: Rule, x: Images, step: Step, anchor: Anchor) -> Images:
        moved = rule(x)[0]
        share = 1 - (1 - self.strength) ** (step.level - step.after)
        return moved + share * (self.network(moved).clip(-1, 1) - moved)
