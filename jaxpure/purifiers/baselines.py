"""Purifiers without a network, to compare the others with."""

import dataclasses
import io
import math

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from jaxpure.protocols import Images, Keys, static
from jaxpure.purifiers.filters import gaussian


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Identity:
    """No defence."""

    random, uses = False, ()

    def __call__(self, keys: Keys, x: Images) -> Images:
        return jnp.asarray(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blur:
    """A Gaussian of `sigma` pixels."""

    sigma: float = static()

    random, uses = False, ()

    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        return gaussian(x, self.sigma, math.ceil(4 * self.sigma), mirrored=True).clip(0, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JPEG:
    """Pillow's codec, on the host. It is constant between roundings, so its exact gradient is zero."""

    quality: int = static()

    random, uses = False, ()

    def _recoded(self, x: np.ndarray) -> np.ndarray:
        results = []
        for pixels in np.round(np.clip(x, 0, 1) * 255).astype(np.uint8):
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=self.quality)
            results.append(np.asarray(Image.open(file)))
        return (np.stack(results) / 255).astype(x.dtype)

    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x: self._recoded(np.asarray(x)), shape, jax.lax.stop_gradient(x))
