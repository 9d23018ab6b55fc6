"""The WideResNet of Zagoruyko and Komodakis 2016, as RobustBench lays it out."""

import dataclasses

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.models.blocks import Tap, untapped
from jaxpure.models.layers import BatchNorm, Conv, Dense, Rngs
from jaxpure.protocols import Images


@dataclasses.dataclass(frozen=True)
class WideResNetConfig:
    """Depth is 6 · blocks + 4; the defaults are WRN-28-10."""

    blocks: int = 4
    widen: int = 10
    classes: int = 10
    image_size: int = 32
    channels: int = 3


class PreActivationBlock(nnx.Module):
    """A projecting shortcut reads the activated input; an identity one reads the raw input."""

    def __init__(self, cin: int, cout: int, stride: int, rngs: Rngs) -> None:
        self.bn1 = BatchNorm(cin, rngs)
        self.conv1 = Conv(cin, cout, rngs, stride=stride, bias=False)
        self.bn2 = BatchNorm(cout, rngs)
        self.conv2 = Conv(cout, cout, rngs, bias=False)
        self.shortcut = Conv(cin, cout, rngs, size=1, stride=stride, bias=False) if cin != cout else None

    def __call__(self, x: Images) -> Images:
        activated = self.bn1.before(x, "relu")
        residual = x if self.shortcut is None else self.shortcut(activated)
        return self.conv2.fused(self.bn2.before(self.conv1(activated), "relu"), residual=residual).values


class WideResNet(nnx.Module):
    """Logits of images."""

    architecture = "wideresnet"

    def __init__(self, config: WideResNetConfig, rngs: Rngs = None) -> None:
        self.config = config
        self.conv1 = Conv(config.channels, 16, rngs, bias=False)
        places = [(stage, index) for stage in range(3) for index in range(config.blocks)]
        blocks, cin = [], 16
        for stage, index in places:
            cout = 16 * 2**stage * config.widen
            blocks.append(PreActivationBlock(cin, cout, 2 if stage and not index else 1, rngs))
            cin = cout
        self.blocks = nnx.List(blocks)
        self.names = tuple(f"block{stage + 1}.layer.{index}" for stage, index in places)
        self.bn1 = BatchNorm(cin, rngs)
        self.fc = Dense(cin, config.classes, rngs)

    def __call__(self, x: Images, tap: Tap = untapped) -> Float[Array, "batch classes"]:
        h = tap(self.conv1, self.conv1(x))
        for block in self.blocks:
            h = tap(block, block(h))
        features = jax.nn.relu(tap(self.bn1, self.bn1(h))).mean((1, 2))
        return tap(self.fc, self.fc(features)).astype(x.dtype)
