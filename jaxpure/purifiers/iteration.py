"""A purifier that updates the image itself so many times, where a chain would go down the noise levels."""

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
    """What an update is told of the iteration that is due."""

    denoise: Callable[[Images, ArrayLike], Images]
    """`denoise(x, sigma)`: the estimate of the clean state u from x = u + σ z, for one σ or one for each image."""
    t: Int[Array, ""]
    """The iterations before this one, which addresses noise."""
    keys: Keys
    image: Images
    """The purifier's input, as a clean state in [-1, 1]."""


def iterated(update: Callable[..., tuple[Images, Any]], first: Iteration, x: Images, carry: Any, steps: int) -> Images:
    """The state after so many times `x, carry = update(x, iteration, carry)`, as one scan."""

    def body(both: tuple[Images, Any], t: Array) -> tuple[tuple[Images, Any], None]:
        return update(both[0], first._replace(t=t), both[1]), None

    return scan_steps(body, (x, carry), jnp.arange(steps))[0][0]


def first_iteration(score: Score, keys: Keys, x: Images, size: int | None = None) -> Iteration:
    """The first iteration on images in [0, 1], which a `size` scales for the score."""
    image = 2 * as_score_takes(score, x, size, declared_channels(score)) - 1
    return Iteration(functools.partial(denoised, score), jnp.int32(0), keys, image)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UserIteration:
    """A user's `update`, from the input itself. With `first_carry`, it also takes and returns a carry."""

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
