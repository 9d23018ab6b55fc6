"""The unconditional U-Nets of Dhariwal and Nichol 2021 (ADM) and of Nichol and Dhariwal 2021 (improved-diffusion)."""

import dataclasses
import itertools

import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.models.blocks import Attention, Embedding, Style, Times, sinusoids
from jaxpure.models.layers import Rngs
from jaxpure.models.resampling import mean_down, nearest_up
from jaxpure.models.schedules import Schedule
from jaxpure.models.unet import Layout, UNet, Upsample


@dataclasses.dataclass(frozen=True)
class ADMConfig:
    """The defaults are those of `256x256_diffusion_uncond.pt`. Attention has `heads` heads if `head_width` is None.

    `attention_order` is the order of the columns of `qkv` in the checkpoint. jaxpure always uses the legacy order.
    """

    image_size: int = 256
    channels: int = 3
    widths: tuple[int, ...] = (256, 256, 512, 512, 1024, 1024)
    blocks: int = 2
    attention_levels: tuple[int, ...] = (3, 4, 5)
    head_width: int | None = 64
    learned_variance: bool = True
    heads: int = 4
    attention_order: str = "legacy"
    scale_shift: bool = True

    omitted_at_default = ("learned_variance", "heads", "attention_order", "scale_shift")


@dataclasses.dataclass(frozen=True)
class IDDPMConfig:
    """The defaults are those of `cifar10_uncond_50M_500K.pt`. The fields are as in `ADMConfig`."""

    image_size: int = 32
    channels: int = 3
    widths: tuple[int, ...] = (128, 256, 256, 256)
    blocks: int = 3
    attention_levels: tuple[int, ...] = (1, 2)
    head_width: int | None = None
    learned_variance: bool = True
    heads: int = 4
    attention_order: str = "legacy"
    scale_shift: bool = True

    omitted_at_default = ("heads", "attention_order", "scale_shift")


class ADM(UNet):
    """Returns the predicted noise. With a learned variance, the same number of further channels encode the variance."""

    architecture = "adm"

    def __init__(self, config: ADMConfig | IDDPMConfig, rngs: Rngs = None) -> None:
        self.config = config
        widths, last = config.widths, len(config.widths) - 1
        style = Style(epsilon=1e-5, modulated=config.scale_shift)
        net = Layout(config.channels, 4 * widths[0], style, rngs)
        inputs = (f"input_blocks.{index}" for index in itertools.count())
        outputs = (f"output_blocks.{index}" for index in itertools.count())

        def unit(entry: str, width: int, attends: bool, pop: bool = False) -> None:
            net.res(f"{entry}.0", width, pop=pop)
            if attends:
                heads = width // config.head_width if config.head_width else config.heads
                net.add(f"{entry}.1", Attention(width, style, rngs, heads))

        net.conv(f"{next(inputs)}.0", widths[0])
        net.push()
        for level, width in enumerate(widths):
            for _ in range(config.blocks):
                unit(next(inputs), width, level in config.attention_levels)
                net.push()
            if level < last:
                self._halve(net, f"{next(inputs)}.0")
                net.push()
        unit("middle_block", widths[-1], attends=True)
        net.res("middle_block.2", widths[-1])
        for level, width in reversed(list(enumerate(widths))):
            attends = level in config.attention_levels
            for entry in itertools.islice(outputs, config.blocks + 1):
                unit(entry, width, attends, pop=True)
            if level:
                self._double(net, f"{entry}.{1 + attends}")
        net.head("out.0", "out.2", config.channels * (1 + config.learned_variance))
        super().__init__(net, widths[0])

    def _halve(self, net: Layout, name: str) -> None:
        net.res(name, net.width, resample=mean_down)

    def _double(self, net: Layout, name: str) -> None:
        net.res(name, net.width, resample=nearest_up)

    def diffpure_timestep(self, s: Array) -> Array:
        """1000 s rounded down in float32: nominally one above `timestep`, and now and then equal to it."""
        return jnp.trunc(1000 * s.astype(jnp.float32)).astype(s.dtype)

    def features(self, t: Times) -> Embedding:
        return sinusoids(t, self.config.widths[0], shift=0, cosine_first=True)


class IDDPM(ADM):
    """ADM's forerunner, which resamples by plain convolutions, as ADM itself does without `resblock_updown`."""

    architecture = "iddpm"

    def _halve(self, net: Layout, name: str) -> None:
        net.conv(f"{name}.op", net.width, stride=2, padding=(1, 1))

    def _double(self, net: Layout, name: str) -> None:
        net.add(name, Upsample(net.width, net.rngs))

    def usual_schedule(self) -> Schedule:
        """Both repositories train on the linear schedule by default. The published cosine models use scale-shift."""
        return Schedule("cosine", steps=4000) if self.config.scale_shift else Schedule()

    def time_per_index(self, steps: int) -> float:
        """The network's time input runs to 1,000, whatever the length of the table."""
        return 1000 / steps
