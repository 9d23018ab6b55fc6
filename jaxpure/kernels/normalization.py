"""Normalisation as per-channel sums followed by one multiply-add, which the next convolution applies as it reads."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.protocols import Images, static

PerChannel = Float[Array, "#batch c"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
}
"""The activations, in the order of `Activation` in cpu/convolution.h."""


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _sums_apart(x: Array) -> Array:
    return jnp.stack([x.sum((1, 2)), (x * x).sum((1, 2))], axis=1)


def _sums_together(x: Array) -> Array:
    zero = np.zeros((), x.dtype)
    return jnp.stack(jax.lax.reduce((x, x * x), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (1, 2)), axis=1)


@jax.custom_jvp
def _sums(x: Array) -> Array:
    """Each channel's sum and sum of squares. On a GPU they are one reduction, which reads the images once."""
    return jax.lax.platform_dependent(x, cuda=_sums_together, default=_sums_apart)


_sums.defjvps(lambda change, _, x: jnp.stack([change.sum((1, 2)), 2 * (x * change).sum((1, 2))], axis=1))


class Features(NamedTuple):
    """Images, and each channel's sum and sum of squares over the pixels. Sums that nothing uses are compiled away."""

    values: Images
    sums: Float[Array, "batch 2 c"]

    @classmethod
    def of(cls, x: Images) -> "Features":
        """The features of images. The sums are at least float32, whatever the type of `x`."""
        return cls(x, _sums(_wide(x)))

    def joined(self, other: "Features") -> "Features":
        """Concatenate these features and the other's along the channels."""
        return Features(*(jnp.concatenate(pair, axis=-1) for pair in zip(self, other, strict=True)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normalized:
    """activation(x · gain + shift), not yet computed. The gain and the shift are given together or not at all."""

    x: Images
    gain: PerChannel | None = None
    shift: PerChannel | None = None
    activation: str = static("none")

    @property
    def values(self) -> Images:
        """The result, computed in at least float32 and returned in the type of x."""
        y = _wide(self.x)
        if self.gain is not None and self.shift is not None:
            y = y * self.gain[:, None, None] + self.shift[:, None, None]
        return ACTIVATIONS[self.activation](y).astype(self.x.dtype)


def standardized(x: Array, axes: Sequence[int], epsilon: float) -> Array:
    """(x - mean) / √(variance + epsilon), with the mean and the variance taken over those axes."""
    centred = x - x.mean(tuple(axes), keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(tuple(axes), keepdims=True) + epsilon)


def group_norm(
    features: Features, scale: PerChannel, bias: PerChannel, *, groups: int, epsilon: float, silu: bool
) -> Normalized:
    """Normalise over contiguous channel groups, then apply SiLU if asked."""
    n, h, w, c = features.values.shape
    members = c // groups
    means = features.sums.reshape(n, 2, groups, members).sum(-1) / (h * w * members)
    mean, square = jnp.unstack(jnp.repeat(means, members, axis=-1), axis=1)
    gain = scale * jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0) + epsilon)
    return Normalized(features.values, gain, bias - mean * gain, "silu" if silu else "none")
