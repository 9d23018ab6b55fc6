"""MimicDiffusion (Song et al. 2024): a chain from pure noise, guided by the sign of its difference from the input."""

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
    """A guide that lowers the L1 distance from the estimate of x₀ to the input, at constant predicted noise."""

    strength: float

    def __call__(self, rule: Rule, x: Images, step: Step, anchor: Anchor) -> Images:
        moved, estimate = rule(x)
        is_guided = (step.level >= _LOWEST_GUIDED) & (step.level <= _HIGHEST_GUIDED)
        return moved - is_guided * self.strength * _sign(estimate - anchor.image)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mimic(DiffusionPurifier):
    """MimicDiffusion's chain. A version with few steps would skip the guided levels, so plain chains approximate it."""

    def surrogate(self, factor: int) -> DiffusionPurifier:
        """The chain that the authors attack: 5 steps from level 200, without a guide. `factor` is ignored."""
        return DiffusionPurifier(self.score, Sampler("posterior", _SURROGATE_STRIDE), _SURROGATE_HORIZON, self.size)

    def in_one_step(self) -> DiffusionPurifier:
        """One step from level 50. The guide passes on fine detail of the input, which the surrogate's noise erases."""
        return DiffusionPurifier(self.score, Sampler("posterior", _ONE_STEP_HORIZON), _ONE_STEP_HORIZON, self.size)


@dataclasses.dataclass(kw_only=True)
class MimicOptions(ScoreOptions):
    """MimicDiffusion runs a chain from pure noise, guided toward the input by the sign of their difference"""

    stride: int = same_as(SharedOptions, "stride", default=10)
    strength: float = setting(
        6000 / (16 * 32 * 32),
        "The size of the correction toward the input in each guided step, for states in [-1, 1].",
        within=Range(0),
    )

    def make(self, score: Score | None, network: Any) -> Purify:
        assert score is not None
        sampler = Sampler("posterior", self.stride, guide=TowardTheInput(self.strength), from_noise=True)
        return Mimic(score, sampler, STEPS, self.size)
