"""BPDA+EOT (Hill, Mitchell and Zhu 2021): an attack on the mean logits of many purified copies."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.search import Search, State, Tick, finite, where
from jaxpure.protocols import Images, Keys, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BPDAEOT(Search):
    """An iterate that looks misclassified waits for `checks` more ticks of fresh copies.

    If their mean logits are wrong too, it is kept. Otherwise the step that was due is taken. Iteration -1 is the
    baseline pass, which does not move.
    """

    size: float  # type: ignore[misc]
    classes: int = static()
    checks: int = static()

    def start(self, keys: Keys, x: Images) -> State:
        zeros = jnp.zeros(len(x), jnp.int32)
        return {
            "z": x,
            "due": x,
            "iteration": zeros - 1,
            "checked": zeros - 1,
            "sum": jnp.zeros((len(x), self.classes)),
        }

    def step(self, defence: Defence, keys: Keys, state: State) -> Tick:
        z, labels, iteration = state["z"], state["label"], state["iteration"]
        copies = self.draws.map(lambda keys: defence.purify(keys, self.draws.copies(z)), keys)

        def loss(copies: Array) -> tuple[Array, Array]:
            logits = jax.lax.map(jax.checkpoint(lambda group: defence.classify(group), prevent_cse=False), copies)
            mean = logits.reshape(self.draws.count, len(z), -1).mean(0)
            return cross_entropy(mean, labels).sum(), mean

        gradients, mean = jax.grad(loss, has_aux=True)(copies)
        gradient = gradients.reshape(-1, *z.shape).mean(0)
        moved = self.ball.project(state["x"], z + self.size * self.ball.direction(finite(gradient)))

        checking = state["checked"] >= 0
        due = where(checking, state["due"], where((iteration >= 0) & (iteration < self.iterations), moved, z))
        total = jnp.where(checking[:, None], state["sum"] + mean, 0)
        wrong = jnp.where(checking[:, None], total, mean).argmax(-1) != labels
        waits = (checking | wrong) & (state["checked"] + 1 < self.checks)
        broken = wrong & ~waits
        goes_on = ~waits & ~broken
        changes = {
            "z": where(goes_on, due, z),
            "due": due,
            "iteration": iteration + goes_on,
            "checked": jnp.where(waits, state["checked"] + 1, -1),
            "sum": total,
        }
        return Tick(changes, iteration, ~broken, broken | (goes_on & (iteration == self.iterations)), gradient)
