"""Any score as a denoiser D(x, σ), in the variance-exploding convention of Karras et al. 2022."""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float

from jaxpure.diffusion.schedule import time_at
from jaxpure.protocols import Images, Score


def denoised(score: Score, x: Images, sigma: Float[ArrayLike, "#batch"]) -> Images:
    """The mean of the clean state u, given x = u + σ z. This is Tweedie's formula at the time where 1 / ᾱ = 1 + σ².

    A score accepts one time for the whole batch, so with one σ per image it is mapped over the images.
    """
    sigma = jnp.asarray(sigma, x.dtype)
    if sigma.ndim:
        return jax.vmap(lambda x, sigma: denoised(score, x[None], sigma)[0])(x, jnp.broadcast_to(sigma, len(x)))
    alpha = jax.lax.rsqrt(1 + sigma**2)
    return x + sigma**2 * alpha * score(alpha * x, time_at(jnp.log1p(sigma**2))).astype(x.dtype)
