"""A user's guide, as a sampler calls it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxpure.contracts.outputs import described
from jaxpure.diffusion import step as coefficients
from jaxpure.diffusion.sampler import Anchor, Rule
from jaxpure.errors import InputError
from jaxpure.protocols import Images, Keys, Purify, static
from jaxpure.purifiers.diffusion import DiffusionPurifier


class Step(NamedTuple):
    """What a guide is told of the step that is due. The numbers are traced."""

    take: Rule
    """`take(x)`: the unguided step from any state, under this step's noise. Also the estimate of the clean state."""
    level: Int[Array, ""]
    after: Int[Array, ""]
    """The level that the step goes down to."""
    s: Float[Array, ""]
    """The time at which `take` asks the score."""
    t: Int[Array, ""]
    """The levels still to go in all rounds. No two steps share it, so it addresses noise."""
    keys: Keys
    image: Images
    """The purifier's input, as a clean state in [-1, 1]."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UserGuide:
    """A user's guide function. `passes` is the number of passes through the score network per step, once counted."""

    function: Callable[[Images, Step], Images]
    passes: int = static(1)

    def calls_per_step(self) -> tuple[int, None]:
        """The passes through the score network beyond the sampler's own. The guide declares no other network."""
        return self.passes - 1, None

    def __call__(self, rule: Rule, x: Images, step: coefficients.Step, anchor: Anchor) -> Images:
        moved = self.function(x, Step(rule, step.level, step.after, step.s, step.t, anchor.keys, anchor.image))
        if getattr(moved, "shape", None) != x.shape:
            raise InputError(
                f"The guide returns {described(moved)}, but must return the next state, of shape {x.shape}."
            )
        return moved


def user_guide_of(purify: Purify) -> UserGuide | None:
    """The user's guide of a diffusion purifier, or None if the purifier has no such guide."""
    guide = purify.sampler.guide if isinstance(purify, DiffusionPurifier) else None
    return guide if isinstance(guide, UserGuide) else None
