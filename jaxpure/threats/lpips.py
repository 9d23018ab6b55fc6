"""All images within a perceptual distance of a clean one (Laidlaw, Singla and Feizi 2021)."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxpure.checkpoints.lpips import load_lpips
from jaxpure.diffusion.noise import norms, unit_at_any_scale
from jaxpure.models.lpips import LPIPS, SMALLEST_SIDE
from jaxpure.protocols import Images
from jaxpure.threats.base import Distances, ThreatModel, per_image

_DESCENTS, _MOMENTUM = 6, 0.5
_MOST_SHRINKINGS = 16
_ROUNDING = 5e-5
"""The relative tolerance that keeps an allowed image as it is when another batch computes its distance again."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LPIPSBall(ThreatModel):
    """LPIPS is within the budget. It is a squared distance, so its root is what grows with a perturbation's length."""

    network: LPIPS = dataclasses.field(kw_only=True)

    images_at_once = 4

    @classmethod
    def within(cls, budget: float, norm: str, quantized: bool) -> Self:
        return cls(budget, norm, quantized, network=load_lpips())

    def distance(self, clean: Images, z: Images) -> Distances:
        return self.network.distance_from(clean)(z)

    def project(self, clean: Images, z: Images) -> Images:
        """Descend LPIPS to the boundary, and shrink the perturbation by whatever is then left to go.

        The descent removes the visible part of a perturbation first. Shrinking alone would remove all parts alike, and
        leave an attack a fraction of its strength.
        """
        distance = self.network.distance_from(clean)
        return self._shrunk(distance, clean, self._descended(distance, z.clip(0, 1)))

    def _is_beyond(self, distance: Distances) -> Bool[Array, " batch"]:
        return ~(distance <= self.budget * (1 + _ROUNDING) + _ROUNDING**2)

    def _descended(self, distance: Callable[[Images], Distances], z: Images) -> Images:
        """Take a few of Newton's steps on the root of the distance, with momentum."""

        def descend(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, _, z, move = state
            found, pull_back = jax.vjp(distance, z)
            (gradient,) = pull_back(jnp.ones_like(found))
            size = 2 * (found - jnp.sqrt(found * self.budget)) / jnp.maximum(jnp.square(norms(gradient)), 1e-30)
            is_beyond = self._is_beyond(found)
            move = jnp.where(per_image(is_beyond), _MOMENTUM * move - per_image(size) * gradient, 0)
            return count + 1, is_beyond.any(), (z + move).clip(0, 1), move

        start = (jnp.int32(0), jnp.bool(True), z, jnp.zeros_like(z))
        return jax.lax.while_loop(lambda state: (state[0] < _DESCENTS) & state[1], descend, start)[2]

    def _shrunk(self, distance: Callable[[Images], Distances], clean: Images, z: Images) -> Images:
        """Move toward the clean image, in ever bolder steps, until the distance is within the budget."""

        def shrink(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, _, z = state
            is_beyond = self._is_beyond(found := distance(z))
            factor = (0.995 * self.budget / found) ** (0.6 * 1.5**count)
            nearer = jnp.where(count < _MOST_SHRINKINGS, clean + per_image(factor) * (z - clean), clean)
            return count + 1, is_beyond.any(), jnp.where(per_image(is_beyond), nearer, z)

        start = (jnp.int32(0), jnp.bool(True), z)
        return jax.lax.while_loop(lambda state: (state[0] <= _MOST_SHRINKINGS) & state[1], shrink, start)[2]

    def direction(self, z: Images, gradient: Images) -> Images:
        """The gradient, at the length at which the budget times it has an LPIPS of the budget, to first order."""
        direction = unit_at_any_scale(gradient)
        changes = jax.jvp(self.network.features, (z,), (direction.astype(z.dtype),))[1]
        squared_speed = sum(jnp.square(norms(change)) for change in changes)
        return direction * per_image(jax.lax.rsqrt(jnp.maximum(squared_speed * self.budget, 1e-12)))

    def why_not_for(self, shape: tuple[int, ...]) -> str | None:
        if min(shape[:2]) >= SMALLEST_SIDE:
            return None
        return f"LPIPS needs images of at least {SMALLEST_SIDE} pixels a side, and these have {shape[0]} by {shape[1]}."
