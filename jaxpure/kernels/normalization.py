"""Group normalisation as per-channel sums followed by one multiply-add."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def group_norm(
    x: Float[Array, "batch h w c"],
    scale: Float[Array, "#batch c"],
    bias: Float[Array, "#batch c"],
    *,
    groups: int,
    epsilon: float,
    silu: bool,
) -> Float[Array, "batch h w c"]:
    """Normalise over contiguous channel groups, then apply SiLU if asked.

    Statistics are at least float32 whatever the type of `x`. The image is read twice, and never reshaped.
    """
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))

    def group_mean(values: Array) -> Array:
        per_group = values.mean((1, 2)).reshape(len(x), groups, -1).mean(-1)
        return jnp.repeat(per_group, x.shape[-1] // groups, axis=-1)

    mean = group_mean(wide)
    variance = jnp.maximum(group_mean(wide * wide) - mean * mean, 0)
    gain = scale * jax.lax.rsqrt(variance + epsilon)
    y = wide * gain[:, None, None] + (bias - mean * gain)[:, None, None]
    return (jax.nn.silu(y) if silu else y).astype(x.dtype)
