"""Euler-Maruyama on the reverse SDE, in the paper's version and in DiffPure's."""

import functools
import math

import numpy as np
from jaxtyping import Array, Float

from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.posterior import posterior_step
from jaxpure.diffusion.schedule import beta, integrated_beta
from jaxpure.diffusion.step import Solver, Step
from jaxpure.protocols import HasDiffPureTime, Images, Score


def _euler_step(level: int, after: int, s: float, length: float) -> Step:
    variance = beta(s) * length
    return Step(level, level, after, s, state_rate=variance / 2, estimate_rate=variance, noise=math.sqrt(variance))


class Euler(Solver):
    """x ← x + β(s) (x/2 + ψ) Δs + √(β(s) Δs) z, with noise in the last step too."""

    summary = "Euler-Maruyama on the reverse SDE"
    longest_stride = 5

    def step(self, level: int, after: int, start: int) -> Step:
        return _euler_step(level, after, level / STEPS, (level - after) / STEPS)

    def long_step(self, level: int, after: int, start: int) -> Step:
        return posterior_step(level, after)

    def signal_variance(self, level: int) -> float:
        return math.exp(-integrated_beta(level / STEPS))


@functools.cache
def diffpure_grid(horizon: int) -> np.ndarray:
    """The reversed times 1 - s that DiffPure's solver visits, with the rounding of its float32 additions."""
    tau = [np.float32(1 - horizon / STEPS)]
    for _ in range(horizon):
        tau.append(min(tau[-1] + np.float32(1 / STEPS), np.float32(1 - 1e-5)))
    return np.array(tau)


class DiffPureEuler(Solver):
    """The Euler-Maruyama step from DDPM's discrete noise level, on DiffPure's float32 grid, which ends at 1e-5."""

    summary = "Euler-Maruyama with DiffPure's starting noise level and time grid"
    longest_stride = Euler.longest_stride

    def step(self, level: int, after: int, start: int) -> Step:
        tau = diffpure_grid(start)[::-1]
        return _euler_step(level, after, float(1 - tau[level]), float(tau[after] - tau[level]))

    def long_step(self, level: int, after: int, start: int) -> Step:
        return posterior_step(level, after)

    def undoing(self, level: int, after: int, start: int) -> Step:
        """In the backward pass, DiffPure's solver uses the time at the end of the step."""
        tau = diffpure_grid(start)[::-1]
        return _euler_step(level, after, float(1 - tau[after]), float(tau[after] - tau[level]))

    def evaluate(self, score: Score, x: Images, s: Float[Array, ""]) -> tuple[Images, None]:
        return score.as_in_diffpure(x, s) if isinstance(score, HasDiffPureTime) else score(x, s), None
