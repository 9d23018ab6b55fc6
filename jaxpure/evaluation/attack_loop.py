"""One attack on one chunk of images: its stages in turn, and the choice among their candidates."""

import math
import time
import zlib
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.search import SearchState, first_state
from jaxpure.attacks.stored import beyond
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.data.dataset import Dataset
from jaxpure.data.pictures import to_bytes
from jaxpure.diffusion.noise import Stream, addressed, image_keys
from jaxpure.evaluation.attack_progress import CARRIED, AttackProgress
from jaxpure.evaluation.cost import tick_work
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.running_search import RunningSearch
from jaxpure.evaluation.selection import Rating, Selector
from jaxpure.protocols import Keys, Progress

Rows = Int[np.ndarray, " rows"]


class AttackLoop:
    """Runs a plan's attack on `data`.

    `report` is told of network calls. `save` is given the progress every `seconds_between_saves`, which is the
    only time within a stage that its state leaves the device.
    """

    def __init__(
        self,
        plan: AttackPlan,
        data: Dataset,
        report: Progress = lambda work: None,
        save: Callable[[AttackProgress], None] = lambda progress: None,
        seconds_between_saves: float = math.inf,
    ) -> None:
        self.plan, self.report = plan, report
        self._save, self._seconds_between_saves, self._saved_at = save, seconds_between_saves, time.perf_counter()
        self.data, self.ids, self.clean, self.labels = data, data.ids, data.floats(), data.require_labels()

    def run(self, progress: AttackProgress) -> AttackProgress:
        """Go on from stored progress, or from what `begin` gave."""
        if self.plan.attack.outside and not progress.stage:
            self._take_from_outside(progress)
            progress.stage = 1
        for stage in self.plan.stages[progress.stage :]:
            unbroken = np.flatnonzero(progress.right > 0)
            curve = np.zeros((len(self.ids), len(stage.search.curve_at)))
            if len(unbroken):
                state = self._search(progress, stage, unbroken)
                starts_afresh = progress.stage and not self.plan.attack.relay
                right_before = progress.right[unbroken, None] if starts_afresh else 1
                curve[unbroken] = np.minimum(state.curve, right_before)
                self._choose(progress, stage, state, unbroken)
            progress.curve = np.concatenate([progress.curve, curve.sum(0)])
            progress.stage += 1
            self._save_if_due(progress)
        if self.plan.options.quantize:
            progress.images = to_bytes(progress.images) / np.float32(255)
        return progress

    def first_state(self, stage: Stage, rows: Rows, targets: Int[np.ndarray, " batch"]) -> SearchState:
        """The state of those rows before any tick."""
        keys = self._keys(f"{stage.name} {stage.rank}", self.ids)
        labels = np.full_like(self.labels, self.plan.options.target) if stage.search.aims else self.labels
        state = first_state(stage.search, keys, self.clean, labels, targets.astype(np.int32))
        return jax.tree.map(lambda array: np.asarray(array)[rows], state)

    def _keys(self, name: str, ids: Rows) -> Keys:
        return addressed(image_keys(self.plan.combination.seed, ids), Stream.ATTACK, zlib.crc32(name.encode()) >> 1)

    def begin(self, smaller: AttackProgress | None = None) -> AttackProgress:
        """From the clean images, but for those that the finished attack at a `smaller` budget has broken."""
        count = len(self.ids)
        progress = AttackProgress(
            ids=self.ids,
            labels=self.labels,
            images=self.clean.copy(),
            right=np.ones(count),
            broken_by=np.full(count, -1),
            gradients=np.zeros(count, np.int64),
            zero_gradients=np.zeros(count, np.int64),
            not_finite_gradients=np.zeros(count, np.int64),
            curve=np.zeros(0),
        )
        if self.plan.attack.relay:
            progress.velocity = np.zeros_like(self.clean)
            progress.spent.gradients_by_stage = np.zeros(len(self.plan.stages))
        if self.plan.rates_sparingly:
            progress.lead = np.full(count, -np.inf)
        elif self.plan.attack.selects:
            rating = self._rate(progress, np.arange(count), self.clean)
            ranks = 1 + max(stage.rank for stage in self.plan.stages)
            progress.right, progress.lead = rating.right, rating.lead
            progress.targets = np.argsort(-rating.wrong_logits, axis=1, kind="stable")[:, :ranks]
        if smaller:
            selector = Selector(self.plan.scorer(count), self.plan.options.target)
            broken = selector.rate(self.ids, smaller.images, self.labels, progress.spent).right == 0
            # Rounding to 8 bits may have taken an image beyond even this budget.
            progress.images[broken] = self._within_budget(smaller.images, self.clean)[broken]
            progress.right[broken], progress.broken_by[broken] = 0, CARRIED
        if self.plan.options.target is not None:
            progress.right[self.labels == self.plan.options.target] = 0
        return progress

    def _within_budget(self, images: Any, clean: Float[np.ndarray, "rows h w c"]) -> Float[np.ndarray, "rows h w c"]:
        """Whatever an attack returns, only a finite image within the budget and the pixel range is scored."""
        return np.asarray(self.plan.ball.project(jnp.asarray(clean), jnp.where(np.isfinite(images), images, clean)))

    def _take_from_outside(self, progress: AttackProgress) -> None:
        outside, ball, started = self.plan.attack.outside, self.plan.ball, time.perf_counter()
        if not isinstance(outside, UserAttack):
            progress.images = cast(AttackedFile, outside).of(self.ids)
            return
        unbroken, at_once = np.flatnonzero(progress.right > 0), self.plan.batch * jax.local_device_count()
        progress.projected = np.zeros(len(self.ids), bool)
        for rows in (unbroken[start : start + at_once] for start in range(0, len(unbroken), at_once)):
            found = outside(self.plan.view, self._keys("outside", self.ids[rows]), self.data[rows], ball)
            progress.images[rows] = self._within_budget(found, self.clean[rows])
            progress.projected[rows] = beyond(np.asarray(ball.length(found - self.clean[rows])), ball.budget)
            progress.projected[rows] |= beyond(np.abs(found - 0.5).max((1, 2, 3)), 0.5)
        progress.spent.seconds += time.perf_counter() - started

    def _rate(self, progress: AttackProgress, rows: Rows, images: Float[np.ndarray, "rows h w c"]) -> Rating:
        selector = self.plan.selector(len(self.ids), last_stage=progress.stage == len(self.plan.stages) - 1)
        return selector.rate(self.ids[rows], images, self.labels[rows], progress.spent)

    def _save_if_due(self, progress: AttackProgress, running: RunningSearch | None = None) -> None:
        if time.perf_counter() - self._saved_at >= self._seconds_between_saves:
            progress.search = running.on_host() if running else None
            self._save(progress)
            self._saved_at = time.perf_counter()

    def _start(self, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        targets = self.labels if progress.targets is None else progress.targets[:, stage.rank]
        state = self.first_state(stage, rows, targets)
        if progress.velocity is None:
            return state
        return state._replace(memory=state.memory._replace(z=progress.images[rows], velocity=progress.velocity[rows]))

    def _search(self, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        """Run the stage to its end on those rows, and return its last state."""
        search, spent, count = stage.search, progress.spent, len(self.ids)
        state = progress.search or self._start(progress, stage, rows)
        running = RunningSearch(self.plan.view_in(stage), search, state, self.plan.widest(stage, count), count)
        work_of_a_tick = tick_work(self.plan, stage)
        while not running.finished:
            advance = running.advance()
            passes = advance.padded_ticks * search.draws.count
            spent.gradients += passes * search.gradient_passes
            spent.forwards += passes * search.forward_passes
            spent.seconds += advance.seconds
            if spent.gradients_by_stage is not None:
                spent.gradients_by_stage[progress.stage] += passes * search.gradient_passes
            self.report(advance.ticks * work_of_a_tick)
            self._save_if_due(progress, running)
        last, progress.search = running.on_host(), None
        progress.gradients[rows] += last.tick * search.gradient_passes
        progress.zero_gradients[rows] += last.zero_gradients
        progress.not_finite_gradients[rows] += last.not_finite_gradients
        if progress.velocity is not None:
            progress.velocity[rows] = last.memory.velocity
        return last

    def _choose(self, progress: AttackProgress, stage: Stage, state: SearchState, rows: Rows) -> None:
        """Keep each image's best candidate: the one that is right least often, and then the one of largest lead."""
        clean = self.clean[rows]
        tried = [clean]
        for candidate in stage.search.candidates(state):
            images = self._within_budget(candidate, clean)
            is_new = np.all([(images != earlier).any((1, 2, 3)) for earlier in tried], axis=0)
            tried.append(images)
            if not self.plan.attack.selects:
                progress.images[rows] = images
            elif np.any(is_new):
                self._keep_if_better(progress, rows[is_new], images[is_new])
        broken = rows[progress.right[rows] == 0]
        progress.broken_by[broken] = progress.stage

    def _keep_if_better(self, progress: AttackProgress, rows: Rows, images: Float[np.ndarray, "rows h w c"]) -> None:
        assert progress.lead is not None
        rating = self._rate(progress, rows, images)
        ties = rating.right == progress.right[rows]
        better = (rating.right < progress.right[rows]) | (ties & (rating.lead > progress.lead[rows]))
        progress.images[rows[better]] = images[better]
        progress.right[rows[better]] = rating.right[better]
        progress.lead[rows[better]] = rating.lead[better]
