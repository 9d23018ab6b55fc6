"""Layers with weights. Each computes in the type of its own kernel.

Given `rngs=None`, a layer holds shapes in place of arrays, ready to be filled from a checkpoint.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.kernels.convolution import convolve, exact
from jaxpure.kernels.normalization import group_norm
from jaxpure.kernels.winograd import winograd_convolve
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


class Dense(nnx.Module):
    """x · kernel + bias over the last axis."""

    def __init__(self, cin: int, cout: int, rngs: Rngs, *, bias: bool = True) -> None:
        self.kernel = random_weight((cin, cout), rngs)
        self.bias = nnx.Param(_filled(cout, 0, rngs)) if bias else None

    def __call__(self, x: Float[Array, "... cin"]) -> Float[Array, "... cout"]:
        kernel = self.kernel.get_value()
        y = jnp.matmul(x.astype(kernel.dtype), kernel, precision=exact(kernel))
        return y if self.bias is None else y + self.bias.get_value()


class Conv(nnx.Module):
    """A square convolution. `spectrum`, once `tuning.tuned` has set it, selects the Winograd path."""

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
        self.kernel = random_weight((size, size, cin, cout), rngs)
        self.bias = nnx.Param(_filled(cout, 0, rngs)) if bias else None
        self.spectrum: Array | None = nnx.data(None)
        self.stride, self.padding = stride, padding

    def __call__(self, x: Images) -> Images:
        kernel = self.kernel.get_value()
        x = x.astype(kernel.dtype)
        if self.spectrum is not None:
            y = winograd_convolve(x, kernel, self.spectrum)
        elif kernel.shape[0] == self.stride == 1:
            y = jnp.matmul(x, kernel[0, 0], precision=exact(x))
        else:
            y = convolve(x, kernel, self.stride, self.padding)
        return y if self.bias is None else y + self.bias.get_value()


class GroupNorm(nnx.Module):
    """Affine group normalisation, followed by SiLU unless `silu` is off."""

    def __init__(self, width: int, groups: int, epsilon: float, rngs: Rngs, *, silu: bool = True) -> None:
        self.scale = nnx.Param(_filled(width, 1, rngs))
        self.bias = nnx.Param(_filled(width, 0, rngs))
        self.groups, self.epsilon, self.silu = groups, epsilon, silu
        self.function: Callable[..., Images] = group_norm

    def __call__(self, x: Images, modulation: Float[Array, "#batch 2*c"] | None = None) -> Images:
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

    def __call__(self, x: Images) -> Images:
        mean, variance = self.mean.get_value(), self.variance.get_value()
        if not self.use_running_average:
            rows = x.reshape(-1, x.shape[-1]).astype(mean.dtype)
            mean, variance = rows.mean(0), rows.var(0)
            self.mean.set_value(0.9 * self.mean.get_value() + 0.1 * mean)
            self.variance.set_value(0.9 * self.variance.get_value() + 0.1 * variance)
        gain = self.scale.get_value() * jax.lax.rsqrt(variance + 1e-5)
        return (x * gain + (self.bias.get_value() - mean * gain)).astype(x.dtype)
