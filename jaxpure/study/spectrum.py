"""Splitting an image's energy by spatial frequency."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

BANDS = 8
BAND_EDGES = np.append(np.arange(BANDS) / (2 * BANDS), np.sqrt(0.5))
"""The bands' edges, in cycles per pixel. The last band reaches the corners of the spectrum."""


def band_masks(height: int, width: int) -> Bool[np.ndarray, "bands h w"]:
    """The Fourier coefficients whose radial frequency lies in each band."""
    radius = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width))
    return np.digitize(radius, BAND_EDGES[1:-1]) == np.arange(BANDS)[:, None, None]


def band_energies(x: Float[Array, "... h w c"]) -> Float[Array, "... bands"]:
    """The squared norm of x's projection on each band; they sum to ‖x‖²."""
    power = jnp.square(jnp.abs(jnp.fft.fft2(x, axes=(-3, -2), norm="ortho"))).sum(-1)
    return (power[..., None, :, :] * band_masks(*x.shape[-3:-1])).sum((-2, -1))
