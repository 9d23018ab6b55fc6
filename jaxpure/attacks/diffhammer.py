"""DiffHammer (Wang et al. 2024): Auto-PGD with many purifications forward, and one of them backward."""

import collections
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.attacks.apgd import APGD
from jaxpure.attacks.defence import Defence, Draws, Gradient, Purified
from jaxpure.attacks.losses import Scores, Values
from jaxpure.attacks.search import SearchState, StepResult, finite
from jaxpure.protocols import Images, Keys
from jaxpure.threats.base import ThreatModel, per_image

_SHARPNESS = 5

_Memory = collections.namedtuple("_Memory", [*APGD.Memory._fields, "average"])  # type: ignore[misc]
"""Auto-PGD's memory, and the running average of the gradients."""


def grafted_gradient(
    defence: Defence, keys: Keys, z: Images, draws: Draws, loss: Callable[[Scores], Values], threat: ThreatModel
) -> Gradient:
    """Pull a weighted mean of the classifier's gradients back through the purifier, under one sample's noise.

    Sample i has the loss ℓᵢ and the gradient gᵢ at its purified image, whose direction of ascent is dᵢ. The chosen
    sample j maximises Σᵢ ELU(ℓᵢ + budget · ⟨dⱼ, gᵢ⟩), and the weights are sigmoid(5 (ℓᵢ + ⟨dⱼ, gᵢ⟩)).
    """
    x, each_image = defence.submitted(z), jnp.arange(len(z))

    def total(purified: Purified, keys: Keys) -> tuple[Array, tuple[Array, Array]]:
        logits = defence.logits_of(keys, purified)
        return loss(logits).sum(), (loss(logits), logits)

    def at_purified(keys: Keys) -> tuple[Purified, tuple[Array, Array]]:
        return jax.grad(total, has_aux=True)(defence.purified(keys, x), keys)

    sample_keys = Draws(draws.count, 1).keys(keys)
    gradients, (losses, logits) = jax.lax.map(at_purified, sample_keys)
    # An ensemble's members count as further channels of one purified image.
    joined = jnp.concatenate(jnp.unstack(finite(gradients), axis=1), -1)
    directions = jax.vmap(lambda gradient: threat.direction(gradient, gradient))(joined)
    gains = jnp.einsum("jbhwc,ibhwc->jib", directions, joined, precision="highest")
    chosen = jax.nn.elu(losses + threat.budget * gains).sum(1).argmax(0)
    # The softmax of the logarithms is the sigmoids over their sum, also where all of them underflow.
    weights = jax.nn.softmax(jax.nn.log_sigmoid(_SHARPNESS * (losses + gains[chosen, :, each_image].T)), 0)
    mean = (weights[:, None, :, None, None, None] * gradients).sum(0)
    _, pull_back = jax.vjp(functools.partial(defence.purified, sample_keys[chosen, each_image]), x)
    return Gradient(losses, logits, defence.at_points(z, pull_back(mean)[0]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DiffHammer(APGD):
    """Auto-PGD along G ← g / √t + (1 - 1 / √t) G, for the `grafted_gradient` g of iteration t."""

    Memory = _Memory  # type: ignore[assignment]
    forward_passes = 1
    groups_draws = False
    reads = ()

    @property
    def gradients_per_iteration(self) -> int:
        return 1

    def start(self, keys: Keys, x: Images) -> APGD.Memory:
        return _Memory._make((*APGD.start(self, keys, x), jnp.zeros_like(x)))  # type: ignore[return-value]

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        losses = functools.partial(self.losses, state)
        found = grafted_gradient(defence, keys, state.memory.z, self.draws, losses, self.threat)
        newest = per_image(jax.lax.rsqrt(state.iteration + 1.0))
        average = newest * finite(found.mean) + (1 - newest) * state.memory.average
        result = self.advance(state, found._replace(mean=average))
        return result._replace(memory=result.memory._replace(average=average), gradient=found.mean)
