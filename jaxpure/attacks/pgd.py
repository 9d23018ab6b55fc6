"""Projected gradient descent on the cross-entropy (Madry et al. 2018)."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxpure.attacks.ball import NORMS, Ball, check_attack
from jaxpure.diffusion.noise import Stream, addressed, direction
from jaxpure.errors import choose
from jaxpure.protocols import Images, Keys, Logits, as_pytree


def pgd(
    logits: Logits,
    images: Images,
    labels: Int[ArrayLike, " batch"],
    keys: Keys | None = None,
    *,
    norm: str = "linf",
    budget: float = 8 / 255,
    iterations: int = 20,
    step: float | None = None,
) -> Images:
    """Repeat z ← P(z + step · d) on NHWC images in [0, 1], and return the last iterate.

    d is the sign of the cross-entropy's gradient for "linf", and the gradient at unit length for "l2". P
    projects on the ball of radius `budget` around the image, then clips to [0, 1]. The step defaults to a
    quarter of the budget. With `keys`, one per image, the start is uniform in the ball; without, the image.

    >>> import jaxpure, jax.numpy as jnp
    >>> x = jnp.full((1, 2, 2, 3), 0.5)
    >>> attacked = jaxpure.pgd(lambda x: x.mean((1, 2)), x, [0], budget=0.25)
    >>> attacked[0, 0, 0].tolist()
    [0.25, 0.75, 0.75]
    """
    norm = choose("norm", norm, NORMS)
    check_attack(norm, budget, iterations, step)
    step = budget / 4 if step is None else step
    return walk(as_pytree(logits), jnp.asarray(images), jnp.asarray(labels), keys, budget, step, iterations, norm)


def _random_start(keys: Keys, images: Images, norm: str) -> Images:
    """A point uniform in the unit ball."""
    shape = images.shape[1:] if norm == "linf" else (1, 1, 1)
    uniform = jax.vmap(lambda key: jax.random.uniform(key, shape, images.dtype))(addressed(keys, Stream.ATTACK, 0))
    if norm == "linf":
        return 2 * uniform - 1
    return direction(keys, Stream.ATTACK, 1, images) * uniform ** (1 / images[0].size)


@functools.partial(jax.jit, static_argnames="norm")
def walk(
    logits: Logits,
    images: Images,
    labels: Array,
    keys: Keys | None,
    budget: float,
    step: float,
    iterations: int,
    norm: str,
) -> Images:
    """`pgd`, compiled and unchecked. A negative step descends."""
    ball = Ball(budget, norm)

    def loss(z: Images) -> Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits(z)), labels[:, None], axis=1).sum()

    def ascend(_: Array, z: Images) -> Images:
        return ball.project(images, z + step * ball.direction(jax.grad(loss)(z)))

    start = images if keys is None else ball.project(images, images + budget * _random_start(keys, images, norm))
    return jax.lax.fori_loop(0, iterations, ascend, start)
