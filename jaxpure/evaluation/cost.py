"""What an attack costs: counted from what it spent, bounded before it runs, and timed for a dry run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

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

DERIVATIVE_PASSES = 3
"""A network call that is differentiated runs forward, is recomputed, and runs backward."""


class Bound(NamedTuple):
    """Per image that no search breaks, verification and the choice of candidates aside."""

    passes: int
    """Through the defence."""
    evaluations: int
    """Of the score network."""


def attack_calls(plan: AttackPlan, spent: Spent, calls_of: Callable[[Purify], float]) -> float:
    """The network calls behind what was spent, given a way to count those of one purification."""
    passes_per_gradient = 1 if plan.view.bpda else DERIVATIVE_PASSES
    searching = calls_of(plan.view.purify) * (spent.gradients * passes_per_gradient + spent.forwards)
    selecting = calls_of(plan.defence.purify) * spent.selections if plan.adaptive else 0
    return float(searching + selecting)


def upper_bound(plan: AttackPlan) -> Bound:
    """The most that one image takes, scoring included."""
    passes, spent = 0, Spent()
    for stage in plan.stages:
        search = stage.search
        of_stage = (search.last_seen + 1) * search.draws.count
        passes += of_stage
        spent.gradients += of_stage * search.gradient_passes
        spent.forwards += of_stage * search.forward_passes
    scoring = plan.draws * score_calls(plan.defence.purify)
    return Bound(passes + plan.draws, int(attack_calls(plan, spent, score_calls)) + scoring)


def estimate_per_image(plan: AttackPlan, data: Dataset) -> Estimate:
    """The most that one image takes, from timing the scoring and one tick of each kind of search on `data`."""
    scorer, loop = plan.scorer(len(data)), AttackLoop(plan, data)
    rows = np.arange(scorer.width) % len(data)
    scoring = (scorer.defence, image_keys(0, rows), data[rows].floats())
    seconds = scorer.draws * run_defence.timed(*scoring)[1] / scorer.width
    memory = run_defence.memory(*scoring)
    seconds_per_tick: dict[type, float] = {}
    for stage in plan.stages:
        kind = type(stage.search)
        if kind not in seconds_per_tick:
            rows = np.arange(plan.widest(stage, len(data))) % len(data)
            tick = (plan.view, stage.search, np.int32(1), loop.first_state(stage, rows, loop.labels))
            seconds_per_tick[kind] = run_search.timed(*tick)[1] / len(rows)
            memory = max(memory, run_search.memory(*tick))
        seconds += seconds_per_tick[kind] * (stage.search.last_seen + 1)
    return Estimate(upper_bound(plan).evaluations, memory, seconds)
