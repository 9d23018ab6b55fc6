"""Auto-PGD under L1 (Croce and Hein 2021)."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpure.attacks.apgd import AutoSearch
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.search import SearchState, StepResult, finite, where
from jaxpure.protocols import Images, Keys
from jaxpure.threats.base import per_image
from jaxpure.threats.l1 import project_on_l1, sparse_signs

_SHRINKING, _SMALLEST_STEP, _SPARSER = 1.5, 0.1, 0.95


class _Schedule(NamedTuple):
    """For each evaluated iterate: its radius in budgets, and whether it begins a phase, ends one or is a checkpoint."""

    radius: Int[np.ndarray, " iterates"]
    begins: Bool[np.ndarray, " iterates"]
    ends: Bool[np.ndarray, " iterates"]
    is_checkpoint: Bool[np.ndarray, " iterates"]


def _schedule(iterations: int) -> _Schedule:
    """30%, 30% and 40% of the iterations go to 3, 2 and 1 times the budget. The last phase gets at least one."""
    wide = min(math.ceil(0.3 * iterations), (iterations - 1) // 2)
    rows = [
        (radius, index == 0, index == length, index > 0 and index % max(int(0.04 * length), 1) == 0)
        for radius, length in ((3, wide), (2, wide), (1, iterations - 2 * wide))
        for index in range(length + 1 if length else 0)
    ]
    return _Schedule(*map(np.array, zip(*rows, strict=True)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseAPGD(AutoSearch):
    """Auto-PGD under L1, which steps along the signs of the gradient's largest values.

    A step changes two thirds as many values as the best iterate has changed. The search has three phases of shrinking
    radius, and each phase starts from the projection of the previous phase's best iterate.
    """

    stays_within_budget = False

    class Memory(NamedTuple):
        z: Images
        best: Images
        """The phase's iterate of highest loss."""
        wrong: Images
        """The latest of the last phase's iterates with the lowest accuracy, which is `least_right`."""
        best_gradient: Images
        best_loss: Float[Array, " batch"]
        least_right: Float[Array, " batch"]
        size: Float[Array, " batch"]
        """The step size."""
        changed: Int[Array, " batch"]
        """The number of values that `best` had changed at the last checkpoint."""

    @property
    def iterate_count(self) -> int:
        return len(_schedule(self.iterations).radius)

    def start(self, keys: Keys, x: Images) -> Memory:
        noise, ones = (
            jax.vmap(lambda key: jax.random.normal(key, x.shape[1:], x.dtype))(keys),
            jnp.ones_like(x[:, 0, 0, 0]),
        )
        z = project_on_l1(x, x + noise, int(_schedule(self.iterations).radius[0]) * self.threat.budget)
        return self.Memory(
            z=z,
            best=z,
            wrong=x,
            best_gradient=jnp.zeros_like(x),
            best_loss=-jnp.inf * ones,
            least_right=ones,
            size=ones,
            changed=jnp.zeros(len(x), jnp.int32),
        )

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        old: SparseAPGD.Memory = state.memory
        x, z, iteration = state.clean, old.z, state.iteration
        budgets, begins, ends, at_checkpoint = (jnp.asarray(column)[iteration] for column in _schedule(self.iterations))
        radius, is_last_phase = budgets * self.threat.budget, budgets == 1

        found = self.gradient(defence, keys, state)
        (loss, correct), gradient = self.loss_and_accuracy(found, state), finite(found.mean)
        better = begins | (loss > old.best_loss)
        best, best_gradient = where(better, z, old.best), where(better, gradient, old.best_gradient)

        changed = jnp.where(begins | at_checkpoint, (best != x).sum((1, 2, 3)), old.changed)
        returns = at_checkpoint & (changed < _SPARSER * old.changed)
        size = jnp.where(at_checkpoint, jnp.maximum(old.size / _SHRINKING, _SMALLEST_STEP * radius), old.size)
        size = jnp.where(begins | returns, radius, size)
        here, gradient = where(returns, best, z), where(returns, best_gradient, gradient)
        ahead = here + per_image(size) * sparse_signs(gradient, (2 * changed + 2) // 3)
        next_radius = jnp.where(ends & ~is_last_phase, radius - self.threat.budget, radius)

        is_candidate = is_last_phase & (correct <= old.least_right)
        memory = self.Memory(
            z=project_on_l1(x, where(ends, best, ahead), next_radius),
            best=best,
            wrong=where(is_candidate, z, old.wrong),
            best_gradient=best_gradient,
            best_loss=where(better, loss, old.best_loss),
            least_right=where(is_candidate, correct, old.least_right),
            size=size,
            changed=changed,
        )
        finished = is_last_phase & (ends | (self.stop_early & (correct == 0)))
        return StepResult(memory, iteration, memory.least_right, finished, found.mean)
