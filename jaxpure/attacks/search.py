"""A search is one run of one attack algorithm, as a state machine with a state per image. One loop steps them all.

Each image has its own iteration count, so a batch may hold any images at any point of their search. A finished
image gives its place to another, and a search can be stored and resumed after any iteration.
"""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpure.attacks.defence import Defence, Draws
from jaxpure.attacks.losses import Classes, Values
from jaxpure.devices.sharding import Sharded
from jaxpure.devices.stored_programs import StoredJit
from jaxpure.diffusion.noise import Stream, addressed
from jaxpure.protocols import Images, Keys, static
from jaxpure.threats.base import Points, ThreatModel, per_image

CERTAIN_DRAWS = 64
"""An image counts as broken for certain once it is misclassified on this many noise samples in a row."""
_CURVE_POINTS = 100


class SearchState(NamedTuple):
    """A search's state, as arrays with a leading axis of images, on the device or on the host."""

    key_data: Any
    clean: Any
    label: Any
    target: Any
    iteration: Any
    """The number of calls of `Search.step` so far."""
    finished: Any
    curve: Any
    """The accuracy at each iteration of `Search.curve_at`."""
    zero_gradients: Any
    not_finite_gradients: Any
    memory: Any
    """The search's own `Memory`."""
    known_key_data: Any = None
    """The keys of the defence's noise, if the attacker knows it."""


class StepResult(NamedTuple):
    """The memory after one iteration. `correct` is the accuracy at `iterate_index`, on the search's own EOT samples."""

    memory: Any
    iterate_index: Int[Array, " batch"]
    correct: Float[Array, " batch"]
    finished: Bool[Array, " batch"]
    gradient: Points | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(abc.ABC):
    """A subclass is a pytree dataclass. Its further fields are the `options` of its row in the table of attacks."""

    threat: ThreatModel
    step_size: float
    iterations: int = static()
    classes: int = static(0)
    """The classifier's number of classes, or 0 if it is not known."""
    draws: Draws = static(Draws(1, 1))
    random: bool = static(False)
    """Whether the attacked defence is random."""
    stop_early: bool = static(False)
    """Whether an image is finished once it is misclassified."""
    last_draw: bool = static(False)
    """Whether loss and success come from one EOT sample, as in AutoAttack, where a search offers that."""
    targeted: bool = static(False)
    """Whether the state's `label` is a target class to reach, instead of the true class to move away from."""

    Memory: ClassVar[Any]
    """A NamedTuple of the search's per-image state, with its point `z`. Run folders store it by field name."""
    gradient_passes: ClassVar[int] = 1
    """The passes through the defence with a gradient, per iteration and EOT sample."""
    forward_passes: ClassVar[int] = 0
    """The passes through the defence without a gradient, per iteration and EOT sample."""
    groups_draws: ClassVar[bool] = True
    """Whether an image's EOT samples share a batch. Otherwise they run in turn, and more images share the batch."""
    reads: ClassVar[tuple[str, ...]] = ("step",)
    """The attack settings that the search uses besides `iterations` and `eot`."""
    stays_within_budget: ClassVar[bool] = True
    """Whether every iterate lies within the budget, so that it can be rounded as the result will be."""
    evaluates_last: ClassVar[bool] = True
    """Whether the search evaluates the iterate that its last update gives."""

    @abc.abstractmethod
    def start(self, keys: Keys, x: Images) -> Any:
        """Return the `Memory` before the first iteration, for the clean images `x`."""

    @abc.abstractmethod
    def step(self, defence: Defence, keys: Keys, state: SearchState) -> StepResult:
        """Take one iteration. Each iteration gets its own `keys`."""

    @property
    def used_settings(self) -> set[str]:
        """The attack settings that change what this search does."""
        used = {"iterations", "eot", *self.reads}
        return used if self.random else used - {"eot", "last_draw"}

    @property
    def gradients_per_iteration(self) -> int:
        """The number of passes through the defence with a gradient in one iteration."""
        return self.draws.count * self.gradient_passes

    @property
    def forwards_per_iteration(self) -> int:
        """The number of passes through the purifier without a gradient in one iteration."""
        return self.draws.count * self.forward_passes

    def signed(self, loss: Values) -> Values:
        """Turn a loss that rises as an image leaves its label into the one to maximise: negate it if targeted."""
        return -loss if self.targeted else loss

    def surviving_share(self, logits: Float[Array, "draws batch classes"], labels: Classes) -> Float[Array, " batch"]:
        """The share of EOT samples on which the search has not succeeded: the accuracy, if it is untargeted."""
        return ((logits.argmax(-1) == labels) != self.targeted).mean(0, dtype=jnp.float32)

    def candidates(self, state: SearchState) -> list[Points]:
        """The points of a finished search from which its result is selected."""
        return [state.memory.z]

    @property
    def iterate_count(self) -> int:
        """The number of iterates that the search evaluates, including the start."""
        return self.iterations + self.evaluates_last

    @property
    def step_count(self) -> int:
        """The number of calls of `step` on an image that never seems broken. The search's cost follows from it."""
        return self.iterate_count

    @property
    def curve_at(self) -> Int[np.ndarray, " points"]:
        """The iterations at which accuracy is recorded."""
        points = min(self.iterate_count, _CURVE_POINTS + 1)
        return np.linspace(0, self.iterate_count - 1, points).round().astype(np.int32)


def finite(gradient: Images) -> Images:
    """Replace the gradient's non-finite values by 0. The loop counts such gradients for a warning."""
    return jnp.where(jnp.isfinite(gradient), gradient, 0)


def where(chosen: Bool[Array, " batch"], first: Array, second: Array) -> Array:
    """For each image, take `first` where `chosen` holds, and otherwise `second`."""
    return jnp.where(per_image(chosen) if jnp.ndim(first) == 4 else chosen, first, second)


@StoredJit
def first_state(search: Search, keys: Keys, x: Images, labels: Array, targets: Array) -> SearchState:
    """Return the search's state before its first iteration."""
    zeros = jnp.zeros(len(x), jnp.int32)
    return SearchState(
        key_data=jax.random.key_data(keys),
        clean=x,
        label=labels,
        target=targets,
        iteration=zeros,
        finished=jnp.zeros(len(x), bool),
        curve=jnp.ones((len(x), len(search.curve_at)), jnp.float32),
        zero_gradients=zeros,
        not_finite_gradients=zeros,
        memory=search.start(addressed(keys, Stream.DIRECTION, 0), x),
    )


def _as_searched(defence: Defence, search: Search, state: SearchState) -> Defence:
    """The defence as a function of the search's points, under the noise that the attacker knows, if any."""
    threat, known = search.threat, state.known_key_data
    rounds = threat.quantized and search.stays_within_budget
    return dataclasses.replace(
        defence,
        rendering=jax.tree_util.Partial(type(threat).image, threat, state.clean),
        rounding=jax.tree_util.Partial(type(threat).rounded, threat, state.clean) if rounds else None,
        known_keys=None if known is None else jax.random.wrap_key_data(known),
    )


def take_step(defence: Defence, search: Search, state: SearchState) -> SearchState:
    """Return the search's state after one more iteration."""
    keys = addressed(jax.random.wrap_key_data(state.key_data), Stream.ATTACK, state.iteration)
    result = search.step(_as_searched(defence, search, state), keys, state)
    from_here_on = search.curve_at >= result.iterate_index[:, None]
    curve = jnp.where(from_here_on, result.correct[:, None], state.curve)
    after = state._replace(iteration=state.iteration + 1, finished=result.finished, curve=curve, memory=result.memory)
    if result.gradient is not None:
        after = after._replace(
            zero_gradients=state.zero_gradients + (result.gradient == 0).all((1, 2, 3)),
            not_finite_gradients=state.not_finite_gradients + ~jnp.isfinite(result.gradient).all((1, 2, 3)),
        )
    return jax.tree.map(lambda new, old: new.astype(old.dtype), after, state)


@functools.partial(Sharded, in_axes=(None, None, None, 0), out_axes=0)
def run_search(defence: Defence, search: Search, iterations: Array, state: SearchState) -> SearchState:
    """Run at most `iterations` iterations, and stop as soon as any image is finished."""

    def continues(carry: tuple[Array, SearchState]) -> Array:
        taken, state = carry
        return (taken < iterations) & ~state.finished.any()

    def body(carry: tuple[Array, SearchState]) -> tuple[Array, SearchState]:
        taken, state = carry
        return taken + 1, take_step(defence, search, state)

    return jax.lax.while_loop(continues, body, (jnp.int32(0), state))[1]
