"""A trained image-to-image network as a purifier: DISCO with its cascade, and the opposite adversarial path."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxpure.diffusion.chain import to_images
from jaxpure.protocols import Images, Keys, static
from jaxpure.purifiers.cost import Use, parameters


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Restoring:
    """The network, which works on the [-1, 1] scale, `cascade` times over."""

    network: Callable[[Images], Images]
    cascade: int = static(1)

    random = False

    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        once = jax.checkpoint(lambda x, _: (to_images(self.network(2 * x - 1)), None), prevent_cse=False)
        return jax.lax.scan(once, jnp.asarray(x), length=self.cascade)[0]

    @property
    def uses(self) -> list[Use]:
        """The network's calls."""
        return [Use(self.cascade, parameters(self.network))]
