"""The interface of a procedure, and the loop over stages that the built-in attacks share."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.gradients import View, mode_named
from jaxpure.attacks.search import SearchState
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import CARRIED, AttackProgress, HostPoints, RowMask, Rows
from jaxpure.evaluation.cost import iteration_work, scoring_work

if TYPE_CHECKING:
    from jaxpure.evaluation.plan import AttackPlan

UNCERTAIN = 1e-6
"""The accuracy recorded in place of 0 for an image that has too few noise samples to count as broken."""

IterationCost = Callable[[Stage], float]
"""A function that gives the cost of one iteration of a stage on one image."""


class Procedure(abc.ABC):
    """A way of running a plan's attack. All that it learns goes into the `AttackProgress`, so that it can resume."""

    def __init__(self, plan: "AttackPlan") -> None:
        self.plan = plan

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The searches that the procedure may run, in order."""
        return []

    @property
    def largest_stages(self) -> list[Stage]:
        """The stages that may need the most memory."""
        return self.stages

    @property
    def eot(self) -> int:
        """The EOT samples that the table reports."""
        return self.stages[-1].search.draws.count if self.stages else 1

    def begin(self, loop: AttackLoop, progress: AttackProgress) -> None:  # noqa: B027  # Most need nothing more.
        """Add the procedure's own fields to the progress at the clean images."""

    def continue_from(self, loop: AttackLoop, progress: AttackProgress, points: HostPoints) -> None:
        """Start from a smaller budget's result. An image that is broken for certain there is not attacked again."""
        rows = np.flatnonzero(progress.correct > 0)
        self.take_as_start(loop, progress, rows, points[rows])
        progress.correct[rows] = np.maximum(progress.correct[rows], UNCERTAIN)
        selector = self.plan.selector(len(points))
        cost_of_test = selector.scorer.draws * (1 + selector.confirmations) * scoring_work(self.plan)
        if len(rows) and (not self.stages or cost_of_test <= self.most_work):
            broken = rows[loop.rate(selector, progress, rows, points[rows]).correct == 0]
            progress.points[broken] = points[broken]
            progress.correct[broken] = 0
            progress.broken_by[broken] = CARRIED

    def take_as_start(self, loop: AttackLoop, progress: AttackProgress, rows: Rows, points: HostPoints) -> None:
        """Make the points the best ones so far."""
        progress.points[rows] = points

    @abc.abstractmethod
    def run(self, loop: AttackLoop, progress: AttackProgress) -> None:
        """Run the attack to its end, and update the progress."""

    def most_per_image(self, cost: IterationCost) -> float:
        """The cost of the searches on an image that none of them breaks."""
        return sum(stage.search.step_count * cost(stage) for stage in self.stages)

    @functools.cached_property
    def most_work(self) -> int:
        """`most_per_image`, counted in calls of the score network and the classifier."""
        return int(self.most_per_image(lambda stage: iteration_work(self.plan.view_in(stage), stage.search)))

    @property
    def capped_calls(self) -> float:
        """The purifier's nominal calls per image that `--max-calls` limits."""
        return self.most_per_image(self.plan.calls_per_iteration)

    def curve_iterations(self) -> Int[np.ndarray, " points"]:
        """The iteration of each point of the progress's curve, counted through all stages."""
        starts = np.cumsum([0, *(stage.search.iterate_count for stage in self.stages)])
        return np.concatenate(
            [start + stage.search.curve_at for start, stage in zip(starts, self.stages, strict=False)]
        )

    def broken_by(
        self, progress: AttackProgress, survives: Bool[np.ndarray, " batch"], clean_survives: Bool[np.ndarray, " batch"]
    ) -> Shaped[np.ndarray, " batch"]:
        """The name of the stage that broke each image, given which of them survive the scoring, attacked and clean."""
        return np.array([*(stage.name for stage in self.stages), "carried", ""])[progress.broken_by]

    def gradient_to_check(self, progress: AttackProgress, rows: Rows) -> tuple[str, View | None] | None:
        """The name and the view of the gradient that the checks try on those rows, or None if the attack had none."""
        return self.plan.attacked_as.gradient, None


class StageByStage(Procedure):
    """Runs each stage on the images that take part in it, which are by default those that are not broken yet."""

    @functools.cached_property
    def stages(self) -> list[Stage]:
        plan = self.plan
        return plan.attack.suited_to(plan.defence.purify).stages(
            plan.options,
            plan.classes,
            plan.batch,
            random=plan.is_random_for(sees_purifier=not plan.transfers),
            view=mode_named(plan.attacked_as.gradient).view,
            threat=plan.threat,
        )

    def run(self, loop: AttackLoop, progress: AttackProgress) -> None:
        for stage in self.stages[progress.stage :]:
            rows, last = self.rows_in(progress, stage), None
            if len(rows):
                state = progress.search or self.start(loop, progress, stage, rows)
                last = loop.search(progress, stage, self.plan.view_in(stage), state, rows)
            self.end_stage(loop, progress, stage, rows, last)
            progress.stage += 1
            loop.save_if_due(progress)

    def rows_in(self, progress: AttackProgress, stage: Stage) -> Rows:
        """The images that take part in the stage."""
        return np.flatnonzero(progress.correct > 0)

    @abc.abstractmethod
    def start(self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows) -> SearchState:
        """The state from which the stage's search starts on those rows."""

    @abc.abstractmethod
    def end_stage(
        self, loop: AttackLoop, progress: AttackProgress, stage: Stage, rows: Rows, last: SearchState | None
    ) -> None:
        """Bring the progress up to date with the search's last state, which is None if no image took part."""

    def candidates(
        self, loop: AttackLoop, stage: Stage, rows: Rows, last: SearchState
    ) -> Iterator[tuple[RowMask, HostPoints]]:
        """Yield each candidate as the threat model allows it, after a mask of the rows in which it is a new point."""
        tried = [loop.origin[rows]]
        for candidate in stage.search.candidates(last):
            points = loop.allowed(candidate, rows)
            yield np.all([(points != earlier).any((1, 2, 3)) for earlier in tried], axis=0), points
            tried.append(points)
