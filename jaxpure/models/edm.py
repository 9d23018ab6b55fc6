"""The denoiser of Karras et al. 2022 (EDM) around its DDPM++."""

import dataclasses

import jax.numpy as jnp

from jaxpure.models.blocks import Attention, Embedding, Tap, Times, sinusoids, untapped
from jaxpure.models.layers import Dense, Rngs
from jaxpure.models.ncsnpp import STYLE
from jaxpure.models.resampling import mean_down, nearest_up
from jaxpure.models.schedules import Schedule
from jaxpure.models.unet import Layout, UNet
from jaxpure.protocols import Images


@dataclasses.dataclass(frozen=True)
class EDMConfig:
    """The defaults are those of `edm-cifar10-32x32-uncond-vp.pkl`. `sigma_data` is the std of clean states."""

    image_size: int = 32
    channels: int = 3
    first_width: int = 128
    widths: tuple[int, ...] = (256, 256, 256)
    blocks: int = 4
    attention_levels: tuple[int, ...] = (1,)
    augmentations: int = 9
    sigma_data: float = 0.5


class EDM(UNet):
    """The denoiser D(u, r): the estimate of the clean state from u, whose noise has standard deviation r.

    For d = `sigma_data` and the U-Net F,

    D = d² / (r² + d²) · u + r d / √(r² + d²) · F(u / √(r² + d²), ln(r) / 4).
    """

    architecture = "edm"

    def __init__(self, config: EDMConfig, rngs: Rngs = None) -> None:
        self.config = config
        net = Layout(config.channels, 4 * config.first_width, STYLE, rngs)
        sides = [f"{config.image_size >> level}x{config.image_size >> level}" for level in range(len(config.widths))]

        def unit(name: str, width: int, attends: bool, pop: bool = False) -> None:
            """Append a residual block and its attention, which a checkpoint stores as one block."""
            net.res(name, width, pop=pop)
            if attends:
                net.add(name, Attention(width, STYLE, rngs))

        net.conv(f"enc.{sides[0]}_conv", config.first_width)
        net.push()
        for level, (side, width) in enumerate(zip(sides, config.widths, strict=True)):
            if level:
                net.res(f"enc.{side}_down", net.width, resample=mean_down)
                net.push()
            for index in range(config.blocks):
                unit(f"enc.{side}_block{index}", width, level in config.attention_levels)
                net.push()
        unit(f"dec.{sides[-1]}_in0", net.width, attends=True)
        unit(f"dec.{sides[-1]}_in1", net.width, attends=False)
        for level, width in reversed(list(enumerate(config.widths))):
            for index in range(config.blocks + 1):
                attends = index == config.blocks and level in config.attention_levels
                unit(f"dec.{sides[level]}_block{index}", width, attends, pop=True)
            if level:
                net.res(f"dec.{sides[level - 1]}_up", width, resample=nearest_up)
        net.head(f"dec.{sides[0]}_aux_norm", f"dec.{sides[0]}_aux_conv", config.channels)
        # Only training's augmentations use this layer. It is kept so that the parameters count as published.
        self.augment = (
            Dense(config.augmentations, config.first_width, rngs, bias=False) if config.augmentations else None
        )
        super().__init__(net, config.first_width)

    def usual_schedule(self) -> Schedule:
        return Schedule("edm")

    def features(self, t: Times) -> Embedding:
        return sinusoids(t, self.config.first_width, shift=1)

    def noise(self, u: Images, r: Times, tap: Tap = untapped) -> Images:
        """(u - D) / r, formed from F, since the difference would lose its digits at small r."""
        d, level = self.config.sigma_data, r[:, None, None, None]
        deviation = jnp.sqrt(level**2 + d**2)
        scaled = u / deviation
        return (level * scaled - d * super().__call__(scaled, jnp.log(r) / 4, tap)) / deviation

    def __call__(self, x: Images, t: Times, tap: Tap = untapped) -> Images:
        return x - t[:, None, None, None] * self.noise(x, t, tap)
