"""Derivatives of a stored chain: forward sweeps of tangents, and backward sweeps of cotangents.

Any number of vectors share one evaluation of the network per step, and each is carried only over its own
stretch of the chain. Memory is one state per step, plus one step's activations.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpure.devices.sharding import Sharded, replicated
from jaxpure.diffusion.chain import denoise, noised, reverse_noise
from jaxpure.diffusion.lanes import NonFiniteError
from jaxpure.diffusion.sampler import Anchor, Sampler
from jaxpure.diffusion.step import Step, stack
from jaxpure.protocols import Images, Keys, Score, as_pytree

Vectors = Float[Array, "vectors batch h w c"]
Indices = Int[np.ndarray, " vectors"]
Measure = Callable[[Vectors], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoredChain:
    """A chain that has run. `states[i]` is the state before step i."""

    score: Score
    sampler: Sampler
    steps: Step
    anchor: Anchor
    states: Float[Array, "steps batch h w c"]
    final: Images

    @property
    def keys(self) -> Keys:
        """Each image's key."""
        return self.anchor.keys

    def of_images(self, rows: Int[np.ndarray, " images"]) -> "StoredChain":
        """Select the images at `rows` from the chain."""
        anchor = Anchor(self.keys[rows], self.anchor.image[rows])
        return dataclasses.replace(self, anchor=anchor, states=self.states[:, rows], final=self.final[rows])

    def step_at(self, index: Array) -> Callable[[Images], Images]:
        """Step `index` as a function of the state, with the noise and the anchor that it had."""
        step = jax.tree.map(lambda column: column[index], self.steps)
        return lambda x: self.sampler.advance(self.score, x, step, reverse_noise(self.keys, x)(step), self.anchor)


@functools.partial(Sharded, in_axes=(None, None, None, 0, 0), out_axes=(0, 1))
def chain_program(score: Score, sampler: Sampler, steps: Step, anchor: Anchor, start: Images) -> tuple[Images, Array]:
    """Run a chain, and return its last state and all earlier states."""
    return denoise(score, sampler, steps, start, reverse_noise(anchor.keys, start), anchor)


def stored_chain(score: Score, sampler: Sampler, horizon: int, keys: Keys, images: Images) -> StoredChain:
    """Purify images in [0, 1] and keep every state."""
    score, sampler = replicated((as_pytree(score), sampler))
    steps, images = stack(sampler.steps(horizon)), jnp.asarray(images)
    anchor = Anchor(keys, 2 * images - 1)
    final, states = chain_program(score, sampler, steps, anchor, noised(sampler, horizon, keys, images))
    finite = np.vstack([jnp.isfinite(states).all((2, 3, 4))[1:], jnp.isfinite(final).all((1, 2, 3))])
    for index, row in np.argwhere(~finite)[:1]:
        raise NonFiniteError(int(row), int(steps.t[index]))
    return StoredChain(score, sampler, steps, anchor, states, final)


def _sweep(
    chain: StoredChain, vectors: Vectors, entries: Array, measure: Measure, backward: bool
) -> tuple[Vectors, Array]:
    count, first = len(chain.states), entries.min()

    def body(offset: Array, carry: tuple[Vectors, Array]) -> tuple[Vectors, Array]:
        vectors, measured = carry
        index = count - 1 - offset if backward else first + offset
        step, state = chain.step_at(index), chain.states[index]
        linear: Any = jax.vjp(step, state)[1] if backward else jax.linearize(step, state)[1]

        def carry_one(pair: tuple[Images, Array]) -> Images:
            vector, entry = pair
            return jax.lax.cond(index >= entry, lambda v: jax.tree.leaves(linear(v))[0], lambda v: v, vector)

        vectors = jax.lax.map(carry_one, (vectors, entries))
        return vectors, measured.at[index].set(measure(vectors))

    shape = jax.eval_shape(measure, vectors)
    return jax.lax.fori_loop(0, count - first, body, (vectors, jnp.zeros((count, *shape.shape), shape.dtype)))


@functools.cache
def sweep_program(measure: Measure, *, backward: bool) -> Sharded:
    """The compiled sweep, a function of (chain, vectors, entries). `measure` keeps the vector and batch axes.

    Let J be the Jacobian from the state before step `entries[k]` to the output. The forward sweep returns J v for
    each tangent v, and `measure` of the tangents after every step. The backward sweep returns Jᵀ u for each cotangent
    u, and `measure` of the cotangents before every step. An entry of `len(chain.states)` costs nothing.
    """
    chain_axes = StoredChain(None, None, None, 0, 1, 0)  # type: ignore[arg-type]
    return Sharded(functools.partial(_sweep, measure=measure, backward=backward), (chain_axes, 1, None), (1, 2))


def sweep_evaluations(steps: int, entries: Indices) -> int:
    """Network passes per image in one sweep: the shared primal one, and one for each vector that is carried."""
    return int(steps - entries.min() + (steps - entries).sum())
