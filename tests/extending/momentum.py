"""An example of an attack: steps by the sign of the sum of all gradients so far."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.search import Search, StepResult, finite
from jaxpure.threats.base import Points


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Momentum(Search):
    class Memory(NamedTuple):
        z: Points
        velocity: Points

    def start(self, keys, x):
        z = self.threat.origin(x)
        return self.Memory(z, jnp.zeros_like(z))

    def step(self, defence, keys, state):
        z, velocity = state.memory
        found = defence.gradient(keys, z, self.draws, lambda logits: self.signed(cross_entropy(logits, state.label)))
        velocity += finite(found.mean)
        z = self.threat.step(state.clean, z, velocity, self.step_size)
        correct = self.surviving_share(found.logits, state.label)
        finished = state.iteration >= self.iterations
        return StepResult(self.Memory(z, velocity), state.iteration, correct, finished, found.mean)
