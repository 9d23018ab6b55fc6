"""Reading and writing parts of a tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpure.pytorch.values import Layout, Value, on_arrays, shape_of


def _slice(x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    layout, side = Layout.of(x), shape_of(x)[dim]
    start, end, step = slice(start, end, step).indices(side)
    if (start, end, step) == (0, side, 1):
        return x
    return layout.value(jax.lax.slice_in_dim(layout.array(x), start, max(start, end), step, layout.axis(dim)))


def _split(x: Value, sizes: Sequence[int], dim: int) -> list[Value]:
    ends = np.cumsum(sizes).tolist()
    return [_slice(x, dim, end - size, end, 1) for size, end in zip(sizes, ends, strict=True)]


def _at(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


def _indices(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    *whole, mask = indices
    if mask is not None and mask.dtype == bool and all(index is None for index in whole) and values.size == 1:
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - len(whole) - mask.ndim))
        return jnp.where(mask, values.reshape(()) + (x if accumulate else 0), x)
    places = x.at[_indices(indices)]
    return places.add(values) if accumulate else places.set(values)


def _places(index: Array, dim: int) -> tuple[Array, ...]:
    """The indices for gather and scatter: each entry's own position, but along `dim` the value of `index`."""
    own = list(jnp.indices(index.shape, sparse=True))
    own[dim] = index
    return tuple(own)


def _scatter(x: Array, dim: int, index: Array, source: Any, *, add: bool = False) -> Array:
    source = source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source
    places = x.at[_places(index, dim)]
    return places.add(source) if add else places.set(jnp.asarray(source, x.dtype))


def _as_strided(x: Array, places: np.ndarray) -> Array:
    """JAX has no strides, so exporting has worked out which entry of x each of the result's is."""
    is_reshape = np.array_equal(places.ravel(), np.arange(x.size))
    return x.reshape(places.shape) if is_reshape else x.ravel()[places]


def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    places = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(x[_at(x, dim, places)], dim % x.ndim + 1, -1)


_ON_ARRAYS: dict[str, Callable[..., Array]] = {
    "select.int": lambda x, dim, index: jax.lax.index_in_dim(x, index, dim % x.ndim, keepdims=False),
    "index.Tensor": lambda x, indices: x[_indices(indices)],
    "index_select": lambda x, dim, index: x[_at(x, dim, index.reshape(-1))],
    "embedding": lambda table, index, *of_its_gradient: table[index],
    "gather": lambda x, dim, index, *, sparse_grad: x[_places(index, dim)],
    "as_strided": _as_strided,
    "unfold": _unfold,
    "index_put": _put,
    "slice_scatter": lambda x, source, dim, *bounds: x.at[_at(x, dim, slice(*bounds))].set(source),
    "select_scatter": lambda x, source, dim, index: x.at[_at(x, dim, index)].set(source),
    "scatter.src scatter.value": _scatter,
    "scatter_add": functools.partial(_scatter, add=True),
}
ROWS: dict[str, Callable[..., Value]] = {
    **{names: on_arrays(function) for names, function in _ON_ARRAYS.items()},
    "slice.Tensor": _slice,
    "split_with_sizes": _split,
}
