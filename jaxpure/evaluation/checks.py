"""Checks of a finished attack on a few images that survived it, after Athalye et al. 2018 and Carlini et al. 2019.

For each image, a check records a value `found`, its standard `error` and a `reference` value to compare it with.
`verdicts.py` decides from these whether the check passes.
"""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxpure.activity import doing
from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.gradients import GRADIENTS
from jaxpure.attacks.search import SearchState
from jaxpure.data.dataset import Dataset
from jaxpure.devices.memory import out_of_memory
from jaxpure.diffusion.noise import Stream
from jaxpure.errors import RunError, cause_of
from jaxpure.evaluation.attack_loop import RANDOM_STEPS, AttackLoop
from jaxpure.evaluation.attack_progress import AttackProgress, HostPoints, Rows, RowValues, Spent
from jaxpure.evaluation.combinations import the_purifier
from jaxpure.evaluation.cost import (
    Counter,
    attack_calls,
    calls_or_passes,
    forward_calls,
    gradient_calls,
    iteration_work,
    nominal_calls,
    scoring_work,
    spared_in,
)
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.procedures.lineup import black_box_search, margin_ascent
from jaxpure.evaluation.selection import SELECTION_DRAWS, Rating, Selector
from jaxpure.evaluation.settings import STANDARD
from jaxpure.evaluation.verdicts import LEAST_SIGNAL, applicable_checks
from jaxpure.protocols import Progress
from jaxpure.purifiers.cost import all_calls, score_calls

_log = logging.getLogger("jaxpure")

CHECKED_IMAGES = 4
_SHARE_OF_ATTACK = 0.1
_SMALL_IMAGE = 8 * 8 * 3
_EOT_FACTOR, _FEWEST_MORE_EOT, _UNBOUNDED_EOT = 4, 16, 2
_ONE_STEP_SCALE, _CONTINUING_SCALE = 0.4, 0.25
"""`MarginAscent`'s scales for one step of `--step`, and for steps that shrink from that to a quarter of it."""
_ITERATIONS, _UNBOUNDED_ITERATIONS = 10, 20


class _Sizes(NamedTuple):
    """The checks' minimum allowance of calls, their noise samples for a large effect, and the black-box budget."""

    minimum: int
    draws: int
    black_box_purifications: int


_CHEAP, _COUNTED, _UNCOUNTED = _Sizes(6000, 16, 500), _Sizes(2000, 4, 100), _Sizes(400, 4, 100)
"""The sizes for a cheap purifier, one that declares its networks, and one whose every pass counts as one call."""


class _PerImage(NamedTuple):
    found: RowValues
    reference: RowValues
    error: RowValues | float = 0.0


class _Planned(NamedTuple):
    """A check's calls per image, and the function that runs the check on the first rows."""

    calls: float
    run: Callable[[Rows], _PerImage]


def most_work(plan: AttackPlan, images: int) -> int:
    """An approximate bound on the work of the checks in a run on this many images, in the unit of its progress."""
    if not applicable_checks(*plan.combination[1:4], norm=plan.options.norm, random=plan.random):
        return 0
    sizes = _COUNTED if all_calls(plan.defence.purify) > 0 else _CHEAP
    return int(max(_SHARE_OF_ATTACK * plan.procedure.most_work * images, sizes.minimum * plan.defence.members))


class Checker:
    """Checks a finished attack on the `rows` of `data` that survived it. `images` is the size of the whole run.

    `calls` holds the purifier's calls so far, for each function that counts them. `report` is called with the work
    done.
    """

    def __init__(
        self,
        plan: AttackPlan,
        data: Dataset,
        progress: AttackProgress,
        rows: Rows,
        images: int,
        report: Progress = lambda work: None,
    ) -> None:
        self._plan, self._loop, self._attacked = plan, AttackLoop(plan, data[rows], report), progress.points[rows]
        self._gradient, self._images = plan.procedure.gradient_to_check(progress, rows), images
        is_counted = not math.isnan(all_calls(plan.defence.purify))
        self._sizes = _CHEAP if plan.tried.is_cheap else _COUNTED if is_counted else _UNCOUNTED
        self._few_draws, self._draws = (self._sizes.draws, SELECTION_DRAWS) if plan.random else (1, 1)
        spent, members = progress.spent, plan.defence.members
        passes = spent.gradients + spent.forwards + spent.selections
        attack = nominal_calls(plan, spent, self._counted_calls) + passes * members
        self._allowance = max(_SHARE_OF_ATTACK * attack * images / len(data), self._sizes.minimum * members)
        self.calls: dict[Counter, float] = {score_calls: 0.0, all_calls: 0.0}

    def records(self, checked_before: int) -> pd.DataFrame | None:
        """Run the checks and return a row for each check and image. Earlier chunks had `checked_before` survivors.

        The cheapest check runs first, and each check uses as many images as its share of the remaining calls allows.
        Under the standard protocol, a check that exceeds the remaining calls still runs on one image.
        """
        combination = self._plan.combination
        planners = {
            "unbounded": self._unbounded,
            "converged": self._converged,
            "eot": self._eot,
            "gradient": self._gradient_step,
            "black-box": self._black_box,
        }
        names = applicable_checks(*combination[1:4], norm=self._plan.options.norm, random=self._plan.random)
        if not self._gradient:
            names = [name for name in names if name in ("unbounded", "black-box")]
        planned = sorted(((name, planners[name]()) for name in names), key=lambda each: each[1].calls)
        tables, left = [], self._allowance
        for index, (name, (calls, run)) in enumerate(planned):
            if calls > left and self._plan.options.protocol != STANDARD:
                break
            affordable = int(np.clip(left / (len(planned) - index) // max(calls, 1), 1, CHECKED_IMAGES))
            left -= calls * affordable
            rows = self._loop.all_rows[: max(affordable - checked_before, 0)]
            if len(rows) and (measured := self._unless_it_fails(name, run, rows)):
                own = {"check": name, "affordable": affordable, "image": self._loop.ids[rows]}
                own |= {column: np.float64(values) for column, values in measured._asdict().items()}
                tables.append(pd.DataFrame(combination._asdict() | own))
        return pd.concat(tables, ignore_index=True) if tables else None

    def _unless_it_fails(self, name: str, run: Callable[[Rows], _PerImage], rows: Rows) -> _PerImage | None:
        """A check tries inputs and budgets that the user never asked for, so their failure must not end the run."""
        try:
            with doing(f"Running the {name} check on {self._plan.combination.purifier}", compiles=f"the {name} check"):
                return run(rows)
        except Exception as error:  # A user's attack may raise anything.
            if out_of_memory(error) or not (isinstance(error, RunError) or self._plan.attack.outside):
                raise
            _log.warning(
                "The %s check on %s was skipped because of an error. %s",
                name,
                the_purifier(self._plan.combination.purifier),
                cause_of(error),
            )
            return None

    def _counted_calls(self, purify: Any, gradient: bool) -> float:
        """The purifier's calls as the allowance counts them. Each pass through the defence adds the classifier's."""
        return 0 if self._plan.tried.is_cheap else calls_or_passes(purify, gradient)

    def _view_in(self, stage: Stage) -> Any:
        return self._plan.seen_through(stage.view, stage.search.draws.count, self._plan.tried.with_logits)

    def _calls_of(self, *stages: Stage, purifications: int) -> float:
        """The calls per image of those stages, plus those of this many purifications to evaluate their results."""
        defence = self._plan.defence
        calls = purifications * (forward_calls(defence, self._counted_calls) + defence.members)
        for stage in stages:
            work = iteration_work(self._view_in(stage), stage.search, self._counted_calls)
            calls += stage.search.step_count * work
        return calls

    def _charge(self, calls: Callable[[Counter], float]) -> None:
        for calls_of in self.calls:
            self.calls[calls_of] += calls(calls_of)

    def _rate(self, rows: Rows, points: HostPoints, draws: int) -> Rating:
        """Evaluate the points, always on the same noise samples, which neither the attack nor the scoring used."""
        plan, spent, loop = self._plan, Spent(), self._loop
        scorer = dataclasses.replace(plan.scorer(len(loop.ids), draws, plan.tried.with_logits), narrows=True)
        selector = Selector(scorer, plan.options.target, stream=Stream.CHECKS)
        rating = selector.rate(loop.ids[rows], loop.images(points, rows), loop.labels[rows], spent)
        self._charge(lambda calls_of: spent.selections * forward_calls(plan.defence, calls_of))
        loop.report(int(spent.selections) * scoring_work(plan))
        return rating

    def _search(self, stage: Stage, state: SearchState, rows: Rows) -> HostPoints:
        """Run the stage, and return its last iterate as the threat model allows it."""
        loop, view = self._loop, self._view_in(stage)
        progress = AttackProgress.at(loop.ids, loop.labels, loop.origin)
        last, spent = loop.search(progress, stage, view, state, rows), progress.spent
        self._charge(lambda of: spent.gradients * gradient_calls(view, of) + spent.forwards * forward_calls(view, of))
        self._charge(lambda of: -spared_in(spent, of))
        return loop.allowed(last.memory.z, rows)

    def _ascent(self, check: str, iterations: int, eot: int) -> Stage:
        assert self._gradient
        name, view = self._gradient
        return Stage(f"check {check}", margin_ascent(self._plan, iterations, eot, name), 0, view)

    def _continued(self, stage: Stage, rows: Rows) -> HostPoints:
        scale = np.full(len(rows), _CONTINUING_SCALE)
        return self._search(stage, self._loop.first_state(stage, rows, z=self._attacked[rows], scale=scale), rows)

    def _missed_decrease(self, rows: Rows, rival: HostPoints, baseline: HostPoints | None = None) -> _PerImage:
        """Measure the decrease in margin that the attack missed, from the `rival` image of a check.

        `found` is how far the rival's margin is below the attack's, or the baseline's if that is lower. `reference`
        is the whole decrease from the clean margin. Some attacks return the clean image where they fail, and then the
        rival counts only if it breaks the image.
        """
        clean, attacked, draws = self._loop.origin[rows], self._attacked[rows], self._draws
        ours, theirs = self._rate(rows, attacked, draws).margins, self._rate(rows, rival, draws)
        if baseline is not None:
            other = self._rate(rows, baseline, draws).margins
            ours = np.where(other.mean(0) < ours.mean(0), other, ours)
        differences = (ours - theirs.margins).astype(np.float64)
        missed = np.maximum(differences.mean(0), 0)
        if not any(stage.search.stays_within_budget for stage in self._plan.stages):
            missed *= (theirs.correct < 0.5) | (np.abs(attacked - clean).max((1, 2, 3)) > 1e-5)
        error = differences.std(0, ddof=1) / draws**0.5 * (missed > 0) if draws > 1 else 0.0
        decrease = (self._rate(rows, clean, draws).margins - ours).mean(0)
        return _PerImage(missed, np.maximum(decrease, 0) + missed, error)

    def _unbounded(self) -> _Planned:
        """Plan a shortened run of the same attack, with a budget that spans all images."""
        plan, pixels = self._plan, self._loop.clean[0].size
        iterations = _UNBOUNDED_ITERATIONS if plan.tried.is_cheap else _ITERATIONS
        if plan.attack.black_box:
            iterations = self._sizes.black_box_purifications
        options = dataclasses.replace(plan.options, iterations=iterations, eot=min(plan.eot, _UNBOUNDED_EOT), step=None)
        budget = 0.999 * plan.threat.largest_budget(pixels)
        wide = dataclasses.replace(
            plan,
            combination=plan.combination._replace(budget=budget),
            options=options,
            smaller=None,
            begun_as_race=lambda: False,
        )

        def run(rows: Rows) -> _PerImage:
            loop = AttackLoop(wide, self._loop.data[rows], self._loop.report)
            progress = loop.run(loop.begin())
            self._charge(lambda calls_of: attack_calls(wide, progress.spent, calls_of))
            return _PerImage(self._rate(rows, progress.points, self._few_draws).correct, np.ones(len(rows)))

        def calls(stage: Stage) -> float:
            return iteration_work(wide.view_in(stage), stage.search, self._counted_calls)

        if plan.attack.outside and not plan.tried.is_cheap:  # Its calls are not seen, so it gets a tenth of the images.
            return _Planned(self._allowance / (_SHARE_OF_ATTACK * self._images), run)
        return _Planned(wide.procedure.most_per_image(calls) + self._calls_of(purifications=self._few_draws), run)

    def _converged(self) -> _Planned:
        """Plan more iterations from the attack's result, along its gradient. A black-box attack gets more queries."""
        plan = self._plan
        if not plan.attack.black_box:
            stage = self._ascent("converged", _ITERATIONS, plan.eot)
            return _Planned(
                self._calls_of(stage, purifications=3 * self._draws),
                lambda rows: self._missed_decrease(rows, self._continued(stage, rows)),
            )
        more = Stage("check converged", black_box_search(plan, self._sizes.black_box_purifications), 0)
        stage = more._replace(
            search=dataclasses.replace(more.search, iterations=plan.iterations + more.search.iterations)
        )

        def run(rows: Rows) -> _PerImage:
            state = self._loop.first_state(stage, rows, z=self._attacked[rows])
            state = state._replace(iteration=state.iteration + plan.iterations)
            return self._missed_decrease(rows, self._search(stage, state, rows))

        return _Planned(self._calls_of(more, purifications=3 * self._draws), run)

    def _eot(self) -> _Planned:
        """Plan further iterations with more EOT samples, to compare with as many iterations at the attack's EOT."""
        own = self._ascent("converged", _ITERATIONS, self._plan.eot)
        more = self._ascent("eot", _ITERATIONS, max(_EOT_FACTOR * self._plan.eot, _FEWEST_MORE_EOT))
        return _Planned(
            self._calls_of(own, more, purifications=4 * self._draws),
            lambda rows: self._missed_decrease(rows, self._continued(more, rows), self._continued(own, rows)),
        )

    def _step_against_random(self, rows: Rows, length: float, parts: int, draws: int) -> _PerImage:
        """Measure the decrease in margin after a gradient step of this length, and the change after random steps."""
        loop, stage = self._loop, self._ascent("gradient", parts, self._plan.eot)
        clean, scale = loop.origin[rows], _ONE_STEP_SCALE * length / (stage.search.step_size or 1) / parts
        steps = [self._search(stage, loop.first_state(stage, rows, scale=np.full(len(rows), scale)), rows)]
        steps += loop.random_steps("check step", rows, clean, length)
        before, *after = (self._rate(rows, points, draws).margins for points in (clean, *steps))
        decrease, *changes = (before - np.stack(after)).mean(1, dtype=np.float64)
        # A gradient beats a random direction by the root of the dimension at most, which is little on a tiny image.
        handicap = min(1, clean[0].size / _SMALL_IMAGE) ** 0.5
        return _PerImage(decrease, handicap * np.sqrt(np.square(changes).mean(0)))

    def _gradient_step(self) -> _Planned:
        """Plan one gradient step from the clean image, to compare its change in margin with that of random steps.

        One `spsa` estimate is mostly noise, which its attack averages out, so its step is taken in several parts. The
        same can hold for a few EOT samples. So an image that would fail on a random defence is measured again, with
        the step in several parts and on more noise samples.
        """
        assert self._gradient
        plan, parts = self._plan, _ITERATIONS if self._gradient[0] == "spsa" else 1
        stage = self._ascent("gradient", parts, plan.eot)

        def run(rows: Rows) -> _PerImage:
            length = stage.search.step_size
            found, reference, _ = self._step_against_random(rows, length, parts, self._few_draws)
            if not reference.any():  # The defence has rounded the steps away.
                length = plan.threat.budget
                found, reference, _ = self._step_against_random(rows, length, parts, self._few_draws)
            in_doubt = (found != 0) & (found < LEAST_SIGNAL * reference)
            if plan.random and in_doubt.any():
                again = self._step_against_random(rows[in_doubt], length, _ITERATIONS, self._draws)
                found[in_doubt], reference[in_doubt] = again.found, again.reference
            return _PerImage(found, reference)

        return _Planned(self._calls_of(stage, purifications=(2 + RANDOM_STEPS) * self._few_draws), run)

    def _black_box(self) -> _Planned:
        """Plan a Square attack from its own start, on the real defence."""
        search = black_box_search(self._plan, self._sizes.black_box_purifications)
        stage = Stage("check black-box", search, 0, GRADIENTS["exact"].view)
        return _Planned(
            self._calls_of(stage, purifications=3 * self._draws),
            lambda rows: self._missed_decrease(rows, self._search(stage, self._loop.first_state(stage, rows), rows)),
        )
