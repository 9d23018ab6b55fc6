"""Arithmetic, comparisons and activations. At a kink, each has the derivative that PyTorch gives it."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array

from jaxpure.kernels.normalization import ACTIVATIONS, Normalized
from jaxpure.pytorch.operators.exact import true_divide
from jaxpure.pytorch.values import ChannelsLast, Convolving, Layout, Normalizing, Value, channels_last, shape_of


def _elementwise(function: Callable[..., Any]) -> Callable[..., Value]:
    def apply(*arguments: Value, **options: Any) -> Value:
        layout = Layout.of(*(argument for argument in arguments if argument is not None))
        return layout.value(function(*(a if a is None else layout.array(a) for a in arguments), **options))

    return apply


def _fused_add(conv: Value, term: Value) -> Convolving | None:
    """Fuse conv + term into one operation, if the term can be the convolution's bias or residual."""
    if not isinstance(conv, Convolving) or conv.weights.relu or not shape_of(term):
        return None
    operands, (_, channels, *_) = conv.operands, shape_of(conv)
    if shape_of(term) in ((channels, 1, 1), (1, channels, 1, 1)):
        bias = Layout.of(conv).array(term)[:, 0, 0]
        operands = operands._replace(bias=bias if operands.bias is None else operands.bias + bias)
    elif shape_of(term) == shape_of(conv) and operands.residual is None and conv.weights.stride == 1:
        operands = operands._replace(residual=channels_last(term))
    else:
        return None
    return Convolving(operands, conv.weights)


def _add(a: Value, b: Value, *, alpha: float = 1) -> Value:
    if alpha != 1:
        return _elementwise(lambda a, b: a + alpha * b)(a, b)
    return _fused_add(a, b) or _fused_add(b, a) or _elementwise(jnp.add)(a, b)


def _subtract(a: Array, b: Array, alpha: float = 1) -> Array:
    return jnp.subtract(a, b if alpha == 1 else alpha * b)


def _activation(name: str) -> Callable[[Value], Value]:
    """The operator for an activation that the fused convolution can apply."""

    def activate(x: Value) -> Value:
        if isinstance(x, Convolving) and name == "relu":
            return Convolving(x.operands, dataclasses.replace(x.weights, relu=True))
        if isinstance(x, Normalizing) and x.input.activation == "none":
            return Normalizing(dataclasses.replace(x.input, activation=name))
        if isinstance(x, ChannelsLast) and x.array.ndim == 4 and x.array.dtype == jnp.float32:
            return Normalizing(Normalized(x.array, activation=name))
        return _elementwise(ACTIVATIONS[name])(x)

    return activate


@functools.cache
def _slope_at_a_bound(by_tensor: bool) -> float:
    """The derivative of a clamp at its bound: 1 in PyTorch 2.13; in 2.14, 0, or ½ if the bound is a tensor."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(x.clamp(min=x.detach() if by_tensor else 0), x)[0])


def _clamp(x: Array, low: Any, high: Any) -> Array:
    for bound, is_beyond in ((low, operator.lt), (high, operator.gt)):
        if bound is not None:
            slope = _slope_at_a_bound(isinstance(bound, jax.Array)) if jnp.issubdtype(x.dtype, jnp.floating) else 1
            at_bound = slope * x + (1 - slope) * bound if slope else bound
            inside = x if slope == 1 else jnp.where(x == bound, at_bound, x)
            x = jnp.where(is_beyond(x, bound), bound, inside)
    return x


def absolute(x: Array) -> Array:
    """|x|, whose derivative at 0 is 0. It avoids `sign`, which the straight-through gradient treats as the identity."""
    return jnp.where(x == 0, jnp.zeros_like(x.real), jnp.abs(x))


def _hardtanh(x: Array, low: float, high: float) -> Array:
    """A clamp whose gradient is 0 at the bounds."""
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _divide(divide: Callable[..., Array], a: Array, b: Array, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(a, b)
    return jnp.trunc(divide(a, b)) if rounding_mode == "trunc" else divide(a, b)


def angle_of_point(y: Array, x: Array) -> Array:
    """atan2, whose derivative at the origin is 0."""
    at_origin = (y == 0) & (x == 0)
    of_zeros = jnp.copysign(jnp.where(jnp.signbit(x), math.pi, 0), jnp.where(jnp.signbit(y), -1, 1))
    return jnp.where(at_origin, of_zeros, jnp.atan2(y, jnp.where(at_origin, 1, x)))


def _extreme(is_beyond: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """The maximum or minimum. Equal operands share the gradient, and the loser gets none even of an infinite one."""
    winner = jnp.where(is_beyond(b, a) | jnp.isnan(b), b, a)
    if not jnp.issubdtype(winner.dtype, jnp.floating):
        return winner
    return jnp.where(a == b, a / 2 + b / 2, winner)


def _power(x: Array, exponent: Any) -> Array:
    if isinstance(exponent, jax.Array):  # The derivatives of 0 ** 0 are 0.
        return jnp.power(jnp.where((x == 0) & (exponent == 0), 1, x), exponent)
    is_whole = isinstance(exponent, int | float) and float(exponent).is_integer() and exponent >= 0
    return jnp.power(x, int(exponent) if is_whole else exponent)


def _elu(x: Array, alpha: float, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _random_leaky_relu(x: Array, noise: Array, low: float, high: float, training: bool, generator: None) -> Array:
    if training:
        raise NotImplementedError("it is in training mode.")
    return jnp.where(x > 0, x, (low + high) / 2 * x)


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    """Softplus has its own row, since the gradient of its decomposition is NaN where exp overflows."""
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


_DIVISIONS = "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode"
_NAMED_ALIKE = (
    "acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor isinf isnan log log10 log1p log2 "
    "logical_and logical_not logical_or logical_xor reciprocal round sign sin sinc sinh sqrt tan tanh trunc"
)
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _NAMED_ALIKE.split()},
    **{f"{name}.Tensor {name}.Scalar": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "bitwise_and.Tensor bitwise_and.Scalar": jnp.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": jnp.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": jnp.bitwise_xor,
    "bitwise_not": jnp.invert,
    "add.Scalar": lambda a, b, alpha: a + alpha * b,
    "sub.Tensor sub.Scalar": _subtract,
    "mul.Tensor mul.Scalar": jnp.multiply,
    _DIVISIONS: functools.partial(_divide, jnp.divide),
    "fmod.Tensor fmod.Scalar": jnp.fmod,
    "remainder.Tensor remainder.Scalar": jnp.remainder,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
    "atan2": angle_of_point,
    "maximum": functools.partial(_extreme, operator.gt),
    "minimum": functools.partial(_extreme, operator.lt),
    "neg": jnp.negative,
    "abs": absolute,
    "rsqrt": lambda x: jax.lax.rsqrt(1.0 * x),
    "erf": jax.scipy.special.erf,
    "erfc": jax.scipy.special.erfc,
    "where.self": jnp.where,
    "clamp clamp.Tensor": _clamp,
    "detach": jax.lax.stop_gradient,
    "sigmoid": lambda x: jax.nn.sigmoid(1.0 * x),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "rrelu_with_noise_functional": _random_leaky_relu,
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, input_scale=1 / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * jnp.tanh(_softplus(x, 1, math.inf)),
}
ROWS: dict[str, Callable[..., Value]] = {
    **{names: _elementwise(function) for names, function in _ON_ARRAYS.items()},
    "add.Tensor": _add,
    "relu": _activation("relu"),
    "silu": _activation("silu"),
    "gelu": lambda x, *, approximate: (_elementwise(jax.nn.gelu) if approximate == "tanh" else _activation("gelu"))(x),
}
EXACT_ROWS = dict.fromkeys(_DIVISIONS.split(), _elementwise(functools.partial(_divide, true_divide)))
"""Slower rows, which are used where the operands equal PyTorch's bit for bit."""
