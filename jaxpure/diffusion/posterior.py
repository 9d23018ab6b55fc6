"""The sampler for short chains: a step of any length ends with the right amount of noise for its level."""

import math

from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.schedule import integrated_beta
from jaxpure.diffusion.step import Solver, Step


def posterior_step(level: int, after: int) -> Step:
    """The step that samples q(x' | x, x₀) at the estimate x₀ = (x + (1 - ᾱ) ψ) / √ᾱ, which guides may use."""
    now, then = integrated_beta(level / STEPS), integrated_beta(after / STEPS)
    variance, noise_now, noise_then = -math.expm1(then - now), -math.expm1(-now), -math.expm1(-then)
    return Step(
        t=level,
        level=level,
        after=after,
        s=level / STEPS,
        state_rate=math.exp((then - now) / 2) * noise_then / noise_now - 1,
        estimate_rate=math.exp(-then / 2) * variance / noise_now,
        noise=math.sqrt(variance * noise_then / noise_now),
        from_state=math.exp(now / 2),
        from_score=noise_now * math.exp(now / 2),
    )


class Posterior(Solver):
    """x ← (x + v ψ) / √(1 - v) + √(v (1 - ᾱ') / (1 - ᾱ)) z, for v = 1 - ᾱ / ᾱ' and the continuous ᾱ = exp(-B(s)).

    That is the smaller of the two variances of Ho et al. 2020. Nothing is clipped, and a learned variance is not used.
    """

    summary = "Ancestral sampling with the posterior's variance, which suits chains with a long stride"
    estimates_clean = True

    def step(self, level: int, after: int, start: int) -> Step:
        return posterior_step(level, after)

    def signal_variance(self, level: int) -> float:
        return math.exp(-integrated_beta(level / STEPS))
