"""Samplers as tables of coefficients for one step rule.

Every sampler here moves a state x, given the score ψ at it and standard normal noise z, by

    estimate = from_state · x + from_score · ψ
    x ← x + damping · (state_rate · x + estimate_rate · estimate + noise · z)

Coefficients are worked out from integer steps in float64 on the host, so time never accumulates rounding. A
guide transforms that rule, and a later round begins by noising the state again.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.schedule import ALPHA_BAR, STEPS, beta, integrated_beta
from jaxpure.errors import InputError, choose
from jaxpure.protocols import Images, Keys, Score, static

SAMPLERS = {
    "euler": "The paper's Euler-Maruyama step",
    "diffpure": "Euler-Maruyama with DiffPure's starting level and time grid",
    "ddpm": "Ancestral sampling",
    "ddim": "Deterministic sampling",
}


class Step(NamedTuple):
    """One reverse step from `level` to `after`; each field is a number, or an array with an entry per step.

    t counts the levels still to descend in this round and all later ones, and addresses the step's noise.
    The first step of a later round starts with x ← lift · x + lift_noise · z.
    """

    t: Any
    level: Any
    after: Any
    s: Any
    state_rate: Any
    estimate_rate: Any
    noise: Any
    least_noise: Any = 0.0
    from_state: Any = 0.0
    from_score: Any = 1.0
    damping: Any = 1.0
    lift: Any = 1.0
    lift_noise: Any = 0.0


class Anchor(NamedTuple):
    """What a chain remembers of its input: each image's key, and the image on the [-1, 1] scale."""

    keys: Keys
    image: Images


Rule = Callable[[Images], tuple[Images, Images]]
"""One step at fixed noise: from the state, the next state and the estimate."""

Guide = Callable[[Rule, Images, Step, Anchor], Images]
"""`guide(rule, x, step, anchor)`: the next state, in place of `rule(x)[0]`. A pytree."""


def stack(steps: Sequence[Step]) -> Step:
    """Steps as one `Step` of arrays, for a scan."""
    return Step(*map(np.array, zip(*steps, strict=True)))


def check_horizon(horizon: Any) -> int:
    """The horizon as an integer, or an error that explains its scale."""
    if not (1 <= horizon <= STEPS and horizon == int(horizon)):
        hint = f" For t* = {horizon:g}, write {round(horizon * STEPS)}." if 0 < horizon < 1 else ""
        raise InputError(f"A horizon is a whole number of steps from 1 to {STEPS}, not {horizon:g}.{hint}")
    return int(horizon)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """A reverse process that visits every `stride`-th level from the horizon down to 0.

    - "euler": Euler-Maruyama, x ← x + β(s) (x/2 + ψ) Δs + √(β(s) Δs) z, with noise in the last step too.
    - "diffpure": the same from DDPM's discrete noise level, on DiffPure's float32 grid, which ends at 1e-5.
    - "ddpm": ancestral sampling (Ho et al. 2020) with the estimate of x₀ clipped to [-1, 1]. Its variance
      is β, or the model's own if it learned one; the last step adds no noise.
    - "ddim": the deterministic sampler of Song, Meng and Ermon 2021, unclipped.

    `rounds` holds each round's depth as a share of the horizon. `damping` is (a, K), as for `damped`.
    """

    name: str = static("euler")
    stride: int = static(1)
    rounds: tuple[float, ...] = static((1.0,))
    damping: tuple[float, int] = static((1.0, 0))
    guide: Guide | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", choose("sampler", self.name, SAMPLERS))
        if not (isinstance(self.stride, int) and 1 <= self.stride <= STEPS):
            raise InputError(f"The stride is a whole number of steps from 1 to {STEPS}, not {self.stride}.")

    def _depths(self, horizon: int) -> list[int]:
        return [max(1, round(share * check_horizon(horizon))) for share in self.rounds]

    def levels(self, horizon: int) -> list[int]:
        """The values of t visited, down to 0. If the stride does not divide a round, its last step is short."""
        edges = [*itertools.accumulate(reversed(self._depths(horizon)), initial=0)][::-1]
        return [t for top, bottom in itertools.pairwise(edges) for t in range(top, bottom, -self.stride)] + [0]

    def level_at(self, horizon: int, q: float) -> int:
        """The visited level nearest to a fraction q of the way down that still has a step ahead of it."""
        levels = self.levels(horizon)
        return min(levels[:-1], key=lambda t: abs(t - levels[0] * (1 - q)))

    def scales(self, level: int) -> tuple[float, float]:
        """(α, σ) of the noised state α x + σ z at a level."""
        variance = math.exp(-integrated_beta(level / STEPS)) if self.name == "euler" else ALPHA_BAR[level]
        return math.sqrt(variance), math.sqrt(1 - variance)

    def forward_scales(self, horizon: int) -> tuple[float, float]:
        """(α, σ) of the starting state."""
        return self.scales(self._depths(horizon)[0])

    def _round(self, depth: int, backward: bool) -> list[Step]:
        pairs = list(itertools.pairwise([*range(depth, 0, -self.stride), 0]))
        if self.name == "euler":
            return [_euler(t, after, t / STEPS, (t - after) / STEPS) for t, after in pairs]
        if self.name == "diffpure":
            tau = diffpure_grid(depth)[::-1]
            return [
                _euler(t, after, float(1 - tau[after if backward else t]), float(tau[after] - tau[t]))
                for t, after in pairs
            ]
        return [_discrete(t, after, ancestral=self.name == "ddpm") for t, after in pairs]

    def steps(self, horizon: int, *, backward: bool = False) -> list[Step]:
        """The steps in the order they run. Undoing one, DiffPure's solver takes the time at its end: `backward`."""
        steps: list[Step] = []
        for depth in self._depths(horizon):
            first, *rest = self._round(depth, backward)
            alpha, sigma = self.scales(depth) if steps else (1.0, 0.0)
            steps += [first._replace(lift=alpha, lift_noise=sigma), *rest]
        return damped([step._replace(t=t) for step, t in zip(steps, self.levels(horizon), strict=False)], *self.damping)

    def advance(self, score: Score, x: Images, step: Step, z: Images, anchor: Anchor | None = None) -> Images:
        """Take one step, with one evaluation of `score`. A guide and later rounds need the `anchor`."""
        if len(self.rounds) > 1:
            assert anchor is not None
            x = (step.lift * x + step.lift_noise * normal(anchor.keys, Stream.ROUND, step.t, x)).astype(x.dtype)
        if self.guide is None:
            return self._rule(score, x, step, z)[0]
        assert anchor is not None
        return self.guide(lambda x: self._rule(score, x, step, z), x, step, anchor).astype(x.dtype)

    def _rule(self, score: Score, x: Images, step: Step, z: Images) -> tuple[Images, Images]:
        step = jax.tree.map(lambda value: jnp.asarray(value, x.dtype), step)
        ancestral = self.name == "ddpm"
        if ancestral and hasattr(score, "with_variance"):
            psi, code = score.with_variance(x, step.s)
        else:
            psi, code = (getattr(score, "as_in_diffpure", score) if self.name == "diffpure" else score)(x, step.s), None
        estimate = step.from_state * x + step.from_score * psi.astype(x.dtype)
        if ancestral:
            estimate = jnp.clip(estimate, -1, 1)
        noise = step.noise
        if code is not None:
            # Nichol and Dhariwal 2021, eq. 15: the code interpolates between the two variances' logarithms.
            ratio = jnp.where(noise > 0, step.least_noise / noise, 1)
            noise = noise * ratio ** ((1 - code) / 2)
        return x + step.damping * (step.state_rate * x + step.estimate_rate * estimate + noise * z), estimate


def damped(steps: Sequence[Step], damping: float, count: int) -> list[Step]:
    """Scale the moves out of the first `count` levels, noise included: x ← x + damping · (D(x, t) - x)."""
    return [step._replace(damping=damping * step.damping) if step.t > steps[0].t - count else step for step in steps]


def diffpure_grid(horizon: int) -> np.ndarray:
    """The reversed times 1 - s that DiffPure's solver visits, with the rounding of its float32 additions."""
    tau = [np.float32(1 - horizon / STEPS)]
    for _ in range(horizon):
        tau.append(min(tau[-1] + np.float32(1 / STEPS), np.float32(1 - 1e-5)))
    return np.array(tau)


def _euler(t: int, after: int, s: float, length: float) -> Step:
    variance = beta(s) * length
    return Step(t, t, after, s, state_rate=variance / 2, estimate_rate=variance, noise=math.sqrt(variance))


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
    return Step(t, t, after, s, kept - 1, estimate_rate, noise, least_noise, 1 / math.sqrt(now), from_score)
