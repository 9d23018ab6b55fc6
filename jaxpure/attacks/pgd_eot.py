"""PGD with expectation over the defence's noise (Lee and Kim 2023): no random start, and the last iterate."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.losses import cross_entropy, share_right
from jaxpure.attacks.search import Search, State, Tick, finite
from jaxpure.protocols import Images, Keys, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PGD(Search):
    """With `by_sign`, an L2 attack too steps by the gradient's sign."""

    size: float  # type: ignore[misc]
    by_sign: bool = static()

    @property
    def last_seen(self) -> int:
        return self.iterations - 1

    def start(self, keys: Keys, x: Images) -> State:
        return {"z": x}

    def step(self, defence: Defence, keys: Keys, state: State) -> Tick:
        found = defence.gradient(keys, state["z"], self.draws, lambda logits: cross_entropy(logits, state["label"]))
        direction = (jnp.sign if self.by_sign else self.ball.direction)(finite(found.mean))
        z, tick = self.ball.project(state["x"], state["z"] + self.size * direction), state["tick"]
        return Tick({"z": z}, tick, share_right(found.logits, state["label"]), tick >= self.last_seen, found.mean)
