"""Sums, extremes, norms, softmax and sorting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpure.pytorch.operators.elementwise import absolute
from jaxpure.pytorch.operators.exact import true_divide
from jaxpure.pytorch.values import Layout, Value, plain, shape_of

Dims = int | Sequence[int] | None


def _reduce(function: Callable[..., Array], x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    """Reduce over `dims`, or over all dimensions if none are named."""
    layout, shape = Layout.of(x), shape_of(x)
    named = [] if dims is None or not shape else np.atleast_1d(dims).tolist()
    reduced = sorted(dim % len(shape) for dim in named or range(len(shape)))
    kept = layout.value(function(layout.array(x), axis=tuple(map(layout.axis, reduced)), keepdims=True))
    return kept if keepdim else jnp.squeeze(plain(kept), tuple(reduced))


def _mean(x: Array, *, axis: Sequence[int], keepdims: bool) -> Array:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return true_divide(x.sum(axis, wide, keepdims=keepdims), float(math.prod(x.shape[each] for each in axis)))


def _root(x: Array, degree: float) -> Array:
    """The root of that degree. Its derivative at 0 is 0, as in PyTorch's norms and deviations."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def _norm(x: Value, order: float, dims: Dims, keepdim: bool) -> Value:
    def norm(x: Array, **over: Any) -> Array:
        size = absolute(x)
        if math.isinf(order):
            return size.max(**over) if order > 0 else size.min(**over)
        if order == 0:
            return (x != 0).sum(**over)
        return _root((x * x if order == 2 and jnp.isrealobj(x) else size**order).sum(**over), order)

    return _reduce(norm, x, dims, keepdim)


def _variance(x: Value, dims: Dims, *, correction: float | None, keepdim: bool, root: bool = False) -> Value:
    def spread(x: Array, **over: Any) -> Array:
        # Equal values have a variance of exactly 0, which their rounded mean would miss.
        first = x[tuple(slice(1 if axis in over["axis"] else None) for axis in range(x.ndim))]
        variance = jnp.var(x - first, correction=1 if correction is None else correction, **over)
        return _root(variance, 2) if root else variance

    return _reduce(spread, x, dims, keepdim)


def _variance_and_mean(x: Value, dims: Dims, *, keepdim: bool, **options: Any) -> tuple[Value, Value]:
    return _variance(x, dims, keepdim=keepdim, **options), _reduce(_mean, x, dims, keepdim)


def _extreme(where: Callable[..., Array], x: Value, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The extreme values and their indices. Among equal values, the first takes the whole gradient."""
    places = where(plain(x), dim, keepdims=True)
    values = jnp.take_along_axis(plain(x), places, dim)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def _sort(x: Value, dim: int, descending: bool, count: int | None = None) -> tuple[Array, Array]:
    places = jax.lax.slice_in_dim(jnp.argsort(plain(x), dim, descending=descending), 0, count, axis=dim)
    return jnp.take_along_axis(plain(x), places, dim), places


def _along(function: Callable[..., Array], x: Value, dim: int, half_to_float: bool = False) -> Value:
    layout = Layout.of(x)
    return layout.value(function(layout.array(x), axis=layout.axis(dim)))


ROWS: dict[str, Callable[..., Value]] = {
    "sum.dim_IntList": functools.partial(_reduce, jnp.sum),
    "mean mean.dim": functools.partial(_reduce, _mean),
    "prod prod.dim_int": functools.partial(_reduce, jnp.prod),
    "amax max": functools.partial(_reduce, jnp.max),
    "amin min": functools.partial(_reduce, jnp.min),
    "any any.dim any.dims": functools.partial(_reduce, jnp.any),
    "var.correction": _variance,
    "std.correction": functools.partial(_variance, root=True),
    "var_mean.correction": _variance_and_mean,
    "std_mean.correction": functools.partial(_variance_and_mean, root=True),
    "linalg_vector_norm": _norm,
    "max.dim": functools.partial(_extreme, jnp.argmax),
    "min.dim": functools.partial(_extreme, jnp.argmin),
    "argmax": lambda x, dim, keepdim: jnp.argmax(plain(x), dim, keepdims=keepdim),
    "argmin": lambda x, dim, keepdim: jnp.argmin(plain(x), dim, keepdims=keepdim),
    "sort": _sort,
    "sort.stable": lambda x, *, stable, dim, descending: _sort(x, dim, descending),
    "topk": lambda x, count, dim, largest, in_order: _sort(x, dim, largest, count),
    "cumsum": functools.partial(_along, jnp.cumsum),
    "cumprod": functools.partial(_along, jnp.cumprod),
    "_softmax": functools.partial(_along, jax.nn.softmax),
    "_log_softmax": functools.partial(_along, jax.nn.log_softmax),
}
