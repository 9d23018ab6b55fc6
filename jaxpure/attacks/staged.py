"""The search of the staged attack, and what its cheaper stages see of the defence."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import log_odds_against
from jaxpure.attacks.search import Search, SearchState, Tick, finite, where
from jaxpure.attacks.settings import AttackSettings
from jaxpure.diffusion.noise import unit
from jaxpure.protocols import Images, Keys, Logits

_LONG_STEPS = 5
_MOMENTUM = 0.9


def one_step(purify: Any, logits: Logits, settings: AttackSettings) -> Defence:
    """Each round's noise removed in one step, both ways."""
    return Defence(purify.in_one_step(), logits)


def coarsely_strided(purify: Any, logits: Logits, settings: AttackSettings) -> Defence:
    """The real chain forward, and back in half as many long steps as the strided gradient mode takes."""
    return Defence(purify.strided(_LONG_STEPS), logits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MomentumAscent(Search):
    """Steps of `step_factor` times PGD's along v ← 0.9 v + g / ‖g‖₂, after Dong et al. 2018.

    g is the mean gradient of the log-odds against the label. Under the cross-entropy, the draws that are already
    wrong would drown the others. The velocity averages the defence's noise over the iterations too.
    """

    step_factor: float

    class Memory(NamedTuple):
        z: Images
        velocity: Images

    @property
    def last_seen(self) -> int:
        return self.iterations - 1

    def start(self, keys: Keys, x: Images) -> Memory:
        return self.Memory(x, jnp.zeros_like(x))

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> Tick:
        z = state.memory.z
        found = defence.gradient(keys, z, self.draws, lambda f: self.signed(log_odds_against(f, state.label)))
        velocity = _MOMENTUM * state.memory.velocity + unit(finite(found.mean))
        moved = self.ball.project(state.clean, z + self.step_factor * self.step_size * self.ball.direction(velocity))
        right = self.standing(found.logits, state.label)
        broken = self.stop_early & (right == 0)
        finished = broken | (state.tick >= self.last_seen)
        return Tick(self.Memory(where(broken, z, moved), velocity), state.tick, right, finished, found.mean)
