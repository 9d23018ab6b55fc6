"""A trained image-to-image network as a purifier: DISCO with its cascade, and the opposite adversarial path."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxpure.contracts.arguments import check_shape_for, checks_arguments
from jaxpure.diffusion.activations import scan_steps
from jaxpure.diffusion.chain import to_images
from jaxpure.protocols import Images, Keys, NetworkCalls, Purify, Score, static
from jaxpure.purifiers.cost import parameters
from jaxpure.purifiers.options import MAX_ROUNDS, TrainedOptions, TrainedPurifier
from jaxpure.settings import Range, setting


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Restoring(TrainedPurifier):
    """A purifier that applies its network `cascade` times. The network works on the [-1, 1] scale."""

    cascade: int = static(1)

    random = False

    @checks_arguments
    @jax.jit
    def __call__(self, keys: Keys, x: Images) -> Images:
        def once(x: Images, _: jax.Array) -> tuple[Images, None]:
            return to_images(self.network(2 * x - 1)), None

        return scan_steps(once, jnp.asarray(x), jnp.arange(self.cascade))[0]

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse images whose shape does not suit the network's weights."""
        check_shape_for(self.network, shape)

    @property
    def steps_to_keep(self) -> int:
        """The gradient backpropagates through every stage of the cascade."""
        return self.cascade

    @functools.cached_property
    def network_calls(self) -> list[NetworkCalls]:
        """The network runs once per stage of the cascade."""
        return [NetworkCalls(self.cascade, parameters(self.network))]


@dataclasses.dataclass(kw_only=True)
class DiscoOptions(TrainedOptions):
    """DISCO applies a network that was trained to map attacked images to clean images"""

    cascade: int = setting(
        1, "The number of times that the network is applied in succession.", within=Range(1, MAX_ROUNDS)
    )
    trained_by: ClassVar[tuple[str, ...]] = ("disco",)
    shipped: ClassVar[str | None] = "disco"

    def make(self, score: Score | None, network: Any) -> Purify:
        return Restoring(network, self.cascade)


@dataclasses.dataclass(kw_only=True)
class OAPOptions(DiscoOptions):
    """Applies a network trained to map attacked images beyond the clean ones, on the opposite adversarial path"""

    trained_by = ("oap", "oap-guided")
    shipped = "oap"
