"""Swin Transformer V2 (Liu et al. 2022)."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.errors import InputError
from jaxpure.kernels.convolution import exact
from jaxpure.models.blocks import Tap, untapped
from jaxpure.models.layers import Conv, Dense, LayerNorm, Rngs
from jaxpure.protocols import Images

_BIAS_WIDTH = 512
_MASKED = -200.0  # transformers adds the paper's -100 twice, which shows once a logit scale nears its cap.


@dataclasses.dataclass(frozen=True)
class SwinConfig:
    """`trained_windows` holds each stage's window in pretraining, or 0. The defaults are SwinV2-T's."""

    width: int = 96
    depths: tuple[int, ...] = (2, 2, 6, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    mlp_ratio: float = 4.0
    patch: int = 4
    window: int = 8
    trained_windows: tuple[int, ...] = (0, 0, 0, 0)
    classes: int = 1000
    image_size: int = 256
    channels: int = 3


def _windows(x: Array, side: int) -> Array:
    """Split images of shape (batch, h, w, c) into windows of shape (batch, windows, side², c)."""
    batch, height, _, width = x.shape
    return x.reshape(batch, height // side, side, -1, side, width).swapaxes(2, 3).reshape(batch, -1, side**2, width)


def _at_unit_length(x: Array) -> Array:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))


class SwinBlock(nnx.Module):
    """Cosine attention within windows, then an MLP; each is normalised before it joins the residual."""

    def __init__(self, config: SwinConfig, stage: int, shifted: bool, rngs: Rngs) -> None:
        width, heads, side = config.width << stage, config.heads[stage], config.image_size // config.patch >> stage
        self.window = min(config.window, side)
        if not side or side % self.window or config.image_size % (config.patch << stage):
            raise InputError(
                f"attention windows of size {config.window} do not tile images of size {config.image_size}."
            )
        self.shift = self.window // 2 if shifted and side > self.window else 0
        self.reach = max(1, (config.trained_windows[stage] or self.window) - 1)
        self.query, self.value, self.out = (Dense(width, width, rngs) for _ in range(3))
        self.key = Dense(width, width, rngs, bias=False)
        self.logit_scale = nnx.Param(jnp.full((heads, 1, 1), math.log(10), jnp.float32))
        self.offsets, self.biases = Dense(2, _BIAS_WIDTH, rngs), Dense(_BIAS_WIDTH, heads, rngs, bias=False)
        hidden = int(config.mlp_ratio * width)
        self.expand, self.contract = Dense(width, hidden, rngs), Dense(hidden, width, rngs)
        self.norm1, self.norm2 = LayerNorm(width, rngs), LayerNorm(width, rngs)

    def _position_bias(self) -> Float[Array, "heads cells cells"]:
        """The relative position bias: a small network of each offset, on the logarithmic scale of eq. 4."""
        span = 2 * self.window - 1
        scaled = 8 * (np.indices((span, span)).transpose(1, 2, 0) - self.window + 1) / self.reach
        table = self.biases(jax.nn.relu(self.offsets(jnp.asarray(np.sign(scaled) * np.log2(1 + abs(scaled)) / 3))))
        rows, columns = (
            cells[:, None] - cells + self.window - 1 for cells in np.divmod(np.arange(self.window**2), self.window)
        )
        return 16 * jax.nn.sigmoid(table[rows, columns]).transpose(2, 0, 1)

    def _mask(self, side: int) -> Float[Array, "windows 1 cells cells"]:
        """The attention mask between cells that the shift has wrapped round the image's edge and all other cells."""
        wrapped = np.arange(side) >= side - self.shift
        regions = _windows(jnp.asarray(2 * wrapped[:, None] + wrapped)[None, :, :, None], self.window)[0]
        return jnp.where(regions == regions.swapaxes(1, 2), 0, _MASKED)[:, None]

    def __call__(self, x: Images) -> Images:
        cells, scale = _windows(jnp.roll(x, (-self.shift,) * 2, (1, 2)), self.window), self.logit_scale.get_value()
        q, k, v = (
            layer(cells).reshape(*cells.shape[:3], len(scale), -1) for layer in (self.query, self.key, self.value)
        )
        q, k = _at_unit_length(q), _at_unit_length(k)
        logits = jnp.einsum("bnqhd,bnkhd->bnhqk", q, k, precision=exact(q)) * jnp.exp(scale.clip(max=math.log(100)))
        weights = jax.nn.softmax(logits + self._position_bias() + self._mask(x.shape[1])).astype(v.dtype)
        mixed, across = jnp.einsum("bnhqk,bnkhd->bnqhd", weights, v, precision=exact(v)), x.shape[1] // self.window
        mixed = mixed.reshape(len(x), across, across, self.window, self.window, -1).swapaxes(2, 3).reshape(x.shape)
        x = x + self.norm1(self.out(jnp.roll(mixed, (self.shift,) * 2, (1, 2))))
        return x + self.norm2(self.contract(jax.nn.gelu(self.expand(x), approximate=False)))


class Merging(nnx.Module):
    """Four neighbours become one cell of twice the width."""

    def __init__(self, width: int, rngs: Rngs) -> None:
        self.reduction, self.norm = Dense(4 * width, 2 * width, rngs, bias=False), LayerNorm(2 * width, rngs)

    def __call__(self, x: Images) -> Images:
        return self.norm(self.reduction(jnp.concatenate([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], axis=-1)))


class Swin(nnx.Module):
    """Logits of normalised images of the configured size."""

    architecture = "swinv2"

    def __init__(self, config: SwinConfig, rngs: Rngs = None) -> None:
        self.config = config
        self.embed = Conv(config.channels, config.width, rngs, size=config.patch, stride=config.patch, padding=(0, 0))
        self.embed_norm = LayerNorm(config.width, rngs)
        blocks: dict[str, SwinBlock | Merging] = {}
        for stage, depth in enumerate(config.depths):
            name = f"swinv2.encoder.layers.{stage}"
            blocks |= {
                f"{name}.blocks.{index}": SwinBlock(config, stage, index % 2 == 1, rngs) for index in range(depth)
            }
            if stage < len(config.depths) - 1:
                blocks[f"{name}.downsample"] = Merging(config.width << stage, rngs)
        self.blocks, self.names = nnx.List(blocks.values()), tuple(blocks)
        width = config.width << len(config.depths) - 1
        self.norm, self.classifier = LayerNorm(width, rngs), Dense(width, config.classes, rngs)

    def __call__(self, x: Images, tap: Tap = untapped) -> Float[Array, "batch classes"]:
        if x.shape[1:3] != (self.config.image_size,) * 2:
            raise InputError(
                f"This SwinV2 needs images of {self.config.image_size}x{self.config.image_size} pixels, but it got a "
                f"batch of shape {x.shape}."
            )
        h = self.embed_norm(tap(self.embed, self.embed(x)))
        for block in self.blocks:
            h = block(h)
        return tap(self.classifier, self.classifier(self.norm(h).mean((1, 2)))).astype(x.dtype)
