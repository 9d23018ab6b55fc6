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

_STYLE = Style(epsilon=1e-5, modulated=True)
IDDPM_HEADS = 4


@dataclasses.dataclass(frozen=True)
class ADMConfig:
    """The defaults are those of `256x256_diffusion_uncond.pt`."""

    image_size: int = 256
    channels: int = 3
    widths: tuple[int, ...] = (256, 256, 512, 512, 1024, 1024)
    blocks: int = 2
    attention_levels: tuple[int, ...] = (3, 4, 5)
    head_width: int = 64

    learned_variance = True


@dataclasses.dataclass(frozen=True)
class IDDPMConfig:
    """The defaults are those of `cifar10_uncond_50M_500K.pt`. Without a `head_width`, attention has four heads."""

    image_size: int = 32
    channels: int = 3
    widths: tuple[int, ...] = (128, 256, 256, 256)
    blocks: int = 3
    attention_levels: tuple[int, ...] = (1, 2)
    head_width: int | None = None
    learned_variance: bool = True


class ADM(UNet):
    """Returns the predicted noise and then, with a learned variance, as many channels of a code for it."""

    architecture = "adm"

    def __init__(self, config: ADMConfig | IDDPMConfig, rngs: Rngs = None) -> None:
        self.config = config
        widths, last = config.widths, len(config.widths) - 1
        net = Layout(config.channels, 4 * widths[0], _STYLE, rngs)
        inputs = (f"input_blocks.{index}" for index in itertools.count())
        outputs = (f"output_blocks.{index}" for index in itertools.count())

        def unit(entry: str, width: int, attends: bool, pop: bool = False) -> None:
            net.res(f"{entry}.0", width, pop=pop)
            if attends:
                heads = width // config.head_width if config.head_width else IDDPM_HEADS
                net.add(f"{entry}.1", Attention(width, _STYLE, rngs, heads))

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
    """ADM's forerunner, which resamples by plain convolutions."""

    architecture = "iddpm"

    def _halve(self, net: Layout, name: str) -> None:
        net.conv(f"{name}.op", net.width, stride=2, padding=(1, 1))

    def _double(self, net: Layout, name: str) -> None:
        net.add(name, Upsample(net.width, net.rngs))

    def usual_schedule(self) -> Schedule:
        return Schedule("cosine", steps=4000)

    def time_per_index(self, steps: int) -> float:
        """The network's time input runs to 1,000, whatever the length of the table."""
        return 1000 / steps
