"""Auto-PGD (Croce and Hein 2020), and DiffAttack's variant of it (Kang, Song and Li 2023)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxpure.attacks.ball import per_image
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import Loss, objective
from jaxpure.attacks.search import Search, SearchState, StepResult, finite, where
from jaxpure.protocols import Images, Keys, static


def windows(iterations: int) -> np.ndarray:
    """For each iterate, the length of the window that ends at it; 0 where there is no checkpoint."""
    length, shrink, least = (max(1, int(share * iterations)) for share in (0.22, 0.03, 0.06))
    ends, at = np.zeros(iterations + 1, np.int32), length
    while at <= iterations:
        ends[at] = length
        length = max(length - shrink, least)
        at += length
    return ends


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class APGD(Search):
    """Auto-PGD on the `Loss` given as `loss`. `deviation` adds DiffAttack's loss on the chain's states."""

    loss: int
    deviation: bool = static(False)

    reads = ("last_draw",)

    class Memory(NamedTuple):
        z: Images
        previous: Images
        best: Images
        """The iterate of highest loss."""
        wrong: Images
        """The latest of the iterates with the lowest accuracy, which is `least_right`."""
        best_gradient: Images
        best_loss: Float[Array, " batch"]
        last_loss: Float[Array, " batch"]
        best_at_check: Float[Array, " batch"]
        """The best loss at the last checkpoint."""
        least_right: Float[Array, " batch"]
        size: Float[Array, " batch"]
        """The step size."""
        rises: Float[Array, " batch"]
        """How often the loss rose since the last checkpoint."""
        halved: Bool[Array, " batch"]
        """Whether the last checkpoint halved the step size."""

    def start(self, keys: Keys, x: Images) -> Memory:
        def draw(key: Array) -> Array:
            if self.ball.norm == "linf":
                return jax.random.uniform(key, x.shape[1:], x.dtype, -1, 1)
            return jax.random.normal(key, x.shape[1:], x.dtype)

        noise, zeros, ones = jax.vmap(draw)(keys), jnp.zeros(len(x), x.dtype), jnp.ones(len(x), x.dtype)
        z = (x + self.ball.budget * noise / per_image(self.ball.length(noise))).clip(0, 1)
        return self.Memory(
            z=z,
            previous=z,
            best=z,
            wrong=z,
            best_gradient=jnp.zeros_like(x),
            best_loss=-jnp.inf * ones,
            last_loss=zeros,
            best_at_check=zeros,
            least_right=ones,
            size=2 * self.ball.budget * ones,
            rises=zeros,
            halved=jnp.ones(len(x), bool),
        )

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        old: APGD.Memory = state.memory
        x, z, labels, iteration = state.clean, old.z, state.label, state.iteration
        # A targeted attack must raise its class above all others, and not only above the label.
        kind = jnp.where(self.loss == Loss.CROSS_ENTROPY, self.loss, Loss.SCALED_MARGIN) if self.targeted else self.loss
        found = defence.gradient(
            keys,
            z,
            self.draws,
            lambda logits: self.signed(objective(kind, logits, labels, state.target)),
            deviation=self.deviation,
        )
        counted, gradient = slice(-1 if self.last_draw else 0, None), finite(found.mean)
        loss, correct = found.losses[counted].mean(0), self.surviving_share(found.logits[counted], labels)
        better = loss > old.best_loss
        best, best_loss = where(better, z, old.best), where(better, loss, old.best_loss)
        best_gradient = where(better, gradient, old.best_gradient)

        # The start's loss counts as 0 here, as in the authors' code.
        rises = old.rises + ((iteration > 0) & (loss > old.last_loss))
        window = jnp.asarray(windows(self.iterations))[iteration]
        at_checkpoint = window > 0
        oscillates = rises <= 0.75 * window
        stalls = ~old.halved & (best_loss <= old.best_at_check)
        halves = at_checkpoint & (oscillates | stalls)
        size = jnp.where(halves, old.size / 2, old.size)
        here, gradient = where(halves, best, z), where(halves, best_gradient, gradient)

        ahead = self.ball.project(x, here + per_image(size) * self.ball.direction(gradient))
        weight = per_image(jnp.where(iteration > 0, 0.75, 1))
        with_momentum = here + weight * (ahead - here) + (1 - weight) * (here - old.previous)
        memory = self.Memory(
            z=self.ball.project(x, with_momentum),
            previous=here,
            best=best,
            wrong=where(correct <= old.least_right, z, old.wrong),
            best_gradient=best_gradient,
            best_loss=best_loss,
            last_loss=jnp.where(iteration > 0, loss, 0),
            best_at_check=jnp.where(at_checkpoint, best_loss, old.best_at_check),
            least_right=jnp.minimum(correct, old.least_right),
            size=size,
            rises=jnp.where(at_checkpoint, 0, rises),
            halved=jnp.where(at_checkpoint, halves, old.halved),
        )
        finished = (iteration >= self.iterations) | (self.stop_early & (correct == 0))
        return StepResult(memory, iteration, memory.least_right, finished, found.mean)

    def candidates(self, state: SearchState) -> list[Images]:
        return [state.memory.wrong, state.memory.best]
