"""Building blocks for a sampler or an attack of your own.

Images lie in [0, 1] and states in [-1, 1], both NHWC. A level is a whole number from 0 (clean) to 1,000.

>>> import jaxpure, jax.numpy as jnp
>>> from jaxpure import blocks
>>> def toward_the_input(x, step):
...     moved, estimate = step.take(x)
...     return moved + 0.1 * (step.image - estimate)
>>> purify = blocks.chain(lambda x, s: -x, 20, toward_the_input, stride=5)
>>> purify(jaxpure.image_keys(0, [0, 1]), jnp.zeros((2, 8, 8, 3))).shape
(2, 8, 8, 3)
"""

import numbers
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpure.checkpoints.lpips import load_lpips
from jaxpure.contracts.arguments import as_batch, check_keys
from jaxpure.contracts.outputs import described
from jaxpure.diffusion.activations import recomputing
from jaxpure.diffusion.denoiser import denoised
from jaxpure.diffusion.levels import STEPS, check_horizon
from jaxpure.diffusion.noise import Stream, addressed, normal
from jaxpure.diffusion.sampler import Sampler
from jaxpure.diffusion.schedule import at_level
from jaxpure.errors import InputError
from jaxpure.protocols import Images, Keys, Purify, Score, as_pytree
from jaxpure.purifiers.diffusion import CarryingPurifier, DiffusionPurifier, warned_of_stride
from jaxpure.purifiers.iteration import Iteration, UserIteration
from jaxpure.purifiers.options import MAX_ROUNDS, MAX_STEPS
from jaxpure.purifiers.user_guide import CarryingUserGuide, Step, UserGuide
from jaxpure.settings import require
from jaxpure.threats.flow import warp

__all__ = [
    "Iteration",
    "Step",
    "chain",
    "denoise",
    "iterate",
    "lpips",
    "noise",
    "noised",
    "recomputing",
    "reverse_step",
    "warp",
]


def noise(keys: Keys, like: Images, step: Int[ArrayLike, ""] = 0, stream: Int[ArrayLike, ""] = 0) -> Images:
    """Standard normal noise shaped as `like`, which is a function of each image's key, `step` and `stream` alone.

    So it is the same when a gradient recomputes the step, and in any batch. No chain draws it for itself. In a guide,
    give `step.t`; a second draw in one step takes another `stream`.
    """
    like = as_batch(like)
    check_keys(keys, like)
    return normal(addressed(keys, Stream.BLOCKS, stream), Stream.BLOCKS, step, like)


def noised(x: Images, level: Int[ArrayLike, ""], z: Images) -> Images:
    """√ᾱ x + √(1 - ᾱ) z: clean states at a level, which may be traced. ᾱ is DDPM's, and z standard normal."""
    if isinstance(level, numbers.Real):
        require(level in range(STEPS + 1), "level", level, f"a whole number from 0 to {STEPS}")
        level = int(level)
    return at_level(jnp.asarray(x), level, z)


def reverse_step(
    score: Score, x: Images, level: int, after: int, z: Images, *, sampler: str = "posterior"
) -> tuple[Images, Images]:
    """One step from `level` down to `after` under the noise z: the next state, and the estimate of the clean one.

    The levels are Python numbers, since the coefficients are worked out in float64. For many steps, take `chain`.
    """
    if not (
        isinstance(level, numbers.Integral) and isinstance(after, numbers.Integral) and 0 <= after < level <= STEPS
    ):
        raise InputError(
            f"A step goes down between two Python integers from {STEPS} to 0, not from {level} to {after}. "
            "In a scan, use blocks.chain with a guide."
        )
    process = Sampler(sampler)
    return process.rule(score, as_batch(x), process.solver.step(int(level), int(after), int(level)), z)


def chain(
    score: Score,
    horizon: int,
    guide: Callable[..., Any] | None = None,
    *,
    sampler: str = "posterior",
    stride: int = 1,
    rounds: int = 1,
    carry: Callable[[Images], Any] | None = None,
) -> Purify:
    """Return `purify(keys, x)`: noise the images to level `horizon` and go down `stride` levels a step, `rounds` times.

    `guide(x, step)` returns the state after each `Step`, in place of `step.take(x)[0]`. It treats each image by itself.
    The steps are one scan, and the result is clipped to [0, 1]. Every gradient mode, DiffAttack and the
    experiments apply. Some of them call the guide with longer steps, so scale its push by `step.level - step.after`.

    With `carry`, the guide keeps a pytree of arrays between steps: `x, kept = guide(x, step, kept)`, starting from
    `carry(step.image)`. The adjoint gradient and the experiments do not apply to such a chain.
    """
    require(rounds in range(1, MAX_ROUNDS + 1), "rounds", rounds, f"a whole number from 1 to {MAX_ROUNDS}")
    own = None if guide is None else UserGuide(as_pytree(guide))
    if carry is not None:
        if own is None:
            raise InputError("A carry needs a guide, which takes it and returns the next one.")
        own = CarryingUserGuide(own.function, first_carry=_first_carry(carry))
    process = Sampler(sampler, stride, (1.0,) * int(rounds), guide=own)
    kind = CarryingPurifier if process.carries else DiffusionPurifier
    return warned_of_stride(kind(as_pytree(score), process, check_horizon(horizon)))


def _first_carry(carry: Callable[[Images], Any]) -> Callable[[Images], Any]:
    if not callable(carry):
        raise InputError(f"carry is a function from the input to the first carry, not {described(carry)}.")
    return as_pytree(carry)


def denoise(score: Score, x: Images, sigma: Float[ArrayLike, "#batch"]) -> Images:
    """The denoiser D(x, σ): the estimate of the clean state u from x = u + σ z, for one σ or one for each image.

    This is the convention of Karras et al. 2022, whatever the score model was trained on. In `chain` and `iterate`,
    call `step.denoise(x, sigma)`.

    >>> import jax.numpy as jnp
    >>> denoise(lambda x, s: -x, jnp.ones((1, 1, 1, 1)), 1.0).round(3).item()  # The data are standard normal.
    0.5
    """
    if isinstance(sigma, numbers.Real):
        require(float(sigma) > 0, "sigma", sigma, "above 0")
    return denoised(score, as_batch(x), sigma)


def iterate(
    score: Score, steps: int, update: Callable[..., Any], *, carry: Callable[[Images], Any] | None = None
) -> Purify:
    """Return `purify(keys, x)`: start from the image as a state in [-1, 1], and replace it by `update(x, step)`.

    The `steps` iterations are one scan, whose gradient recomputes what does not fit, and the result is clipped to
    [0, 1]. `step` is an `Iteration`. The update treats each image by itself, and may take gradients of `step.denoise`.
    With `carry`, it is `x, kept = update(x, step, kept)`, starting from `carry(step.image)`.

    >>> import jaxpure, jax.numpy as jnp
    >>> def noise_and_denoise(x, step):
    ...     return step.denoise(x + 0.1 * noise(step.keys, x, step.t), 0.1)
    >>> iterate(lambda x, s: -x, 3, noise_and_denoise)(jaxpure.image_keys(0, [0]), jnp.zeros((1, 8, 8, 3))).shape
    (1, 8, 8, 3)
    """
    require(steps in range(1, MAX_STEPS + 1), "steps", steps, f"a whole number from 1 to {MAX_STEPS:,}")
    first_carry = None if carry is None else _first_carry(carry)
    return UserIteration(as_pytree(score), as_pytree(update), first_carry, int(steps))


def lpips(x: Images, y: Images) -> Float[Array, " batch"]:
    """The perceptual distance between each two images, as `--norm lpips` measures it. It can be differentiated."""
    return load_lpips().distance_from(as_batch(x))(as_batch(y))
