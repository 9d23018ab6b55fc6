"""All images within a perceptual distance of a clean one (Laidlaw, Singla and Feizi 2021)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxpure.checkpoints.lpips import load_lpips
from jaxpure.diffusion.noise import norms, unit_at_any_scale
from jaxpure.models.lpips import LPIPS
from jaxpure.protocols import Images
from jaxpure.threats.base import Distances, ThreatModel, per_image

_DESCENTS, _MOMENTUM, _NARROWINGS = 7, 0.5, 24
_NEARLY = 0.98
"""The share of the budget that a projected image should at least have."""
_ROUNDING = 5e-5
"""The relative tolerance that keeps an allowed image as it is when another batch computes its distance again."""


class _Bracket(NamedTuple):
    """An image within the budget and one beyond it, with their distances. `outer` is infinite until one is found."""

    inside: Images
    inner: Distances
    outside: Images
    outer: Distances

    def updated(self, z: Images, distance: Distances, *, inside: Array, outside: Array) -> "_Bracket":
        return _Bracket(
            jnp.where(per_image(inside), z, self.inside),
            jnp.where(inside, distance, self.inner),
            jnp.where(per_image(outside), z, self.outside),
            jnp.where(outside, distance, self.outer),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LPIPSBall(ThreatModel):
    """The LPIPS threat model: the LPIPS distance from the clean image is at most the budget.

    LPIPS is a squared distance, so its square root grows in proportion to a perturbation's length.
    """

    network: LPIPS = dataclasses.field(kw_only=True)

    images_at_once = 4

    @classmethod
    def within(cls, budget: float, norm: str, quantized: bool) -> Self:
        return cls(budget, norm, quantized, network=load_lpips())

    def distance(self, clean: Images, z: Images) -> Distances:
        return self.network.distance_from(clean)(z)

    def project(self, clean: Images, z: Images) -> Images:
        """Descend LPIPS toward the boundary, and then find the boundary on a line from the last image beyond it.

        The descent removes the visible part of a perturbation first. Shrinking toward the clean image alone would
        remove all parts alike, and leave an attack a fraction of its strength.
        """
        distance, zeros = self.network.distance_from(clean), jnp.zeros(len(z), z.dtype)
        bracket = self._descended(distance, _Bracket(clean, zeros, z.clip(0, 1), zeros + jnp.inf))
        return self._narrowed(distance, bracket).inside

    def _is_beyond(self, distance: Distances) -> Bool[Array, " batch"]:
        return ~(distance <= self.budget * (1 + _ROUNDING) + _ROUNDING**2)

    def _descended(self, distance: Callable[[Images], Distances], bracket: _Bracket) -> _Bracket:
        """Take Newton's steps on the root of the distance, with momentum, until an image is within the budget."""

        def descend(state: Any) -> Any:
            count, is_active, bracket, z, move = state
            found, pull_back = jax.vjp(distance, z)
            (gradient,), is_beyond = pull_back(jnp.ones_like(found)), self._is_beyond(found)
            size = 2 * (found - jnp.sqrt(found * self.budget)) / jnp.maximum(jnp.square(norms(gradient)), 1e-30)
            move = _MOMENTUM * move - per_image(size) * gradient
            bracket = bracket.updated(z, found, inside=is_active & ~is_beyond, outside=is_active & is_beyond)
            return count + 1, is_active & is_beyond, bracket, (z + move).clip(0, 1), move

        z = bracket.outside
        start = (0, jnp.ones(len(z), bool), bracket, z, jnp.zeros_like(z))
        return jax.lax.while_loop(lambda state: (state[0] < _DESCENTS) & state[1].any(), descend, start)[2]

    def _narrowed(self, distance: Callable[[Images], Distances], bracket: _Bracket) -> _Bracket:
        """Interpolate the root of the distance, and bisect where that is slow, until the budget is nearly used."""

        def is_open(bracket: _Bracket) -> Bool[Array, " batch"]:
            return jnp.isfinite(bracket.outer) & (bracket.inner < _NEARLY * self.budget)

        def narrow(state: Any) -> Any:
            count, bracket = state
            inner, outer, aim = map(jnp.sqrt, (bracket.inner, bracket.outer, (1 + _NEARLY) / 2 * self.budget))
            share = jnp.where((count > 2) & (count % 2 == 1), 0.5, (aim - inner) / (outer - inner))
            z = (bracket.inside + per_image(share) * (bracket.outside - bracket.inside)).clip(0, 1)
            is_active, is_beyond = is_open(bracket), self._is_beyond(found := distance(z))
            return count + 1, bracket.updated(z, found, inside=is_active & ~is_beyond, outside=is_active & is_beyond)

        return jax.lax.while_loop(
            lambda state: (state[0] < _NARROWINGS) & is_open(state[1]).any(), narrow, (0, bracket)
        )[1]

    def direction(self, z: Images, gradient: Images) -> Images:
        """The gradient, at the length at which the budget times it has an LPIPS of the budget, to first order."""
        direction = unit_at_any_scale(gradient)
        changes = jax.jvp(self.network.features, (z,), (direction.astype(z.dtype),))[1]
        squared_speed = sum(jnp.square(norms(change)) for change in changes)
        return direction * per_image(jax.lax.rsqrt(jnp.maximum(squared_speed * self.budget, 1e-12)))

    def why_not_for(self, shape: tuple[int, ...]) -> str | None:
        if min(shape[:2]) >= (side := self.network.smallest_side):
            return None
        return (
            f"LPIPS needs images of at least {side} pixels on each side, but the selected images are {shape[0]} by "
            f"{shape[1]}. Use larger images or another norm."
        )
