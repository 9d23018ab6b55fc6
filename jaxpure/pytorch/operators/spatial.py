"""Padding, pooling and interpolation. Each works on the last dimensions of a tensor, one after the other."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array

from jaxpure.pytorch.values import Layout, Value


def _by_axis(function: Callable[[Array, int, Any], Array], x: Value, settings: Sequence[Any]) -> Value:
    """`function(array, axis, setting)` for as many of the last dimensions as there are settings, the last one first."""
    layout = Layout.of(x)
    array = layout.array(x)
    for back, setting in enumerate(reversed(settings), 1):
        array = function(array, layout.axis(-back), setting)
    return layout.value(array)


def _padded(x: Array, axis: int, margins: Sequence[int], mode: str = "constant", fill: Any = 0) -> Array:
    """Pad one axis. A negative margin crops it."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (max(margins[0], 0), max(margins[1], 0))
    x = jnp.pad(x, widths, constant_values=fill) if mode == "constant" else jnp.pad(x, widths, mode)
    return jax.lax.slice_in_dim(x, max(-margins[0], 0), x.shape[axis] + min(margins[1], 0), axis=axis)


def _pad(mode: str, x: Value, margins: Sequence[int], fill: Any = 0) -> Value:
    pairs = list(zip(margins[::2], margins[1::2], strict=True))[::-1]
    return _by_axis(functools.partial(_padded, mode=mode, fill=fill), x, pairs)


class _Window(NamedTuple):
    """A pooling along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    def starts(self, side: int) -> np.ndarray:
        """The windows' starts in the padded axis. `ceil_mode` adds an overhanging one, unless it starts in padding."""
        last = side + 2 * self.padding - self.span + (self.stride - 1 if self.ceil_mode else 0)
        starts = np.arange(0, last + 1, self.stride)
        return starts[starts < side + self.padding]

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def members(self, x: Array, axis: int, fill: float) -> Iterator[Array]:
        """The first member of every window, then the second, and so on."""
        last = int(self.starts(x.shape[axis])[-1])
        x = _padded(x, axis, (self.padding, last + self.span - self.padding - x.shape[axis]), fill=fill)
        for offset in range(0, self.span, self.dilation):
            yield jax.lax.slice_in_dim(x, offset, offset + last + 1, self.stride, axis)


def _windows(rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list[_Window]:
    columns = (np.broadcast_to(each, rank).tolist() for each in (size, stride or size, padding, dilation))
    return [_Window(*row, ceil_mode) for row in zip(*columns, strict=True)]  # type: ignore[call-arg]


def _first_largest(members: Iterable[Array]) -> Array:
    """The elementwise maximum. Among equal values the first takes the whole gradient, as in PyTorch."""
    return functools.reduce(lambda best, x: jnp.where((x > best) | jnp.isnan(x), x, best), members)


def _max_pool(rank: int, x: Value, *window: Any) -> Value:
    return _by_axis(lambda x, axis, each: _first_largest(each.members(x, axis, -np.inf)), x, _windows(rank, *window))


def _average_pool(
    rank: int,
    x: Value,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Value:
    def average(x: Array, axis: int, window: _Window) -> Array:
        side, starts = x.shape[axis], window.starts(x.shape[axis]) - window.padding
        margin = window.padding if counts_padding else 0
        counts = np.minimum(starts + window.size, side + margin) - np.maximum(starts, -margin)
        total = functools.reduce(jnp.add, window.members(x, axis, 0))
        if divisor:
            return total / divisor ** (1 / rank)
        return total / counts.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))

    return _by_axis(average, x, _windows(rank, size, stride, padding, 1, ceil_mode))


def _adaptive_bounds(side: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(count) * side // count, -(-np.arange(1, count + 1) * side // count)


def _mix_along_axis(x: Array, axis: int, shares: np.ndarray) -> Array:
    """`shares[i, j]` is how much of entry i of the axis goes into entry j of the result."""
    side, count = shares.shape
    if count % side == 0 and np.array_equal(shares, np.eye(side).repeat(count // side, 1)):
        return jnp.repeat(x, count // side, axis)
    mixed = jnp.tensordot(x, shares.astype(x.dtype), (axis, 0), precision=jax.lax.Precision.HIGHEST)
    return jnp.moveaxis(mixed, -1, axis)


def _adaptive_average(x: Array, axis: int, count: int) -> Array:
    (starts, ends), places = _adaptive_bounds(x.shape[axis], count), np.arange(x.shape[axis])[:, None]
    return _mix_along_axis(x, axis, ((starts <= places) & (places < ends)) / (ends - starts))


def _adaptive_max(x: Array, axis: int, count: int) -> Array:
    starts, ends = _adaptive_bounds(x.shape[axis], count)
    return _first_largest(x.take(np.minimum(starts + offset, ends - 1), axis) for offset in range(max(ends - starts)))


def _interpolate(mode: str, x: Value, sizes: Sequence[int] | None, *rest: Any, antialias: bool = False) -> Value:
    """Every mode is linear along each axis, so PyTorch's result for an identity matrix has its exact shares."""
    align_corners, factors = (None, *rest)[-2:]

    def resize(x: Array, axis: int, target: float) -> Array:
        identity = torch.eye(x.shape[axis], dtype=torch.float32, device="cpu")[None, :, None].expand(-1, -1, 2, -1)
        size, factor = ((2, target), None) if sizes else (None, (1, target))
        shares = torch.nn.functional.interpolate(identity, size, factor, mode, align_corners, antialias=antialias)
        return _mix_along_axis(x, axis, shares[0, :, 0].numpy())

    return _by_axis(resize, x, sizes or factors or ())


ROWS: dict[str, Callable[..., Value]] = {
    "constant_pad_nd": functools.partial(_pad, "constant"),
    "reflection_pad1d reflection_pad2d": functools.partial(_pad, "reflect"),
    "replication_pad1d replication_pad2d": functools.partial(_pad, "edge"),
    **{f"max_pool{rank}d": functools.partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": functools.partial(_average_pool, rank) for rank in (2, 3)},
    "_adaptive_avg_pool2d _adaptive_avg_pool3d": functools.partial(_by_axis, _adaptive_average),
    "adaptive_max_pool2d adaptive_max_pool3d": lambda x, counts: (_by_axis(_adaptive_max, x, counts),),
    "upsample_nearest2d.vec": functools.partial(_interpolate, "nearest"),
    "_upsample_nearest_exact2d.vec": functools.partial(_interpolate, "nearest-exact"),
    "upsample_bilinear2d.vec": functools.partial(_interpolate, "bilinear"),
    "upsample_bicubic2d.vec": functools.partial(_interpolate, "bicubic"),
    "_upsample_bilinear2d_aa.vec": functools.partial(_interpolate, "bilinear", antialias=True),
    "_upsample_bicubic2d_aa.vec": functools.partial(_interpolate, "bicubic", antialias=True),
    "_upsample_lanczos2d_aa.vec": functools.partial(_interpolate, "lanczos", antialias=True),
}
