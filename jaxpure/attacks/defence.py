"""A purifier before a classifier, and its gradient in expectation over the purifier's noise."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.attacks.losses import Scores, Values
from jaxpure.attacks.spsa import RandomDifferences, purify_with_estimate
from jaxpure.attacks.straight_through import straight_through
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
    """`logits(keys, x)`. Its last fields change the gradient, and `rounding` the images that a search submits."""

    purify: Purify
    classify: Logits
    bpda: bool = static(False)
    """Whether the gradient passes the purifier as if it were the identity."""
    unmasked: bool = static(False)
    """Whether the gradient passes straight through the roundings and detachments in purifier and classifier."""
    differences: RandomDifferences | None = None
    """What estimates the purifier's pull-back, in place of differentiating it."""
    rounding: Callable[[Images], Images] | None = None

    def __call__(self, keys: Keys, x: Images) -> Float[Array, "batch classes"]:
        if self.unmasked:
            return straight_through(self.classify)(straight_through(self.purify)(keys, x))
        if self.differences:
            return self.classify(purify_with_estimate(self.differences, self.purify, keys, x))
        if self.bpda:
            fixed = jax.lax.stop_gradient(x)
            return self.classify(self.purify(keys, fixed) + (x - fixed))
        return self.classify(self.purify(keys, x))

    def submitted(self, x: Images) -> Images:
        """The images that the defence gets for a search's iterates. A gradient there is taken as the iterates' own."""
        return self.rounding(x) if self.rounding else x

    def logits(self, keys: Keys, x: Images, draws: Draws) -> Float[Array, "draws batch classes"]:
        """The logits of each draw."""
        x = self.submitted(x)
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

        x = self.submitted(x)
        gradients, (losses, logits) = draws.map(lambda keys: jax.grad(total, has_aux=True)(x, keys), keys)
        flat = (draws.count, len(x))
        return Gradient(losses.reshape(flat), logits.reshape(*flat, -1), gradients.sum(0) / draws.count)
