"""Samplers as tables of coefficients for one step rule.

Every sampler here moves a state x, given the score ψ at it and standard normal noise z, by

    estimate = from_state · x + from_score · ψ
    x ← x + damping · (state_rate · x + estimate_rate · estimate + noise · z)

Coefficients are worked out from integer steps in float64 on the host, so time never accumulates rounding.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.diffusion.schedule import ALPHA_BAR, STEPS, beta, integrated_beta
from jaxpure.errors import InputError, choose
from jaxpure.protocols import Images, Score

SAMPLERS = {
    "euler": "The paper's Euler-Maruyama step",
    "diffpure": "Euler-Maruyama with DiffPure's starting level and time grid",
    "ddpm": "Ancestral sampling",
    "ddim": "Deterministic sampling",
}


class Step(NamedTuple):
    """One reverse step out of level t; each field is a number, or an array with an entry per step."""

    t: Any
    s: Any
    state_rate: Any
    estimate_rate: Any
    noise: Any
    least_noise: Any = 0.0
    from_state: Any = 0.0
    from_score: Any = 1.0
    damping: Any = 1.0


def stack(steps: Sequence[Step]) -> Step:
    """Steps as one `Step` of arrays, for a scan."""
    return Step(*map(np.array, zip(*steps, strict=True)))


def check_horizon(horizon: Any) -> int:
    """The horizon as an integer, or an error that explains its scale."""
    if not (1 <= horizon <= STEPS and horizon == int(horizon)):
        hint = f" For t* = {horizon:g}, write {round(horizon * STEPS)}." if 0 < horizon < 1 else ""
        raise InputError(f"A horizon is a whole number of steps from 1 to {STEPS}, not {horizon:g}.{hint}")
    return int(horizon)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sampler:
    """A reverse process that visits every `stride`-th level from the horizon down to 0.

    - "euler": Euler-Maruyama, x ← x + β(s) (x/2 + ψ) Δs + √(β(s) Δs) z, with noise in the last step too.
    - "diffpure": the same from DDPM's discrete noise level, on DiffPure's float32 grid, which ends at 1e-5.
    - "ddpm": ancestral sampling (Ho et al. 2020) with the estimate of x₀ clipped to [-1, 1]. Its variance
      is β, or the model's own if it learned one; the last step adds no noise.
    - "ddim": the deterministic sampler of Song, Meng and Ermon 2021, unclipped.
    """

    name: str = "euler"
    stride: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", choose("sampler", self.name, SAMPLERS))
        if not (isinstance(self.stride, int) and 1 <= self.stride <= STEPS):
            raise InputError(f"The stride is a whole number of steps from 1 to {STEPS}, not {self.stride}.")

    def levels(self, horizon: int) -> list[int]:
        """The levels visited, from `horizon` to 0. If the stride does not divide it, the last step is short."""
        return [*range(check_horizon(horizon), 0, -self.stride), 0]

    def level_at(self, horizon: int, q: float) -> int:
        """The visited level nearest to H (1 - q) that still has a step ahead of it."""
        return min(self.levels(horizon)[:-1], key=lambda t: abs(t - horizon * (1 - q)))

    def forward_scales(self, horizon: int) -> tuple[float, float]:
        """(α, σ) of the starting state α x + σ z."""
        variance = math.exp(-integrated_beta(horizon / STEPS)) if self.name == "euler" else ALPHA_BAR[horizon]
        return math.sqrt(variance), math.sqrt(1 - variance)

    def steps(self, horizon: int) -> list[Step]:
        """The steps in the order they run."""
        levels = self.levels(horizon)
        pairs = list(zip(levels, levels[1:], strict=False))
        if self.name == "euler":
            return [_euler(t, t / STEPS, (t - after) / STEPS) for t, after in pairs]
        if self.name == "diffpure":
            tau = diffpure_grid(horizon)[::-1]
            return [_euler(t, float(1 - tau[t]), float(tau[after] - tau[t])) for t, after in pairs]
        return [_discrete(t, after, ancestral=self.name == "ddpm") for t, after in pairs]

    def advance(self, score: Score, x: Images, step: Step, z: Images) -> Images:
        """Apply the step rule once, with one evaluation of `score`."""
        step = jax.tree.map(lambda value: jnp.asarray(value, x.dtype), step)
        ancestral = self.name == "ddpm"
        psi, code = (
            score.with_variance(x, step.s)
            if ancestral and hasattr(score, "with_variance")
            else (score(x, step.s), None)
        )
        estimate = step.from_state * x + step.from_score * psi.astype(x.dtype)
        if ancestral:
            estimate = jnp.clip(estimate, -1, 1)
        noise = step.noise
        if code is not None:
            # Nichol and Dhariwal 2021, eq. 15: the code interpolates between the two variances' logarithms.
            ratio = jnp.where(noise > 0, step.least_noise / noise, 1)
            noise = noise * ratio ** ((1 - code) / 2)
        return x + step.damping * (step.state_rate * x + step.estimate_rate * estimate + noise * z)


def damped(steps: Sequence[Step], damping: float, count: int) -> list[Step]:
    """Scale the moves out of the first `count` levels, noise included: x ← x + damping · (D(x, t) - x)."""
    return [step._replace(damping=damping) if step.t > steps[0].t - count else step for step in steps]


def diffpure_grid(horizon: int) -> np.ndarray:
    """The reversed times 1 - s that DiffPure's solver visits, with the rounding of its float32 additions."""
    tau = [np.float32(1 - horizon / STEPS)]
    for _ in range(horizon):
        tau.append(min(tau[-1] + np.float32(1 / STEPS), np.float32(1 - 1e-5)))
    return np.array(tau)


def _euler(t: int, s: float, length: float) -> Step:
    variance = beta(s) * length
    return Step(t, s, state_rate=variance / 2, estimate_rate=variance, noise=math.sqrt(variance))


def _discrete(t: int, after: int, *, ancestral: bool) -> Step:
    """A step whose estimate is x₀ = (x - √(1 - ᾱ) ε) / √ᾱ, where ε = -σ(s) ψ undoes the score adapter."""
    s, now, then = t / STEPS, float(ALPHA_BAR[t]), float(ALPHA_BAR[after])
    from_score = math.sqrt((1 - now) * -math.expm1(-integrated_beta(s)) / now)
    if ancestral:
        variance = 1 - now / then
        kept = math.sqrt(1 - variance) * (1 - then) / (1 - now)
        estimate_rate = math.sqrt(then) * variance / (1 - now)
        noise = math.sqrt(variance) if after else 0.0
    else:
        kept = math.sqrt((1 - then) / (1 - now))
        estimate_rate = math.sqrt(then) - kept * math.sqrt(now)
        noise = 0.0
    least_noise = noise * math.sqrt((1 - then) / (1 - now))
    return Step(t, s, kept - 1, estimate_rate, noise, least_noise, 1 / math.sqrt(now), from_score)
