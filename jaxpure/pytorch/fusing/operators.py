"""The operators that rewriting puts into a program. Each equals the calls that it replaces, up to rounding."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.kernels.depthwise import Depthwise, convolve_depthwise
from jaxpure.kernels.general_convolution import Geometry
from jaxpure.kernels.layer_norm import Affine, layer_norm
from jaxpure.kernels.normalization import Normalized
from jaxpure.kernels.plain_fused import Filter, Operands
from jaxpure.kernels.token_attention import Scoring, attend_tokens
from jaxpure.pytorch.operators.layers import kernel_of
from jaxpure.pytorch.values import Convolving, Stored, Value, channels_last, plain, shape_of


def _pointwise(x: Normalized, weight: Value, bias: Value | None) -> Convolving:
    """A 1x1 convolution, whose matrix has a row for each tap and input channel of the weight."""
    kernel = kernel_of(weight).reshape(1, 1, x.x.shape[3], -1)
    return Convolving(Operands(x, None if bias is None else plain(bias)[None]), Filter(kernel, fast_path="fused-cpu"))


def _linear(x: Value, activation: str, weight: Value, bias: Value | None, shape: Sequence[int]) -> Array:
    tokens = Normalized(plain(x).reshape(1, 1, -1, shape_of(weight)[1]), activation=activation)
    return _pointwise(tokens, weight, bias).array.reshape(shape)


def _patches(x: Value, weight: Value, bias: Value | None) -> Convolving:
    """A convolution whose patches tile the image, as a linear layer over them."""
    (batch, channels, height, width), (down, across) = shape_of(x), shape_of(weight)[2:]
    grid = (batch, height // down, width // across)
    patches = channels_last(x).reshape(*grid[:2], down, grid[2], across, channels).swapaxes(2, 3)
    return _pointwise(Normalized(patches.reshape(*grid, -1)), weight, bias)


def _depthwise(
    x: Value, weight: Value, bias: Value | None, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Stored:
    geometry = Geometry(tuple(stride), tuple((pad, pad) for pad in padding), (1, 1), tuple(dilation))
    return Stored(convolve_depthwise(channels_last(x), Depthwise(kernel_of(weight), plain(bias), geometry)))


def _layer_norm(x: Value, weight: Value | None, bias: Value | None, epsilon: float) -> Array:
    x = plain(x)
    scale = jnp.ones_like(x, shape=x.shape[-1:]) if weight is None else plain(weight)
    return layer_norm(x, Affine(scale, jnp.zeros_like(scale) if bias is None else plain(bias), epsilon))


def _qkv(query: Value, key: Value, value: Value, key_is_transposed: bool, heads: int) -> Array:
    parts = (plain(query), plain(key).mT if key_is_transposed else plain(key), plain(value))
    return jnp.stack([part.reshape(-1, heads, *part.shape[-2:]).swapaxes(1, 2) for part in parts], axis=2)


def _bias(mask: Value) -> Array:
    mask = plain(mask)
    return jnp.where(mask, 0.0, -jnp.inf) if mask.dtype == bool else mask


def _attention(
    qkv: Value, heads: int, scale: float, terms: Sequence[tuple[Value, Sequence[int]]], shape: Sequence[int]
) -> Array:
    positions, width = shape[-2:]
    qkv = plain(qkv).reshape(-1, positions, 3, heads, width)
    biases = [jnp.broadcast_to(plain(term), own).reshape(-1, positions, positions) for term, own in terms]
    bias = functools.reduce(jnp.add, biases).astype(qkv.dtype) if biases else None
    return attend_tokens(qkv, Scoring(bias, scale)).swapaxes(1, 2).reshape(shape)


FUSED_OPERATORS: dict[str, Callable[..., Value]] = {
    "fused.linear": _linear,
    "fused.patches": _patches,
    "fused.depthwise": _depthwise,
    "fused.layer_norm": _layer_norm,
    "fused.qkv": _qkv,
    "fused.bias": _bias,
    "fused.attention": _attention,
}
