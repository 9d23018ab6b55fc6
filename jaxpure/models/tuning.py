"""Preparing a float32 network for inference at a given precision on the current device."""

from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxpure.errors import choose
from jaxpure.kernels.attention import attend_cudnn, attend_fused, takes_cudnn
from jaxpure.kernels.cpu import library
from jaxpure.kernels.fused import takes_kernel
from jaxpure.kernels.normalization import group_norm
from jaxpure.kernels.winners import chosen_kernels
from jaxpure.kernels.winograd import takes_winograd, transform_kernel
from jaxpure.models.blocks import Attention, ResBlock, TimeMLP
from jaxpure.models.layers import Conv, GroupNorm, Linear, TokenMatrix
from jaxpure.models.precisions import PRECISIONS

_Tree = TypeVar("_Tree")
_Network = TypeVar("_Network", bound=nnx.Module)


def _modules(tree: Any) -> Iterator[nnx.Module]:
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module)):
        if isinstance(leaf, nnx.Module):
            yield from (module for _, module in nnx.iter_modules(leaf))


def cast_layers(network: nnx.Module, precision: str) -> None:
    """Round the weights of convolutions and dense layers in place, except those of the time embedding."""
    layers = list(_modules(network))
    kept = {id(layer) for m in layers if isinstance(m, TimeMLP) for layer in (m.dense1, m.dense2)}
    for layer in layers:
        if isinstance(layer, Linear) and id(layer) not in kept:
            for weight in (layer.kernel, layer.bias):
                if weight is not None:
                    weight.set_value(weight.get_value().astype(precision))


def tuned(network: _Network, precision: str = "float32", kernels: Collection[str] | None = None) -> _Network:
    """A copy whose convolutions and dense layers run in `precision`, on the fastest path for this device.

    Normalisation statistics and the time embedding stay float32. `kernels` replaces `chosen_kernels`. No array is
    derived from the weights, so any later edit of them takes effect.
    """
    precision = choose("precision", precision, PRECISIONS)
    if kernels is None:
        kernels = chosen_kernels(precision)
    network = nnx.clone(network)
    cast_layers(network, precision)
    for layer in list(_modules(network)):
        if isinstance(layer, GroupNorm) and "pallas-norm" in kernels:
            from jaxpure.kernels.pallas_norm import pallas_group_norm  # Pallas is slow to import.

            layer.function = pallas_group_norm
        if isinstance(layer, Attention) and "cudnn-attention" in kernels and precision != "float32":
            head_width = layer.out.kernel.shape[0] // layer.heads
            layer.function = attend_cudnn if takes_cudnn(head_width) else layer.function
        if isinstance(layer, Attention | ResBlock):
            layer.splits_products = "split-products" in kernels
        if isinstance(layer, Attention) and "fused-cpu" in kernels and precision == "float32":
            layer.function = attend_fused
        if precision == "float32":
            for linear in _layers_on_images(layer):
                linear.fast_path = _fast_path(linear, kernels)
    return network


def _layers_on_images(layer: nnx.Module) -> list[Linear]:
    if isinstance(layer, Attention):
        return [layer.qkv, layer.out]
    return [layer] if isinstance(layer, Conv | TokenMatrix) else []


def _fast_path(layer: Linear, kernels: Collection[str]) -> str | None:
    kernel, form = layer.square_kernel, (layer.stride, layer.padding)
    if "fused-cpu" in kernels and takes_kernel(len(kernel), *form):
        return "fused-cpu"
    return "winograd" if "winograd" in kernels and takes_winograd(kernel, *form) else None


def with_hashed_arrays(networks: _Tree) -> _Tree:
    """A copy of a pytree, with the arrays whose hash identifies it in a run folder.

    These are its leaves, and the transformed kernel of each layer that would use Winograd without the CPU kernel.
    """
    networks = jax.tree.map(lambda leaf: leaf, networks)
    for layer in _modules(networks):
        if isinstance(layer, Linear) and layer.fast_path and _fast_path(layer, ("winograd",)):
            layer.spectrum = nnx.data(transform_kernel(np.asarray(layer.square_kernel)))  # type: ignore[attr-defined]
    return networks


def kernels_in(networks: Any) -> list[str]:
    """The fast paths that the networks in a pytree use, under the names that `tuned` accepts."""
    found = set()
    for layer in _modules(networks):
        if isinstance(layer, Linear) and layer.fast_path == "fused-cpu":
            found.add(f"fused-cpu ({library.load()})")
        if isinstance(layer, Linear) and layer.fast_path == "winograd":
            found.add("winograd")
        if isinstance(layer, Attention) and layer.function is attend_cudnn:
            found.add("cudnn-attention")
        if isinstance(layer, GroupNorm) and layer.function is not group_norm:
            found.add("pallas-norm")
        if isinstance(layer, Attention | ResBlock) and layer.splits_products:
            found.add("split-products")
    return sorted(found)


def refuse_idle_cudnn(networks: Any, kernels: Collection[str]) -> None:
    """Refuse to time cuDNN's attention if no layer uses it. It could otherwise be chosen without having run."""
    if "cudnn-attention" in kernels and "cudnn-attention" not in kernels_in(networks):
        raise NotImplementedError("on this GPU, cuDNN does not support any of this network's attention heads")
