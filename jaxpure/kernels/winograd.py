"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray 2016) in XLA, for CPUs that lack the compiled kernel.

A 4x4 output tile costs 36 multiplications per channel pair instead of 144. The operation is a JAX primitive
so that the choice between it and XLA's convolution is made last, when `vmap` has given the true batch, and
so that its transpose is again a Winograd convolution; autodiff would emit slow strided scatters.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jaxpure.kernels.convolution import convolve, merging_batches

# Toom-Cook points, besides infinity. These round less in float32 than the usual 0, ±1, ±2.
POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])
# With fewer tiles, transforming the kernel costs more than the saved multiplications.
_MIN_TILES = 16
# In narrower layers the tile transforms cost more than the matrix products save.
_MIN_WIDTH = 64


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


_G = _evaluation(3)
_AT = _evaluation(4).T
_BT = np.linalg.inv(_evaluation(6)).T.round(12)


def transform_kernel(kernel: Float[np.ndarray, "3 3 cin cout"]) -> Float[np.ndarray, "36 cin cout"]:
    """G g Gᵀ for every channel pair, computed in float64 and rounded once. Run folders store its hash."""
    spectrum = np.kron(_G, _G) @ kernel.reshape(9, -1).astype(np.float64)
    return spectrum.astype(kernel.dtype).reshape(36, *kernel.shape[2:])


def _mix(matrix: np.ndarray, terms: Sequence[Array], axis: int) -> Array:
    """A small constant matrix times a list of arrays, written out so that XLA fuses it into one loop."""
    rows = [[float(c) * term for c, term in zip(row, terms, strict=True) if c] for row in matrix]
    return jnp.stack([sum(row[1:], row[0]) for row in rows], axis)


def _spectrum(kernel: Array, x: Array) -> Array:
    """G g Gᵀ. It seems to depend on x, or XLA would compute every layer's at the start and hold them all in memory."""
    late = jnp.where(jnp.isnan(x[0, 0, 0, 0]) & jnp.isnan(kernel), jnp.nan, kernel)
    return (np.kron(_G, _G).astype(kernel.dtype) @ late.reshape(9, -1)).reshape(36, *kernel.shape[2:])


def _plain(x: Array, kernel: Array, *, transposed: bool) -> Array:
    return convolve(x, kernel[::-1, ::-1].swapaxes(2, 3) if transposed else kernel)


def _tiled(x: Array, kernel: Array, *, transposed: bool) -> Array:
    n, h, w, c = x.shape
    if h % 4 or w % 4 or n * h * w < 16 * _MIN_TILES:
        return _plain(x, kernel, transposed=transposed)
    # Mirroring the kernel equals mirroring each tile going in and coming out, so one spectrum serves both.
    bt, at = (_BT[:, ::-1], _AT[::-1]) if transposed else (_BT, _AT)
    spectrum = _spectrum(kernel, x)
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = _mix(bt, [lax.slice_in_dim(x, i, i + h - 3, 4, axis=1) for i in range(6)], 0)
    x = _mix(bt, [lax.slice_in_dim(x, i, i + w - 3, 4, axis=3) for i in range(6)], 1)
    y = jnp.einsum("atk,ack->atc" if transposed else "atc,ack->atk", x.reshape(36, -1, c), spectrum)
    y = y.reshape(6, 6, n, h // 4, w // 4, -1)
    y = _mix(at, [y[:, j] for j in range(6)], 4)
    return _mix(at, list(y), 2).reshape(n, h, w, -1)


def _shape(x: Any, kernel: Any, *, transposed: bool) -> Any:
    return x.update(shape=(*x.shape[:3], kernel.shape[2 if transposed else 3]))


def _along_input(dx: Array, x: Array, kernel: Array, *, transposed: bool) -> Array:
    return _primitive.bind(dx, kernel, transposed=transposed)


def _along_kernel(dkernel: Array, x: Array, kernel: Array, *, transposed: bool) -> Array:
    return _plain(x, dkernel, transposed=transposed)


def _transpose(dy: Any, x: Any, kernel: Array, *, transposed: bool) -> tuple[Any, ...]:
    dx = _primitive.bind(ad.instantiate_zeros(dy), kernel, transposed=not transposed)
    return dx, None


_primitive = Primitive("winograd_convolution")
_primitive.def_impl(jax.jit(_tiled, static_argnames="transposed"))
_primitive.def_abstract_eval(_shape)
ad.defjvp(_primitive, _along_input, _along_kernel)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = merging_batches(_primitive, _plain)
mlir.register_lowering(_primitive, mlir.lower_fun(_plain, multiple_results=False))
mlir.register_lowering(_primitive, mlir.lower_fun(_tiled, multiple_results=False), platform="cpu")


def takes_winograd(kernel: Float[Array, "k k cin cout"], stride: int, padding: tuple[int, int] | None) -> bool:
    """Whether `winograd_convolve` computes a convolution of this form, and is faster for it."""
    return (len(kernel), stride, padding, kernel.dtype) == (3, 1, None, jnp.float32) and min(
        kernel.shape[2:]
    ) >= _MIN_WIDTH


def winograd_convolve(
    x: Float[Array, "batch h w cin"], kernel: Float[Array, "3 3 cin cout"]
) -> Float[Array, "batch h w cout"]:
    """Equal to `convolve(x, kernel)` up to rounding. The kernel is transformed in the program, at each call."""
    return _primitive.bind(x, kernel, transposed=False)
