"""A purifier before a classifier, and its gradient in expectation over the purifier's noise."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.attacks.losses import Scores, Values
from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.protocols import HasDeviation, Images, Keys, Logits, Purify, static


@dataclasses.dataclass(frozen=True)
class Draws:
    """`count` draws of the purifier's noise per image, `group` of them in a batch; the one divides the other."""

    count: int
    group: int

    @classmethod
    def within(cls, count: int, batch: int) -> "Draws":
        """The largest groups that fit a batch."""
        return cls(count, max(group for group in range(1, min(count, batch) + 1) if count % group == 0))

    def map(self, function: Callable[[Keys], Any], keys: Keys) -> Any:
        """`function` of each group's keys, flattened as (draw, image); its results are stacked by group."""
        drawn = jax.vmap(lambda draw: addressed(keys, Stream.ATTACK, draw))(jnp.arange(self.count))
        return jax.lax.map(function, drawn.reshape(self.count // self.group, -1))

    def copies(self, x: Images) -> Images:
        """The images once for each draw of a group."""
        return jnp.tile(x, (self.group, 1, 1, 1))


class Gradient(NamedTuple):
    """Each draw's loss and logits, and the mean gradient of the loss."""

    losses: Float[Array, "draws batch"]
    logits: Float[Array, "draws batch classes"]
    mean: Images


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Defence:
    """`logits(keys, x)`. With `bpda`, the gradient passes the purifier as if it were the identity."""

    purify: Purify
    classify: Logits
    bpda: bool = static(False)

    def __call__(self, keys: Keys, x: Images) -> Float[Array, "batch classes"]:
        if not self.bpda:
            return self.classify(self.purify(keys, x))
        fixed = jax.lax.stop_gradient(x)
        return self.classify(self.purify(keys, fixed) + (x - fixed))

    def logits(self, keys: Keys, x: Images, draws: Draws) -> Float[Array, "draws batch classes"]:
        """The logits of each draw."""
        return draws.map(lambda keys: self(keys, draws.copies(x)), keys).reshape(draws.count, len(x), -1)

    def gradient(
        self, keys: Keys, x: Images, draws: Draws, loss: Callable[[Scores], Values], *, deviation: bool = False
    ) -> Gradient:
        """Expectation over the draws. `deviation` adds DiffAttack's loss on the chain's states."""

        def total(x: Images, keys: Keys) -> tuple[Array, tuple[Array, Array]]:
            if deviation:
                assert isinstance(self.purify, HasDeviation)
                purified, gaps = self.purify.with_deviation(keys, draws.copies(x))
                logits = self.classify(purified)
            else:
                logits, gaps = self(keys, draws.copies(x)), jnp.zeros(len(keys))
            logits = logits.reshape(draws.group, len(x), -1)
            losses = loss(logits) + gaps.reshape(draws.group, -1)
            return losses.sum(), (losses, logits)

        gradients, (losses, logits) = draws.map(lambda keys: jax.grad(total, has_aux=True)(x, keys), keys)
        flat = (draws.count, len(x))
        return Gradient(losses.reshape(flat), logits.reshape(*flat, -1), gradients.sum(0) / draws.count)
