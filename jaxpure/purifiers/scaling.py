"""Converting images to the size and channels that a score model needs, and converting its result back."""

import jax
import jax.numpy as jnp

from jaxpure.contracts.channels import for_score, grey_like, repeated
from jaxpure.diffusion.chain import to_images
from jaxpure.protocols import Images, Score


def _scaled(x: Images, sides: tuple[int, ...]) -> Images:
    return jax.image.resize(x, (len(x), *sides, x.shape[3]), "bilinear", antialias=False)


def as_score_takes(score: Score, x: Images, size: int | None, channels: int | None) -> Images:
    """The images at `size` if that is given, and in colour if `channels` or the score asks for it."""
    x = repeated(jnp.asarray(x), channels)
    return for_score(score, _scaled(x, (size, size)) if size else x)


def as_given(states: Images, x: Images, *, clips: bool = True) -> Images:
    """Convert states in [-1, 1] to images with the size and the channels of x."""
    states = _scaled(states, x.shape[1:3])
    return grey_like(to_images(states) if clips else (states + 1) / 2, x)
