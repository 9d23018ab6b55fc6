"""Layers with weights. Each computes in the type of its own kernel.

Given `rngs=None`, a layer holds shapes in place of arrays, ready to be filled from a checkpoint.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxpure.kernels.convolution import convolve, exact
from jaxpure.kernels.fused import fused_convolve
from jaxpure.kernels.normalization import Features, Normalized, PerChannel, group_norm
from jaxpure.kernels.plain_fused import Filter, Operands, add_terms
from jaxpure.protocols import Images

Rngs = nnx.Rngs | None


def random_weight(shape: tuple[int, ...], rngs: Rngs) -> nnx.Param:
    """Normal values of variance 1 / fan-in, the last axis being the output."""
    if rngs is None:
        return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))
    return nnx.Param(jax.random.normal(rngs.params(), shape, jnp.float32) / math.sqrt(math.prod(shape[:-1])))


def _filled(width: int, value: float, rngs: Rngs) -> Any:
    if rngs is None:
        return jax.ShapeDtypeStruct((width,), jnp.float32)
    return jnp.full(width, value, jnp.float32)


class Linear(nnx.Module):
    """A kernel and an optional bias. `tuning.tuned` may set its `fast_path`, which reads this same kernel."""

    stride = 1
    padding: tuple[int, int] | None = None

    def __init__(self, shape: tuple[int, ...], rngs: Rngs, bias: bool) -> None:
        self.kernel = random_weight(shape, rngs)
        self.bias = nnx.Param(_filled(shape[-1], 0, rngs)) if bias else None
        self.fast_path: str | None = None

    @property
    def square_kernel(self) -> Float[Array, "k k cin cout"]:
        """The kernel with four axes. A dense layer's matrix becomes a 1x1 kernel."""
        kernel = self.kernel.get_value()
        return kernel if kernel.ndim == 4 else kernel[None, None]

    def fused(
        self,
        x: Images | Normalized,
        *,
        gain: Float[Array, " cout"] | None = None,
        shift: PerChannel | None = None,
        residual: Images | None = None,
        scale: float = 1.0,
        relu: bool = False,
    ) -> Features:
        """(layer(x) · gain + shift + residual) · scale on images, then ReLU if asked, as one operation."""
        if self.bias is not None:
            bias = self.bias.get_value()[None] if gain is None else self.bias.get_value()[None] * gain
            shift = bias if shift is None else bias + shift
        weights = Filter(self.square_kernel, gain, self.fast_path, self.stride, self.padding, scale, relu)
        x = x if isinstance(x, Normalized) else Normalized(x.astype(weights.kernel.dtype))
        return fused_convolve(Operands(x, shift, residual), weights)

    def of_parts(self, parts: Sequence[Images]) -> Images:
        """A 1x1 layer on the channels of all parts, which are never joined: each adds its share to the sum so far."""
        kernels = jnp.split(self.square_kernel, np.cumsum([part.shape[3] for part in parts[:-1]]), axis=2)
        total: Any = 0 if self.bias is None else self.bias.get_value()
        for part, kernel in zip(parts, kernels, strict=True):
            total = convolve(part.astype(kernel.dtype), kernel) + total
        return total

    def at_channels(self, x: Images, channels: Int[np.ndarray, " some"]) -> Images:
        """Compute only some output channels of a 1x1 layer, which then need not be copied out of the whole output."""
        kernel = self.square_kernel[..., channels]
        y = convolve(x.astype(kernel.dtype), kernel)
        return y if self.bias is None else y + self.bias.get_value()[channels]


class Dense(Linear):
    """x · kernel + bias over the last axis."""

    def __init__(self, cin: int, cout: int, rngs: Rngs, *, bias: bool = True) -> None:
        super().__init__((cin, cout), rngs, bias)

    def __call__(self, x: Float[Array, "... cin"]) -> Float[Array, "... cout"]:
        kernel = self.kernel.get_value()
        y = jnp.matmul(x.astype(kernel.dtype), kernel, precision=exact(kernel))
        return y if self.bias is None else y + self.bias.get_value()


class TokenMatrix(Linear):
    """A matrix of a translated module. Over tokens it is a 1x1 convolution, and uses the same fast path."""


class Conv(Linear):
    """A square convolution."""

    def __init__(
        self,
        cin: int,
        cout: int,
        rngs: Rngs,
        *,
        size: int = 3,
        stride: int = 1,
        padding: tuple[int, int] | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__((size, size, cin, cout), rngs, bias)
        self.stride, self.padding = stride, padding

    def __call__(self, x: Images | Normalized) -> Images:
        return self.fused(x).values


class GroupNorm(nnx.Module):
    """Affine group normalisation, followed by SiLU unless `silu` is off. The layer that reads the result applies it."""

    def __init__(self, width: int, groups: int, epsilon: float, rngs: Rngs, *, silu: bool = True) -> None:
        self.scale = nnx.Param(_filled(width, 1, rngs))
        self.bias = nnx.Param(_filled(width, 0, rngs))
        self.groups, self.epsilon, self.silu = groups, epsilon, silu
        self.function: Callable[..., Normalized] = group_norm

    def __call__(self, x: Features, modulation: Float[Array, "#batch 2*c"] | None = None) -> Normalized:
        """`modulation` holds (gain, shift): the normalised value n becomes n (1 + gain) + shift."""
        scale, bias = self.scale.get_value()[None], self.bias.get_value()[None]
        if modulation is not None:
            gain, shift = jnp.split(modulation.astype(scale.dtype), 2, axis=-1)
            scale, bias = scale * (1 + gain), bias * (1 + gain) + shift
        return self.function(x, scale, bias, groups=self.groups, epsilon=self.epsilon, silu=self.silu)


class LayerNorm(nnx.Module):
    """Affine normalisation of the last axis."""

    def __init__(self, width: int, rngs: Rngs) -> None:
        self.scale = nnx.Param(_filled(width, 1, rngs))
        self.bias = nnx.Param(_filled(width, 0, rngs))

    def __call__(self, x: Float[Array, "... c"]) -> Float[Array, "... c"]:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        normal = jax.nn.standardize(wide, epsilon=1e-5, algorithm="stable")  # type: ignore[call-arg]
        return (normal * self.scale.get_value() + self.bias.get_value()).astype(x.dtype)


class BatchNorm(nnx.Module):
    """Batch normalisation. `Module.train()` switches it to the batch's statistics and updates its own."""

    def __init__(self, width: int, rngs: Rngs) -> None:
        self.scale = nnx.Param(_filled(width, 1, rngs))
        self.bias = nnx.Param(_filled(width, 0, rngs))
        self.mean = nnx.BatchStat(_filled(width, 0, rngs))
        self.variance = nnx.BatchStat(_filled(width, 1, rngs))
        self.use_running_average = True

    def _affine(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        gain = self.scale.get_value() * jax.lax.rsqrt(variance + 1e-5)
        return gain, self.bias.get_value() - mean * gain

    def before(self, x: Images, activation: str = "none") -> Normalized:
        """activation(norm(x)), for the convolution that reads it to apply."""
        mean, variance = self.mean.get_value(), self.variance.get_value()
        if not self.use_running_average:
            rows = x.reshape(-1, x.shape[-1]).astype(mean.dtype)
            mean, variance = rows.mean(0), rows.var(0)
            self.mean.set_value(0.9 * self.mean.get_value() + 0.1 * mean)
            self.variance.set_value(0.9 * self.variance.get_value() + 0.1 * variance)
        gain, shift = self._affine(mean, variance)
        return Normalized(x, gain[None], shift[None], activation)

    def after(self, conv: Conv, x: Images, residual: Images | None = None) -> Images:
        """relu(norm(conv(x)) + residual), as one operation unless the batch's own statistics are needed."""
        if not self.use_running_average:
            return jax.nn.relu(add_terms(self(conv(x)), None, residual))
        gain, shift = self._affine(self.mean.get_value(), self.variance.get_value())
        return conv.fused(x, gain=gain, shift=shift[None], residual=residual, relu=True).values

    def __call__(self, x: Images) -> Images:
        return self.before(x).values
