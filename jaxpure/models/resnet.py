"""The CIFAR ResNet of He et al. 2016, with either of its two kinds of shortcut."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxpure.models.blocks import Tap, untapped
from jaxpure.models.layers import BatchNorm, Conv, Dense, Rngs
from jaxpure.protocols import Images


@dataclasses.dataclass(frozen=True)
class ResNetConfig:
    """Depth is 6 · blocks + 2. Without `projection`, a downsampling shortcut skips pixels and pads zeros."""

    blocks: int = 9
    classes: int = 10
    projection: bool = True
    image_size: int = 32
    channels: int = 3


class BasicBlock(nnx.Module):
    """relu(bn(conv(relu(bn(conv(x))))) + shortcut(x)); a block that widens also halves the image."""

    def __init__(self, cin: int, cout: int, projection: bool, rngs: Rngs) -> None:
        self.conv1 = Conv(cin, cout, rngs, stride=cout // cin, bias=False)
        self.bn1 = BatchNorm(cout, rngs)
        self.conv2 = Conv(cout, cout, rngs, bias=False)
        self.bn2 = BatchNorm(cout, rngs)
        projects = projection and cin != cout
        self.shortcut = Conv(cin, cout, rngs, size=1, stride=2, bias=False) if projects else None
        self.shortcut_bn = BatchNorm(cout, rngs) if projects else None

    def __call__(self, x: Images) -> Images:
        h = self.bn1.after(self.conv1, x)
        if self.shortcut is not None and self.shortcut_bn is not None:
            x = self.shortcut_bn(self.shortcut(x))
        elif h.shape != x.shape:
            x = jnp.pad(
                lax.slice(x, (0,) * 4, x.shape, (1, 2, 2, 1)), ((0, 0), (0, 0), (0, 0), (h.shape[-1] // 4,) * 2)
            )
        return self.bn2.after(self.conv2, h, residual=x)


class ResNet(nnx.Module):
    """Logits of normalised images."""

    architecture = "resnet"

    def __init__(self, config: ResNetConfig, rngs: Rngs = None) -> None:
        self.config = config
        self.conv1 = Conv(config.channels, 16, rngs, bias=False)
        self.bn1 = BatchNorm(16, rngs)
        widths = [width for width in (16, 32, 64) for _ in range(config.blocks)]
        pairs = zip([16, *widths], widths, strict=False)
        self.blocks = nnx.List([BasicBlock(cin, cout, config.projection, rngs) for cin, cout in pairs])
        self.names = tuple(f"layer{stage}.{index}" for stage in (1, 2, 3) for index in range(config.blocks))
        self.fc = Dense(64, config.classes, rngs)

    def __call__(self, x: Images, tap: Tap = untapped) -> Float[Array, "batch classes"]:
        h = self.bn1.before(tap(self.conv1, self.conv1(x)), "relu").values
        for block in self.blocks:
            h = tap(block, block(h))
        return tap(self.fc, self.fc(h.mean((1, 2)))).astype(x.dtype)
