"""The step rule that every sampler uses, and the `Solver` interface that gives its coefficients.

A step moves a state x, given the score ψ at it and standard normal noise z, by

    estimate = from_state · x + from_score · ψ
    x ← x + damping · (state_rate · x + estimate_rate · estimate + noise · z)

Coefficients are worked out from integer levels in float64 on the host, so time never accumulates rounding.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxpure.diffusion.levels import STEPS
from jaxpure.diffusion.schedule import ALPHA_BAR
from jaxpure.protocols import Images, Score


class Step(NamedTuple):
    """One reverse step from `level` to `after`; each field is a number, or an array with an entry per step.

    t counts the levels still to descend in this round and all later ones, and identifies the step's noise.
    The first step of a later round starts with x ← renoise_alpha · x + renoise_sigma · z. `least_noise` is the lower
    end of a learned standard deviation.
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
    renoise_alpha: Any = 1.0
    renoise_sigma: Any = 0.0

    @property
    def signal_after(self) -> Any:
        """√ᾱ at `after`: the derivative of the next state in the estimate of x₀, at fixed predicted noise."""
        return (1 + self.state_rate) / self.from_state + self.estimate_rate


class Solver(abc.ABC):
    """One way to solve the reverse process: a row of `SAMPLERS`."""

    summary: ClassVar[str]
    alpha_bar: ClassVar[Float[np.ndarray, " levels"]] = ALPHA_BAR
    """The signal's variance at each level, for a solver on the discrete levels."""
    longest_stride: ClassVar[int] = STEPS
    """The longest safe stride. A longer step adds much more noise than the next level has, which lowers accuracy."""
    estimates_clean: ClassVar[bool] = False
    """Whether the estimate in the solver's steps is that of the clean state x₀."""

    @abc.abstractmethod
    def step(self, level: int, after: int, start: int) -> Step:
        """The coefficients from `level` down to `after`, in a round that began at level `start`."""

    def undoing(self, level: int, after: int, start: int) -> Step:
        """The step that the adjoint method undoes in its backward pass."""
        return self.step(level, after, start)

    def long_step(self, level: int, after: int, start: int) -> Step:
        """The one step that the strided gradient differentiates in place of several."""
        return self.step(level, after, start)

    def signal_variance(self, level: int) -> float:
        """α² of the state α x + σ z that a round starts from."""
        return self.alpha_bar[level]

    def evaluate(self, score: Score, x: Images, s: Float[Array, ""]) -> tuple[Images, Images | None]:
        """The score, and the network's code for the step's variance if that is to be used."""
        return score(x, s), None

    def limit(self, estimate: Images, step: Step) -> Images:
        """Limit the estimate before the step uses it. By default it is unchanged."""
        return estimate


def stack(steps: Sequence[Step]) -> Step:
    """Stack steps into one `Step` of arrays, for a scan."""
    return Step(*map(np.array, zip(*steps, strict=True)))


def damped(steps: Sequence[Step], damping: float, count: int) -> list[Step]:
    """Scale the updates from the first `count` levels, noise included: x ← x + damping · (D(x, t) - x)."""
    return [step._replace(damping=damping * step.damping) if step.t > steps[0].t - count else step for step in steps]
