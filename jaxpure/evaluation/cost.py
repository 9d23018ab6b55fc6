"""What an attack costs: counted from what it spent, bounded before it runs, and timed for a dry run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.gradients import View
from jaxpure.attacks.search import run_search
from jaxpure.data.dataset import Dataset
from jaxpure.diffusion.noise import image_keys
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.attack_progress import Spent
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.scoring import run_defence
from jaxpure.protocols import Purify
from jaxpure.purifiers.cost import score_calls
from jaxpure.runs.job import Estimate

_Counter = Callable[[Purify, bool], float]


class Bound(NamedTuple):
    """Per image that no search breaks, verification and the choice of candidates aside."""

    passes: int
    """Through the defence."""
    evaluations: int
    """Of the score network."""


def _gradient_calls(view: Defence, calls_of: _Counter) -> float:
    return calls_of(view.purify, not view.bpda)


def attack_calls(plan: AttackPlan, spent: Spent, calls_of: _Counter) -> float:
    """The network calls behind what was spent, as `all_calls` or `score_calls` counts them."""
    if spent.gradients_by_stage is None:
        gradients = spent.gradients * _gradient_calls(plan.view, calls_of)
    else:
        gradients = spent.gradients_by_stage @ [_gradient_calls(plan.view_in(stage), calls_of) for stage in plan.stages]
    selecting = spent.selections * calls_of(plan.defence.purify, False) if plan.adaptive else 0
    return float(gradients + spent.forwards * calls_of(plan.view.purify, False) + selecting)


def check_evaluations(plan: AttackPlan) -> int:
    """Score-network calls to set the attack's gradient beside the exact one, on one image."""
    return int(sum(_gradient_calls(defence, score_calls) for defence in (plan.defence, plan.view)))


def upper_bound(plan: AttackPlan) -> Bound:
    """The most that one image takes, scoring included."""
    passes = np.array([(stage.search.last_seen + 1) * stage.search.draws.count for stage in plan.stages])
    spent = Spent(
        forwards=passes @ [stage.search.forward_passes for stage in plan.stages],
        gradients_by_stage=passes * [stage.search.gradient_passes for stage in plan.stages],
    )
    scoring = plan.draws * score_calls(plan.defence.purify)
    return Bound(int(passes.sum()) + plan.draws, int(attack_calls(plan, spent, score_calls)) + scoring)


def estimate_per_image(plan: AttackPlan, data: Dataset) -> Estimate:
    """The most that one image takes, from timing the scoring and one tick of each kind of search on `data`."""
    scorer, loop = plan.scorer(len(data)), AttackLoop(plan, data)
    rows = np.arange(scorer.width) % len(data)
    scoring = (scorer.defence, image_keys(0, rows), data[rows].floats())
    seconds = scorer.draws * run_defence.timed(*scoring)[1] / scorer.width
    memory = run_defence.memory(*scoring)
    seconds_per_tick: dict[tuple[type, View | None], float] = {}
    for stage in plan.stages:
        kind = (type(stage.search), stage.view)
        if kind not in seconds_per_tick:
            rows = np.arange(plan.widest(stage, len(data))) % len(data)
            tick = (plan.view_in(stage), stage.search, np.int32(1), loop.first_state(stage, rows, loop.labels))
            seconds_per_tick[kind] = run_search.timed(*tick)[1] / len(rows)
            memory = max(memory, run_search.memory(*tick))
        seconds += seconds_per_tick[kind] * (stage.search.last_seen + 1)
    return Estimate(upper_bound(plan).evaluations, memory, seconds)
