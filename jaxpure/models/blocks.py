"""The blocks that every diffusion U-Net here is assembled from."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.kernels.attention import QKV, Heads, attend
from jaxpure.kernels.normalization import Features, Normalized
from jaxpure.models.layers import Conv, Dense, GroupNorm, Rngs
from jaxpure.models.resampling import Resampler

Times = Float[Array, "#batch"]
Embedding = Float[Array, "#batch width"]
Tap = Callable[[nnx.Module, Array], Array]
"""A tap sees each block's output and returns it. Parity checks use one to find the first layer that differs."""


def untapped(block: nnx.Module, output: Array) -> Array:
    """The tap that records nothing."""
    return output


@dataclasses.dataclass(frozen=True)
class Style:
    """What the U-Net families do differently inside a block."""

    epsilon: float = 1e-6
    groups: int = 32
    min_group_width: int = 1
    residual_scale: float = 1.0
    modulated: bool = False
    project_when_resampling: bool = False

    def norm(self, width: int, rngs: Rngs, *, silu: bool = True) -> GroupNorm:
        """This family's group normalisation."""
        return GroupNorm(width, min(self.groups, width // self.min_group_width), self.epsilon, rngs, silu=silu)


def sinusoids(t: Times, width: int, *, shift: int, cosine_first: bool = False) -> Embedding:
    """Sines and cosines of t · 10000^(-j / (width / 2 - shift))."""
    half = width // 2
    angles = t[:, None] * np.exp(-np.arange(half) * math.log(10000) / (half - shift)).astype(t.dtype)
    waves = [jnp.sin(angles), jnp.cos(angles)]
    return jnp.concatenate(waves[::-1] if cosine_first else waves, axis=-1)


class TimeMLP(nnx.Module):
    """The MLP from time features to the embedding, including the SiLU that every block would apply to it."""

    def __init__(self, features: int, width: int, rngs: Rngs) -> None:
        self.dense1 = Dense(features, width, rngs)
        self.dense2 = Dense(width, width, rngs)

    def __call__(self, features: Embedding, tap: Tap) -> Embedding:
        hidden = jax.nn.silu(tap(self.dense1, self.dense1(features)))
        return jax.nn.silu(tap(self.dense2, self.dense2(hidden)))


class ResBlock(nnx.Module):
    """Two normalised convolutions around a time signal, which is added or, if modulated, scales the norm."""

    def __init__(
        self, cin: int, cout: int, embedding: int, style: Style, rngs: Rngs, resample: Resampler | None = None
    ) -> None:
        self.norm1 = style.norm(cin, rngs)
        self.conv1 = Conv(cin, cout, rngs)
        self.time = Dense(embedding, 2 * cout if style.modulated else cout, rngs)
        self.norm2 = style.norm(cout, rngs)
        self.conv2 = Conv(cout, cout, rngs)
        projects = cin != cout or (resample is not None and style.project_when_resampling)
        self.shortcut = Conv(cin, cout, rngs, size=1) if projects else None
        self.style, self.resample = style, resample
        self.splits_products = False

    def __call__(self, h: Features, embedding: Embedding, skip: Features | None = None) -> Features:
        """Apply the block. With a skip, its input is the channels of `h` followed by those of `skip`."""
        features = h if skip is None else h.joined(skip)
        x, normalized, time = features.values, self.norm1(features), self.time(embedding)
        if self.resample is not None:
            x, normalized = self.resample(x), Normalized(self.resample(normalized.values))
        if self.style.modulated:
            normalized = self.norm2(self.conv1.fused(normalized), time)
        else:
            normalized = self.norm2(self.conv1.fused(normalized, shift=time))
        if self.shortcut is not None:
            x = self.shortcut.of_parts([h.values, skip.values]) if skip and self.splits_products else self.shortcut(x)
        return self.conv2.fused(normalized, residual=x, scale=self.style.residual_scale)


class Attention(nnx.Module):
    """Residual self-attention. One product gives q, k and v, its columns ordered (head, q/k/v, width)."""

    def __init__(self, width: int, style: Style, rngs: Rngs, heads: int = 1, *, normalizes: bool = True) -> None:
        self.norm = style.norm(width, rngs, silu=False) if normalizes else None
        self.qkv = Dense(width, 3 * width, rngs)
        self.out = Dense(width, width, rngs)
        self.style, self.heads = style, heads
        self.function: Callable[[QKV], Heads] = attend
        self.splits_products = False

    def _qkv(self, x: Normalized) -> Array:
        if not self.splits_products:
            return self.qkv.fused(x).values
        values = x.values
        columns = np.arange(3 * values.shape[3]).reshape(self.heads, 3, -1)
        apart = [self.qkv.at_channels(values, columns[:, which].ravel()) for which in range(3)]
        return jnp.stack([each.reshape(len(values), -1, *columns[:, 0].shape) for each in apart], axis=3)

    def __call__(self, features: Features) -> Features:
        x = features.values
        n, h, w, _ = x.shape
        normalized = Normalized(x) if self.norm is None else self.norm(features)
        qkv = self._qkv(normalized).reshape(n, h * w, self.heads, 3, -1)
        return self.out.fused(self.function(qkv).reshape(x.shape), residual=x, scale=self.style.residual_scale)
