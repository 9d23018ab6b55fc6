"""An example of a purifier."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpure.protocols import static
from jaxpure.purifiers.options import PurifierOptions
from jaxpure.settings import Range, setting


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantizing:
    levels: int = static()

    def __call__(self, keys, x):
        return jnp.round(x * (self.levels - 1)) / (self.levels - 1)


@dataclasses.dataclass(kw_only=True)
class QuantizingOptions(PurifierOptions):
    """Fewer bits for each channel"""

    bits: int = setting(4, "How many are kept.", within=Range(1, 8))

    def make(self, score, network):
        return Quantizing(2**self.bits)
