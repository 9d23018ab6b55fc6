"""A user's guide, as a sampler calls it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpure.contracts.outputs import described
from jaxpure.diffusion import step as coefficients
from jaxpure.diffusion.denoiser import denoised
from jaxpure.diffusion.sampler import Anchor, Rule
from jaxpure.errors import InputError
from jaxpure.protocols import Images, Keys, Purify, static
from jaxpure.purifiers.diffusion import DiffusionPurifier


class Step(NamedTuple):
    """What a guide is told of the step that is due. The numbers are traced."""

    take: Callable[[Images], tuple[Images, Images]]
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
    denoise: Callable[[Images, ArrayLike], Images]
    """`denoise(x, sigma)`: the estimate of the clean state u from x = u + σ z, for one σ or one for each image."""


def _form(carry: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", carry)


def checked_update(
    name: str, function: Callable[..., Any], carries: bool, x: Images, told: Any, carry: Any
) -> tuple[Images, Any]:
    """Call a user's guide or update, and refuse a result that the next step could not take."""
    result = function(x, told, carry) if carries else (function(x, told), None)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(f"The {name} returns {described(result)}, but must return the next state and the next carry.")
    moved, next_carry = result
    if getattr(moved, "shape", None) != x.shape:
        raise InputError(f"The {name} returns {described(moved)}, but must return the next state, of shape {x.shape}.")
    if _form(next_carry) != _form(carry):
        raise InputError(f"The {name} takes the carry {_form(carry)}, and must not change it to {_form(next_carry)}.")
    return moved.astype(x.dtype), next_carry


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UserGuide:
    """A user's guide function. `passes` is the number of passes through the score network per step, once counted."""

    function: Callable[..., Any]
    passes: int = static(1)

    def calls_per_step(self) -> tuple[int, None]:
        """The passes through the score network beyond the sampler's own. The guide declares no other network."""
        return self.passes - 1, None

    def _told(self, rule: Rule, step: coefficients.Step, anchor: Anchor) -> Step:
        denoise = functools.partial(denoised, rule.score)
        return Step(rule.take, step.level, step.after, step.s, step.t, anchor.keys, anchor.image, denoise)

    def __call__(self, rule: Rule, x: Images, step: coefficients.Step, anchor: Anchor) -> Images:
        return checked_update("guide", self.function, False, x, self._told(rule, step, anchor), None)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CarryingUserGuide(UserGuide):
    """A user's guide that also takes and returns a carry."""

    first_carry: Callable[[Images], Any]

    def __call__(  # type: ignore[override]
        self, rule: Rule, x: Images, step: coefficients.Step, anchor: Anchor, carry: Any
    ) -> tuple[Images, Any]:
        return checked_update("guide", self.function, True, x, self._told(rule, step, anchor), carry)


def user_guide_of(purify: Purify) -> UserGuide | None:
    """The user's guide of a diffusion purifier, or None if the purifier has no such guide."""
    guide = purify.sampler.guide if isinstance(purify, DiffusionPurifier) else None
    return guide if isinstance(guide, UserGuide) else None
