"""Gradient ascent with momentum: one search for the auto attack and the checks, and one for the staged attack."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import Classes, Scores, Values, log_odds_against, logit_of, margin_loss, soft_margin_loss
from jaxpure.attacks.search import Search, SearchState, StepResult, finite, where
from jaxpure.diffusion.noise import unit_at_any_scale
from jaxpure.protocols import Images, Keys
from jaxpure.threats.base import Points

BROKEN_WEIGHT = 0.25
"""The weight of an EOT sample on which the attack has succeeded. Other samples decide the accuracy, and weigh 1."""
_FIRST_STEP, _LAST_STEP = 4.0, 1.0
_MOMENTUM = 0.9
_LEAST_SPREAD = 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MarginAscent(Search):
    """Lowers the margin with momentum, in steps that shrink from 4 to 1 times an image's `scale` times `step_size`.

    No step depends on the scale of the logits. An image whose `target` is not its label is moved toward that class.
    The iteration count and the stopping rule are traced arguments, so that all rounds share one compiled program.
    """

    iterations: int = dataclasses.field()
    stop_early: bool = dataclasses.field(default=False)
    momentum: float

    evaluates_last = False

    class Memory(NamedTuple):
        z: Points
        velocity: Points
        scale: Float[Array, " batch"]
        best: Points
        """The iterate with the lowest margin on the search's own EOT samples."""
        best_lead: Float[Array, " batch"]
        """The margin loss at `best`."""

    @property
    def curve_at(self) -> Int[np.ndarray, " points"]:
        return np.zeros(1, np.int32)

    def start(self, keys: Keys, x: Images) -> Memory:
        z, ones = self.threat.origin(x), jnp.ones(len(x), x.dtype)
        return self.Memory(z=z, velocity=jnp.zeros_like(z), scale=ones, best=z, best_lead=-jnp.inf * ones)

    def _loss(self, logits: Scores, state: SearchState) -> Values:
        loss = self.signed(soft_margin_loss(logits, state.label))
        if not self.targeted:
            toward_target = logit_of(logits, state.target) - logit_of(logits, state.label)
            loss = jnp.where(state.target == state.label, loss, toward_target)
        return loss * jnp.where((logits.argmax(-1) == state.label) != self.targeted, 1, BROKEN_WEIGHT)

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        old: MarginAscent.Memory = state.memory
        found = defence.gradient(keys, old.z, self.draws, lambda logits: self._loss(logits, state))
        velocity = self.momentum * old.velocity + unit_at_any_scale(finite(found.mean))
        elapsed = (state.iteration + 0.5) / self.iterations
        size = self.step_size * old.scale * (_FIRST_STEP + (_LAST_STEP - _FIRST_STEP) * elapsed)
        moved = self.threat.step(state.clean, old.z, velocity, size)

        correct = self.surviving_share(found.logits, state.label)
        broken = self.stop_early & (correct == 0)
        own_loss = self.signed(margin_loss(found.logits, state.label)).mean(0)
        is_best = own_loss > old.best_lead
        memory = self.Memory(
            z=where(broken, old.z, moved),
            velocity=velocity,
            scale=old.scale,
            best=where(is_best, old.z, old.best),
            best_lead=where(is_best, own_loss, old.best_lead),
        )
        finished = broken | (state.iteration >= self.iterations - 1)
        return StepResult(memory, state.iteration, correct, finished, found.mean)

    def candidates(self, state: SearchState) -> list[Points]:
        """Return the last iterate, and also the best one if the search runs on a real, deterministic defence."""
        return [state.memory.z, state.memory.best] if self.stop_early else [state.memory.z]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MomentumAscent(Search):
    """Takes steps of `step_factor` times PGD's size along v ← 0.9 v + g / ‖g‖₂, after Dong et al. 2018.

    g is the mean gradient of the log-odds against the label. Under the cross-entropy, the misclassified EOT samples
    would dominate the others. The velocity averages the defence's noise over the iterations too.
    """

    step_factor: float

    evaluates_last = False

    class Memory(NamedTuple):
        z: Points
        velocity: Points

    def start(self, keys: Keys, x: Images) -> Memory:
        z = self.threat.origin(x)
        return self.Memory(z, jnp.zeros_like(z))

    def _loss(self, logits: Scores, labels: Classes) -> Values:
        return log_odds_against(logits, labels)

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        z = state.memory.z
        found = defence.gradient(keys, z, self.draws, lambda logits: self.signed(self._loss(logits, state.label)))
        velocity = _MOMENTUM * state.memory.velocity + unit_at_any_scale(finite(found.mean))
        moved = self.threat.step(state.clean, z, velocity, self.step_factor * self.step_size)
        correct = self.surviving_share(found.logits, state.label)
        broken = self.stop_early & (correct == 0)
        finished = broken | (state.iteration >= self.iterations - 1)
        memory = self.Memory(where(broken, z, moved), velocity)
        return StepResult(memory, state.iteration, correct, finished, found.mean)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MomentumAtAnyScale(MomentumAscent):
    """`MomentumAscent` with logits scaled up if they are close together.

    Without the scaling, the log-odds of such logits would weigh every wrong class as much as the nearest one.
    """

    def _loss(self, logits: Scores, labels: Classes) -> Values:
        return soft_margin_loss(logits, labels, _LEAST_SPREAD, most=1)
