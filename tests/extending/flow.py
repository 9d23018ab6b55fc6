"""An example of a sampler."""

from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.schedule import beta
from jaxpure.diffusion.step import Solver, Step


class Flow(Solver):
    """x ← x + β(s) (x + ψ) Δs / 2."""

    summary = "Euler's method on the probability flow"

    def step(self, level, after, start):
        s = level / STEPS
        rate = beta(s) * (level - after) / STEPS / 2
        return Step(level, level, after, s, state_rate=rate, estimate_rate=rate, noise=0.0)
