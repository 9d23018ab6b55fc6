"""The loop that runs one attack on one chunk of images.

The attack's procedure decides what to do next. The loop runs the searches, evaluates their candidates on selection
samples and saves the progress.
"""

import math
import time
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.defence import Defence
from jaxpure.attacks.search import SearchState, first_state
from jaxpure.data.dataset import Dataset
from jaxpure.data.pictures import to_bytes
from jaxpure.devices.stopping import Stopped, saving_before_a_stop, stop_request
from jaxpure.diffusion.noise import Stream
from jaxpure.evaluation.attack_progress import AttackProgress, HostImages, HostPoints, Rows
from jaxpure.evaluation.cost import iteration_work, spared_calls
from jaxpure.evaluation.noise import keys_at, known_keys, random_gradient
from jaxpure.evaluation.running_search import RunningSearch
from jaxpure.evaluation.selection import Rating, Selector
from jaxpure.protocols import Keys, Progress
from jaxpure.purifiers.cost import all_calls, score_calls
from jaxpure.threats.host import on_host

if TYPE_CHECKING:
    from jaxpure.evaluation.plan import AttackPlan

RANDOM_STEPS = 4


class AttackLoop:
    """Runs a plan's attack on `data`.

    `report` is called with the number of network calls made. `save` is called with the progress every
    `seconds_between_saves` and before a stop. Within a stage, the search's state leaves the device only for these
    saves.
    """

    def __init__(
        self,
        plan: "AttackPlan",
        data: Dataset,
        report: Progress = lambda work: None,
        save: Callable[[AttackProgress], None] = lambda progress: None,
        seconds_between_saves: float = math.inf,
    ) -> None:
        self.plan, self.report = plan, report
        self._save, self._seconds_between_saves, self._saved_at = save, seconds_between_saves, time.perf_counter()
        self.data, self.ids, self.clean, self.labels = data, data.ids, data.floats(), data.require_labels()
        self.all_rows, self.origin = np.arange(len(data)), plan.threat.origin(self.clean)

    def begin(self, smaller: AttackProgress | None = None) -> AttackProgress:
        """The progress before any stage: at the clean images, or at the result of the attack at a `smaller` budget."""
        start = self.allowed(self.origin, self.all_rows) if self.plan.threat.quantized else self.origin.copy()
        progress = AttackProgress.at(self.ids, self.labels, start)
        self.plan.procedure.begin(self, progress)
        if smaller:
            self.plan.procedure.continue_from(self, progress, self.allowed(smaller.points, self.all_rows))
        if self.plan.options.target is not None:
            progress.correct[self.labels == self.plan.options.target] = 0
        return progress

    def run(self, progress: AttackProgress) -> AttackProgress:
        """Run the attack to its end, from stored progress or from the result of `begin`."""
        with saving_before_a_stop(self._seconds_between_saves < math.inf and not self.plan.attack.outside):
            self.plan.procedure.run(self, progress)
        return progress

    def keys(self, name: str, rows: Rows) -> Keys:
        """The keys of those rows, for the part of the attack that has this name."""
        return keys_at(self.plan.combination.seed, self.ids[rows], Stream.ATTACK, zlib.crc32(name.encode()) >> 1)

    def known_keys(self, rows: Rows) -> Keys | None:
        """The keys of the defence's noise for those rows, if the attacker knows it."""
        return known_keys(self.plan.combination.seed, self.ids[rows]) if self.plan.options.known_noise else None

    def first_state(self, stage: Stage, rows: Rows, **memory: Any) -> SearchState:
        """The state of those rows before any iteration, with the given fields of its memory replaced."""
        keys = self.keys(f"{stage.name} {stage.rank}", self.all_rows)
        labels = np.full_like(self.labels, self.plan.options.target) if stage.search.targeted else self.labels
        state = first_state(stage.search, keys, self.clean, labels, self.labels.astype(np.int32))
        if (known := self.known_keys(self.all_rows)) is not None:
            state = state._replace(known_key_data=jax.random.key_data(known))
        state = jax.tree.map(lambda array: np.asarray(array)[rows], state)
        typed = {name: np.asarray(value, getattr(state.memory, name).dtype) for name, value in memory.items()}
        return state._replace(memory=state.memory._replace(**typed))

    def allowed(self, points: Any, rows: Rows) -> HostPoints:
        """Map an attack's output for those rows to finite points that the threat model allows."""
        threat, clean = self.plan.threat, self.clean[rows]
        points = on_host(
            threat.project, clean, np.where(np.isfinite(points), points, self.origin[rows]).astype(np.float32)
        )
        return to_bytes(on_host(threat.rounded, clean, points)) / np.float32(255) if threat.quantized else points

    def images(self, points: HostPoints, rows: Rows) -> HostImages:
        """The attacked images at those rows' points."""
        return on_host(self.plan.threat.image, self.clean[rows], points)

    def random_steps(self, name: str, rows: Rows, start: HostPoints, length: float) -> Iterator[HostPoints]:
        """Yield the points after each of a few steps from `start`, along a gradient of pure noise."""
        for index in range(RANDOM_STEPS):
            noise = random_gradient(self.keys(f"{name} {index}", rows), start)
            sizes = np.full(len(rows), length, np.float32)
            yield self.allowed(on_host(self.plan.threat.step, self.clean[rows], start, noise, sizes), rows)

    def rate(self, selector: Selector, progress: AttackProgress, rows: Rows, points: HostPoints) -> Rating:
        """Evaluate candidates for those rows on selection samples, and add the cost to `progress.spent`."""
        return selector.rate(self.ids[rows], self.images(points, rows), self.labels[rows], progress.spent)

    def save_if_due(self, progress: AttackProgress, running: RunningSearch | None = None) -> None:
        """Store the progress, with the state of the search that is `running`, and then stop if asked to."""
        stops = stop_request.made
        if stops or time.perf_counter() - self._saved_at >= self._seconds_between_saves:
            progress.search = running.on_host() if running else None
            self._save(progress)
            self._saved_at = time.perf_counter()
        if stops:
            raise Stopped

    def search(
        self, progress: AttackProgress, stage: Stage, view: Defence, state: SearchState, rows: Rows
    ) -> SearchState:
        """Run the stage on those rows from `state` to its end, and return its last state."""
        search, spent, count = stage.search, progress.spent, len(self.ids)
        work, view = iteration_work(view, search), self.plan.as_run(stage, count, view)
        running = RunningSearch(view, search, state, self.plan.widest(stage, count), count)
        while not running.finished:
            advance = running.advance()
            gradients = advance.padded_iterations * search.gradients_per_iteration
            spent.gradients += gradients
            spent.forwards += advance.padded_iterations * search.forwards_per_iteration
            spent.spared_calls += gradients * spared_calls(view, all_calls)
            spent.spared_score_calls += gradients * spared_calls(view, score_calls)
            spent.seconds += advance.seconds
            if spent.gradients_by_stage is not None:
                spent.gradients_by_stage[progress.stage] += gradients
            if stop_request.made:  # Reporting would stop without saving.
                self.save_if_due(progress, running)
            self.report(advance.iterations * work)
            self.save_if_due(progress, running)
        last, progress.search = running.on_host(), None
        progress.gradients[rows] += last.iteration * search.gradient_passes
        progress.zero_gradients[rows] += last.zero_gradients
        progress.not_finite_gradients[rows] += last.not_finite_gradients
        return last
