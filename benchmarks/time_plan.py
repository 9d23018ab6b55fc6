"""The stages of `benchmarks.everything` in their order, and dividing the time among them."""

from collections.abc import Mapping, Sequence

from benchmarks.results import FAILED, NOT_RUN, STOPPED, StageState

CHECKS = {"device_parity": 1.5, "doctor": 3.0, "side_by_side": 4.0, "profile_step": 1.0}
"""Stages that run to their end, with their minutes in a plan of twenty. These are allowances, and not measured."""
GROWING = {"trajectory": 1.5, "horizon": 1.5, "damping": 1.5, "injection": 2.0, "auto": 4.0}
"""Stages that use the pack, and add horizons and images for as long as their share of the time lasts."""
EXTRAS = dict.fromkeys(("fast_paths", "gain_cost", "attack_cost", "translated", "scaling"), 2.0)
"""Further checks, which run if they are named or if there is no pack."""
MINUTES = CHECKS | GROWING | EXTRAS

_CLEARLY_MORE = 1.1


def begin_plan(stages: Mapping[str, StageState]) -> bool:
    """If every growing stage has had its share, give each a new one. Return whether that was so."""
    growing = [state for name, state in stages.items() if name in GROWING]
    if not growing or any(state.status in (NOT_RUN, STOPPED) for state in growing):
        return False
    for state in growing:
        state.status = STOPPED
        state.seconds = 0.0
    return True


def is_due(name: str, state: StageState, call_left: float, *, is_named: bool) -> bool:
    """Whether the stage should run. A check starts afresh, so one that was stopped needs more time than it had."""
    if state.status == STOPPED and name not in GROWING:
        return is_named or call_left > _CLEARLY_MORE * state.last_seconds
    return state.status in (NOT_RUN, STOPPED) or (state.status == FAILED and is_named)


def share(stages: Sequence[str], left: float, spent: float) -> float:
    """The seconds for the first of `stages`, which has `spent` some. What it does not use passes on to the others."""
    return max(0.0, (left + spent) * MINUTES[stages[0]] / sum(MINUTES[name] for name in stages) - spent)
