"""A convolution in which each channel has a kernel of its own."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxpure.kernels.cpu.library import BACKWARD, FORWARD, call, passes_of
from jaxpure.kernels.general_convolution import Geometry, convolve_generally
from jaxpure.kernels.platforms import with_kernels
from jaxpure.protocols import Images, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Depthwise:
    """The weights of a depthwise convolution, and where it applies them."""

    kernel: Float[Array, "taps_down taps_across 1 c"]
    bias: Float[Array, " c"] | None
    geometry: Geometry = static()


def _plain(x: Images, weights: Depthwise) -> Images:
    y = convolve_generally(x, weights.kernel, weights.geometry)
    return y if weights.bias is None else y + weights.bias


def _output_shape(x: Any, weights: Depthwise) -> tuple[int, ...]:
    stride, padding, spread, dilation = map(np.array, weights.geometry)
    spans = (np.array(x.shape[1:3]) - 1) * spread + padding.sum(1)
    sides = (spans - (np.array(weights.kernel.shape[:2]) - 1) * dilation) // stride + 1
    return (x.shape[0], *sides.tolist(), x.shape[3])


def _on_the_cpu(which: np.int32, x: Array, change: Array | None, weights: Depthwise) -> Array:
    """The transpose is a convolution too: its kernel is mirrored, and stride and spread change places."""
    stride, padding, spread, dilation = map(np.array, weights.geometry)
    kernel, before, shape = weights.kernel, padding[:, 0], _output_shape(x, weights)
    if which == BACKWARD:
        kernel, before, shape = kernel[::-1, ::-1], (np.array(kernel.shape[:2]) - 1) * dilation - before, x.shape
        stride, spread = spread, stride
    operands = (x, kernel, weights.bias) if which == FORWARD else (change, kernel, None)
    geometry = np.concatenate([stride, before, spread, dilation], dtype=np.int64)
    return call("jaxpure_depthwise", [shape], *operands, geometry=geometry)[0]


convolve_depthwise = with_kernels(
    "depthwise", _plain, {"cpu": passes_of(_on_the_cpu)}, lambda x, weights: x.update(shape=_output_shape(x, weights))
)
"""Cross-correlate each channel of NHWC images with its kernel, and add its bias."""
