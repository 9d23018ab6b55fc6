"""What an attack costs: counted from what it spent, and bounded before it runs."""

from collections.abc import Callable
from typing import NamedTuple

from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.defence import Defence
from jaxpure.evaluation.attack_progress import Spent
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.protocols import Purify
from jaxpure.purifiers.cost import score_calls

_Counter = Callable[[Purify, bool], float]


class Bound(NamedTuple):
    """Per image that no search breaks, verification and the choice of candidates aside."""

    work: int
    """The evaluations, and one call of the classifier for each pass through the defence. Progress counts this."""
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


def tick_evaluations(plan: AttackPlan, stage: Stage) -> int:
    """Score-network calls for one tick of the stage's search, on one image."""
    view, search = plan.view_in(stage), stage.search
    gradients = search.gradient_passes * _gradient_calls(view, score_calls)
    return search.draws.count * int(gradients + search.forward_passes * score_calls(view.purify))


def tick_work(plan: AttackPlan, stage: Stage) -> int:
    """The same, with the classifier's."""
    return tick_evaluations(plan, stage) + stage.search.draws.count


def scoring_work(plan: AttackPlan) -> int:
    """Calls of the score network and the classifier, to score one image on one draw."""
    return score_calls(plan.defence.purify) + 1


def upper_bound(plan: AttackPlan) -> Bound:
    """The most that one image takes, scoring included."""

    def in_all_ticks(of_tick: Callable[[AttackPlan, Stage], int]) -> int:
        return sum((stage.search.last_seen + 1) * of_tick(plan, stage) for stage in plan.stages)

    return Bound(
        work=in_all_ticks(tick_work) + plan.draws * scoring_work(plan),
        evaluations=in_all_ticks(tick_evaluations) + plan.draws * score_calls(plan.defence.purify),
    )
