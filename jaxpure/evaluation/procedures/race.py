"""The auto attack: try each gradient on each image, and continue with those that lower its real margin most.

Every decision depends only on that image's selection samples on the real defence, so no result depends on the rest of
the batch.
"""

import collections
import functools
import math

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxpure.attacks.ascent import BROKEN_WEIGHT
from jaxpure.attacks.catalogue import MOST_TARGETS, Stage
from jaxpure.attacks.gradients import View
from jaxpure.attacks.search import SearchState
from jaxpure.evaluation.attack_loop import RANDOM_STEPS, AttackLoop
from jaxpure.evaluation.attack_progress import CARRIED, AttackProgress, HostPoints, RaceProgress, Rows, RowValues
from jaxpure.evaluation.procedures.base import UNCERTAIN, IterationCost, StageByStage
from jaxpure.evaluation.procedures.turns import SECOND_ROUND_SCALE, Turns
from jaxpure.evaluation.selection import CONFIRMATIONS, SELECTION_DRAWS, Rating
from jaxpure.threats.base import per_image


def _mean_margin(rating: Rating) -> RowValues:
    """The mean margin over the noise samples, weighted as in the search's loss."""
    margins = rating.margins.astype(np.float64)
    return np.where(margins > 0, margins, BROKEN_WEIGHT * margins).mean(0)


def _race_of(progress: AttackProgress) -> RaceProgress:
    assert progress.race is not None
    return progress.race


class Race(StageByStage):
    """Runs the lineup's stages, and evaluates their results on selection samples. `Turns` assigns images to stages."""

    @property
    def _targets(self) -> int:
        return min(MOST_TARGETS, self.plan.classes - 1)

    @functools.cached_property
    def _turns(self) -> Turns:
        has_other_classes = self.plan.classes > 2 and self.plan.options.target is None
        return Turns(self.plan.lineup, most_restarts=self._targets * has_other_classes)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return self.plan.lineup.stages

    @property
    def largest_stages(self) -> list[Stage]:
        """Backpropagation through the whole defence needs more than any other stage, and each costs a compilation."""
        return [stage for stage in self.stages if stage.name in ("exact", "straight-through")] or self.stages

    @property
    def eot(self) -> int:
        return self.plan.lineup.cap_eot if self.plan.random else 1

    @property
    def capped_calls(self) -> float:
        return self.plan.lineup.cap

    def _rate(
        self, loop: AttackLoop, progress: AttackProgress, rows: Rows, points: HostPoints, confirmations: int = 0
    ) -> Rating:
        selector = self.plan.selector(len(progress.ids), self.plan.lineup.rating_draws, confirmations)
        rating = loop.rate(selector, progress, rows, points)
        is_certain = confirmations or not self.plan.random
        return rating if is_certain else rating._replace(correct=np.maximum(rating.correct, UNCERTAIN))

    def begin(self, loop: AttackLoop, progress: AttackProgress) -> None:
        # An image skips the attack only if the full sequential test finds it misclassified.
        may_skip = self.plan.lineup.rating_draws == SELECTION_DRAWS
        rating = self._rate(loop, progress, loop.all_rows, progress.points, CONFIRMATIONS * may_skip)
        progress.correct = rating.correct
        progress.margin_loss = -_mean_margin(rating)
        progress.targets = rating.likeliest_wrong(self._targets)
        progress.velocity = np.zeros_like(progress.points)
        progress.spent.gradients_by_stage = np.zeros(len(self.stages))
        progress.race = self._turns.before_race(progress.points.copy(), _mean_margin(rating))

    def take_as_start(self, loop: AttackLoop, progress: AttackProgress, rows: Rows, points: HostPoints) -> None:
        if len(rows):
            self._keep_if_better(progress, rows, points, self._rate(loop, progress, rows, points), CARRIED)
            self._go_on_from_best(progress, rows)

    def _go_on_from_best(self, progress: AttackProgress, rows: Rows) -> None:
        assert progress.margin_loss is not None
        _race_of(progress).path[rows] = progress.points[rows]
        _race_of(progress).path_margin[rows] = -progress.margin_loss[rows]

    def _keep_if_better(
        self, progress: AttackProgress, rows: Rows, points: HostPoints, rating: Rating, stage: int
    ) -> Bool[np.ndarray, " rows"]:
        """Keep the better candidates. `broken_by` follows an image's best one, until most samples misclassify it."""
        was_surviving = progress.correct[rows] >= 0.5
        better = progress.keep_better(rows, points, rating.correct, -_mean_margin(rating))
        progress.broken_by[rows[better & was_surviving]] = stage
        self._postpone_targets(progress, rows[better], rating.wrong_logits[better].argmax(1))
        return better

    def _postpone_targets(self, progress: AttackProgress, rows: Rows, classes: Int[np.ndarray, " rows"]) -> None:
        """Move each image's entry of `classes`, which it is already nearest to, to the end of its restart targets."""
        assert progress.targets is not None
        race = _race_of(progress)
        for row, nearest in zip(rows, classes, strict=True):
            waiting = progress.targets[row, race.restarts[row] + race.restarting[row] :]
            waiting[:] = waiting[np.argsort(waiting == nearest, kind="stable")]

    def run(self, loop: AttackLoop, progress: AttackProgress) -> None:
        if not len(progress.curve):
            progress.curve = progress.correct.sum(keepdims=True)
        super().run(loop, progress)

    def rows_in(self, progress: AttackProgress, stage: Stage) -> Rows:
        takes_part = self._turns.takes_part(_race_of(progress), stage, is_last=stage is self.stages[-1])
        return np.flatnonzero(takes_part & (progress.correct > 0))

    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        race = _race_of(progress)
        if not stage.search.gradient_passes:
            return loop.first_state(stage, rows)
        if stage.rank == 0:
            return loop.first_state(stage, rows, z=race.path[rows])
        assert progress.velocity is not None and progress.targets is not None
        restarting, has_trial = race.restarting[rows], np.isfinite(race.trial_margin[rows])
        restart_from = np.where(per_image(has_trial), race.trial[rows], loop.origin[rows])
        state = loop.first_state(
            stage,
            rows,
            z=np.where(per_image(restarting), restart_from, race.path[rows]),
            velocity=progress.velocity[rows] * per_image(~restarting),
            scale=np.where(restarting, np.where(has_trial, SECOND_ROUND_SCALE, 1), race.scale[rows]),
        )
        targets = progress.targets[rows, np.where(restarting, race.restarts[rows], 0)]
        return state._replace(target=np.where(restarting, targets, state.target).astype(np.int32))

    def end_stage(
        self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState | None
    ) -> None:
        if last is not None:
            self._take_result(loop, progress, stage, rows, last)
        if stage is self.stages[-1] or self.stages[progress.stage + 1].rank > stage.rank:
            if stage.rank == 0:
                self._end_race(loop, progress)
            progress.curve = np.append(progress.curve, progress.correct.sum())

    def _take_result(
        self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState
    ) -> None:
        """Evaluate the stage's candidates on selection samples, and pass the one with the lowest margin to `Turns`."""
        assert progress.velocity is not None
        race, has_gradient = _race_of(progress), stage.search.gradient_passes
        confirmations = self.plan.lineup.confirmations_after(stage.rank)
        lowest, margins, kept = loop.origin[rows], np.full(len(rows), np.inf), np.zeros(len(rows), bool)
        for is_new, points in self.candidates(loop, stage, rows, last):
            if len(places := np.flatnonzero(is_new & (progress.correct[rows] > 0))):
                rating = self._rate(loop, progress, rows[places], points[places], confirmations)
                kept[places] |= self._keep_if_better(progress, rows[places], points[places], rating, progress.stage)
                lower = places[_mean_margin(rating) < margins[places]]
                lowest[lower] = points[lower]
                margins[places] = np.minimum(margins[places], _mean_margin(rating))
        if has_gradient and stage.rank:
            is_on_path = ~race.restarting[rows] | (margins < race.path_margin[rows])
            progress.velocity[rows[is_on_path]] = last.memory.velocity[is_on_path]
            progress.velocity[self._turns.after_round(race, stage, rows, lowest, margins)] = 0
        elif has_gradient:
            progress.velocity[rows[kept]] = last.memory.velocity[kept]
            race.falls[rows, self.plan.lineup.names.index(stage.name)] = np.maximum(race.path_margin[rows] - margins, 0)

    def _end_race(self, loop: AttackLoop, progress: AttackProgress) -> None:
        """Compare each gradient's decrease in margin with a random perturbation's, and give each image its queue."""
        race, rows = _race_of(progress), np.flatnonzero(progress.correct > 0)
        changes = np.zeros((RANDOM_STEPS, len(rows)))
        if len(rows) and self._turns.needs_controls:
            for index, moved in enumerate(loop.random_steps("control", rows, race.path[rows], self.plan.threat.budget)):
                changes[index] = _mean_margin(self._rate(loop, progress, rows, moved)) - race.path_margin[rows]
        self._go_on_from_best(progress, rows)
        self._turns.after_race(race, rows, chance=np.sqrt(np.square(changes).mean(0)))

    def most_per_image(self, cost: IterationCost) -> float:
        """The cost of the race and of each later round's most expensive stage, as far as the cap on calls allows."""
        lineup, by_round = self.plan.lineup, collections.defaultdict(list)
        for stage in self.stages:
            by_round[stage.rank].append(stage.search.step_count * cost(stage))
        race = sum(by_round.pop(0, []))
        uncapped = race + sum(map(max, by_round.values()))
        if math.isinf(lineup.cap) or not lineup.contenders:
            return uncapped
        rates = [0.0]
        for stage in self.stages:
            if calls := lineup.calls_of(stage):
                rates.append(stage.search.step_count * cost(stage) / calls)
        overshoot = max(map(lineup.calls_of, self.stages)) / 2
        return min(uncapped, race + max(rates) * (lineup.cap + min(overshoot, lineup.cap) - lineup.calls(0, 0)))

    def curve_iterations(self) -> Int[np.ndarray, " points"]:
        """The curve has a point at the start, after each round, and one iteration later for the black-box search."""
        rounds = self.plan.lineup.round_iterations if self.plan.lineup.contenders else []
        return np.cumsum([0, *rounds, 1])

    def broken_by(
        self, progress: AttackProgress, survives: Bool[np.ndarray, " batch"], clean_survives: Bool[np.ndarray, " batch"]
    ) -> Shaped[np.ndarray, " batch"]:
        names = super().broken_by(progress, survives, clean_survives)
        return np.where(survives, "", np.where(names == "", "clean", names))

    def gradient_to_check(self, progress: AttackProgress, rows: Rows) -> tuple[str, View | None] | None:
        """The gradient that won the race on most of those rows. The exact one represents a chain's whole ladder."""
        if not (contenders := self.plan.lineup.contenders):
            return None
        winner = int(np.bincount(np.maximum(_race_of(progress).queue[rows, 0], 0)).argmax())
        return contenders[max(winner, len(self.plan.lineup.ladder) - 1)][:2]
