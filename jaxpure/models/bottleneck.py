"""The ImageNet ResNet-50 and its deeper variants, with the stride in the 3x3 convolution as in torchvision and timm."""

import dataclasses

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.models.blocks import Tap, untapped
from jaxpure.models.layers import BatchNorm, Conv, Dense, Rngs
from jaxpure.protocols import Images


@dataclasses.dataclass(frozen=True)
class BottleneckConfig:
    """`depths` counts the blocks of each stage. The defaults are ResNet-50's."""

    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    classes: int = 1000
    image_size: int = 224
    channels: int = 3


class Bottleneck(nnx.Module):
    """Convolutions of 1x1, 3x3 and 1x1, through a quarter of the output's width."""

    def __init__(self, cin: int, inner: int, stride: int, rngs: Rngs) -> None:
        self.conv1, self.bn1 = Conv(cin, inner, rngs, size=1, bias=False), BatchNorm(inner, rngs)
        self.conv2, self.bn2 = Conv(inner, inner, rngs, stride=stride, bias=False), BatchNorm(inner, rngs)
        self.conv3, self.bn3 = Conv(inner, 4 * inner, rngs, size=1, bias=False), BatchNorm(4 * inner, rngs)
        projects = cin != 4 * inner
        self.shortcut = Conv(cin, 4 * inner, rngs, size=1, stride=stride, bias=False) if projects else None
        self.shortcut_bn = BatchNorm(4 * inner, rngs) if projects else None

    def __call__(self, x: Images) -> Images:
        h = self.bn2.after(self.conv2, self.bn1.after(self.conv1, x))
        if self.shortcut is not None and self.shortcut_bn is not None:
            x = self.shortcut_bn(self.shortcut(x))
        return self.bn3.after(self.conv3, h, residual=x)


class BottleneckResNet(nnx.Module):
    """Logits of normalised images of any size."""

    architecture = "bottleneck"

    size_multiple = 1

    def __init__(self, config: BottleneckConfig, rngs: Rngs = None) -> None:
        self.config = config
        self.conv1 = Conv(config.channels, config.width, rngs, size=7, stride=2, bias=False)
        self.bn1 = BatchNorm(config.width, rngs)
        places = [(stage, index) for stage, depth in enumerate(config.depths) for index in range(depth)]
        blocks, width = [], config.width
        for stage, index in places:
            blocks.append(Bottleneck(width, config.width << stage, 2 if stage and not index else 1, rngs))
            width = 4 * config.width << stage
        self.blocks = nnx.List(blocks)
        self.names = tuple(f"layer{stage + 1}.{index}" for stage, index in places)
        self.fc = Dense(width, config.classes, rngs)

    def __call__(self, x: Images, tap: Tap = untapped) -> Float[Array, "batch classes"]:
        h = jax.nn.relu(self.bn1(tap(self.conv1, self.conv1(x))))
        h = nnx.max_pool(h, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            h = tap(block, block(h))
        return tap(self.fc, self.fc(h.mean((1, 2)))).astype(x.dtype)
