"""The values and the weights of a translated program.

Operators refer to PyTorch's order of axes, but images are stored channels last from one convolution to the next. A
normalisation or a convolution is not computed until it is needed, so that what follows it can join the fused operation.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array
from torch import Tensor, nn

from jaxpure.kernels.fused import fused_convolve
from jaxpure.kernels.normalization import Normalized
from jaxpure.kernels.plain_fused import Filter, Operands
from jaxpure.models.layers import Conv, Linear, TokenMatrix


class ChannelsLast:
    """A tensor of shape (batch, channels, ...) whose `array` has the channels last."""

    array: Array

    @property
    def outline(self) -> Any:
        """An object with the shape and type of `array`, obtained without computing the array."""
        return self.array


@dataclasses.dataclass(frozen=True)
class Stored(ChannelsLast):
    """A computed tensor. The convolution that made it may have gathered its `sums`, as in `Features`."""

    array: Array
    sums: Array | None = None


@dataclasses.dataclass(frozen=True)
class Normalizing(ChannelsLast):
    """Images that the next convolution can normalise and activate as it reads them."""

    input: Normalized

    @functools.cached_property
    def array(self) -> Array:  # type: ignore[override]
        return self.input.values

    @property
    def outline(self) -> Array:
        return self.input.x


@dataclasses.dataclass(frozen=True)
class Convolving(ChannelsLast):
    """A convolution that can still take a gain, a bias, a residual and a ReLU, in that order."""

    operands: Operands
    weights: Filter

    @functools.cached_property
    def stored(self) -> Stored:
        """The result, in the type of the input."""
        values, sums = fused_convolve(self.operands, self.weights)
        return Stored(values.astype(self.outline.dtype), sums)

    @property
    def array(self) -> Array:  # type: ignore[override]
        return self.stored.array

    @property
    def outline(self) -> jax.ShapeDtypeStruct:
        x, (size, _, _, channels) = self.operands.input.x, self.weights.kernel.shape
        padding = sum(self.weights.padding or (size // 2,) * 2)
        sides = [(side + padding - size) // self.weights.stride + 1 for side in x.shape[1:3]]
        return jax.ShapeDtypeStruct((len(x), *sides, channels), x.dtype)


@dataclasses.dataclass(frozen=True)
class Weight:
    """A parameter of shape (out, in, ...), stored as jaxpure's layers store it. `precision` applies to its products."""

    layer: Linear
    precision: str

    @property
    def takes_the_cpu_kernel(self) -> bool:
        """Whether the network was tuned for the CPU kernel, and runs in its precision."""
        return self.layer.fast_path == "fused-cpu" and self.precision == "float32"


Value = Any
"""An array, a Python number, a `ChannelsLast` or a `Weight`."""


def kernel_axes(rank: int) -> tuple[int, ...]:
    """The transposition from (out, in, ...) to (..., in, out)."""
    return (*range(2, rank), 1, 0)


def plain(value: Value) -> Any:
    """The value with PyTorch's order of axes."""
    if isinstance(value, ChannelsLast):
        return jnp.moveaxis(value.array, -1, 1)
    if isinstance(value, Weight):
        kernel = value.layer.kernel.get_value()
        return jnp.moveaxis(kernel, (-1, -2), (0, 1))
    return value


def on_arrays(function: Callable[..., Value]) -> Callable[..., Value]:
    """The function as an operator, which first brings its operands to PyTorch's order of axes."""
    return lambda *arguments, **options: function(*jax.tree.map(plain, arguments), **options)


def shape_of(value: Value) -> tuple[int, ...]:
    """The value's shape in PyTorch's order of axes, obtained without computing the value."""
    if isinstance(value, Weight):
        *sides, cin, cout = value.layer.kernel.shape
        return (cout, cin, *sides)
    if not isinstance(value, ChannelsLast):
        return jnp.shape(value)
    batch, *sides, channels = value.outline.shape
    return (batch, channels, *sides)


def channels_last(value: Value) -> Array:
    """The array of a tensor of shape (batch, channels, ...), with its channels last."""
    return value.array if isinstance(value, ChannelsLast) else jnp.moveaxis(plain(value), 1, -1)


class Layout(NamedTuple):
    """The order of axes that an operator works in: channels last if one of its operands already has that."""

    rank: int
    is_channels_last: bool

    @classmethod
    def of(cls, *values: Value) -> "Layout":
        """The layout for values that broadcast together."""
        rank = max(len(shape_of(value)) for value in values)
        return cls(rank, any(isinstance(value, ChannelsLast) and len(shape_of(value)) == rank for value in values))

    def array(self, value: Value) -> Any:
        """An operand's array, with its axes in this layout's order."""
        rank = len(shape_of(value))
        if not (self.is_channels_last and rank):
            return plain(value)
        return channels_last(value if rank == self.rank else jnp.expand_dims(plain(value), range(self.rank - rank)))

    def axis(self, dim: int) -> int:
        """The axis of this layout that holds PyTorch's dimension `dim`."""
        dim %= max(self.rank, 1)
        return dim if not self.is_channels_last or dim == 0 else self.rank - 1 if dim == 1 else dim - 1

    def value(self, array: Array) -> Value:
        """Wrap a result that has this layout's rank and order of axes as a `Value`."""
        return Stored(array) if self.is_channels_last else array


def _as_leaf(tensor: Tensor) -> Linear | nnx.Variable:
    array = tensor.detach().numpy()
    if not isinstance(tensor, nn.Parameter):
        return nnx.Variable(jnp.array(array))
    if array.ndim < 2:
        return nnx.Param(jnp.array(array))
    cout, cin, *sides = array.shape
    # A depthwise kernel has one input channel, and is not stored as a `Conv`.
    is_square = len(sides) == 2 and sides[0] == sides[1] and cin > 1
    layer: Linear
    if is_square:
        layer = Conv(cin, cout, None, size=sides[0], bias=False)
    else:
        layer = (Linear if sides else TokenMatrix)((*sides, cin, cout), None, False)
    layer.kernel.set_value(jnp.array(array.transpose(kernel_axes(array.ndim))))
    return layer


class Weights(nnx.Module):
    """A module's float tensors, by their PyTorch names. Matrices and kernels are stored in jaxpure's layers."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = nnx.data({name: _as_leaf(tensor) for name, tensor in tensors.items()})

    def values(self, precision: str) -> dict[str, Value]:
        """The weights as the values that a program reads."""
        return {
            name: Weight(leaf, precision) if isinstance(leaf, Linear) else leaf.get_value()
            for name, leaf in self.tensors.items()
        }
