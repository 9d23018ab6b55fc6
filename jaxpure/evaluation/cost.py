"""What an attack costs: counted from what it spent, and bounded before it runs."""

from typing import NamedTuple

from jaxpure.evaluation.attack_progress import Spent
from jaxpure.evaluation.calls import Counter, gradient_calls, iteration_calls
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.purifiers.cost import score_calls


class Bound(NamedTuple):
    """The cost of an image that no search breaks, without verification, selection samples and checks."""

    work: int
    """The evaluations, and one call of the classifier for each pass through the defence. Progress counts this."""
    evaluations: int
    """The calls of the score network."""


def attack_calls(plan: AttackPlan, spent: Spent, calls_of: Counter) -> float:
    """The network calls behind what was spent, as `all_calls` or `score_calls` counts them."""
    if spent.gradients_by_stage is None:
        gradients = spent.gradients * gradient_calls(plan.view, calls_of)
    else:
        gradients = spent.gradients_by_stage @ [gradient_calls(plan.view_in(stage), calls_of) for stage in plan.stages]
    selecting = spent.selections * calls_of(plan.defence.purify, False) if plan.adaptive else 0
    return float(gradients + spent.forwards * calls_of(plan.view.purify, False) + selecting)


def cosine_evaluations(plan: AttackPlan) -> int:
    """Score-network calls to set the attack's gradient beside the exact one, on one image."""
    return int(sum(gradient_calls(defence, score_calls) for defence in (plan.defence, plan.view)))


def scoring_work(plan: AttackPlan) -> int:
    """Calls of the score network and the classifier, to score one image on one draw."""
    return score_calls(plan.defence.purify) + 1


def upper_bound(plan: AttackPlan) -> Bound:
    """The most that one image takes, scoring included."""
    evaluations = plan.procedure.most_per_image(
        lambda stage: iteration_calls(plan.view_in(stage), stage.search, score_calls)
    )
    return Bound(
        work=plan.procedure.most_work + plan.draws * scoring_work(plan),
        evaluations=int(evaluations) + plan.draws * score_calls(plan.defence.purify),
    )
