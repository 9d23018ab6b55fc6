"""A purifier followed by a classifier, and the gradient of that defence in expectation over its noise."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Key

from jaxpure.attacks.losses import Scores, Values
from jaxpure.attacks.probabilities import LogProbabilities
from jaxpure.attacks.spsa import RandomDifferences, purify_with_estimate
from jaxpure.attacks.straight_through import straight_through
from jaxpure.diffusion.activations import MOST_KEPT_STEPS, keeping, kept_bytes, recomputing
from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.models.random_classifier import with_keys
from jaxpure.protocols import HasDeviation, Images, KeepsActivations, Keys, Logits, Purify, parts_in_torch, static
from jaxpure.threats.base import Points

Purified = Float[Array, "members batch h w c"]

_WITHOUT_GRADIENT = "purified without a gradient"


@dataclasses.dataclass(frozen=True)
class Draws:
    """The EOT samples of each image: `count` in all, of which `group` share a batch. `group` divides `count`."""

    count: int
    group: int

    @classmethod
    def within(cls, count: int, batch: int) -> "Draws":
        """Divide `count` EOT samples into the largest groups that fit a batch."""
        return cls(count, max(group for group in range(1, min(count, batch) + 1) if count % group == 0))

    def keys(self, keys: Keys) -> Key[Array, "groups copies"]:
        """Each group's keys, flattened as (sample, image)."""
        drawn = jax.vmap(lambda draw: addressed(keys, Stream.ATTACK, draw))(jnp.arange(self.count))
        return drawn.reshape(self.count // self.group, -1)

    def map(self, function: Callable[[Keys], Any], keys: Keys) -> Any:
        """Apply `function` to each group's keys, and stack its results by group."""
        return jax.lax.map(function, self.keys(keys))

    def copies(self, x: Images) -> Images:
        """Repeat the images once for each EOT sample of a group."""
        return jnp.tile(x, (self.group, 1, 1, 1))


class Gradient(NamedTuple):
    """Each EOT sample's loss and logits, and the mean gradient of the loss."""

    losses: Float[Array, "draws batch"]
    logits: Float[Array, "draws batch classes"]
    mean: Points


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Defence:
    """A purifier and a classifier as `logits(keys, x)`. `bpda`, `unmasked` and `differences` change the gradient."""

    purify: Purify
    classify: Logits
    bpda: bool = static(False)
    """Whether the gradient passes the purifier as if it were the identity."""
    unmasked: bool = static(False)
    """Whether the gradient passes straight through the roundings and detachments in purifier and classifier."""
    differences: RandomDifferences | None = None
    """The estimator of the purifier's pull-back, if the purifier is not differentiated."""
    rendering: Callable[[Points], Images] | None = None
    """The function that turns a search's points into images."""
    rounding: Callable[[Images], Images] | None = None
    """The function that rounds those images. The gradient passes through the rounding as through the identity."""
    known_keys: Keys | None = None
    """The keys that replace those given to the defence, if the attacker knows the defence's noise."""
    keeps: bool = static(False)
    """Whether the gradient keeps the purifier's activations. Otherwise it recomputes them, even if they would fit."""
    members: int = static(1)
    """The size of the ensemble. The defence's output is the mean over this many runs, each with its own noise."""

    def __call__(self, keys: Keys, x: Images) -> Float[Array, "batch classes"]:
        return self.combined(self.each_member(lambda own: self.classified(own, self._purified(own, x, keys)), keys))

    def purified(self, keys: Keys, x: Images) -> Purified:
        """The first half of a call: each member's purified images."""
        return self.each_member(lambda own: self._purified(own, x, keys), keys)

    def logits_of(self, keys: Keys, purified: Purified) -> Float[Array, "batch classes"]:
        """The second half of a call: the logits for the images that `purified` gave under the same keys."""
        classified = jax.checkpoint(lambda member: self.classified(*member), prevent_cse=False)
        return self.combined(jax.lax.map(classified, (self.each_member(lambda own: own, keys), purified)))

    def each_member(self, function: Callable[[Keys], Any], keys: Keys) -> Any:
        """Apply `function` to each member's keys, and stack its results.

        The members run in turn, and a gradient runs each once more, so that the ensemble needs one member's memory.
        """
        keys = keys if self.known_keys is None else self.known_keys
        if self.members == 1:
            return jax.tree.map(lambda result: result[None], function(keys))
        drawn = jax.vmap(lambda member: addressed(keys, Stream.ENSEMBLE, member))(jnp.arange(self.members))
        policy = jax.checkpoint_policies.save_only_these_names(_WITHOUT_GRADIENT)
        return jax.lax.map(jax.checkpoint(function, prevent_cse=False, policy=policy), drawn)

    def classified(self, keys: Keys, purified: Images) -> Float[Array, "batch classes"]:
        """One member's logits for its purified images."""
        classify = with_keys(self.classify, keys)
        return (straight_through(classify) if self.unmasked else classify)(purified)

    def combined(self, logits: Float[Array, "members *batch classes"]) -> Float[Array, "*batch classes"]:
        """The mean of the members' outputs. If those are probabilities, the logarithm is taken of their mean."""
        if self.members == 1:
            return logits[0]
        if isinstance(self.classify, LogProbabilities):
            return jax.nn.logsumexp(logits, 0) - math.log(self.members)
        return logits.mean(0)

    def _activations(self) -> contextlib.AbstractContextManager[Any]:
        return keeping() if self.keeps else recomputing()

    def _purified(self, keys: Keys, x: Images, given_keys: Keys) -> Images:
        with self._activations():
            if self.unmasked:
                return straight_through(self.purify)(keys, x)
            if self.differences:
                # Known noise never changes, but the probes must.
                probe_keys = keys if self.known_keys is None else given_keys
                return purify_with_estimate(self.differences, self.purify, keys, probe_keys, x)
            if self.bpda:
                fixed = jax.lax.stop_gradient(x)
                return checkpoint_name(self.purify(keys, fixed), _WITHOUT_GRADIENT) + (x - fixed)
            return self.purify(keys, x)

    def bytes_to_keep(self, shape: tuple[int, ...]) -> float:
        """The memory that `keeps` would need for a batch of this shape. It is infinite where nothing can be kept.

        A module that stays in PyTorch repeats its forward pass in any case.
        """
        steps = self.purify.steps_to_keep if isinstance(self.purify, KeepsActivations) else 0
        if self.bpda or self.differences or not 0 < steps <= MOST_KEPT_STEPS or parts_in_torch(self.purify):
            return math.inf
        keys, x = jax.ShapeDtypeStruct(shape[:1], jax.random.key(0).dtype), jax.ShapeDtypeStruct(shape, jnp.float32)

        def purified(given: tuple[Purify, Keys], x: Images) -> Images:
            return dataclasses.replace(self, purify=given[0], keeps=True)._purified(given[1], x, given[1])

        return kept_bytes(purified, (self.purify, keys), x)

    def submitted(self, z: Points) -> Images:
        """The images that the defence is given at a search's points."""
        x = self.rendering(z) if self.rendering else z
        return self.rounding(x) if self.rounding else x

    def at_points(self, z: Points, gradient: Images) -> Points:
        """Pull a gradient back from the submitted images to their points."""
        return jax.vjp(self.rendering, z)[1](gradient)[0] if self.rendering else gradient

    def logits(self, keys: Keys, z: Points, draws: Draws) -> Float[Array, "draws batch classes"]:
        """The defence's logits on each EOT sample."""
        x = self.submitted(z)
        return draws.map(lambda keys: self(keys, draws.copies(x)), keys).reshape(draws.count, len(x), -1)

    def gradient(
        self, keys: Keys, z: Points, draws: Draws, loss: Callable[[Scores], Values], *, deviation: bool = False
    ) -> Gradient:
        """The loss's mean gradient over the EOT samples. `deviation` adds DiffAttack's loss on the chain's states."""

        def with_gaps(keys: Keys, x: Images) -> tuple[Array, Array]:
            assert isinstance(self.purify, HasDeviation)
            with self._activations():
                purified, gaps = self.purify.with_deviation(keys, x)
            return self.classified(keys, purified), gaps

        def total(x: Images, keys: Keys) -> tuple[Array, tuple[Array, Array]]:
            if deviation:
                logits, gaps = self.each_member(lambda own: with_gaps(own, draws.copies(x)), keys)
                logits, gaps = self.combined(logits), gaps.mean(0)
            else:
                logits, gaps = self(keys, draws.copies(x)), jnp.zeros(len(keys))
            logits = logits.reshape(draws.group, len(x), -1)
            losses = loss(logits) + gaps.reshape(draws.group, -1)
            return losses.sum(), (losses, logits)

        x = self.submitted(z)
        gradients, (losses, logits) = draws.map(lambda keys: jax.grad(total, has_aux=True)(x, keys), keys)
        flat, mean = (draws.count, len(x)), self.at_points(z, gradients.sum(0) / draws.count)
        return Gradient(losses.reshape(flat), logits.reshape(*flat, -1), mean)
