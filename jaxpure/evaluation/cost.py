"""What an attack costs: an upper bound before it runs, and a count afterwards.

*Nominal* calls count every gradient as if it recomputed its steps. They are the same on every device and at every batch
size, so only they may decide what runs. Records and forecasts give the calls that are really made.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.diffhammer import DiffHammer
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


def forward_calls(view: Defence, calls_of: Counter = score_calls) -> float:
    """The calls in one pass through the defence, for one image and one noise sample."""
    return view.members * calls_of(view.purify, False)


def gradient_calls(view: Defence, calls_of: Counter) -> float:
    """The calls in one gradient, for one image and one EOT sample."""
    forward = forward_calls(view, calls_of)
    if view.bpda:
        return forward
    for_mean_logits = forward if view.members > 1 else 0
    if view.differences:
        return for_mean_logits + (1 + view.differences.probes) * forward
    calls = view.members * calls_of(view.purify, True)
    # Half of what a gradient adds to the forward pass is recomputation.
    return for_mean_logits + ((calls + forward) / 2 if view.keeps else calls)


def spared_calls(view: Defence, calls_of: Counter) -> float:
    """The calls that one gradient saves by keeping activations, for one image and one EOT sample."""
    if not view.keeps:
        return 0
    return gradient_calls(dataclasses.replace(view, keeps=False), calls_of) - gradient_calls(view, calls_of)


def iteration_calls(view: Defence, search: Search, calls_of: Counter) -> float:
    """The calls in one iteration of the search, for one image."""
    forward = search.forwards_per_iteration * forward_calls(view, calls_of)
    return search.gradients_per_iteration * gradient_calls(view, calls_of) + forward


def iteration_work(view: Defence, search: Search, calls_of: Counter = score_calls) -> int:
    """The purifier's calls in one iteration, and one call of the classifier for each EOT sample and member."""
    return int(iteration_calls(view, search, calls_of)) + search.draws.count * view.members


@dataclasses.dataclass(frozen=True)
class Bound:
    """The cost of attacking an image that no search breaks, and of scoring the result.

    It leaves out verification, selection samples, checks and the scoring of the clean image, which attacks share.
    """

    plan: "AttackPlan"

    @property
    def work(self) -> int:
        """The score network's nominal calls, plus one classifier call per pass. Progress counts these."""
        return self.plan.procedure.most_work + self.plan.draws * scoring_work(self.plan)

    def evaluations(self, images: int) -> int:
        """The calls of the score network that are really made, per image, in a chunk of this many images."""
        plan = self.plan
        searches = plan.procedure.most_per_image(
            lambda stage: iteration_calls(plan.as_run(stage, images), stage.search, score_calls)
        )
        return int(searches + plan.draws * forward_calls(plan.defence))


def nominal_calls(plan: "AttackPlan", spent: Spent, calls_of: Counter) -> float:
    """The network calls of the passes in `spent`, as if every gradient had recomputed its steps. Caps count these."""
    if spent.gradients_by_stage is None:
        gradients = spent.gradients * gradient_calls(plan.view, calls_of)
    else:
        gradients = spent.gradients_by_stage @ [gradient_calls(plan.view_in(stage), calls_of) for stage in plan.stages]
    selecting = spent.selections * forward_calls(plan.defence, calls_of) if plan.adaptive else 0
    return float(gradients + spent.forwards * forward_calls(plan.view, calls_of) + selecting)


def spared_in(spent: Spent, calls_of: Counter) -> float:
    """The calls that were saved by keeping activations, as `all_calls` or `score_calls` counts them."""
    spared: dict[Counter, float] = {all_calls: spent.spared_calls, score_calls: spent.spared_score_calls}
    return spared[calls_of]


def attack_calls(plan: "AttackPlan", spent: Spent, calls_of: Counter) -> float:
    """The network calls really made for the passes in `spent`, as `all_calls` or `score_calls` counts them."""
    return nominal_calls(plan, spent, calls_of) - spared_in(spent, calls_of)


def classifier_calls(plan: "AttackPlan", spent: Spent) -> float:
    """The classifier's forward and backward passes in `spent`. An ensemble's gradient repeats the forward pass."""
    members = plan.view.members
    differentiated = 2 if members == 1 else 3
    if any(isinstance(stage.search, DiffHammer) for stage in plan.stages):  # Its gradients pass the purifier alone.
        return differentiated * spent.forwards * members + spent.selections * plan.defence.members
    searches = (differentiated * spent.gradients + spent.forwards) * members
    return searches + spent.selections * (plan.defence.members if plan.adaptive else members)


def cosine_evaluations(plan: "AttackPlan") -> int:
    """The score network's calls to compare the attack's gradient with the exact one, on one image."""
    return int(sum(gradient_calls(defence, score_calls) for defence in (plan.defence, plan.view)))


def scoring_work(plan: "AttackPlan") -> int:
    """The calls of the score network and the classifier that score one image on one noise sample."""
    return int(forward_calls(plan.defence)) + plan.defence.members
