"""A convolution of any rank, with groups, dilation and a spread-out input.

XLA's CPU compiler runs grouped convolutions several times slower than their arithmetic needs, so there they are
written out as simpler operations.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxpure.kernels.convolution import convolve, exact

_MOST_TAPS = 81
"""Each tap of a depthwise kernel is a term that has to be compiled."""


class Geometry(NamedTuple):
    """Settings per axis. Input pixels lie `spread` apart, and kernel taps `dilation` apart. Padding may be negative."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    spread: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def is_plain(self) -> bool:
        """Whether `convolve` supports the geometry: two axes that are treated alike, and no gaps."""
        return self.spread == self.dilation == (1, 1) and len(set(self.stride)) == len(set(self.padding)) == 1


def _by_xla(x: Array, kernel: Array, geometry: Geometry) -> Array:
    axes, groups = "DHW"[2 - x.ndim :], x.shape[-1] // kernel.shape[-2]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(x, kernel, *geometry, layout, groups, precision=exact(x))  # type: ignore[call-arg]


def _tap_by_tap(x: Array, kernel: Array, geometry: Geometry) -> Array:
    """A depthwise convolution as a sum of shifted copies of the image, each times one weight per channel."""
    stride, padding, spread, dilation = geometry
    margins = [(*pads, gap - 1) for pads, gap in zip(padding, spread, strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    reach = (np.array(kernel.shape[:-2]) - 1) * dilation

    def term(tap: tuple[int, ...]) -> Array:
        start = np.array(tap) * dilation
        end = x.shape[1:-1] - reach + start
        return lax.slice(x, (0, *start, 0), (len(x), *end, x.shape[-1]), (1, *stride, 1)) * kernel[(*tap, 0)]

    return functools.reduce(jnp.add, map(term, np.ndindex(kernel.shape[:-2])))


def _group_by_group(x: Array, kernel: Array, geometry: Geometry) -> Array:
    groups = x.shape[-1] // kernel.shape[-2]
    x, kernel = (jnp.moveaxis(whole.reshape(*whole.shape[:-1], groups, -1), -2, 0) for whole in (x, kernel))
    y = lax.map(lambda pair: convolve(pair[0], pair[1], geometry.stride[0], geometry.padding[0]), (x, kernel))
    return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], -1)


def convolve_generally(
    x: Float[Array, "batch *sides cin"], kernel: Float[Array, "*taps cin_of_a_group cout"], geometry: Geometry
) -> Float[Array, "batch *new_sides cout"]:
    """Cross-correlate. The number of groups is the image's channels divided by the kernel's input channels."""
    *taps, inside, cout = kernel.shape
    if inside == 1 and cout == x.shape[-1] and math.prod(taps) <= _MOST_TAPS:
        on_cpu = _tap_by_tap
    elif inside < x.shape[-1] and geometry.is_plain and taps[0] == taps[1]:
        on_cpu = _group_by_group
    else:
        return _by_xla(x, kernel, geometry)
    cpu, default = (functools.partial(way, geometry=geometry) for way in (on_cpu, _by_xla))
    return lax.platform_dependent(x, kernel, cpu=cpu, default=default)
