"""The unconditional ADM U-Net of Dhariwal and Nichol 2021 (guided-diffusion)."""

import dataclasses
import itertools

import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.models.blocks import Attention, Embedding, Style, Times, sinusoids
from jaxpure.models.layers import Rngs
from jaxpure.models.resampling import mean_down, nearest_up
from jaxpure.models.unet import Layout, UNet

_STYLE = Style(epsilon=1e-5, modulated=True)


@dataclasses.dataclass(frozen=True)
class ADMConfig:
    """The defaults are those of `256x256_diffusion_uncond.pt`."""

    image_size: int = 256
    channels: int = 3
    widths: tuple[int, ...] = (256, 256, 512, 512, 1024, 1024)
    blocks: int = 2
    attention_levels: tuple[int, ...] = (3, 4, 5)
    head_width: int = 64


class ADM(UNet):
    """Returns twice the image's channels: the predicted noise, then a code for the step's variance."""

    architecture = "adm"

    def __init__(self, config: ADMConfig, rngs: Rngs = None) -> None:
        self.config = config
        widths, last = config.widths, len(config.widths) - 1
        net = Layout(config.channels, 4 * widths[0], _STYLE, rngs)
        inputs = (f"input_blocks.{index}" for index in itertools.count())
        outputs = (f"output_blocks.{index}" for index in itertools.count())

        def unit(entry: str, width: int, attends: bool, pop: bool = False) -> None:
            net.res(f"{entry}.0", width, pop=pop)
            if attends:
                net.add(f"{entry}.1", Attention(width, _STYLE, rngs, width // config.head_width))

        net.conv(f"{next(inputs)}.0", widths[0])
        net.push()
        for level, width in enumerate(widths):
            for _ in range(config.blocks):
                unit(next(inputs), width, level in config.attention_levels)
                net.push()
            if level < last:
                net.res(f"{next(inputs)}.0", width, resample=mean_down)
                net.push()
        unit("middle_block", widths[-1], attends=True)
        net.res("middle_block.2", widths[-1])
        for level, width in reversed(list(enumerate(widths))):
            attends = level in config.attention_levels
            for entry in itertools.islice(outputs, config.blocks + 1):
                unit(entry, width, attends, pop=True)
            if level:
                net.res(f"{entry}.{1 + attends}", width, resample=nearest_up)
        net.head("out.0", "out.2", 2 * config.channels)
        super().__init__(net, widths[0])

    def diffpure_timestep(self, s: Array) -> Array:
        """1000 s rounded down in float32: nominally one above `timestep`, and now and then equal to it."""
        return jnp.trunc(1000 * s.astype(jnp.float32)).astype(s.dtype)

    def features(self, t: Times) -> Embedding:
        return sinusoids(t, self.config.widths[0], shift=0, cosine_first=True)
