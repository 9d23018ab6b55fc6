"""Making tensors, and rearranging their axes."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpure.pytorch.values import ChannelsLast, Layout, Stored, Value, plain, shape_of


def _permute(x: Value, dims: Sequence[int]) -> Value:
    """Permute axes. Moving the channels last and back, as ConvNeXt does, moves no data."""
    rank, layout = len(dims), Layout.of(x)
    axes = [layout.axis(dim) for dim in dims]
    if rank > 2 and axes == [0, rank - 1, *range(1, rank - 1)]:
        return Stored(layout.array(x))
    return jnp.transpose(layout.array(x), axes)


def _view(x: Value, shape: Sequence[int]) -> Value:
    old, new = shape_of(x), np.broadcast_to(0, shape_of(x)).reshape(shape).shape
    if new == old:
        return x
    if isinstance(x, ChannelsLast) and len(new) > 2 and new[:2] == old[:2]:
        return Stored(x.array.reshape(new[0], *new[2:], new[1]))
    return plain(x).reshape(new)


def _expand(x: Value, sizes: Sequence[int], *, implicit: bool) -> Value:
    own = (1,) * (len(sizes) - len(shape_of(x))) + shape_of(x)
    shape = tuple(old if size == -1 else size for old, size in zip(own, sizes, strict=True))
    return x if shape == shape_of(x) else jnp.broadcast_to(plain(x), shape)


def _squeeze(x: Value, dims: int | Sequence[int]) -> Array:
    shape = shape_of(x)
    return jnp.squeeze(plain(x), tuple(int(dim) for dim in np.atleast_1d(dims) if shape and shape[dim] == 1))


def _concatenate(parts: Sequence[Value], dim: int) -> Value:
    parts = [part for part in parts if shape_of(part) != (0,)] or parts  # PyTorch joins an empty vector to anything.
    layout = Layout.of(*parts)
    return layout.value(jnp.concatenate([layout.array(part) for part in parts], layout.axis(dim)))


def _flip(x: Value, dims: Sequence[int]) -> Value:
    layout = Layout.of(x)
    return layout.value(jnp.flip(layout.array(x), [layout.axis(dim) for dim in dims]))


ROWS: dict[str, Callable[..., Value]] = {
    "alias clone _to_copy": lambda x: x,
    "copy": lambda x, source, non_blocking: _expand(source, shape_of(x), implicit=False),
    "scalar_tensor": lambda value: value,
    "full": jnp.full,
    "full_like fill.Scalar": lambda x, value: jnp.full(shape_of(x), value),
    "empty.memory_format empty_permuted empty_strided": lambda shape, *order: jnp.zeros(shape),
    "arange.start_step": np.arange,
    "permute": _permute,
    "view": _view,
    "expand": _expand,
    "squeeze.dim squeeze.dims": _squeeze,
    "unsqueeze": lambda x, dim: jnp.expand_dims(plain(x), dim),
    "repeat": lambda x, repeats: jnp.tile(plain(x), repeats),
    "cat": _concatenate,
    "flip": _flip,
    "roll": lambda x, shifts, dims: jnp.roll(plain(x), shifts, dims or None),
    "diagonal": lambda x, offset, first, second: jnp.diagonal(plain(x), offset, first, second),
}
