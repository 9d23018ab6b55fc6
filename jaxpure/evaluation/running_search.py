"""A search's state while it runs. It stays on the device, and the host learns only each image's progress."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.search import Search, SearchState, run_search
from jaxpure.devices.sharding import divided, gathered
from jaxpure.devices.stored_programs import StoredJit
from jaxpure.evaluation.cost import forward_calls
from jaxpure.evaluation.scoring import width_for
from jaxpure.purifiers.baselines import Identity
from jaxpure.purifiers.cost import all_calls

_MOST_ITERATIONS = 10
_ACCELERATOR_CALLS = 200
"""The number of consecutive network calls that make the host's overhead per call of the search negligible."""


class Advance(NamedTuple):
    """The iterations that one call took over all images, without and with the batch's padding, and its time."""

    iterations: int
    padded_iterations: int
    seconds: float


@StoredJit
def _take(state: SearchState, rows: Int[Array, " width"]) -> SearchState:
    return jax.tree.map(lambda array: array[rows], state)


@functools.partial(StoredJit, donate=0)
def _put(state: SearchState, rows: Int[Array, " width"], new: SearchState) -> SearchState:
    """Write `new` into those rows of the state. Rows beyond the state's last are dropped."""
    return jax.tree.map(lambda array, values: array.at[rows].set(values, mode="drop"), state, new)


def _iterations_per_call(view: Defence, search: Search) -> int:
    """Enough iterations to keep the device busy. The count depends on the work, not the clock, so runs repeat."""
    if isinstance(view.purify, Identity):
        return _MOST_ITERATIONS
    passes = 1 + view.differences.probes if view.differences else 1
    calls = passes * forward_calls(view, all_calls) * search.draws.count / search.draws.group
    if jax.default_backend() == "cpu" or np.isnan(calls):
        return 1
    return int(np.clip(_ACCELERATOR_CALLS // max(calls, 1), 1, _MOST_ITERATIONS))


class RunningSearch:
    """Advances the images of `state`, at most `widest` at a time. The state is padded to `capacity` to compile less."""

    def __init__(self, view: Defence, search: Search, state: SearchState, widest: int, capacity: int) -> None:
        self._view, self._search, self._widest, self._capacity = view, search, widest, capacity
        self._per_call = np.int32(_iterations_per_call(view, search))
        self._iteration, self._finished = np.array(state.iteration), np.array(state.finished)
        filled_up = np.arange(capacity).clip(max=len(self._iteration) - 1)
        self._state = gathered(jax.tree.map(lambda array: array[filled_up], state))

    @property
    def finished(self) -> bool:
        """Whether every image is finished."""
        return bool(self._finished.all())

    def advance(self) -> Advance:
        """Advance one batch in one call. The least advanced images go first, so little is left for a narrow batch."""
        unfinished = np.flatnonzero(~self._finished)
        width = width_for(len(unfinished), self._widest)
        chosen = unfinished[np.argsort(self._iteration[unfinished], kind="stable")[:width]].astype(np.int32)
        padding = (0, width - len(chosen))
        rows = np.pad(chosen, padding, "edge")
        before = divided(_take(self._state, rows))
        after, seconds = run_search.timed(self._view, self._search, self._per_call, before)
        self._state = _put(self._state, np.pad(chosen, padding, constant_values=self._capacity), gathered(after))
        iteration, finished = jax.device_get((after.iteration, after.finished))
        taken = iteration - self._iteration[rows]
        self._iteration[chosen], self._finished[chosen] = iteration[: len(chosen)], finished[: len(chosen)]
        return Advance(int(taken[: len(chosen)].sum()), int(taken.sum()), seconds)

    def on_host(self) -> SearchState:
        """Copy the whole state to the host."""
        return jax.tree.map(lambda array: array[: len(self._iteration)], jax.device_get(self._state))
