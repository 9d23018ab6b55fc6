"""BPDA+EOT (Hill, Mitchell and Zhu 2021): an attack on the mean logits of many purified copies."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.search import Search, SearchState, StepResult, finite, where
from jaxpure.protocols import Images, Keys
from jaxpure.threats.base import Points

_CHECKS = 10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BPDAEOT(Search):
    """BPDA+EOT. On a random defence, an iterate that seems misclassified is verified on ten more batches of copies.

    If the mean logits of those copies misclassify the iterate too, it is the result. Otherwise the attack continues
    with the step that it had postponed.
    """

    class Memory(NamedTuple):
        z: Points
        due: Points
        """The next iterate, in case the verification fails."""
        iteration: Int[Array, " batch"]
        """The index of the iterate, which verification does not advance. It is -1 in the baseline pass."""
        checked: Int[Array, " batch"]
        """The number of batches that the verification has used, or -1 outside a verification."""
        sum: Float[Array, "batch classes"]
        """The sum of those batches' mean logits."""

    @property
    def step_count(self) -> int:
        """The baseline pass on the clean image comes before the first iterate."""
        return self.iterate_count + 1

    def start(self, keys: Keys, x: Images) -> Memory:
        z, before = self.threat.origin(x), jnp.full(len(x), -1, jnp.int32)
        return self.Memory(z=z, due=z, iteration=before, checked=before, sum=jnp.zeros((len(x), self.classes)))

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        old: BPDAEOT.Memory = state.memory
        z, labels, iteration = old.z, state.label, old.iteration
        submitted = defence.submitted(z)
        copies = self.draws.map(lambda keys: defence.purified(keys, self.draws.copies(submitted)), keys)

        def loss(copies: Array) -> tuple[Array, Array]:
            logits = jax.lax.map(lambda group: defence.logits_of(*group), (self.draws.keys(keys), copies))
            mean_logits = logits.reshape(self.draws.count, len(z), -1).mean(0)
            return self.signed(cross_entropy(mean_logits, labels)).sum(), mean_logits

        gradients, mean_logits = jax.grad(loss, has_aux=True)(copies)
        gradient = defence.at_points(z, gradients.reshape(-1, *submitted.shape).mean(0))
        moved = self.threat.step(state.clean, z, finite(gradient), self.step_size)
        may_move = (iteration >= 0) & (iteration < self.iterations)

        checking, checks = old.checked >= 0, _CHECKS if self.random else 0
        due = where(checking, old.due, where(may_move, moved, z))
        total = jnp.where(checking[:, None], old.sum + mean_logits, 0)
        succeeds = self.surviving_share(jnp.where(checking[:, None], total, mean_logits)[None], labels) == 0
        waits = (checking | succeeds) & (old.checked + 1 < checks)
        broken = succeeds & ~waits
        goes_on = ~waits & ~broken
        memory = self.Memory(
            z=where(goes_on, due, z),
            due=due,
            iteration=iteration + goes_on,
            checked=jnp.where(waits, old.checked + 1, -1),
            sum=total,
        )
        finished = broken | (goes_on & (iteration == self.iterations))
        return StepResult(memory, iteration, ~broken, finished, gradient)
