"""Reproducible noise: each sample is a function of its address (seed, image id, stream, step) and of nothing else."""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxpure.protocols import Images, Keys


class Stream(enum.IntEnum):
    """The purpose of a noise sample. Stored runs depend on these numbers, so they never change."""

    FORWARD = 0
    REVERSE = 1
    INDEPENDENT = 2
    DIRECTION = 3
    ATTACK = 4
    PROBE = 5
    ROUND = 6
    GUIDE = 7
    PATH = 8
    SELECTION = 9
    SCORING = 10
    CALL = 11
    BLOCKS = 12
    WORST_CASE = 13
    CHECKS = 14
    CLASSIFIER = 15
    ENSEMBLE = 16
    LEVEL = 17


def image_keys(seed: int, ids: Int[ArrayLike, " batch"]) -> Keys:
    """Make one random key per image, from a seed and the image's id.

    Purifiers and attacks draw all of an image's noise from its key. The key does not depend on the image's position in
    the batch, so neither does the noise.

    Args:
        seed: The random seed.
        ids: One integer per image, of shape `(batch,)`, such as the images' indices in the data set.

    Returns:
        An array of JAX random keys, of shape `(batch,)`.

    Examples:
        >>> import jaxpure
        >>> keys = jaxpure.image_keys(0, [5, 6, 7])
        >>> keys.shape
        (3,)
        >>> bool(keys[2] == jaxpure.image_keys(0, [7])[0])
        True
    """
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), jnp.asarray(ids))


def addressed(keys: Keys, stream: ArrayLike, step: ArrayLike) -> Keys:
    """Each image's key for one stream and step. The step may differ between images."""
    return jax.vmap(
        lambda key, step: jax.random.fold_in(jax.random.fold_in(key, stream), step), (0, 0 if jnp.ndim(step) else None)
    )(keys, step)


def normal(keys: Keys, stream: ArrayLike, step: ArrayLike, like: Images) -> Images:
    """Standard normal noise shaped as `like`; drawn in float32, so that a float64 run sees the same values."""
    draw = jax.vmap(lambda key: jax.random.normal(key, like.shape[1:], jnp.float32))
    return draw(addressed(keys, stream, step)).astype(like.dtype)


def norms(x: Array) -> Array:
    """The L2 norm of each image, the last three axes being (h, w, c)."""
    return jnp.sqrt(jnp.square(x).sum((-3, -2, -1)))


def unit(x: Array) -> Array:
    """Each image scaled to L2 norm 1; an image of zeros stays zero."""
    return x / jnp.maximum(norms(x), jnp.finfo(x.dtype).tiny)[..., None, None, None]


def unit_at_any_scale(gradient: Images) -> Images:
    """`unit` for a gradient, whose squares may not fit float32. Scaling by a power of two first rounds nothing."""
    _, exponent = jnp.frexp(jnp.abs(gradient).max((1, 2, 3), keepdims=True))
    return unit(jnp.ldexp(gradient, -exponent))


def direction(keys: Keys, stream: ArrayLike, step: ArrayLike, like: Images) -> Images:
    """A uniformly random unit vector per image."""
    return unit(normal(keys, stream, step, like))
