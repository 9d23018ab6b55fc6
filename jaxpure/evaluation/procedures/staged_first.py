"""The auto attack on a random chain, if it is too short for a race: the staged attack, and other searches if it fails.

A race must determine whether a round has lowered the mean margin, and a few selection samples cannot show that.
"""

import functools

import numpy as np
from jaxtyping import Bool, Shaped

from jaxpure.attacks.ascent import MomentumAtAnyScale
from jaxpure.attacks.catalogue import ATTACKS, Stage
from jaxpure.attacks.gradients import View
from jaxpure.attacks.search import SearchState
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import AttackProgress, Rows
from jaxpure.evaluation.procedures.base import UNCERTAIN
from jaxpure.evaluation.procedures.in_turn import WarmStarts

_CLEAR_DECREASE = 0.25
"""A gradient has worked on an image if it has lowered the margin by this share of the clean image's."""


class StagedFirst(WarmStarts):
    """Runs the staged attack first, with that attack's own noise, and then other searches where it fails.

    On the selection samples, no image's result is therefore weaker than the staged attack's. The other gradient modes
    attack, one after another, the images whose margin has not clearly decreased. A black-box search attacks the images
    whose margin has not decreased at all.
    """

    @functools.cached_property
    def _staged(self) -> list[Stage]:
        plan = self.plan
        staged = ATTACKS["staged"].suited_to(plan.defence.purify)
        stages = staged.stages(plan.options, plan.classes, plan.batch, random=True, threat=plan.threat)
        return [stage._replace(search=MomentumAtAnyScale(**vars(stage.search))) for stage in stages]

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return [*self._staged, *self.plan.lineup.fallbacks()]

    @property
    def eot(self) -> int:
        return self._staged[-1].search.draws.count

    @property
    def capped_calls(self) -> float:
        return self.plan.lineup.cap

    def _is_staged(self, progress: AttackProgress) -> bool:
        return progress.stage < len(self._staged)

    def rows_in(self, progress: AttackProgress, stage: Stage) -> Rows:
        rows = super().rows_in(progress, stage)
        if self._is_staged(progress) or not len(rows):
            return rows
        assert progress.clean_margin is not None and progress.margin_loss is not None
        clean, needed = progress.clean_margin[rows], _CLEAR_DECREASE if stage.search.gradient_passes else 0
        return rows[clean + progress.margin_loss[rows] <= needed * abs(clean)]

    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        if self._is_staged(progress):
            return super().start(loop, progress, stage, rows)
        return loop.first_state(stage, rows)

    def end_stage(
        self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState | None
    ) -> None:
        super().end_stage(loop, progress, stage, rows, last)
        if not self._is_staged(progress):  # A fallback's own accuracy is not that of the real defence.
            progress.curve[-len(stage.search.curve_at) :] = progress.correct.sum()

    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        """Keep the better candidates. `broken_by` follows an image's best one, until most samples misclassify it."""
        before, was_surviving = progress.points[rows], progress.correct[rows] >= 0.5
        if progress.stage < len(self._staged) - 1:
            super().keep(loop, progress, stage, rows, last)
        else:  # Confirming that an image is broken would cost more than it saves, which is evaluating the clean image.
            self.keep_candidates(loop, progress, stage, rows, last, confirmations=0)
            progress.correct[rows] = np.maximum(progress.correct[rows], UNCERTAIN)
        progress.broken_by[rows[was_surviving & (progress.points[rows] != before).any((1, 2, 3))]] = progress.stage
        if stage is self._staged[-1]:
            self._rate_clean(loop, progress, rows)

    def _rate_clean(self, loop: AttackLoop, progress: AttackProgress, rows: Rows) -> None:
        rating = loop.rate(self.selector(len(progress.ids), 0), progress, rows, loop.origin[rows])
        progress.clean_margin = np.zeros(len(progress.ids))
        progress.clean_margin[rows] = rating.margins.mean(0)

    def broken_by(
        self, progress: AttackProgress, survives: Bool[np.ndarray, " batch"], clean_survives: Bool[np.ndarray, " batch"]
    ) -> Shaped[np.ndarray, " batch"]:
        names = super().broken_by(progress, survives, clean_survives)
        return np.where(survives, "", np.where(clean_survives & (names != ""), names, "clean"))

    def gradient_to_check(self, progress: AttackProgress, rows: Rows) -> tuple[str, View | None] | None:
        """The gradient that gave most of those rows their result. The exact one represents the staged attack's."""
        stage = self.stages[np.bincount(np.maximum(progress.broken_by[rows], len(self._staged) - 1)).argmax()]
        stage = stage if stage.search.gradient_passes else self._staged[-1]
        return stage.name, stage.view
