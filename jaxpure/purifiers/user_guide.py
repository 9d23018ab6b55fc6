"""The adapter through which a sampler calls a user's guide."""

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
    """The information about the current step that `chain` passes to a guide.

    The numbers are traced JAX values, so use `jnp.where` and not `if` to branch on them.

    Attributes:
        take: The unguided step. `take(x)` applies it to any state x, with this step's noise, and returns the next state
            and the estimate of the clean state.
        level: The noise level at which the step starts.
        after: The noise level at which the step ends, which is lower than `level`.
        s: The diffusion time at which `take` evaluates the score model.
        t: The number of noise levels that remain in this round and all later rounds. It differs between any two steps,
            so pass it to `noise` to get fresh noise in each step.
        keys: One random key per image.
        image: The purifier's input as a clean state in [-1, 1], of shape `(batch, height, width, channels)`.
        denoise: The denoiser of the score model. `denoise(x, sigma)` estimates the clean state u from `x = u + σ z`.
            `sigma` is one number, or one number per image.

    Examples:
        >>> import jaxpure, jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> def guide_above_level_10(x, step: blocks.Step):
        ...     moved, estimate = step.take(x)
        ...     return jnp.where(step.level > 10, moved + 0.1 * (step.image - estimate), moved)
        >>> purify = blocks.chain(lambda x, s: -x, 20, guide_above_level_10)
        >>> purify(jaxpure.image_keys(0, [0]), jnp.zeros((1, 8, 8, 3))).shape
        (1, 8, 8, 3)
    """

    take: Callable[[Images], tuple[Images, Images]]
    level: Int[Array, ""]
    after: Int[Array, ""]
    s: Float[Array, ""]
    t: Int[Array, ""]
    keys: Keys
    image: Images
    denoise: Callable[[Images, ArrayLike], Images]


def _form(carry: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", carry)


def checked_update(
    name: str, function: Callable[..., Any], carries: bool, x: Images, told: Any, carry: Any
) -> tuple[Images, Any]:
    """Call a user's guide or update, and refuse a result that the next step could not use."""
    result = function(x, told, carry) if carries else (function(x, told), None)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(f"The {name} returns {described(result)}, but must return the next state and the next carry.")
    moved, next_carry = result
    if getattr(moved, "shape", None) != x.shape:
        raise InputError(f"The {name} returns {described(moved)}, but must return the next state, of shape {x.shape}.")
    if _form(next_carry) != _form(carry):
        raise InputError(
            f"The {name} was given the carry {_form(carry)} and returned {_form(next_carry)}. "
            "It must return a carry with the same structure, shapes and dtypes."
        )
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
    """A user's guide that also accepts and returns a carry."""

    first_carry: Callable[[Images], Any]

    def __call__(  # type: ignore[override]
        self, rule: Rule, x: Images, step: coefficients.Step, anchor: Anchor, carry: Any
    ) -> tuple[Images, Any]:
        return checked_update("guide", self.function, True, x, self._told(rule, step, anchor), carry)


def user_guide_of(purify: Purify) -> UserGuide | None:
    """The user's guide of a diffusion purifier, or None if the purifier has no such guide."""
    guide = purify.sampler.guide if isinstance(purify, DiffusionPurifier) else None
    return guide if isinstance(guide, UserGuide) else None
