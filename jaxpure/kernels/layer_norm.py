"""Normalisation of the last axis."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxpure.kernels.cpu.library import call, passes_of
from jaxpure.kernels.normalization import standardized
from jaxpure.kernels.platforms import with_kernels
from jaxpure.protocols import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Affine:
    """The weights of a layer norm, and what it adds to the variance."""

    scale: Float[Array, " width"]
    bias: Float[Array, " width"]
    epsilon: float = static()


def _plain(x: Float[Array, "batch *tokens width"], weights: Affine) -> Float[Array, "batch *tokens width"]:
    return standardized(x, (-1,), weights.epsilon) * weights.scale + weights.bias


def _on_the_cpu(which: np.int32, x: Array, change: Array | None, weights: Affine) -> Array:
    options = {"which": which, "epsilon": np.float32(weights.epsilon)}
    return call("jaxpure_layer_norm", [x.shape], x, change, weights.scale, weights.bias, **options)[0]


layer_norm = with_kernels("layer_norm", _plain, {"cpu": passes_of(_on_the_cpu)}, lambda x, _: x)
"""(x - mean) / √(variance + epsilon) · scale + bias, along the last axis."""
