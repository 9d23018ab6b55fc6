"""MimicDiffusion (Song et al. 2024): a chain from pure noise, pushed toward the input by a sign."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.sampler import Anchor, Rule, Sampler
from jaxpure.diffusion.step import Step
from jaxpure.protocols import Images, Purify, Score
from jaxpure.purifiers.diffusion import DiffusionPurifier
from jaxpure.purifiers.options import ScoreOptions
from jaxpure.purifiers.settings import SharedOptions
from jaxpure.settings import Range, same_as, setting

_HIGHEST_GUIDED, _LOWEST_GUIDED = 790, 110
_SIGN_WIDTH = 0.1
_SURROGATE_HORIZON, _SURROGATE_STRIDE = 200, 40
_ONE_STEP_HORIZON = 50


@jax.custom_jvp
def _sign(gap: Images) -> Images:
    """The sign, with the derivative of tanh(gap / 0.1). Its own derivative would make every attack's gradient 0."""
    return jnp.sign(gap)


_sign.defjvps(lambda change, _, gap: change * (1 - jnp.tanh(gap / _SIGN_WIDTH) ** 2) / _SIGN_WIDTH)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TowardTheInput:
    """A step down the L1 distance between the estimate of x₀ and the input, with the predicted noise held constant."""

    strength: float

    def __call__(self, rule: Rule, x: Images, step: Step, anchor: Anchor) -> Images:
        moved, estimate = rule(x)
        is_guided = (step.level >= _LOWEST_GUIDED) & (step.level <= _HIGHEST_GUIDED)
        return moved - is_guided * self.strength * _sign(estimate - anchor.image)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mimic(DiffusionPurifier):
    """Its chain in a few steps would have no guided one, so a plain chain from the input stands in for it."""

    def surrogate(self, factor: int) -> DiffusionPurifier:
        """The chain that the authors attack, whatever the factor: 5 steps from level 200, without a guide."""
        return DiffusionPurifier(self.score, Sampler("posterior", _SURROGATE_STRIDE), _SURROGATE_HORIZON, self.size)

    def in_one_step(self) -> DiffusionPurifier:
        """One step from level 50. The guide passes on fine detail of the input, which the surrogate's noise erases."""
        return DiffusionPurifier(self.score, Sampler("posterior", _ONE_STEP_HORIZON), _ONE_STEP_HORIZON, self.size)


@dataclasses.dataclass(kw_only=True)
class MimicOptions(ScoreOptions):
    """MimicDiffusion: a chain from pure noise, pushed toward the input by the sign of the difference"""

    stride: int = same_as(SharedOptions, "stride", default=10)
    strength: float = setting(6000 / (16 * 32 * 32), "The push in each guided step.", within=Range(0))

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        sampler = Sampler("posterior", self.stride, guide=TowardTheInput(self.strength), from_noise=True)
        return Mimic(score, sampler, STEPS, self.size)
