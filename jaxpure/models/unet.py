"""The U-Net skeleton: a flat list of blocks, and where skips are pushed and popped."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxpure.kernels.normalization import Features
from jaxpure.models.blocks import Embedding, ResBlock, Style, Tap, TimeMLP, Times, untapped
from jaxpure.models.layers import Conv, Rngs
from jaxpure.models.resampling import fir, nearest_up
from jaxpure.models.schedules import Schedule
from jaxpure.protocols import Images


class Upsample(nnx.Module):
    """Nearest-neighbour doubling, then a convolution."""

    def __init__(self, width: int, rngs: Rngs) -> None:
        self.conv = Conv(width, width, rngs)

    def __call__(self, features: Features) -> Features:
        return self.conv.fused(nearest_up(features.values))


class PyramidDown(nnx.Module):
    """NCSN++'s side path, which brings the input image down one level."""

    def __init__(self, cin: int, cout: int, rngs: Rngs) -> None:
        self.conv = Conv(cin, cout, rngs, stride=2, padding=(0, 0))

    def __call__(self, x: Images) -> Images:
        return self.conv(fir(x, padding=2))


class Layout:
    """Collects a family's blocks in order, tracking channel widths through the skip stack."""

    def __init__(self, channels: int, embedding: int, style: Style, rngs: Rngs) -> None:
        self.width, self.embedding, self.style, self.rngs = channels, embedding, style, rngs
        self.blocks: list[nnx.Module] = []
        self.names: list[str] = []
        self.pushes: set[int] = set()
        self.pops: set[int] = set()
        self._skips: list[int] = []

    def add(self, name: str, block: nnx.Module, width: int | None = None) -> None:
        """Append a block under its name in the family's PyTorch checkpoints."""
        self.blocks.append(block)
        self.names.append(name)
        self.width = width or self.width

    def conv(self, name: str, width: int, **options: Any) -> None:
        """Append a bare convolution."""
        self.add(name, Conv(self.width, width, self.rngs, **options), width)

    def res(self, name: str, width: int, *, pop: bool = False, **options: Any) -> None:
        """Append a residual block, which with `pop` reads [h, the latest skip]."""
        if pop:
            self.pops.add(len(self.blocks))
            self.width += self._skips.pop()
        self.add(name, ResBlock(self.width, width, self.embedding, self.style, self.rngs, **options), width)

    def push(self) -> None:
        """Keep the last block's output as a skip."""
        self.pushes.add(len(self.blocks) - 1)
        self._skips.append(self.width)

    def head(self, norm_name: str, conv_name: str, channels: int) -> None:
        """Append the closing norm, SiLU and convolution."""
        self.add(norm_name, self.style.norm(self.width, self.rngs))
        self.conv(conv_name, channels)


def apply_block(block: Any, h: Features, embedding: Embedding, skip: Features | None) -> Features:
    """The output of any one of a U-Net's blocks."""
    if isinstance(block, Conv):
        return block.fused(h.values)
    return block(h, embedding, skip) if isinstance(block, ResBlock) else block(h)


class UNet(nnx.Module):
    """Runs a `Layout`. A family supplies the layout, its time features and its own time scale."""

    config: Any

    def __init__(self, layout: Layout, features: int) -> None:
        self.time = TimeMLP(features, layout.embedding, layout.rngs)
        self.blocks = nnx.List(layout.blocks)
        self.names = tuple(layout.names)
        self.pushes, self.pops = tuple(sorted(layout.pushes)), tuple(sorted(layout.pops))
        self.style = layout.style

    def features(self, t: Times) -> Embedding:
        """The input of the time MLP."""
        raise NotImplementedError

    def usual_schedule(self) -> Schedule:
        """The schedule that the family's published models were trained on."""
        return Schedule()

    def time_per_index(self, steps: int) -> float:
        """The increment of the time input from one table index to the next, for a schedule other than the samplers'."""
        return 1.0

    def timestep(self, s: Array) -> Array:
        """The network's time input at diffusion time s: index k was trained at s = (k + 1) / 1000."""
        return jnp.clip(1000 * s - 1, 0, 999)

    def diffpure_timestep(self, s: Array) -> Array:
        """The time input under DiffPure's sampler."""
        return self.timestep(s)

    def __call__(self, x: Images, t: Times, tap: Tap = untapped) -> Images:
        """The network's raw output, in the type of `x`. One time for the whole batch is embedded once."""
        return self.through_blocks(apply_block, x, t, tap)

    def through_blocks(self, apply: Callable[..., Features], x: Images, t: Times, tap: Tap = untapped) -> Images:
        """The output of the blocks, each of which is called through `apply`, which is like `apply_block`."""
        embedding = self.time(self.features(t), tap)
        *body, norm, conv = self.blocks
        h = pyramid = Features.of(x)
        skips: list[Features] = []
        for index, block in enumerate(body):
            if isinstance(block, PyramidDown):
                h = pyramid = Features.of((h.values + tap(block, block(pyramid.values))) * self.style.residual_scale)
            else:
                h = apply(block, h, embedding, skips.pop() if index in self.pops else None)
                tap(block, h.values)
            if index in self.pushes:
                skips.append(h)
        normalized = norm(h)
        tap(norm, normalized.values)
        return tap(conv, conv(normalized)).astype(x.dtype)
