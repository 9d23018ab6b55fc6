"""What "normalise, activate, convolve, add" computes, in plain JAX. Every platform's kernel must equal it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.kernels.convolution import convolve, exact
from jaxpure.kernels.normalization import Features, Normalized, PerChannel
from jaxpure.kernels.platforms import Passes
from jaxpure.kernels.winograd import takes_winograd, winograd_convolve
from jaxpure.protocols import Images, static


class Operands(NamedTuple):
    """The operands of the fused convolution that differ from image to image."""

    input: Normalized
    bias: PerChannel | None = None
    residual: Images | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Filter:
    """The weights. `fast_path` is "fused-cpu" or "winograd", which is used where the convolution's form allows."""

    kernel: Float[Array, "k k cin cout"]
    gain: Float[Array, " cout"] | None = None
    fast_path: str | None = static(None)
    stride: int = static(1)
    padding: tuple[int, int] | None = static(None)
    scale: float = static(1.0)
    relu: bool = static(False)


def forward(operands: Operands, weights: Filter) -> Features:
    """(convolve(input) · gain + bias + residual) · scale, then ReLU if asked, in the type of the kernel."""
    kernel = weights.kernel
    x = operands.input.values.astype(kernel.dtype)
    if weights.fast_path == "winograd" and takes_winograd(kernel, weights.stride, weights.padding):
        y = winograd_convolve(x, kernel)
    elif kernel.shape[0] == weights.stride == 1:
        y = jnp.matmul(x, kernel[0, 0], precision=exact(x))
    else:
        y = convolve(x, kernel, weights.stride, weights.padding)
    if weights.gain is not None:
        y = y * weights.gain
    terms = (y, operands.bias, operands.residual)
    # cuDNN can scale each term inside its convolution. Scaling their sum would write the images once more.
    y = add_terms(*(terms if weights.scale == 1 else jax.tree.map(lambda term: term * weights.scale, terms)))
    return Features.of((jax.nn.relu(y) if weights.relu else y).astype(kernel.dtype))


def add_terms(y: Images, bias: PerChannel | None, residual: Images | None) -> Images:
    """Return y + bias + residual, leaving out the terms that are None."""
    y = y if bias is None else y + bias[:, None, None]
    return y if residual is None else y + residual


def activation_tangent(primal: Normalized, change: Normalized) -> Images:
    """The tangent of `primal.values`, given the tangents of its x, gain and shift."""
    return jax.jvp(lambda normalized: normalized.values, (primal,), (change,))[1]


def _linear(x: Images, weights: Filter) -> Images:
    return forward(Operands(Normalized(x)), dataclasses.replace(weights, relu=False)).values


def _tangent(images: tuple[Normalized, Normalized], weights: Filter) -> Images:
    return _linear(activation_tangent(*images), weights)


def _backward(images: tuple[Normalized, Images], weights: Filter) -> Normalized:
    primal, cotangent = images
    return jax.vjp(lambda normalized: _linear(normalized.values, weights), primal)[1](cotangent)[0]


PASSES = Passes(forward, _tangent, _backward)
"""The plain passes. They differentiate the output before its ReLU, with respect to `Operands.input`."""
