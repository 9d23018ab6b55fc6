"""An example of an attack: steps by the sign of the sum of all gradients so far."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.search import Search, StepResult, finite
from jaxpure.protocols import Images


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Momentum(Search):
    class Memory(NamedTuple):
        z: Images
        velocity: Images

    def start(self, keys, x):
        return self.Memory(x, jnp.zeros_like(x))

    def step(self, defence, keys, state):
        z, velocity = state.memory
        found = defence.gradient(keys, z, self.draws, lambda logits: self.signed(cross_entropy(logits, state.label)))
        velocity += finite(found.mean)
        z = self.ball.project(state.clean, z + self.step_size * self.ball.direction(velocity))
        correct = self.surviving_share(found.logits, state.label)
        finished = state.iteration >= self.iterations
        return StepResult(self.Memory(z, velocity), state.iteration, correct, finished, found.mean)
