"""The procedures that run every stage in turn, on all the images that are not broken yet."""

import abc

import numpy as np
from jaxtyping import Float

from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.gradients import View
from jaxpure.attacks.search import SearchState
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import AttackProgress, HostPoints, Rows
from jaxpure.evaluation.procedures.base import UNCERTAIN, StageByStage
from jaxpure.evaluation.selection import CONFIRMATIONS, SELECTION_DRAWS, Selector, draws_in_proportion
from jaxpure.threats.base import per_image

_MOST_WARM_START_DRAWS = 25


def _fresh_start(loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
    """The search's own start. Only the first stage continues from a smaller budget's result."""
    goes_on = loop.plan.smaller and not (progress.stage or loop.plan.transfers)
    return loop.first_state(stage, rows, **({"z": progress.points[rows]} if goes_on else {}))


class _InTurn(StageByStage):
    def end_stage(
        self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState | None
    ) -> None:
        curve = np.repeat(progress.correct[:, None], len(stage.search.curve_at), axis=1)
        if last is not None:
            curve[rows] = self.curve_of(progress, rows, last)
            self.keep(loop, progress, stage, rows, last)
            progress.broken_by[rows[progress.correct[rows] == 0]] = progress.stage
        progress.curve = np.concatenate([progress.curve, curve.sum(0)])

    def curve_of(self, progress: AttackProgress, rows: Rows, last: SearchState) -> Float[np.ndarray, "rows points"]:
        """Each image's accuracy through the stage."""
        return last.curve

    @abc.abstractmethod
    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        """Store the result of the search's last state in the progress."""


class LastIterate(_InTurn):
    """The search's last iterate is the result, as in PGD."""

    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        return loop.first_state(stage, rows, z=progress.points[rows])

    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        progress.points[rows] = loop.allowed(stage.search.candidates(last)[-1], rows)


class UnratedRestarts(_InTurn):
    """DiffHammer's runs. Each starts afresh, on the images that are correctly classified on at least half the samples.

    The search's own EOT samples choose the result, so that no calls are spent on selection samples.
    """

    def rows_in(self, progress: AttackProgress, stage: Stage) -> Rows:
        return np.flatnonzero(progress.correct >= (0.5 if progress.stage else UNCERTAIN))

    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        return _fresh_start(loop, progress, stage, rows)

    def curve_of(self, progress: AttackProgress, rows: Rows, last: SearchState) -> Float[np.ndarray, "rows points"]:
        return np.minimum(last.curve, progress.correct[rows, None])

    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        better = (last.memory.least_right < progress.correct[rows]) | (progress.stage == 0)
        # If no iterate was ever misclassified, the one of highest loss is nearest to it.
        found = np.where(per_image(last.memory.least_right < 1), last.memory.wrong, last.memory.best)
        progress.points[rows[better]] = loop.allowed(found, rows)[better]
        progress.correct[rows[better]] = last.memory.least_right[better]


class _KeepsTheBest(_InTurn):
    """Keeps the candidate that is classified correctly least often, breaking ties by the lowest margin."""

    def selector(self, images: int, confirmations: int) -> Selector:
        """The selector for the candidates, which uses the real defence unless the attack is not adaptive."""
        if self.plan.transfers:
            draws = SELECTION_DRAWS if self.plan.is_random_for(sees_purifier=False) else 1
            return Selector(self.plan.scorer(images, draws, self.plan.view), self.plan.options.target)
        return self.plan.selector(images, confirmations=confirmations)

    def begin(self, loop: AttackLoop, progress: AttackProgress) -> None:
        """Take the clean images as the first candidates, and their likeliest wrong classes as the targets."""
        rating = loop.rate(self.selector(len(progress.ids), CONFIRMATIONS), progress, loop.all_rows, progress.points)
        ranks = 1 + max(stage.rank for stage in self.stages)
        progress.correct, progress.margin_loss = rating.correct, -rating.margins.mean(0)
        progress.targets = rating.likeliest_wrong(ranks)

    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        # To confirm that the last stage broke an image would save no work.
        confirmations = 0 if stage is self.stages[-1] else CONFIRMATIONS
        self.keep_candidates(loop, progress, stage, rows, last, confirmations)

    def keep_candidates(
        self,
        loop: AttackLoop,
        progress: AttackProgress,
        stage: Stage,
        rows: Rows,
        last: SearchState,
        confirmations: int,
    ) -> None:
        """Evaluate the search's candidates, with `confirmations` further sets of samples for those that seem broken."""
        for is_new, points in self.candidates(loop, stage, rows, last):
            self._keep_if_better(loop, progress, rows[is_new], points[is_new], confirmations)

    def take_as_start(self, loop: AttackLoop, progress: AttackProgress, rows: Rows, points: HostPoints) -> None:
        self._keep_if_better(loop, progress, rows, points, confirmations=0)

    def _keep_if_better(
        self, loop: AttackLoop, progress: AttackProgress, rows: Rows, points: HostPoints, confirmations: int
    ) -> None:
        if len(rows):
            rating = loop.rate(self.selector(len(progress.ids), confirmations), progress, rows, points)
            progress.keep_better(rows, points, rating.correct, -rating.margins.mean(0))


class Restarts(_KeepsTheBest):
    """Each stage starts afresh, as in AutoAttack."""

    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        assert progress.targets is not None
        state = _fresh_start(loop, progress, stage, rows)
        return state._replace(target=progress.targets[rows, stage.rank].astype(np.int32))

    def curve_of(self, progress: AttackProgress, rows: Rows, last: SearchState) -> Float[np.ndarray, "rows points"]:
        """A later stage's curve starts from the robust accuracy of the real defence after the earlier stages."""
        return np.minimum(last.curve, progress.correct[rows, None]) if progress.stage else last.curve


class WarmStarts(_KeepsTheBest):
    """Each stage has its own gradient, and starts from the best image and the velocity so far."""

    def begin(self, loop: AttackLoop, progress: AttackProgress) -> None:
        progress.velocity = np.zeros_like(progress.points)
        progress.spent.gradients_by_stage = np.zeros(len(self.stages))
        if self.plan.random:
            progress.margin_loss = np.full(len(progress.ids), -np.inf)
        else:
            super().begin(loop, progress)

    def selector(self, images: int, confirmations: int) -> Selector:
        """A selector whose samples grow with the attack's length, since a fixed number would dominate a short one."""
        draws = draws_in_proportion(self.plan.iterations * self.eot, 1, _MOST_WARM_START_DRAWS)
        return self.plan.selector(images, draws, confirmations)

    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        assert progress.velocity is not None
        return loop.first_state(stage, rows, z=progress.points[rows], velocity=progress.velocity[rows])

    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        assert progress.velocity is not None
        progress.velocity[rows] = last.memory.velocity
        super().keep(loop, progress, stage, rows, last)

    def gradient_to_check(self, progress: AttackProgress, rows: Rows) -> tuple[str, View | None] | None:
        """The last stage's gradient represents the whole attack."""
        return self.stages[-1].name, self.stages[-1].view
