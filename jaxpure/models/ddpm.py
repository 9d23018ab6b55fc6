"""The U-Net of Ho et al. 2020, as diffusers' `UNet2DModel` lays it out."""

import dataclasses

from jaxpure.models.blocks import Attention, Embedding, Style, Times, sinusoids
from jaxpure.models.layers import Rngs
from jaxpure.models.unet import Layout, UNet, Upsample


@dataclasses.dataclass(frozen=True)
class DDPMConfig:
    """The defaults are those of `google/ddpm-cifar10-32`. Attention has one head if `head_width` is None.

    `middle_groups` replaces `groups` in the middle block's attention. With `scale_shift` and no `middle_groups`,
    diffusers leaves that attention without a norm.
    """

    image_size: int = 32
    channels: int = 3
    widths: tuple[int, ...] = (128, 256, 256, 256)
    blocks: int = 2
    attention_levels: tuple[int, ...] = (1,)
    groups: int = 32
    epsilon: float = 1e-6
    head_width: int | None = None
    cosine_first: bool = False
    frequency_shift: int = 1
    downsample_padding: int = 0
    scale_shift: bool = False
    middle_attention: bool = True
    middle_groups: int | None = None

    omitted_at_default = ("scale_shift", "middle_attention", "middle_groups")


class DDPM(UNet):
    """Predicts the noise in x at a timestep index in 0..999, which may be fractional."""

    architecture = "ddpm"

    def __init__(self, config: DDPMConfig, rngs: Rngs = None) -> None:
        self.config = config
        widths, last = config.widths, len(config.widths) - 1
        style = Style(epsilon=config.epsilon, groups=config.groups, modulated=config.scale_shift)
        net = Layout(config.channels, 4 * widths[0], style, rngs)

        def heads(width: int) -> int:
            return width // (config.head_width or width)

        def unit(stage: str, index: int, width: int, attends: bool, pop: bool = False) -> None:
            net.res(f"{stage}.resnets.{index}", width, pop=pop)
            if attends:
                net.add(f"{stage}.attentions.{index}", Attention(width, style, rngs, heads(width)))

        net.conv("conv_in", widths[0])
        net.push()
        for level, width in enumerate(widths):
            for index in range(config.blocks):
                unit(f"down_blocks.{level}", index, width, level in config.attention_levels)
                net.push()
            if level < last:
                padding = (config.downsample_padding, 1)
                net.conv(f"down_blocks.{level}.downsamplers.0.conv", width, stride=2, padding=padding)
                net.push()
        net.res("mid_block.resnets.0", widths[-1])
        if config.middle_attention:
            middle_style = dataclasses.replace(style, groups=config.middle_groups or config.groups)
            normalizes = bool(config.middle_groups) or not config.scale_shift
            attention = Attention(widths[-1], middle_style, rngs, heads(widths[-1]), normalizes=normalizes)
            net.add("mid_block.attentions.0", attention)
        net.res("mid_block.resnets.1", widths[-1])
        for stage, width in enumerate(reversed(widths)):
            for index in range(config.blocks + 1):
                unit(f"up_blocks.{stage}", index, width, last - stage in config.attention_levels, pop=True)
            if stage < last:
                net.add(f"up_blocks.{stage}.upsamplers.0", Upsample(width, rngs))
        net.head("conv_norm_out", "conv_out", config.channels)
        super().__init__(net, widths[0])

    def features(self, t: Times) -> Embedding:
        config = self.config
        return sinusoids(t, config.widths[0], shift=config.frequency_shift, cosine_first=config.cosine_first)
