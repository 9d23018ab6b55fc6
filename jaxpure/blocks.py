"""Building blocks for a purifier or an attack of your own.

Images lie in [0, 1]. States, which are the noisy images inside a chain, are on the scale from -1 to 1. Both have the
shape `(batch, height, width, channels)`. A noise level is a whole number from 0 (clean) to 1,000 (pure noise).

Examples:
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
    """Draw standard normal noise that depends only on each image's key, `step` and `stream`.

    An image therefore gets the same noise in any batch, and again when a gradient recomputes the step. The noise is
    independent of the noise that a chain draws for its own steps.

    Args:
        keys: One random key per image, such as `step.keys` or the result of `image_keys`.
        like: An array of shape `(batch, height, width, channels)`, whose shape and dtype the noise gets.
        step: An integer that identifies the step, which may be traced. In a guide or an update, pass `step.t`.
        stream: An integer that distinguishes several noise samples within one step.

    Returns:
        Noise with the shape and dtype of `like`.

    Raises:
        InputError: If `like` is not a batch of NHWC images, or if there is not one key per image.

    Examples:
        >>> import jaxpure, jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> keys, x = jaxpure.image_keys(0, [0, 1]), jnp.zeros((2, 8, 8, 3))
        >>> z = blocks.noise(keys, x, step=3)
        >>> bool((z[1:] == blocks.noise(keys[1:], x[1:], step=3)).all())  # The batch does not matter.
        True
    """
    like = as_batch(like)
    check_keys(keys, like)
    return normal(addressed(keys, Stream.BLOCKS, stream), Stream.BLOCKS, step, like)


def noised(x: Images, level: Int[ArrayLike, ""], z: Images) -> Images:
    """Apply the forward diffusion to clean states, up to a noise level.

    The result is `√ᾱ x + √(1 - ᾱ) z`, where ᾱ is the signal variance at `level` in DDPM's schedule (Ho et al. 2020).

    Args:
        x: Clean states in [-1, 1], of shape `(batch, height, width, channels)`.
        level: The noise level, a whole number from 0 to 1,000. It may be traced.
        z: Standard normal noise with the shape of `x`, such as the result of `noise`.

    Returns:
        The noised states, with the shape of `x`.

    Raises:
        InputError: If `level` is a Python number that is not a whole number from 0 to 1,000.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> x = jnp.ones((1, 1, 1, 1))
        >>> print(f"{blocks.noised(x, 100, jnp.zeros_like(x)).item():.3f}")  # √ᾱ at level 100
        0.947
    """
    if isinstance(level, numbers.Real):
        require(level in range(STEPS + 1), "level", level, f"a whole number from 0 to {STEPS}")
        level = int(level)
    return at_level(jnp.asarray(x), level, z)


def reverse_step(
    score: Score, x: Images, level: int, after: int, z: Images, *, sampler: str = "posterior"
) -> tuple[Images, Images]:
    """Take one step of the reverse process, from the noise level `level` down to `after`.

    The levels must be Python integers, because the step's coefficients are computed in float64 outside JAX. This
    function suits a short loop of your own. For many steps, use `chain`, which runs them in one scan.

    Args:
        score: The score model `score(x, s)`.
        x: The states at `level`, on the scale from -1 to 1, of shape `(batch, height, width, channels)`.
        level: The noise level at which the step starts, up to 1,000.
        after: The noise level at which the step ends, from 0 to `level - 1`.
        z: Standard normal noise with the shape of `x`, such as the result of `noise`.
        sampler: The rule for the step. The names are those that `diffusion_purifier` accepts.

    Returns:
        The states at `after`, and the estimate of the clean states. Both have the shape of `x`.

    Raises:
        InputError: If the levels are not Python integers with `0 <= after < level <= 1000`, or the sampler is unknown.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> x = jnp.ones((1, 1, 1, 1))
        >>> moved, estimate = blocks.reverse_step(lambda x, s: -x, x, 100, 50, jnp.zeros_like(x))
        >>> print(f"{moved.item():.3f} {estimate.item():.3f}")
        0.961 0.947
    """
    if not (
        isinstance(level, numbers.Integral) and isinstance(after, numbers.Integral) and 0 <= after < level <= STEPS
    ):
        raise InputError(
            f"reverse_step needs two Python integers with {STEPS} >= level > after >= 0, but got level = {level} and "
            f"after = {after}. To run steps inside a scan, use blocks.chain with a guide."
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
    """Build a diffusion purifier whose steps your own guide can modify.

    The purifier adds noise to the images up to the level `horizon`, and runs the reverse process down to level 0 in one
    scan. It supports every gradient mode, DiffAttack and the amplification experiments. Some of these call the guide
    with longer steps, so scale the guide's correction by the step's length, `step.level - step.after`.

    Args:
        score: The score model `score(x, s)`.
        horizon: The noise level at which each round starts, from 1 to 1,000.
        guide: A function `guide(x, step)` that returns the next state, given the state x and a `Step`. The unguided
            next state is `step.take(x)[0]`. The guide must treat each image independently of the others.
        sampler: The rule for one reverse step. The names are those that `diffusion_purifier` accepts.
        stride: The number of noise levels that one step crosses.
        rounds: The number of times that the images are noised and denoised, from 1 to 100.
        carry: A function for a guide that passes a pytree of arrays from step to step. `carry(step.image)` gives the
            first value, and the guide is then called as `x, kept = guide(x, step, kept)`. A chain with a carry does not
            support the adjoint gradient or the experiments.

    Returns:
        A function `purify(keys, x)`, which accepts one key per image and NHWC images in [0, 1], and returns the
        purified images, clipped to [0, 1].

    Raises:
        InputError: If an argument is out of range, or if `carry` is given without `guide`.

    Examples:
        >>> import jaxpure, jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> def toward_the_input(x, step):
        ...     moved, estimate = step.take(x)
        ...     return moved + 0.02 * (step.level - step.after) * (step.image - estimate)
        >>> purify = blocks.chain(lambda x, s: -x, 20, toward_the_input, stride=5, rounds=2)
        >>> purify(jaxpure.image_keys(0, [0, 1]), jnp.zeros((2, 8, 8, 3))).shape
        (2, 8, 8, 3)
    """
    require(rounds in range(1, MAX_ROUNDS + 1), "rounds", rounds, f"a whole number from 1 to {MAX_ROUNDS}")
    own = None if guide is None else UserGuide(as_pytree(guide))
    if carry is not None:
        if own is None:
            raise InputError(
                "blocks.chain got a carry but no guide. Pass a guide(x, step, carry) that returns the next state and "
                "the next carry, or leave out the carry."
            )
        own = CarryingUserGuide(own.function, first_carry=_first_carry(carry))
    process = Sampler(sampler, stride, (1.0,) * int(rounds), guide=own)
    kind = CarryingPurifier if process.carries else DiffusionPurifier
    return warned_of_stride(kind(as_pytree(score), process, check_horizon(horizon)))


def _first_carry(carry: Callable[[Images], Any]) -> Callable[[Images], Any]:
    if not callable(carry):
        raise InputError(
            f"carry must be a function that computes the first carry from the input, not {described(carry)}."
        )
    return as_pytree(carry)


def denoise(score: Score, x: Images, sigma: Float[ArrayLike, "#batch"]) -> Images:
    """Estimate the clean state u from `x = u + σ z`, where z is standard normal noise.

    This is the denoiser D(x, σ) in the convention of Karras et al. 2022, whichever schedule the score model was trained
    with. It is computed from the score by Tweedie's formula. Inside `chain` and `iterate`, call
    `step.denoise(x, sigma)` instead.

    Args:
        score: The score model `score(x, s)`.
        x: Noisy states of shape `(batch, height, width, channels)`, whose clean states lie in [-1, 1].
        sigma: The standard deviation of the noise: one positive number, or one for each image.

    Returns:
        The estimate of the clean states, with the shape of `x`. It is not clipped.

    Raises:
        InputError: If `x` is not a batch of NHWC states, or if `sigma` is a Python number that is not positive.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> blocks.denoise(lambda x, s: -x, jnp.ones((1, 1, 1, 1)), 1.0).round(3).item()  # Standard normal data
        0.5
    """
    if isinstance(sigma, numbers.Real):
        require(float(sigma) > 0, "sigma", sigma, "above 0")
    return denoised(score, as_batch(x), sigma)


def iterate(
    score: Score, steps: int, update: Callable[..., Any], *, carry: Callable[[Images], Any] | None = None
) -> Purify:
    """Build a purifier that applies your own update to the image a fixed number of times.

    Use this for a method that is not a reverse diffusion process, such as an optimisation of the image. The first state
    is the input, scaled to [-1, 1]. The iterations run in one scan, and a gradient recomputes their activations if
    these do not fit in memory.

    Args:
        score: The score model `score(x, s)`, which the update can use through `step.denoise`.
        steps: The number of iterations, from 1 to 100,000.
        update: A function `update(x, step)` that returns the next state, given the state x and an `Iteration`. It must
            treat each image independently of the others, and it may take gradients of `step.denoise`.
        carry: A function for an update that passes a pytree of arrays from one iteration to the next.
            `carry(step.image)` gives the first value, and the update is then called as
            `x, kept = update(x, step, kept)`.

    Returns:
        A function `purify(keys, x)`, which accepts one key per image and NHWC images in [0, 1], and returns the last
        state as images, clipped to [0, 1].

    Raises:
        InputError: If `steps` is out of range, or if `carry` is not a function.

    Examples:
        >>> import jaxpure, jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> def noise_and_denoise(x, step):
        ...     return step.denoise(x + 0.1 * blocks.noise(step.keys, x, step.t), 0.1)
        >>> purify = blocks.iterate(lambda x, s: -x, 3, noise_and_denoise)
        >>> purify(jaxpure.image_keys(0, [0]), jnp.zeros((1, 8, 8, 3))).shape
        (1, 8, 8, 3)
    """
    require(steps in range(1, MAX_STEPS + 1), "steps", steps, f"a whole number from 1 to {MAX_STEPS:,}")
    first_carry = None if carry is None else _first_carry(carry)
    return UserIteration(as_pytree(score), as_pytree(update), first_carry, int(steps))


def lpips(x: Images, y: Images) -> Float[Array, " batch"]:
    """Compute the LPIPS perceptual distance between corresponding images of two batches.

    This is the distance of Zhang et al. 2018 on the features of VGG-16, which `--norm lpips` also uses. It is
    differentiable. It needs the weights in the `lpips` package, and the first call downloads VGG-16.

    Args:
        x: Images in [0, 1], of shape `(batch, height, width, channels)`. Each side must have at least 16 pixels.
        y: Images with the shape and range of `x`.

    Returns:
        The distance between `x[i]` and `y[i]` for each i, of shape `(batch,)`.

    Raises:
        InputError: If the `lpips` package is not installed, or if an argument is not a batch of NHWC images.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxpure import blocks
        >>> x = jnp.full((2, 32, 32, 3), 0.5)
        >>> blocks.lpips(x, x + 0.1).shape  # doctest: +SKIP
        (2,)
    """
    return load_lpips().distance_from(as_batch(x))(as_batch(y))
