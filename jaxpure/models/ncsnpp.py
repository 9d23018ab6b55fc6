"""NCSN++ and DDPM++ of Song et al. 2021, with BigGAN blocks and no progressive output."""

import dataclasses
import itertools
import math

import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.models.blocks import Attention, Embedding, Style, Tap, Times, sinusoids, untapped
from jaxpure.models.layers import Rngs, random_weight
from jaxpure.models.resampling import fir_down, fir_up, mean_down, nearest_up
from jaxpure.models.schedules import Schedule
from jaxpure.models.unet import Layout, PyramidDown, UNet
from jaxpure.protocols import Images

STYLE = Style(min_group_width=4, residual_scale=math.sqrt(0.5), project_when_resampling=True)


@dataclasses.dataclass(frozen=True)
class NCSNppConfig:
    """The defaults are the deep DDPM++ of `checkpoint_8.pth`.

    `fourier` marks the variance-exploding models, which accept images in [0, 1] and a noise level σ, and
    return the score itself.
    """

    image_size: int = 32
    channels: int = 3
    widths: tuple[int, ...] = (128, 256, 256, 256)
    blocks: int = 8
    attention_levels: tuple[int, ...] = (1,)
    fir: bool = False
    pyramid: bool = False
    fourier: bool = False


class NCSNpp(UNet):
    """A variance-preserving model predicts the noise in x at t = 999 s."""

    architecture = "ncsnpp"

    def __init__(self, config: NCSNppConfig, rngs: Rngs = None) -> None:
        self.config = config
        widths, last = config.widths, len(config.widths) - 1
        down, up = (fir_down, fir_up) if config.fir else (mean_down, nearest_up)
        net = Layout(config.channels, 4 * widths[0], STYLE, rngs)
        names = (f"all_modules.{index}" for index in itertools.count(2 + config.fourier))

        def attention(present: bool) -> None:
            if present:
                net.add(next(names), Attention(net.width, STYLE, rngs))

        net.conv(next(names), widths[0])
        net.push()
        for level, width in enumerate(widths):
            for _ in range(config.blocks):
                net.res(next(names), width)
                attention(level in config.attention_levels)
                net.push()
            if level < last:
                net.res(next(names), width, resample=down)
                if config.pyramid:
                    net.add(next(names), PyramidDown(widths[level - 1] if level else config.channels, width, rngs))
                net.push()
        net.res(next(names), widths[-1])
        attention(True)
        net.res(next(names), widths[-1])
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(config.blocks + 1):
                net.res(next(names), width, pop=True)
            attention(level in config.attention_levels)
            if level:
                net.res(next(names), width, resample=up)
        net.head(next(names), next(names), config.channels)
        self.frequencies = random_weight((widths[0],), rngs) if config.fourier else None
        super().__init__(net, widths[0] * (1 + config.fourier))

    def usual_schedule(self) -> Schedule:
        return Schedule("ve" if self.config.fourier else "linear")

    def features(self, t: Times) -> Embedding:
        if self.frequencies is None:
            return sinusoids(t, self.config.widths[0], shift=1)
        angles = jnp.log(t)[:, None] * self.frequencies.get_value() * (2 * math.pi)
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)

    def timestep(self, s: Array) -> Array:
        return 999 * s

    def __call__(self, x: Images, t: Times, tap: Tap = untapped) -> Images:
        if self.config.fourier:
            return super().__call__(2 * x - 1, t, tap) / t[:, None, None, None]
        return super().__call__(x, t, tap)
