"""Purification by noising an image and running the reverse process (Nie et al. 2022)."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpure.diffusion.chain import denoise, noised, reverse_noise, to_images
from jaxpure.diffusion.sampler import Sampler, check_horizon, stack
from jaxpure.protocols import Images, Keys, Purify, Score, as_pytree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _DiffusionPurifier:
    score: Score
    sampler: Sampler
    horizon: int = dataclasses.field(metadata={"static": True})

    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        start = noised(self.sampler, self.horizon, keys, jnp.asarray(x))
        steps = stack(self.sampler.steps(self.horizon))
        return to_images(denoise(self.score, self.sampler, steps, start, reverse_noise(keys, start))[0])


def diffusion_purifier(score: Score, horizon: int = 100, *, sampler: str = "euler", stride: int = 1) -> Purify:
    """Return `purify(keys, x)`: noise NHWC images in [0, 1] to level `horizon` of 1,000, then denoise them.

    `sampler` is "euler", "diffpure", "ddpm" or "ddim", and `stride` makes its steps fewer and longer. The
    result is clipped to [0, 1]. The purifier is a pytree, compiled, and exactly differentiable in both modes.

    >>> import jaxpure, jax.numpy as jnp
    >>> purify = jaxpure.diffusion_purifier(lambda x, s: -x, horizon=10)
    >>> purify(jaxpure.image_keys(0, [0, 1]), jnp.zeros((2, 8, 8, 3))).shape
    (2, 8, 8, 3)
    """
    return _DiffusionPurifier(as_pytree(score), Sampler(sampler, stride), check_horizon(horizon))
