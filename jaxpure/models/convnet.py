"""A classifier small enough to train on a laptop and to ship in the package."""

import dataclasses

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.models.layers import BatchNorm, Conv, Dense, Rngs
from jaxpure.protocols import Images


@dataclasses.dataclass(frozen=True)
class ConvNetConfig:
    """A 3x3 convolution per width; those at the `pooled` positions are followed by a 2x2 maximum."""

    widths: tuple[int, ...] = (32, 64, 96, 128, 128, 128)
    pooled: tuple[int, ...] = (0, 1, 3)
    classes: int = 10
    image_size: int = 32
    channels: int = 3


class ConvNet(nnx.Module):
    """Logits of normalised images."""

    architecture = "convnet"

    def __init__(self, config: ConvNetConfig, rngs: Rngs = None) -> None:
        self.config = config
        pairs = zip((config.channels, *config.widths), config.widths, strict=False)
        self.convs = nnx.List([Conv(cin, cout, rngs, bias=False) for cin, cout in pairs])
        self.norms = nnx.List([BatchNorm(width, rngs) for width in config.widths])
        self.fc = Dense(config.widths[-1], config.classes, rngs)

    def __call__(self, x: Images) -> Float[Array, "batch classes"]:
        h = x
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            h = conv(h)
            if index in self.config.pooled:
                n, rows, columns, c = h.shape
                h = h.reshape(n, rows // 2, 2, columns // 2, 2, c).max((2, 4))
            h = jax.nn.silu(norm(h))
        return self.fc(h.mean((1, 2))).astype(x.dtype)
