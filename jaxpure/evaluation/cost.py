"""What an attack costs: counted from what it spent, and bounded before it runs.

Nominal calls count every gradient as one that recomputes its steps. They are the same on every device and at every
batch, so they alone may decide what runs. Records and forecasts give the calls that are really made.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.search import Search
from jaxpure.evaluation.attack_progress import Spent
from jaxpure.protocols import Purify
from jaxpure.purifiers.cost import all_calls, score_calls

if TYPE_CHECKING:
    from jaxpure.evaluation.plan import AttackPlan

Counter = Callable[[Purify, bool], float]
"""A function `calls_of(purify, gradient)` that counts network calls, such as `all_calls` or `score_calls`."""


def calls_or_passes(purify: Purify, gradient: bool = False) -> float:
    """Count calls as `all_calls` does, but count a purifier that does not declare its networks as one network."""
    calls = all_calls(purify, gradient)
    return (3 if gradient else 1) if math.isnan(calls) else calls


def gradient_calls(view: Defence, calls_of: Counter) -> float:
    """The calls that one gradient takes, for one image and one EOT sample."""
    if view.differences:
        return (1 + view.differences.probes) * calls_of(view.purify, False)
    calls = calls_of(view.purify, not view.bpda)
    # Half of what a gradient adds to the forward pass is recomputation.
    return (calls + calls_of(view.purify, False)) / 2 if view.keeps else calls


def spared_calls(view: Defence, calls_of: Counter) -> float:
    """The calls that one gradient spares by keeping activations, for one image and one EOT sample."""
    return calls_of(view.purify, True) - gradient_calls(view, calls_of) if view.keeps else 0


def iteration_calls(view: Defence, search: Search, calls_of: Counter) -> float:
    """The calls that one iteration of the search takes, for one image."""
    forward = search.forward_passes * calls_of(view.purify, False)
    return search.draws.count * (search.gradient_passes * gradient_calls(view, calls_of) + forward)


def iteration_work(view: Defence, search: Search, calls_of: Counter = score_calls) -> int:
    """The purifier's calls in one iteration, and one call of the classifier for each EOT sample."""
    return int(iteration_calls(view, search, calls_of)) + search.draws.count


@dataclasses.dataclass(frozen=True)
class Bound:
    """The cost of an image that no search breaks, without verification, selection samples and checks."""

    plan: "AttackPlan"

    @property
    def work(self) -> int:
        """The score network's nominal calls, plus one classifier call per pass. Progress counts these."""
        return self.plan.procedure.most_work + self.plan.draws * scoring_work(self.plan)

    def evaluations(self, images: int) -> int:
        """The calls of the score network that are really made, in a chunk of so many images."""
        plan = self.plan
        searches = plan.procedure.most_per_image(
            lambda stage: iteration_calls(plan.as_run(stage, images), stage.search, score_calls)
        )
        return int(searches) + plan.draws * score_calls(plan.defence.purify)


def nominal_calls(plan: "AttackPlan", spent: Spent, calls_of: Counter) -> float:
    """The network calls behind what was spent, had every gradient recomputed its steps. Budgets are set in these."""
    if spent.gradients_by_stage is None:
        gradients = spent.gradients * gradient_calls(plan.view, calls_of)
    else:
        gradients = spent.gradients_by_stage @ [gradient_calls(plan.view_in(stage), calls_of) for stage in plan.stages]
    selecting = spent.selections * calls_of(plan.defence.purify, False) if plan.adaptive else 0
    return float(gradients + spent.forwards * calls_of(plan.view.purify, False) + selecting)


def spared_in(spent: Spent, calls_of: Counter) -> float:
    """The calls that kept activations have spared, as `all_calls` or `score_calls` counts them."""
    spared: dict[Counter, float] = {all_calls: spent.spared_calls, score_calls: spent.spared_score_calls}
    return spared[calls_of]


def attack_calls(plan: "AttackPlan", spent: Spent, calls_of: Counter) -> float:
    """The network calls that were really made for what was spent, as `all_calls` or `score_calls` counts them."""
    return nominal_calls(plan, spent, calls_of) - spared_in(spent, calls_of)


def cosine_evaluations(plan: "AttackPlan") -> int:
    """The score network's calls to compare the attack's gradient with the exact one, on one image."""
    return int(sum(gradient_calls(defence, score_calls) for defence in (plan.defence, plan.view)))


def scoring_work(plan: "AttackPlan") -> int:
    """The calls of the score network and the classifier that score one image on one noise sample."""
    return score_calls(plan.defence.purify) + 1


def upper_bound(plan: "AttackPlan") -> Bound:
    """The highest cost of one image, scoring included."""
    return Bound(plan)
