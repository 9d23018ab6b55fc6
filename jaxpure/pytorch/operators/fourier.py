"""Fourier transforms, and making and splitting complex numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpure.pytorch.operators.elementwise import absolute, angle_of_point
from jaxpure.pytorch.values import Value, on_arrays

_FORWARD_NORMS = ("backward", "ortho", "forward")
"""NumPy's names for ATen's codes 0, 1 and 2, which divide a transform of n values by 1, √n and n."""
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


def _of_complex(x: Array, dims: Sequence[int], norm: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dims, norm=_FORWARD_NORMS[norm])
    return jnp.fft.ifftn(x, axes=dims, norm=_INVERSE_NORMS[norm])


def _of_real(x: Array, dims: Sequence[int], norm: int, one_sided: bool) -> Array:
    return (jnp.fft.rfftn if one_sided else jnp.fft.fftn)(x, axes=dims, norm=_FORWARD_NORMS[norm])


def _to_real(x: Array, dims: Sequence[int], norm: int, length: int) -> Array:
    """The inverse of a one-sided transform.

    Devices disagree on a spectrum that no real signal has, so the imaginary parts that must be zero are dropped first.
    """
    *others, last = dims
    x = jnp.moveaxis(jnp.fft.ifftn(x, axes=others, norm=_INVERSE_NORMS[norm]) if others else x, last, -1)
    is_own_mirror = 2 * jnp.arange(x.shape[-1]) % length == 0
    signal = jnp.fft.irfft(jnp.where(is_own_mirror, x.real, x), length, norm=_INVERSE_NORMS[norm])
    return jnp.moveaxis(signal, -1, last)


def _angle(x: Array) -> Array:
    return angle_of_point(x.imag, x.real) if jnp.iscomplexobj(x) else jnp.where(x < 0, jnp.pi, 0.0)


def _direction(x: Array) -> Array:
    """x / |x|, and 0 at 0."""
    return jnp.where(x == 0, 0, x / jnp.where(x == 0, 1, absolute(x))) if jnp.iscomplexobj(x) else jnp.sign(x)


def _complex(real: Array, imaginary: Array) -> Array:
    return jax.lax.complex(*jnp.broadcast_arrays(real, imaginary))


_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "_fft_c2c": _of_complex,
    "_fft_r2c": _of_real,
    "_fft_c2r": _to_real,
    "fft_fftfreq": np.fft.fftfreq,
    "fft_rfftfreq": np.fft.rfftfreq,
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "view_as_complex": lambda x: _complex(x[..., 0], x[..., 1]),
    "complex": _complex,
    "polar": lambda size, angle: _complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    "angle": _angle,
    "sgn": _direction,
    "_conj _conj_physical": jnp.conj,
    "_neg_view": jnp.negative,
}
ROWS: dict[str, Callable[..., Value]] = {names: on_arrays(function) for names, function in _ON_ARRAYS.items()}
