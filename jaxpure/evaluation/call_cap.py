"""Shortening an attack to a cap on its network calls, so that every purifier is attacked at the same cost."""

import bisect
import dataclasses
import math

from jaxpure.errors import InputError
from jaxpure.evaluation.combinations import attack_label, the_purifier
from jaxpure.evaluation.plan import AttackPlan


def can_be_capped(plan: AttackPlan) -> bool:
    """Whether the attack makes calls that can be counted. A cheap purifier has no network to call."""
    return not (plan.attack.outside or plan.tried.is_cheap)


def within_call_cap(plan: AttackPlan) -> AttackPlan:
    """Return the longest version of the plan whose searches make at most `max_calls` nominal calls per image.

    The EOT samples shrink in proportion to the iterations, unless the user has set their number. The iterations then
    use up the calls that remain.
    """
    cap = plan.options.max_calls
    if cap is None or not can_be_capped(plan) or plan.procedure.capped_calls <= cap:
        return plan

    def shortened(iterations: int, eot: int) -> AttackPlan:
        return dataclasses.replace(plan, options=dataclasses.replace(plan.options, iterations=iterations, eot=eot))

    def calls(iterations: int, eot: int) -> float:
        return shortened(iterations, eot).procedure.capped_calls

    def exceeds_cap_in_proportion(eot: int) -> bool:
        return calls(math.ceil(plan.iterations * eot / plan.attack.eot), eot) > cap

    eot = plan.options.eot or max(1, bisect.bisect(range(1, plan.attack.eot + 1), False, key=exceeds_cap_in_proportion))
    iterations = bisect.bisect(range(1, plan.iterations + 1), False, key=lambda count: calls(count, eot) > cap)
    if not iterations:
        (purifier, attack, gradient), needed = plan.combination[:3], math.ceil(calls(1, eot))
        raise InputError(
            f"--max-calls {cap} is too low for the attack {attack_label(attack, gradient)} on "
            f"{the_purifier(purifier)}: a single iteration needs {needed:,} network calls per image. For an attack of "
            f"ten iterations, give --max-calls {math.ceil(calls(10, eot))}."
        )
    return shortened(iterations, eot)
