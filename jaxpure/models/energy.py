"""The convolutional energy-based model of Hill, Mitchell and Zhu 2021."""

import dataclasses

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxpure.errors import InputError
from jaxpure.models.layers import Conv, Rngs
from jaxpure.protocols import Images


@dataclasses.dataclass(frozen=True)
class EnergyConfig:
    """The defaults are the authors'. Each of three halvings doubles the width."""

    purpose: str = "ebm"
    width: int = 32
    image_size: int = 32
    channels: int = 3


class Energy(nnx.Module):
    """The energy U(u) of states on the [-1, 1] scale. Above 32x32, the energies of all windows are added."""

    architecture = "energy"

    def __init__(self, config: EnergyConfig, rngs: Rngs = None) -> None:
        self.config, self.channels = config, config.channels
        widths = [config.width * 2**level for level in range(3)]
        halvings = [Conv(width, 2 * width, rngs, size=4, stride=2, padding=(1, 1)) for width in widths]
        self.convs = nnx.List([Conv(config.channels, config.width, rngs), *halvings])
        self.out = Conv(8 * config.width, 1, rngs, size=min(4, config.image_size // 8), padding=(0, 0))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse images whose size differs from the size that the model was trained on."""
        if shape[:2] != (size := self.config.image_size, size):
            raise InputError(
                f"The images are {shape[1]}x{shape[0]}, but the energy-based model was trained on {size}x{size} "
                "images. Train a model for these images with 'jaxpure train ebm'."
            )

    def __call__(self, u: Images) -> Float[Array, " batch"]:
        h = u
        for conv in self.convs:
            h = jax.nn.leaky_relu(conv(h), 0.05)
        return self.out(h).astype(u.dtype).sum((1, 2, 3))
