"""What an attack costs: counted from what it spent, and bounded before it runs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.defence import Defence
from jaxpure.evaluation.attack_progress import Spent
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.protocols import Purify
from jaxpure.purifiers.cost import score_calls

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


def tick_evaluations(plan: AttackPlan, stage: Stage) -> float:
    """Score-network calls for one tick of the stage's search, on one image."""
    view, search = plan.view_in(stage), stage.search
    gradients = search.gradient_passes * _gradient_calls(view, score_calls)
    return search.draws.count * (gradients + search.forward_passes * score_calls(view.purify))


def upper_bound(plan: AttackPlan) -> Bound:
    """The most that one image takes, scoring included."""
    passes = np.array([(stage.search.last_seen + 1) * stage.search.draws.count for stage in plan.stages])
    spent = Spent(
        forwards=passes @ [stage.search.forward_passes for stage in plan.stages],
        gradients_by_stage=passes * [stage.search.gradient_passes for stage in plan.stages],
    )
    scoring = plan.draws * score_calls(plan.defence.purify)
    return Bound(int(passes.sum()) + plan.draws, int(attack_calls(plan, spent, score_calls)) + scoring)
