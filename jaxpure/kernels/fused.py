"""Normalise, activate, convolve and add as one operation, and its derivatives.

A platform's kernel supplies the passes that `plain_fused` defines, and joins `_KERNELS`. It then serves values and
derivatives of any order along the images. Weight gradients use the plain version.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxpure.kernels import plain_fused
from jaxpure.kernels.cpu import convolution as cpu
from jaxpure.kernels.normalization import Features, Normalized
from jaxpure.kernels.plain_fused import Filter, Operands, add_terms
from jaxpure.kernels.platforms import Passes, per_platform, with_zeros
from jaxpure.kernels.slope import through_activation
from jaxpure.protocols import Images

_KERNELS = {"cpu": cpu.PASSES}


def _output(normalized: Any, weights: Filter) -> Any:
    x, (cin, cout) = normalized.x, weights.kernel.shape[2:]
    if x.shape[3] != cin:  # Padding would hide it from the kernel.
        raise TypeError(f"The convolution needs {cin} input channels, not {x.shape[3]}.")
    return x.update(shape=(*x.shape[:3], cout))


def _features(operands: Operands, weights: Filter) -> Features:
    y = _output(operands.input, weights)
    return Features(y, y.update(shape=(y.shape[0], 2, y.shape[3])))


def _without_activation(primal: Normalized) -> Normalized:
    """An input at which the operation is the bare convolution, and so has the same derivative as anywhere else."""
    return Normalized(jnp.zeros_like(primal.x))


def _tangent_in_parts(images: tuple[Normalized, Normalized], weights: Filter) -> Images:
    change = Normalized(plain_fused.activation_tangent(*images))
    return _passes.tangent((_without_activation(images[0]), change), weights)


def _backward_in_parts(images: tuple[Normalized, Images], weights: Filter) -> Normalized:
    """The kernel transposes the convolution, which is linear. Only the activation has a second derivative."""
    primal, cotangent = images
    return through_activation(primal, _passes.backward((_without_activation(primal), cotangent), weights).x)


_IN_PARTS = {"tangent": _tangent_in_parts, "backward": _backward_in_parts}
_passes: Passes = per_platform("fused", plain_fused.PASSES, _KERNELS, _features, _output, _IN_PARTS)


@jax.custom_jvp
def _differentiable(operands: Operands, weights: Filter) -> Features:
    return _passes.forward(operands, weights)


def _jvp(primals: tuple[Operands, Filter], tangents: tuple[Operands, Filter]) -> tuple[Features, Features]:
    operands, weights = primals
    tangents, weights_move = with_zeros(tangents, tangents[1])
    if weights_move:
        return jax.jvp(plain_fused.forward, primals, tangents)
    y, change = _differentiable(operands, weights), tangents[0]
    bias, residual = jax.tree.map(lambda term: term * weights.scale, (change.bias, change.residual))
    dy = add_terms(_passes.tangent((operands.input, change.input), weights), bias, residual)
    if weights.relu:
        dy = jnp.where(y.values > 0, dy, 0)
    return y, Features(dy, jnp.stack([dy.sum((1, 2)), 2 * (y.values * dy).sum((1, 2))], axis=1))


_differentiable.defjvp(_jvp, symbolic_zeros=True)


def takes_kernel(size: int, stride: int, padding: tuple[int, int] | None) -> bool:
    """Whether a convolution of this form can run on a platform's kernel."""
    if stride == 2:
        return size == 3 and padding in (None, (1, 1), (0, 1))
    return stride == 1 and size in (1, 3) and padding is None


def _strided(operands: Operands, weights: Filter) -> Images:
    """A stride-2 convolution as every second pixel of the stride-1 one. Winograd's saving pays for the rest."""
    whole = fused_convolve(operands, dataclasses.replace(weights, stride=1, padding=None)).values
    start = 1 if weights.padding == (0, 1) else 0
    return jax.lax.slice(whole, (0, start, start, 0), whole.shape, (1, 2, 2, 1))


@jax.jit
def fused_convolve(operands: Operands, weights: Filter) -> Features:
    """(convolve(activation(x · gain + shift)) · gain + bias + residual) · scale, and the next norm's sums.

    In float32, weights on the "fused-cpu" path use the platform's kernel. All others use `plain_fused.forward`.
    """
    x = operands.input.x
    single = all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((operands, weights)))
    fast = weights.fast_path == "fused-cpu" and takes_kernel(len(weights.kernel), weights.stride, weights.padding)
    if not fast or not single or not x.size or (weights.stride > 1 and operands.residual is not None):
        return plain_fused.forward(operands, weights)
    if weights.stride > 1:
        return Features.of(_strided(operands, weights))
    return _differentiable(jax.tree.map(lambda a: jnp.broadcast_to(a, (len(x), *a.shape[1:])), operands), weights)
