"""A purifier that updates the image a fixed number of times, instead of descending through the noise levels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxpure.contracts.arguments import checks_arguments
from jaxpure.contracts.channels import declared_channels
from jaxpure.diffusion.activations import scan_steps
from jaxpure.diffusion.denoiser import denoised
from jaxpure.protocols import Images, Keys, Score, static
from jaxpure.purifiers.scaling import as_given, as_score_takes
from jaxpure.purifiers.user_guide import checked_update


class Iteration(NamedTuple):
    """The information about the current iteration that `iterate` passes to an update function.

    Attributes:
        denoise: The denoiser of the score model. `denoise(x, sigma)` estimates the clean state u from `x = u + σ z`.
            `sigma` is one number, or one number per image.
        t: The index of the iteration, from 0, as a traced integer. Pass it to `noise` to get fresh noise in each
            iteration.
        keys: One random key per image.
        image: The purifier's input as a clean state in [-1, 1], of shape `(batch, height, width, channels)`.

    Examples:
        >>> import jaxpure, jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> def update(x, step: blocks.Iteration):
        ...     return (step.denoise(x, 1.0) + step.image) / 2
        >>> purify = blocks.iterate(lambda x, s: -x, 1, update)
        >>> round(purify(jaxpure.image_keys(0, [0]), jnp.ones((1, 1, 1, 1))).item(), 3)
        0.875
    """

    denoise: Callable[[Images, ArrayLike], Images]
    t: Int[Array, ""]
    keys: Keys
    image: Images


def iterated(update: Callable[..., tuple[Images, Any]], first: Iteration, x: Images, carry: Any, steps: int) -> Images:
    """Apply `x, carry = update(x, iteration, carry)` `steps` times in one scan, and return the last state."""

    def body(both: tuple[Images, Any], t: Array) -> tuple[tuple[Images, Any], None]:
        return update(both[0], first._replace(t=t), both[1]), None

    return scan_steps(body, (x, carry), jnp.arange(steps))[0][0]


def first_iteration(score: Score, keys: Keys, x: Images, size: int | None = None) -> Iteration:
    """The first `Iteration` for images in [0, 1]. With `size`, the images are resized for the score model."""
    image = 2 * as_score_takes(score, x, size, declared_channels(score)) - 1
    return Iteration(functools.partial(denoised, score), jnp.int32(0), keys, image)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UserIteration:
    """A purifier that repeats a user's `update`, starting from the input. With `first_carry`, it has a carry."""

    score: Score
    update: Callable[..., Any]
    first_carry: Callable[[Images], Any] | None
    steps: int = static()

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        first = first_iteration(self.score, keys, x)
        update = functools.partial(checked_update, "update", self.update, self.first_carry is not None)
        carry = None if self.first_carry is None else self.first_carry(first.image)
        return as_given(iterated(update, first, first.image, carry, self.steps), x)

    @property
    def channels(self) -> int | None:
        """The channels that the score declares."""
        return declared_channels(self.score)
