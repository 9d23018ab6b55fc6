"""The interface of a threat model.

An attack optimises a *point*, from which the threat model makes the attacked image. Under most norms the point is the
attacked image itself, and under `flow` it is a flow field.
"""

import abc
import dataclasses
from typing import Any, ClassVar, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpure.protocols import Images, static

Points = Float[Array, "batch h w values"]
Distances = Float[Array, " batch"]
_Values = TypeVar("_Values", Array, np.ndarray)

LEVELS = 255
LEVEL_SLACK = 1e-3
"""The tolerance for float32's rounding, in pixel steps, so that a budget of 8/255 holds eight steps."""
_USUAL_CHANGE = 8 / 255


def per_image(values: _Values) -> _Values:
    """Reshape one value per image so that it broadcasts against images."""
    return values[:, None, None, None]


def exceeds_budget(distance: Any, budget: Any) -> Any:
    """Whether a distance exceeds the budget by more than float32's rounding."""
    return distance > budget * (1 + 1e-4) + 1e-5


@dataclasses.dataclass(frozen=True)
class ThreatModel(abc.ABC):
    """All points within `budget` of a clean image. If it is `quantized`, an attacker may submit only 8-bit images.

    A subclass is a pytree dataclass with a row in `NORMS`, whose key is its `norm`.
    """

    budget: float
    norm: str = static()
    quantized: bool = static(False)

    stored_as: ClassVar[str] = "images"
    """The name of the points in a file of attacked images."""
    images_at_once: ClassVar[int] = 32
    """The number of images that `on_host` passes to a method at once."""

    @classmethod
    def within(cls, budget: float, norm: str, quantized: bool) -> Self:
        """Build the threat model, and load any network that its distance needs."""
        return cls(budget, norm, quantized)

    def origin(self, clean: Float[_Values, "batch h w c"]) -> Float[_Values, "batch h w values"]:
        """The point that leaves the image as it is."""
        return clean

    def image(self, clean: Images, z: Points) -> Images:
        """The attacked image at a point."""
        return z

    @abc.abstractmethod
    def distance(self, clean: Images, z: Points) -> Distances:
        """The size of each perturbation, which the budget bounds."""

    @abc.abstractmethod
    def project(self, clean: Images, z: Points) -> Points:
        """Map any finite point to a nearby one that is allowed. An allowed point stays as it is."""

    @abc.abstractmethod
    def direction(self, z: Points, gradient: Points) -> Points:
        """The direction of steepest ascent at `z`. The budget times this direction reaches about the boundary."""

    def step(self, clean: Images, z: Points, gradient: Points, size: Float[ArrayLike, "*batch"]) -> Points:
        """Take one projected step of ascent. A `size` of the budget goes about from the origin to the boundary."""
        return self.project(clean, z + jnp.reshape(size, (-1, 1, 1, 1)) * self.direction(z, gradient))

    def is_in_range(self, clean: Images, z: Points) -> Bool[Array, " batch"]:
        """Whether each point gives a valid image, regardless of the budget."""
        return ~exceeds_budget(jnp.abs(z - 0.5).max((1, 2, 3)), 0.5) & jnp.isfinite(z).all((1, 2, 3))

    def allows(self, clean: Images, z: Points) -> Bool[Array, " batch"]:
        """Whether each point is in range and within the budget."""
        return self.is_in_range(clean, z) & ~exceeds_budget(self.distance(clean, z), self.budget)

    def rounded(self, clean: Images, z: Images) -> Images:
        """Round an allowed image to an 8-bit image that is allowed too. Only the `USUAL_NORMS` implement this."""
        raise NotImplementedError

    def largest_budget(self, values: int) -> float:
        """A budget that can turn any image with this many values into any other, if the norm has such a budget."""
        return 1.0

    def pixel_change(self, values: int) -> float:
        """The size of a per-value change that, applied to the whole image, is about as strong as an attack."""
        return _USUAL_CHANGE

    def why_not_for(self, shape: tuple[int, ...]) -> str | None:
        """A message for the user if the threat model is not defined for images of that shape."""
        return None
