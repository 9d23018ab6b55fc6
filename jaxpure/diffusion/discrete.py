"""DDPM and DDIM: samplers on the discrete levels, whose estimate is that of the clean state x₀."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.schedule import integrated_beta
from jaxpure.diffusion.step import Solver, Step
from jaxpure.protocols import HasVariance, Images, Score


def _toward_estimate(level: int, after: int, now: float, kept: float, estimate_rate: float) -> Step:
    """x ← kept · x + estimate_rate · x₀, for x₀ = (x - √(1 - ᾱ) ε) / √ᾱ. ε = -σ(s) ψ undoes the score adapter."""
    s = level / STEPS
    from_score = math.sqrt((1 - now) * -math.expm1(-integrated_beta(s)) / now)
    return Step(
        level, level, after, s, kept - 1, estimate_rate, 0.0, from_state=1 / math.sqrt(now), from_score=from_score
    )


class Ancestral(Solver):
    """Ho et al. 2020, with the estimate clipped to [-1, 1].

    Its variance is β, or the model's own if it learned one. The last step adds no noise.
    """

    summary = "DDPM's ancestral sampling (Ho et al. 2020)"
    longest_stride = 5
    estimates_clean = True

    def step(self, level: int, after: int, start: int) -> Step:
        now, then = float(self.alpha_bar[level]), float(self.alpha_bar[after])
        variance = 1 - now / then
        kept = math.sqrt(1 - variance) * (1 - then) / (1 - now)
        estimate_rate = math.sqrt(then) * variance / (1 - now)
        noise = math.sqrt(variance) if after else 0.0
        least_noise = noise * math.sqrt((1 - then) / (1 - now))
        return _toward_estimate(level, after, now, kept, estimate_rate)._replace(noise=noise, least_noise=least_noise)

    def evaluate(self, score: Score, x: Images, s: Float[Array, ""]) -> tuple[Images, Images | None]:
        return score.with_variance(x, s) if isinstance(score, HasVariance) else (score(x, s), None)

    def limit(self, estimate: Images, step: Step) -> Images:
        return jnp.clip(estimate, -1, 1)


class DDIM(Solver):
    """Song, Meng and Ermon 2021, without noise and unclipped."""

    summary = "DDIM's deterministic sampling (Song, Meng and Ermon 2021)"
    estimates_clean = True

    def step(self, level: int, after: int, start: int) -> Step:
        now, then = float(self.alpha_bar[level]), float(self.alpha_bar[after])
        kept = math.sqrt((1 - then) / (1 - now))
        return _toward_estimate(level, after, now, kept, math.sqrt(then) - kept * math.sqrt(now))
