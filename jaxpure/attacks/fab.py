"""The targeted fast adaptive boundary attack (Croce and Hein 2020)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import Scores, Values, logit_of, margin_loss
from jaxpure.attacks.search import Search, SearchState, StepResult, finite, where
from jaxpure.protocols import Images, Keys
from jaxpure.threats.base import per_image

_NEWTON_STEPS = 24


def _dot(a: Images, b: Images) -> Float[Array, " batch"]:
    return (a * b).sum((1, 2, 3))


def move_to_plane(point: Images, normal: Images, gap: Float[Array, " batch"], norm: str) -> Images:
    """Return the shortest d with normal · d = gap and point + d in [0, 1], or else the d that comes nearest.

    Each pixel moves at its own speed until it meets the box. The distance covered is concave and piecewise
    linear in the time, so Newton's method rises to the answer from 0 without a sort.
    """
    scale = jnp.maximum(jnp.abs(normal).max((1, 2, 3)), jnp.finfo(normal.dtype).tiny)
    toward, needed = normal * per_image(jnp.sign(gap) / scale), jnp.abs(gap) / scale
    weight, room = jnp.abs(toward), jnp.where(toward > 0, 1 - point, point)
    speed = jnp.sign(weight) if norm == "linf" else weight

    def newton(_: int, time: Array) -> Array:
        free = per_image(time) * speed
        short = jnp.maximum(needed - _dot(weight, jnp.minimum(free, room)), 0)
        return jnp.minimum(time + short / jnp.maximum(_dot(weight, speed * (free < room)), 1e-30), 1e30)

    time = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.zeros_like(needed))
    return jnp.sign(toward) * jnp.minimum(per_image(time) * speed, room)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class FAB(Search):
    """Searches for the nearest misclassified point, and succeeds if that point lies within the budget."""

    forward_passes = 1
    reads = ()
    stays_within_budget = False

    class Memory(NamedTuple):
        z: Images
        nearest: Images
        distance: Float[Array, " batch"]

    def start(self, keys: Keys, x: Images) -> Memory:
        return self.Memory(z=x, nearest=x, distance=jnp.full(len(x), jnp.inf, x.dtype))

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        old: FAB.Memory = state.memory
        x, z, labels, norm = state.clean, old.z, state.label, self.threat.norm

        def beyond_boundary(logits: Scores) -> Values:
            if self.targeted:
                return -margin_loss(logits, labels)
            return logit_of(logits, state.target) - logit_of(logits, labels)

        found = defence.gradient(keys, z, self.draws, beyond_boundary)
        gap, normal = -found.losses.mean(0), finite(found.mean)
        from_z = move_to_plane(z, normal, gap, norm)
        from_x = move_to_plane(x, normal, gap + _dot(normal, z - x), norm)
        near, far = (jnp.maximum(self.threat.distance(jnp.zeros_like(move), move), 1e-8) for move in (from_z, from_x))
        bias = per_image(jnp.minimum(near / (near + far), 0.1))
        z = ((1 - bias) * (z + 1.05 * from_z) + bias * (x + 1.05 * from_x)).clip(0, 1)

        succeeds = self.surviving_share(defence.logits(keys, z, self.draws), labels) < 0.5
        length = self.threat.distance(x, z)
        is_nearest = succeeds & (length < old.distance)
        memory = self.Memory(
            z=where(succeeds, x + 0.9 * (z - x), z),
            nearest=where(is_nearest, z, old.nearest),
            distance=where(is_nearest, length, old.distance),
        )
        broken = memory.distance <= self.threat.budget
        finished = (state.iteration + 1 >= self.iterations) | (self.stop_early & broken)
        return StepResult(memory, state.iteration + 1, ~broken, finished, found.mean)

    def candidates(self, state: SearchState) -> list[Images]:
        clean, distance = state.clean, state.memory.distance
        nearest = where(distance <= self.threat.budget, state.memory.nearest, clean)
        if not self.threat.quantized:
            return [nearest]
        # Rounding may take a point on the boundary back over it, so the rest of the budget is used too.
        return [nearest, clean + (nearest - clean) * per_image(self.threat.budget / jnp.maximum(distance, 1e-12))]
