"""A reverse process: the steps of a solver over strides and rounds, and the code that takes one step.

A guide modifies the step, and each round after the first begins by noising the state again.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpure.contracts.outputs import described
from jaxpure.diffusion.bridge import ADBM
from jaxpure.diffusion.discrete import DDIM, Ancestral
from jaxpure.diffusion.euler import DiffPureEuler, Euler
from jaxpure.diffusion.levels import check_horizon, check_stride
from jaxpure.diffusion.noise import Stream, normal
from jaxpure.diffusion.posterior import Posterior
from jaxpure.diffusion.schedule import clean_estimate
from jaxpure.diffusion.step import Solver, Step, damped
from jaxpure.errors import InputError, choose
from jaxpure.protocols import Carries, Images, Keys, Score, static

SAMPLERS: dict[str, Solver] = {
    "euler": Euler(),
    "diffpure": DiffPureEuler(),
    "ddpm": Ancestral(),
    "ddim": DDIM(),
    "posterior": Posterior(),
    "adbm": ADBM(),
}


class Anchor(NamedTuple):
    """What a chain remembers of its input: each image's key, and the image on the [-1, 1] scale."""

    keys: Keys
    image: Images


Evaluation = tuple[Images, Images | None]
"""The score, and the network's code for the step's variance if the solver uses one."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """One step of a score model at fixed noise. Calling it on a state gives the next state and the estimate of x₀."""

    score: Score
    take: Callable[[Images], tuple[Images, Images]]

    def __call__(self, x: Images) -> tuple[Images, Images]:
        return self.take(x)


class Position(NamedTuple):
    """Everything that one step passes to the next: the state, and the guide's carry if it has one."""

    x: Images
    carry: Any = None


Guide = Callable[..., Any]
"""`guide(rule, x, step, anchor)`: the next state, in place of `rule(x)[0]`. A pytree.

A guide that `Carries` takes its carry as a fifth argument, and returns the next one after the state.
"""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """A reverse process that visits every `stride`-th level from the horizon down to 0.

    `name` is one of `SAMPLERS`. `rounds` holds each round's noise level as a fraction of the horizon. `damping` is (a,
    K), as for `damped`. `strides`, if given, has each round's own stride in place of `stride`. If `from_noise` is true,
    the chain starts from pure noise instead of the noised image.
    """

    name: str = static("euler")
    stride: int = static(1)
    rounds: tuple[float, ...] = static((1.0,))
    damping: tuple[float, int] = static((1.0, 0))
    guide: Guide | None = None
    strides: tuple[int, ...] = static(())
    from_noise: bool = static(False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", choose("sampler", self.name, SAMPLERS))
        object.__setattr__(self, "stride", check_stride(self.stride))

    @property
    def solver(self) -> Solver:
        """The solver that `name` refers to."""
        return SAMPLERS[self.name]

    def _depths(self, horizon: int) -> list[int]:
        return [max(1, round(share * check_horizon(horizon))) for share in self.rounds]

    def _round_strides(self) -> tuple[int, ...]:
        return self.strides or (self.stride,) * len(self.rounds)

    def merged(self, horizon: int, deepest_steps: int) -> "Sampler":
        """The sampler with one round per distinct level. The highest has `deepest_steps` steps, and the others one."""
        depths = list(dict.fromkeys(self._depths(horizon)))
        strides = tuple(math.ceil(depth / deepest_steps) if depth == max(depths) else depth for depth in depths)
        return dataclasses.replace(self, rounds=tuple(depth / horizon for depth in depths), strides=strides)

    def levels(self, horizon: int) -> list[int]:
        """The values of t visited, down to 0. If the stride does not divide a round, its last step is short."""
        edges = [*itertools.accumulate(reversed(self._depths(horizon)), initial=0)][::-1]
        rounds = zip(itertools.pairwise(edges), self._round_strides(), strict=True)
        return [t for (top, bottom), stride in rounds for t in range(top, bottom, -stride)] + [0]

    def level_at(self, horizon: int, q: float) -> int:
        """The visited level nearest to a fraction q of the way down that still has a step ahead of it."""
        levels = self.levels(horizon)
        return min(levels[:-1], key=lambda t: abs(t - levels[0] * (1 - q)))

    def scales(self, level: int) -> tuple[float, float]:
        """(α, σ) of the noised state α x + σ z at a level."""
        variance = self.solver.signal_variance(level)
        return math.sqrt(variance), math.sqrt(1 - variance)

    def forward_scales(self, horizon: int) -> tuple[float, float]:
        """(α, σ) of the starting state."""
        return (0.0, 1.0) if self.from_noise else self.scales(self._depths(horizon)[0])

    def steps(self, horizon: int, *, undoing: bool = False) -> list[Step]:
        """The steps in the order that they run. With `undoing`, these are the steps that the adjoint method undoes."""
        step_between = self.solver.undoing if undoing else self.solver.step
        steps: list[Step] = []
        for depth, stride in zip(self._depths(horizon), self._round_strides(), strict=True):
            levels = [*range(depth, 0, -stride), 0]
            first, *rest = (step_between(level, after, depth) for level, after in itertools.pairwise(levels))
            alpha, sigma = self.scales(depth) if steps else (1.0, 0.0)
            steps += [first._replace(renoise_alpha=alpha, renoise_sigma=sigma), *rest]
        addressed = [step._replace(t=t) for step, t in zip(steps, self.levels(horizon), strict=False)]
        return damped(addressed, *self.damping)

    def stride_warning(self, horizon: int) -> str | None:
        """The warning that the steps are too long for this solver, or None if they are not."""
        longest = max((step.level - step.after for step in self.steps(horizon) if step.noise), default=0)
        if longest <= self.solver.longest_stride:
            return None
        return (
            f"A stride of {self.stride} is too long for the {self.name} sampler: steps that cross more than "
            f"{self.solver.longest_stride} noise levels add too much noise, which lowers accuracy. Use a shorter "
            "stride, or the posterior sampler, which is designed for long steps."
        )

    def advance(self, score: Score, x: Images, step: Step, z: Images, anchor: Anchor | None = None) -> Images:
        """`advance_from` for a sampler whose guide carries nothing."""
        return self.advance_from(score, Position(x), step, z, anchor).x

    @property
    def carries(self) -> bool:
        """Whether the guide passes a carry from step to step."""
        return isinstance(self.guide, Carries)

    def first_position(self, x: Images, anchor: Anchor | None) -> Position:
        """The starting state, with the guide's first carry."""
        return Position(x, self.guide.first_carry(anchor.image) if anchor and isinstance(self.guide, Carries) else None)

    def advance_from(self, score: Score, position: Position, step: Step, z: Images, anchor: Anchor | None) -> Position:
        """Take one step, with one evaluation of `score`. A guide and later rounds need the `anchor`."""
        rule = Rule(score, lambda x: self.rule(score, x, step, z))
        return self.guided(rule, position._replace(x=self.renoised(position.x, step, anchor)), step, anchor)

    def renoised(self, x: Images, step: Step, anchor: Anchor | None) -> Images:
        """The state that the step starts from. It differs from x at the first step of a later round."""
        if len(self.rounds) == 1:
            return x
        assert anchor is not None
        fresh_noise = normal(anchor.keys, Stream.ROUND, step.t, x)
        return (step.renoise_alpha * x + step.renoise_sigma * fresh_noise).astype(x.dtype)

    def guided(self, rule: Rule, position: Position, step: Step, anchor: Anchor | None) -> Position:
        """The next position under the guide, or else under the rule itself."""
        x, carry = position
        if self.guide is None:
            return Position(rule(x)[0])
        assert anchor is not None
        if self.carries:
            moved, carry = self.guide(rule, x, step, anchor, carry)
            return Position(moved.astype(x.dtype), carry)
        return Position(self.guide(rule, x, step, anchor).astype(x.dtype))

    def evaluate(self, score: Score, x: Images, step: Step) -> Evaluation:
        """Evaluate the network at the step's time."""
        psi, code = self.solver.evaluate(score, x, jnp.asarray(step.s, x.dtype))
        if getattr(psi, "shape", None) != x.shape:
            raise InputError(f"The score returns {described(psi)}, but must return one array of shape {x.shape}.")
        return psi, code

    def rule(
        self, score: Score, x: Images, step: Step, z: Images, known: Evaluation | None = None
    ) -> tuple[Images, Images]:
        """The unguided step: the next state, and the estimate of x₀. The evaluation at x may be `known` already."""
        psi, code = known or self.evaluate(score, x, step)
        step = jax.tree.map(lambda value: jnp.asarray(value, x.dtype), step)
        estimate = self.solver.limit(step.from_state * x + step.from_score * psi.astype(x.dtype), step)
        noise = step.noise
        if code is not None:
            # Nichol and Dhariwal 2021, eq. 15: the code interpolates between the two variances' logarithms.
            ratio = jnp.where(noise > 0, step.least_noise / noise, 1)
            noise = noise * ratio ** ((1 - code) / 2)
        moved = x + step.damping * (step.state_rate * x + step.estimate_rate * estimate + noise * z)
        return moved, estimate if self.solver.estimates_clean else clean_estimate(x, psi.astype(x.dtype), step.s)
