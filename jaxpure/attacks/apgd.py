"""Auto-PGD (Croce and Hein 2020), and DiffAttack's variant of it (Kang, Song and Li 2023)."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxpure.attacks.defence import Defence, Gradient
from jaxpure.attacks.losses import Loss, Scores, Values, objective
from jaxpure.attacks.search import Search, SearchState, StepResult, finite, where
from jaxpure.protocols import Images, Keys, static
from jaxpure.threats.base import per_image


def windows(iterations: int) -> np.ndarray:
    """For each iterate, the number of iterations since the last checkpoint, or 0 if the iterate is not a checkpoint."""
    length, shrink, least = (max(1, int(share * iterations)) for share in (0.22, 0.03, 0.06))
    ends, at = np.zeros(iterations + 1, np.int32), length
    while at <= iterations:
        ends[at] = length
        length = max(length - shrink, least)
        at += length
    return ends


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoSearch(Search):
    """The base class of the Auto-PGD variants, which maximise the `Loss` given as `loss` and keep two candidates.

    `deviation` adds DiffAttack's loss on the chain's states.
    """

    loss: int
    deviation: bool = static(False)

    reads: ClassVar[tuple[str, ...]] = ("last_draw",)

    def losses(self, state: SearchState, logits: Scores) -> Values:
        """The loss to maximise. A targeted attack must raise its class above all others, not only above the label."""
        is_unchanged = (self.loss == Loss.CROSS_ENTROPY) | (self.loss == Loss.MARGIN) | (not self.targeted)
        kind = jnp.where(is_unchanged, self.loss, Loss.SCALED_MARGIN)
        return self.signed(objective(kind, logits, state.label, state.target))

    def gradient(self, defence: Defence, keys: Keys, state: SearchState) -> Gradient:
        """The losses, the logits and the gradient at the iterate."""
        losses = functools.partial(self.losses, state)
        return defence.gradient(keys, state.memory.z, self.draws, losses, deviation=self.deviation)

    def loss_and_accuracy(self, found: Gradient, state: SearchState) -> tuple[Values, Values]:
        """The mean loss and accuracy over the EOT samples, or those of the last sample under `last_draw`."""
        counted = slice(-1 if self.last_draw and "last_draw" in self.reads else 0, None)
        return found.losses[counted].mean(0), self.surviving_share(found.logits[counted], state.label)

    def candidates(self, state: SearchState) -> list[Images]:
        return [state.memory.wrong, state.memory.best]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class APGD(AutoSearch):
    """Auto-PGD under L∞ and L2."""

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
            if self.threat.norm == "linf":
                return jax.random.uniform(key, x.shape[1:], x.dtype, -1, 1)
            return jax.random.normal(key, x.shape[1:], x.dtype)

        noise, zeros, ones = jax.vmap(draw)(keys), jnp.zeros(len(x), x.dtype), jnp.ones(len(x), x.dtype)
        z = (x + self.threat.budget * noise / per_image(self.threat.distance(jnp.zeros_like(noise), noise))).clip(0, 1)
        return APGD.Memory(
            z=z,
            previous=z,
            best=z,
            wrong=z,
            best_gradient=jnp.zeros_like(x),
            best_loss=-jnp.inf * ones,
            last_loss=zeros,
            best_at_check=zeros,
            least_right=ones,
            size=2 * self.threat.budget * ones,
            rises=zeros,
            halved=jnp.ones(len(x), bool),
        )

    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        return self.advance(state, self.gradient(defence, keys, state))

    def advance(self, state: SearchState, found: Gradient) -> StepResult:
        """Take one iteration along the gradient that was found at the iterate."""
        old: APGD.Memory = state.memory
        x, z, iteration, gradient = state.clean, old.z, state.iteration, finite(found.mean)
        loss, correct = self.loss_and_accuracy(found, state)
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

        ahead = self.threat.step(x, here, gradient, size)
        weight = per_image(jnp.where(iteration > 0, 0.75, 1))
        with_momentum = here + weight * (ahead - here) + (1 - weight) * (here - old.previous)
        memory = old._replace(
            z=self.threat.project(x, with_momentum),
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
