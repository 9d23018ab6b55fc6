"""DISCO's network (Ho and Vasconcelos 2022): an EDSR encoder, and an MLP that reads 3x3 features per pixel."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpure.errors import InputError
from jaxpure.models.layers import Conv, Dense, Rngs
from jaxpure.protocols import Images

PALETTE_SIDE = 32
_POSITION_AND_CELL = (0.0, 0.0, 2.0, 2.0)


@dataclasses.dataclass(frozen=True)
class RestorerConfig:
    """The defaults are DISCO's. `purpose` is the `jaxpure train` command that made the weights."""

    purpose: str = "disco"
    width: int = 64
    blocks: int = 16
    hidden: int = 256
    palettes: int = 0
    image_size: int = 32
    channels: int = 3


class Restorer(nnx.Module):
    """An image-to-image network, unclipped. `palettes` holds a training image per class, for the dual path."""

    architecture = "restorer"

    def __init__(self, config: RestorerConfig, rngs: Rngs = None) -> None:
        self.config, self.channels = config, config.channels
        self.is_shipped = False
        width, hidden = config.width, config.hidden
        self.head = Conv(config.channels, width, rngs)
        self.body = nnx.List([Conv(width, width, rngs) for _ in range(2 * config.blocks)])
        self.tail = Conv(width, width, rngs)
        # The MLP's first layer, in two parts: on the patch of features, and on the position and cell size.
        self.patch = Conv(width, hidden, rngs, bias=False)
        self.cell = Dense(len(_POSITION_AND_CELL), hidden, rngs)
        self.layers = nnx.List([Dense(hidden, hidden, rngs) for _ in range(3)])
        self.out = Dense(hidden, config.channels, rngs)
        shape = (config.palettes, PALETTE_SIDE, PALETTE_SIDE, config.channels)
        self.palettes = nnx.Variable(jnp.zeros(shape, jnp.float32)) if config.palettes else None

    def start_as_identity(self) -> None:
        """Route the input through the first channels of every layer, so that training need not learn to copy it."""
        layers: list[Conv | Dense] = [self.head, self.tail, self.patch, self.cell, *self.layers]
        count = self.channels
        for layer in layers:
            kernel = layer.kernel.get_value().at[..., :count].set(0)
            if layer not in (self.tail, self.cell):
                centre = (1, 1)[: kernel.ndim - 2] + (slice(count), slice(count))
                kernel = kernel.at[centre].set(jnp.eye(count, dtype=kernel.dtype))
            layer.kernel.set_value(kernel)
        for conv in self.body[1::2]:
            conv.kernel.set_value(0.1 * conv.kernel.get_value())
        assert self.cell.bias is not None and self.out.bias is not None
        # The offset of 3 keeps those channels on the open side of every ReLU.
        self.cell.bias.set_value(self.cell.bias.get_value().at[:count].set(3))
        self.out.kernel.set_value(jnp.eye(self.config.hidden, count, dtype=jnp.float32))
        self.out.bias.set_value(jnp.full(count, -3, jnp.float32))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse images of a different shape than the network was trained on, if its weights come with jaxpure."""
        size, (height, width, channels) = self.config.image_size, shape
        if self.is_shipped and (height, width, channels) != (size, size, self.channels):
            raise InputError(
                f"The weights that come with jaxpure are for CIFAR-10's {size}x{size} colour images, but these "
                f"images are {width}x{height}{' and grey' * (channels == 1)}. Train your own weights with "
                f"'jaxpure train {self.config.purpose} --out DIR', and give them as the purifier's weights option."
            )

    def __call__(self, x: Images) -> Images:
        h = first = self.head(x)
        for inner, outer in zip(self.body[::2], self.body[1::2], strict=True):
            h = h + outer(jax.nn.relu(inner(h)))
        h = jax.nn.relu(self.patch(self.tail(h) + first) + self.cell(jnp.array(_POSITION_AND_CELL)))
        for layer in self.layers:
            h = jax.nn.relu(layer(h))
        return self.out(h).astype(x.dtype)
