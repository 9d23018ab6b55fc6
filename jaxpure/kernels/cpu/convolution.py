"""The fused convolution's passes on the CPU, for float32 kernels of 3x3 or 1x1 that keep the image's size."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpure.kernels.cpu.library import call
from jaxpure.kernels.normalization import ACTIVATIONS, Features, Normalized
from jaxpure.kernels.plain_fused import Filter, Operands, activation_tangent
from jaxpure.kernels.platforms import Passes
from jaxpure.protocols import Images


def _shapes(x: Images, channels: int) -> list[tuple[int, ...]]:
    return [(*x.shape[:3], channels), (len(x), 2, channels)]


def _options(x: Normalized, weights: Filter) -> dict[str, Any]:
    return {"activation": np.int32(list(ACTIVATIONS).index(x.activation)), "scale": np.float32(weights.scale)}


def _forward(operands: Operands, weights: Filter) -> Features:
    x, bias, residual = operands
    arrays = (x.x, weights.kernel, x.gain, x.shift, weights.gain, bias, residual)
    shapes = _shapes(x.x, weights.kernel.shape[3])
    return Features(*call("jaxpure_forward", shapes, *arrays, **_options(x, weights), relu=weights.relu))


def _tangent(images: tuple[Normalized, Normalized], weights: Filter) -> Images:
    """XLA computes the activation's derivative, and the forward kernel convolves it."""
    return _forward(Operands(Normalized(activation_tangent(*images))), dataclasses.replace(weights, relu=False)).values


def _backward(images: tuple[Normalized, Images], weights: Filter) -> Normalized:
    primal, cotangent = images
    gain: Array | None = None if weights.gain is None else jnp.tile(weights.gain, (len(cotangent), 1))
    shift = None if gain is None else jnp.zeros_like(gain)
    x = None if primal.gain is None and primal.activation == "none" else primal.x
    arrays = (cotangent, weights.kernel, gain, shift, x, primal.gain, primal.shift)
    to_x, sums = call("jaxpure_backward", _shapes(cotangent, primal.x.shape[3]), *arrays, **_options(primal, weights))
    to_shift, to_gain = (None, None) if primal.gain is None else jnp.unstack(sums, axis=1)
    return Normalized(to_x, to_gain, to_shift, primal.activation)


PASSES = Passes(_forward, _tangent, _backward)
