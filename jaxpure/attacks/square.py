"""The Square attack (Andriushchenko et al. 2020): random search, without gradients.

Each image samples its own windows, so that its result does not depend on the others in the batch.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import margin_loss
from jaxpure.attacks.search import Search, SearchState, StepResult, where
from jaxpure.diffusion.noise import Stream, addressed, unit
from jaxpure.protocols import Images, Keys, static
from jaxpure.threats.base import Points

Picture = Float[Array, "h w c"]

_HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000])


def sides(height: int, width: int, norm: str) -> np.ndarray:
    """The window's side after 0, 1, ... halvings of its area."""
    side = np.sqrt(0.8 / 2 ** np.arange(len(_HALVINGS) + 1) * height * width).round().astype(np.int32)
    return np.minimum(side.clip(min=3) | 1 if norm == "l2" else side.clip(min=1), min(height, width))


def pattern(side: Array | int, most: int) -> Float[Array, "most most"]:
    """The L2 attack's pattern: a bump above a dip in the top left side x side cells, at length 1."""
    row, column = jnp.indices((most, most))
    sums = jnp.asarray(np.concatenate([[0], np.cumsum(1 / np.arange(1, most + 2) ** 2)]), jnp.float32)

    def bump(top: Array | int, rows: Array | int) -> Array:
        ring = jnp.maximum(jnp.abs(row - top - rows // 2), jnp.abs(column - side // 2))
        inside = (row >= top) & (row < top + rows) & (column < side)
        return unit((inside * (sums[side // 2 + 1] - sums[ring]))[..., None])

    return unit(bump(0, side // 2) - bump(side // 2, side - side // 2))[..., 0]


def _signed_pattern(key: Array, side: Array | int, most: int, channels: int) -> Picture:
    turn, sign = jax.random.split(key)
    cells = pattern(side, most)
    return jnp.where(jax.random.bernoulli(turn), cells.T, cells)[..., None] * jax.random.rademacher(sign, (channels,))


def _window(key: Array, side: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Sample a square window, and return its mask and its corner."""
    corner = (jax.random.uniform(key, (2,), jnp.float32) * (jnp.array(shape[:2]) - side)).astype(jnp.int32)
    offsets = jnp.indices(shape[:2]) - corner[:, None, None]
    return ((offsets >= 0) & (offsets < side)).all(0)[..., None], corner


def _stripes(key: Array, like: Picture) -> Picture:
    return jnp.broadcast_to(jax.random.rademacher(key, like.shape[1:], like.dtype), like.shape)


def _signed_window(key: Array, like: Picture, side: Array) -> Picture:
    place, _, signs = jax.random.split(key, 3)
    return _window(place, side, like.shape)[0] * jax.random.rademacher(signs, like.shape[2:]).astype(like.dtype)


def _channel_lengths(x: Picture) -> Array:
    return jnp.sqrt(jnp.square(x).sum((0, 1)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Square(Search):
    """Random search with one query per iteration. One more iteration comes first, and evaluates the start.

    With `fixed_noise`, every query uses the same noise samples, so that chance does not decide between two queries.
    L2 has its own proposals. Every other threat model takes its own kind of step along the L∞ proposals.
    """

    fixed_noise: bool = static(False)

    gradient_passes = 0
    forward_passes = 1
    reads = ()

    class Memory(NamedTuple):
        z: Points
        lead: Float[Array, " batch"]
        """The margin loss at `z`."""
        right: Float[Array, " batch"]
        """The accuracy at `z`."""

    def _first_l2_change(self, key: Array, x: Picture) -> Picture:
        height, width, channels = x.shape
        side = max(1, min(height, width) // 5)
        rows, columns = height // side, width // side
        tiles = jax.vmap(lambda key: _signed_pattern(key, side, side, channels))(jax.random.split(key, rows * columns))
        tiles = tiles.reshape(rows, columns, side, side, -1).swapaxes(1, 2).reshape(rows * side, columns * side, -1)
        corner = (height % side // 2, width % side // 2, 0)
        return jax.lax.dynamic_update_slice(jnp.zeros_like(x), unit(tiles).astype(x.dtype), corner)

    def _next_l2_change(self, key: Array, change: Picture, side: Array) -> Picture:
        height, width, channels = change.shape
        first, second, signs = jax.random.split(key, 3)
        window, corner = _window(first, side, change.shape)
        emptied = _window(second, side, change.shape)[0]
        cells = _signed_pattern(signs, side, max(height, width), channels)[:height, :width]
        new = jnp.roll(cells, corner, (0, 1)) + change * window / (_channel_lengths(change * window) + 1e-12)
        unused = jnp.maximum(self.threat.budget**2 - jnp.square(change).sum(), 0)
        length = jnp.sqrt(unused / channels + _channel_lengths(change * (window | emptied)) ** 2)
        new *= length / (_channel_lengths(new) + 1e-12)
        return self.threat.budget * unit(jnp.where(window, new, change * ~emptied))

    def start(self, keys: Keys, x: Images) -> Memory:
        if self.threat.norm == "l2":
            z = (x + self.threat.budget * jax.vmap(self._first_l2_change)(keys, x)).clip(0, 1)
        else:
            origin = self.threat.origin(x)
            z = self.threat.step(x, origin, jax.vmap(_stripes)(keys, origin), self.threat.budget)
        return self.Memory(z, lead=jnp.full(len(x), -jnp.inf, x.dtype), right=jnp.ones(len(x), jnp.float32))

    def _proposal(self, keys: Keys, x: Images, z: Points, side: Array) -> Points:
        if self.threat.norm == "l2":
            return self.threat.project(x, x + jax.vmap(self._next_l2_change)(keys, z - x, side))
        return self.threat.step(x, z, jax.vmap(_signed_window)(keys, z, side), 2 * self.threat.budget)

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        old: Square.Memory = state.memory
        x, z, iteration = state.clean, old.z, state.iteration
        halvings = (iteration[:, None] - 1 > _HALVINGS).sum(1)
        side = jnp.asarray(sides(x.shape[1], x.shape[2], self.threat.norm))[halvings]
        proposal = where(iteration > 0, self._proposal(addressed(keys, Stream.DIRECTION, 0), x, z, side), z)
        noise_keys = jax.random.wrap_key_data(state.key_data) if self.fixed_noise else keys
        logits = defence.logits(noise_keys, proposal, self.draws)
        loss = self.signed(margin_loss(logits, state.label)).mean(0)
        seen = self.Memory(proposal, loss, self.surviving_share(logits, state.label))
        memory = jax.tree.map(lambda new, kept: where(seen.lead > old.lead, new, kept), seen, old)
        return StepResult(memory, iteration, memory.right, (iteration >= self.iterations) | (memory.right == 0))
