"""Convolutions, normalisation, matrix products and attention."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.kernels.convolution import exact
from jaxpure.kernels.general_convolution import Geometry, convolve_generally
from jaxpure.kernels.normalization import Features, Normalized, group_norm, standardized
from jaxpure.kernels.plain_fused import Filter, Operands
from jaxpure.pytorch.values import (
    Convolving,
    Normalizing,
    Stored,
    Value,
    Weight,
    channels_last,
    kernel_axes,
    plain,
    shape_of,
)


def kernel_of(weight: Value) -> Array:
    """The weight as (..., in, out). A parameter is rounded to its precision; a fixed or computed filter is not."""
    if isinstance(weight, Weight):
        return weight.layer.kernel.get_value().astype(weight.precision)
    return plain(weight).transpose(kernel_axes(len(shape_of(weight))))


def _our_convolution(x: Value, weight: Value, bias: Value | None, stride: int, padding: int) -> Convolving:
    kernel = kernel_of(weight)
    sides = None if padding == len(kernel) // 2 else (padding, padding)
    weights = Filter(kernel, None, weight.layer.fast_path if isinstance(weight, Weight) else None, stride, sides)
    read = x.input if isinstance(x, Normalizing) else Normalized(channels_last(x))
    return Convolving(Operands(read, None if bias is None else plain(bias)[None]), weights)


def _convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    sides = shape_of(weight)[2:]
    rank = len(sides)
    stride, padding, dilation, output_padding = (
        tuple(each) * (rank // len(each)) for each in (stride, padding, dilation, output_padding)
    )
    geometry, kernel = Geometry(stride, tuple((pad, pad) for pad in padding), (1,) * rank, dilation), kernel_of(weight)
    if geometry.is_plain and not transposed and groups == 1 and padding[0] < sides[0] == sides[1]:
        return _our_convolution(x, weight, bias, stride[0], padding[0])
    if transposed:
        # It is the convolution of the input, spread out by the stride, with the mirrored kernel.
        grouped = jnp.flip(kernel, range(rank)).reshape(*kernel.shape[:-1], groups, -1)
        kernel = grouped.swapaxes(-1, -3).reshape(*sides, grouped.shape[-1], -1)
        margins = [(side - 1) * gap - pad for side, gap, pad in zip(sides, dilation, padding, strict=True)]
        pads = tuple((margin, margin + more) for margin, more in zip(margins, output_padding, strict=True))
        geometry = Geometry((1,) * rank, pads, stride, dilation)
    x = channels_last(x)
    y = convolve_generally(x.astype(kernel.dtype), kernel, geometry).astype(x.dtype)
    return Stored(y if bias is None else y + plain(bias))


def _scaled(x: Value, gain: Array, shift: Array) -> Value:
    """x · gain + shift, by channel."""
    if isinstance(x, Convolving) and x.operands.residual is None and x.weights.gain is None and not x.weights.relu:
        bias = shift[None] if x.operands.bias is None else x.operands.bias * gain + shift
        return Convolving(x.operands._replace(bias=bias), dataclasses.replace(x.weights, gain=gain))
    if len(shape_of(x)) == 4:
        return Normalizing(Normalized(channels_last(x), gain[None], shift[None]))
    return Stored(channels_last(x) * gain + shift)


def _affine(x: Array, weight: Value | None, bias: Value | None) -> Array:
    x = x if weight is None else x * plain(weight)
    return x if bias is None else x + plain(bias)


def _batch_norm(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, momentum: float, epsilon: float
) -> tuple[Value]:
    gain = _affine(jax.lax.rsqrt(plain(variance) + epsilon), weight, None)
    return (_scaled(x, gain, _affine(-plain(mean), gain, bias)),)


def _instance_norm(
    x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, epsilon: float
) -> tuple[Value]:
    """Instance norm, which PyTorch writes as a batch norm without stored statistics, with the images as channels."""
    x = channels_last(x)
    return (Stored(_affine(standardized(x, range(x.ndim - 1), epsilon), weight, bias)),)


def _group_norm(
    x: Value, weight: Value | None, bias: Value | None, n: int, c: int, pixels: int, groups: int, epsilon: float
) -> tuple[Value]:
    x = x.stored if isinstance(x, Convolving) else x
    if isinstance(x, Stored) and x.sums is not None:
        scale = _affine(jnp.ones((1, c), x.array.dtype), weight, None)
        shift = _affine(jnp.zeros((1, c), x.array.dtype), None, bias)
        features = Features(x.array, x.sums)
        return (Normalizing(group_norm(features, scale, shift, groups=groups, epsilon=epsilon, silu=False)),)
    x = channels_last(x)
    normal = standardized(x.reshape(n, pixels, groups, -1), (1, 3), epsilon).reshape(x.shape)
    return (Stored(_affine(normal, weight, bias)),)


def _layer_norm(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, epsilon: float
) -> tuple[Array]:
    return (_affine(standardized(plain(x), range(-len(shape), 0), epsilon), weight, bias),)


def _product(a: Value, b: Value) -> Array:
    return jnp.matmul(plain(a), plain(b), precision=jax.lax.Precision.HIGHEST)


def _linear(x: Value, weight: Value, bias: Value | None) -> Array:
    """A linear layer. It is rounded only over tokens, since over one vector it costs next to nothing."""
    x = plain(x)
    kernel = kernel_of(weight) if x.ndim > 2 and len(shape_of(weight)) == 2 else plain(weight).T
    return _affine(jnp.matmul(x.astype(kernel.dtype), kernel, precision=exact(kernel)).astype(x.dtype), None, bias)


def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Array:
    if dropout:
        raise NotImplementedError("attention with dropout is not supported.")
    query, key, value, mask = map(plain, (query, key, value, mask))
    if enable_gqa:
        key, value = (jnp.repeat(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    logits = _product(query * (query.shape[-1] ** -0.5 if scale is None else scale), key.mT)
    mask = jnp.tril(jnp.ones(logits.shape[-2:], bool)) if is_causal else mask
    if mask is None:
        return _product(jax.nn.softmax(logits), value)
    if mask.dtype != bool:
        logits, mask = logits + mask, mask > -jnp.inf
    return _product(jax.nn.softmax(logits, where=mask), value)


ROWS: dict[str, Callable[..., Value]] = {
    "convolution": _convolution,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats": _instance_norm,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "mm bmm": _product,
    "addmm": lambda bias, a, b, *, beta, alpha: alpha * _product(a, b) + (beta * plain(bias) if beta else 0),
    "linear": _linear,
    "scaled_dot_product_attention": _attention,
}
