"""The spatially transformed adversarial examples of Xiao et al. 2018, with the settings of Nie et al. 2022."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpure.attacks.adam import adam_direction
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import margin_loss
from jaxpure.attacks.search import Search, SearchState, StepResult, finite, where
from jaxpure.protocols import Images, Keys
from jaxpure.threats.flow import Flows

_LEARNING_RATE = 0.2
"""The learning rate as a share of the budget, which gives the published 0.01 at a budget of 0.05."""
_SMOOTHING = 0.0025
"""The weight of the roughness penalty is this constant divided by the budget."""


def roughness(flow: Flows) -> Float[Array, " batch"]:
    """The sum over all pixels of the Euclidean distances between a pixel's flow and each of its neighbours'."""
    lengths = (jnp.sqrt(jnp.square(jnp.diff(flow, axis=axis)).sum(-1) + 1e-10) for axis in (1, 2))
    return 2 * jnp.stack([length.sum((1, 2)) for length in lengths]).sum(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class StAdv(Search):
    """Minimises the margin plus a penalty on the flow's `roughness`, with Adam. The result is the last iterate."""

    reads = ()
    evaluates_last = False

    class Memory(NamedTuple):
        z: Flows
        mean: Flows
        square: Flows

    def start(self, keys: Keys, x: Images) -> Memory:
        z = self.threat.origin(x)
        return self.Memory(z, jnp.zeros_like(z), jnp.zeros_like(z))

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        old: StAdv.Memory = state.memory
        budget = self.threat.budget
        found = defence.gradient(keys, old.z, self.draws, lambda logits: self.signed(margin_loss(logits, state.label)))
        penalty = _SMOOTHING / jnp.where(budget > 0, budget, 1) * jax.grad(lambda z: roughness(z).sum())(old.z)
        direction, mean, square = adam_direction(finite(found.mean) - penalty, old.mean, old.square, state.iteration)
        moved = self.threat.project(state.clean, old.z + _LEARNING_RATE * budget * direction)
        correct = self.surviving_share(found.logits, state.label)
        broken = self.stop_early & (correct == 0)
        memory = self.Memory(where(broken, old.z, moved), mean, square)
        return StepResult(
            memory, state.iteration, correct, broken | (state.iteration >= self.iterations - 1), found.mean
        )
