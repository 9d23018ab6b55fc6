"""The procedures that run every stage in turn, on all the images that are not broken yet."""

import abc

import numpy as np
from jaxtyping import Float

from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.search import SearchState
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import AttackProgress, HostImages, Rows
from jaxpure.evaluation.procedures.base import StageByStage
from jaxpure.evaluation.selection import CONFIRMATIONS, SELECTION_DRAWS, Selector, draws_in_proportion

_MOST_WARM_START_DRAWS = 25


class _InTurn(StageByStage):
    def end_stage(
        self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState | None
    ) -> None:
        curve = np.zeros((len(progress.ids), len(stage.search.curve_at)))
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
        return loop.first_state(stage, rows, z=progress.images[rows])

    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        progress.images[rows] = loop.allowed(stage.search.candidates(last)[-1], rows)


class _KeepsTheBest(_InTurn):
    """Keeps the candidate that is classified correctly least often, and of several such the one of lowest margin."""

    def selector(self, images: int, confirmations: int) -> Selector:
        """The selector for the candidates, which uses the real defence unless the attack is not adaptive."""
        if self.plan.transfers:
            draws = SELECTION_DRAWS if self.plan.tried.random_classifier else 1
            return Selector(self.plan.scorer(images, draws, self.plan.view), self.plan.options.target)
        return self.plan.selector(images, confirmations=confirmations)

    def begin(self, loop: AttackLoop, progress: AttackProgress) -> None:
        """Take the clean images as the first candidates, and their likeliest wrong classes as the targets."""
        rating = loop.rate(self.selector(len(progress.ids), CONFIRMATIONS), progress, loop.all_rows, progress.images)
        ranks = 1 + max(stage.rank for stage in self.stages)
        progress.correct, progress.margin_loss = rating.correct, -rating.margins.mean(0)
        progress.targets = rating.likeliest_wrong(ranks)

    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        # To confirm that the last stage broke an image would spare no work.
        confirmations = 0 if stage is self.stages[-1] else CONFIRMATIONS
        for is_new, images in self.candidates(loop, stage, rows, last):
            self._keep_if_better(loop, progress, rows[is_new], images[is_new], confirmations)

    def take_as_start(self, loop: AttackLoop, progress: AttackProgress, rows: Rows, images: HostImages) -> None:
        self._keep_if_better(loop, progress, rows, images, confirmations=0)

    def _keep_if_better(
        self, loop: AttackLoop, progress: AttackProgress, rows: Rows, images: HostImages, confirmations: int
    ) -> None:
        if len(rows):
            rating = loop.rate(self.selector(len(progress.ids), confirmations), progress, rows, images)
            progress.keep_better(rows, images, rating.correct, -rating.margins.mean(0))


class Restarts(_KeepsTheBest):
    """Each stage starts afresh, as in AutoAttack. Only the first goes on from a smaller budget's result."""

    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        assert progress.targets is not None
        goes_on = self.plan.smaller and not (progress.stage or self.plan.transfers)
        state = loop.first_state(stage, rows, **({"z": progress.images[rows]} if goes_on else {}))
        return state._replace(target=progress.targets[rows, stage.rank].astype(np.int32))

    def curve_of(self, progress: AttackProgress, rows: Rows, last: SearchState) -> Float[np.ndarray, "rows points"]:
        """A later stage's curve starts from the robust accuracy of the real defence after the earlier stages."""
        return np.minimum(last.curve, progress.correct[rows, None]) if progress.stage else last.curve


class WarmStarts(_KeepsTheBest):
    """Each stage has its own gradient, and starts from the best image and the velocity so far."""

    def begin(self, loop: AttackLoop, progress: AttackProgress) -> None:
        progress.velocity = np.zeros_like(progress.images)
        progress.spent.gradients_by_stage = np.zeros(len(self.stages))
        if self.plan.random:
            progress.margin_loss = np.full(len(progress.ids), -np.inf)
        else:
            super().begin(loop, progress)

    def selector(self, images: int, confirmations: int) -> Selector:
        """The selector's samples grow with the attack, since a fixed number would outweigh what a short one saves."""
        draws = draws_in_proportion(self.plan.iterations * self.eot, 1, _MOST_WARM_START_DRAWS)
        return self.plan.selector(images, draws, confirmations)

    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        assert progress.velocity is not None
        return loop.first_state(stage, rows, z=progress.images[rows], velocity=progress.velocity[rows])

    def keep(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState) -> None:
        assert progress.velocity is not None
        progress.velocity[rows] = last.memory.velocity
        super().keep(loop, progress, stage, rows, last)
