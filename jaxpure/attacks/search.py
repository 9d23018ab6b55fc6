"""Attacks as state machines with a state per image, and the one compiled loop that steps them.

Each image has its own count of ticks, so a batch may hold any images at any point of their search. A finished
image gives its place to another, and a search can be stored and taken up after any tick.
"""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpure.attacks.ball import Ball, per_image
from jaxpure.attacks.defence import Defence, Draws
from jaxpure.devices import Spread
from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.protocols import Images, Keys, static

State = dict[str, Any]
"""Arrays with a leading axis of images: `x`, `label`, `target` and `tick`, and whatever an attack remembers."""

_CURVE_POINTS = 100


class Tick(NamedTuple):
    """What one tick changed, and what it saw: `right` is the accuracy, on its own draws, at `iteration`."""

    changes: State
    iteration: Int[Array, " batch"]
    right: Float[Array, " batch"]
    finished: Bool[Array, " batch"]
    gradient: Images | None = None


@dataclasses.dataclass(frozen=True)
class Search(abc.ABC):
    """One run of one attack. With `stop_early`, an image is finished once it is misclassified."""

    ball: Ball
    iterations: int = static()
    draws: Draws = static()
    stop_early: bool = static()

    gradients: ClassVar[int] = 1
    """Passes through the defence per tick and draw, with a gradient."""
    forwards: ClassVar[int] = 0
    """The same without one."""

    @abc.abstractmethod
    def start(self, keys: Keys, x: Images) -> State:
        """The attack's own part of the first state."""

    @abc.abstractmethod
    def step(self, defence: Defence, keys: Keys, state: State) -> Tick:
        """One tick, with keys that no other has."""

    def candidates(self, state: State) -> list[Images]:
        """The images worth keeping of a finished search."""
        return [state["z"]]

    @property
    def last_seen(self) -> int:
        """The last iterate that the search evaluates."""
        return self.iterations

    @property
    def curve_at(self) -> np.ndarray:
        """The iterations at which accuracy is recorded."""
        return np.linspace(0, self.last_seen, min(self.last_seen, _CURVE_POINTS) + 1).round().astype(np.int32)


def finite(gradient: Images) -> Images:
    """The gradient, with 0 for what is not finite; the loop counts such gradients for a warning."""
    return jnp.where(jnp.isfinite(gradient), gradient, 0)


def where(chosen: Bool[Array, " batch"], first: Array, second: Array) -> Array:
    """Per image, one of two images or values."""
    return jnp.where(per_image(chosen) if jnp.ndim(first) == 4 else chosen, first, second)


@jax.jit
def first_state(search: Search, keys: Keys, x: Images, labels: Array, targets: Array) -> State:
    """The state before any tick."""
    counts = dict.fromkeys(("tick", "zero", "not_finite"), jnp.zeros(len(x), jnp.int32))
    return {
        **search.start(addressed(keys, Stream.DIRECTION, 0), x),
        **counts,
        "key": jax.random.key_data(keys),
        "x": x,
        "label": labels,
        "target": targets,
        "finished": jnp.zeros(len(x), bool),
        "curve": jnp.ones((len(x), len(search.curve_at)), jnp.float32),
    }


@functools.partial(Spread, in_axes=(None, None, None, 0), out_axes=0)
def run_search(defence: Defence, search: Search, ticks: Array, state: State) -> State:
    """Take up to `ticks` ticks, stopping as soon as any image is finished."""

    def tick(carry: tuple[Array, State]) -> tuple[Array, State]:
        taken, state = carry
        seen = search.step(
            defence, addressed(jax.random.wrap_key_data(state["key"]), Stream.ATTACK, state["tick"]), state
        )
        changes = seen.changes | {
            "tick": state["tick"] + 1,
            "finished": seen.finished,
            "curve": jnp.where(search.curve_at >= seen.iteration[:, None], seen.right[:, None], state["curve"]),
        }
        if seen.gradient is not None:
            changes["zero"] = state["zero"] + (seen.gradient == 0).all((1, 2, 3))
            changes["not_finite"] = state["not_finite"] + ~jnp.isfinite(seen.gradient).all((1, 2, 3))
        return taken + 1, state | {name: value.astype(state[name].dtype) for name, value in changes.items()}

    return jax.lax.while_loop(
        lambda carry: (carry[0] < ticks) & ~carry[1]["finished"].any(), tick, (jnp.int32(0), state)
    )[1]
