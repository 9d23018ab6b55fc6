"""Adam for searches, in which each image has its own iteration count."""

import jax
import optax
from jaxtyping import Array, Int


def adam_direction(gradient: Array, mean: Array, square: Array, iteration: Int[Array, " batch"]) -> tuple[Array, ...]:
    """Return Adam's step at a learning rate of 1, and the two updated moments. Each array's first axis is the image."""
    direction, after = jax.vmap(optax.scale_by_adam().update)(gradient, optax.ScaleByAdamState(iteration, mean, square))
    return direction, after.mu, after.nu
