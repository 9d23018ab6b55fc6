"""Preparing a float32 network for inference at a given precision on the current device."""

from collections.abc import Collection
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpure.errors import choose
from jaxpure.kernels.winograd import transform_kernel
from jaxpure.models.blocks import Attention, TimeMLP
from jaxpure.models.layers import Conv, Dense, GroupNorm

PRECISIONS = ("float32", "bfloat16", "float16")
# In narrower layers the tile transforms cost more than the matrix products save.
_WINOGRAD_MIN_WIDTH = 64

_Network = TypeVar("_Network", bound=nnx.Module)


def tuned(network: _Network, precision: str = "float32", kernels: Collection[str] | None = None) -> _Network:
    """A copy whose convolutions and dense layers run in `precision`, on the fastest path for this device.

    Normalisation statistics and the time embedding stay float32. `kernels` replaces the device's default
    choice among "winograd", "cudnn-attention" and "pallas-norm"; one is a default only where it was measured to win.
    """
    if kernels is None:
        kernels = ("winograd",) if jax.default_backend() == "cpu" else ()
    precision = choose("precision", precision, PRECISIONS)
    network = nnx.clone(network)
    layers = [module for _, module in nnx.iter_modules(network)]
    kept = {id(layer) for m in layers if isinstance(m, TimeMLP) for layer in (m.dense1, m.dense2)}
    for layer in layers:
        if isinstance(layer, Conv | Dense) and id(layer) not in kept:
            for weight in (layer.kernel, layer.bias):
                if weight is not None:
                    weight.set_value(weight.get_value().astype(precision))
        if isinstance(layer, GroupNorm) and "pallas-norm" in kernels:
            from jaxpure.kernels.pallas_norm import pallas_group_norm  # Pallas is slow to import.

            layer.function = pallas_group_norm
        if isinstance(layer, Attention):
            layer.cudnn = "cudnn-attention" in kernels and precision != "float32"
        if isinstance(layer, Conv) and "winograd" in kernels and precision == "float32" and _suits_winograd(layer):
            layer.spectrum = jnp.asarray(transform_kernel(np.asarray(layer.kernel.get_value())))
    return network


def _suits_winograd(layer: Conv) -> bool:
    size, _, cin, cout = layer.kernel.shape
    plain = size == 3 and layer.stride == 1 and layer.padding is None
    return plain and min(cin, cout) >= _WINOGRAD_MIN_WIDTH
