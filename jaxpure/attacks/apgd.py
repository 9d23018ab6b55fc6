"""Auto-PGD (Croce and Hein 2020), and DiffAttack's variant of it (Kang, Song and Li 2023)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxpure.attacks.ball import per_image
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import objective, share_right
from jaxpure.attacks.search import Search, State, Tick, finite, where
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
@dataclasses.dataclass(frozen=True)
class APGD(Search):
    """`loss` is an index of `LOSSES`. With `last_draw`, loss and success come from one draw, as in AutoAttack."""

    loss: int  # type: ignore[misc]
    deviation: bool = static()
    last_draw: bool = static()

    def start(self, keys: Keys, x: Images) -> State:
        def draw(key: jax.Array) -> jax.Array:
            uniform = self.ball.norm == "linf"
            return (
                jax.random.uniform(key, x.shape[1:], x.dtype, -1, 1)
                if uniform
                else jax.random.normal(key, x.shape[1:], x.dtype)
            )

        noise, ones = jax.vmap(draw)(keys), jnp.ones(len(x), x.dtype)
        z = (x + self.ball.budget * noise / per_image(self.ball.length(noise))).clip(0, 1)
        return dict.fromkeys(("z", "previous", "best", "wrong"), z) | {
            "best_gradient": jnp.zeros_like(x),
            "best_loss": -jnp.inf * ones,
            "last_loss": 0 * ones,
            "best_at_check": 0 * ones,
            "least_right": ones,
            "size": 2 * self.ball.budget * ones,
            "rises": 0 * ones,
            "halved": ones > 0,
        }

    def step(self, defence: Defence, keys: Keys, state: State) -> Tick:
        x, z, labels, tick = state["x"], state["z"], state["label"], state["tick"]
        found = defence.gradient(
            keys,
            z,
            self.draws,
            lambda logits: objective(self.loss, logits, labels, state["target"]),
            deviation=self.deviation,
        )
        judged, gradient = slice(-1 if self.last_draw else 0, None), finite(found.mean)
        loss, right = found.losses[judged].mean(0), share_right(found.logits[judged], labels)
        better = loss > state["best_loss"]
        best, best_loss = where(better, z, state["best"]), where(better, loss, state["best_loss"])
        best_gradient = where(better, gradient, state["best_gradient"])

        # The start's loss counts as 0 here, as in the authors' code.
        rises = state["rises"] + ((tick > 0) & (loss > state["last_loss"]))
        window = jnp.asarray(windows(self.iterations))[tick]
        checks = window > 0
        stalled = ~state["halved"] & (best_loss <= state["best_at_check"])
        halves = checks & ((rises <= 0.75 * window) | stalled)
        size = jnp.where(halves, state["size"] / 2, state["size"])
        here, gradient = where(halves, best, z), where(halves, best_gradient, gradient)

        ahead = self.ball.project(x, here + per_image(size) * self.ball.direction(gradient))
        weight = per_image(jnp.where(tick > 0, 0.75, 1))
        least_right = jnp.minimum(right, state["least_right"])
        changes = {
            "z": self.ball.project(x, here + weight * (ahead - here) + (1 - weight) * (here - state["previous"])),
            "previous": here,
            "best": best,
            "wrong": where(right <= state["least_right"], z, state["wrong"]),
            "best_gradient": best_gradient,
            "best_loss": best_loss,
            "last_loss": jnp.where(tick > 0, loss, 0),
            "best_at_check": jnp.where(checks, best_loss, state["best_at_check"]),
            "least_right": least_right,
            "size": size,
            "rises": jnp.where(checks, 0, rises),
            "halved": jnp.where(checks, halves, state["halved"]),
        }
        return Tick(
            changes, tick, least_right, (tick >= self.iterations) | (self.stop_early & (right == 0)), found.mean
        )

    def candidates(self, state: State) -> list[Images]:
        """The latest of the iterates that were right least often, and the one of highest loss."""
        return [state["wrong"], state["best"]]
