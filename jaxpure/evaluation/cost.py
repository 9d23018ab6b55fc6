"""What an attack costs: counted from what it spent, bounded before it runs, and timed for a dry run."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxpure.attacks.catalogue import Stage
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


def _scoring(plan: AttackPlan, data: Dataset) -> tuple[Any, ...]:
    """The arguments of `run_defence`."""
    scorer = plan.scorer(len(data))
    rows = np.arange(scorer.width) % len(data)
    return scorer.defence, image_keys(0, rows), data[rows].floats()


def _kind(stage: Stage) -> tuple[type, View | None]:
    return type(stage.search), stage.view


def _ticks(plan: AttackPlan, data: Dataset) -> Iterator[tuple[Stage, tuple[Any, ...]]]:
    """The first stage of each kind, with the arguments of `run_search` for one tick."""
    loop = AttackLoop(plan, data)
    for stage in {_kind(stage): stage for stage in reversed(plan.stages)}.values():
        rows = np.arange(plan.widest(stage, len(data))) % len(data)
        yield stage, (plan.view_in(stage), stage.search, np.int32(1), loop.first_state(stage, rows, loop.labels))


def memory_needed(plan: AttackPlan, data: Dataset) -> int:
    """The most bytes on a device, for the scoring or any search on `data`."""
    searches = [run_search.memory(*tick) for _, tick in _ticks(plan, data)]
    return max([run_defence.memory(*_scoring(plan, data)), *searches])


def seconds_per_image(plan: AttackPlan, data: Dataset) -> float:
    """The most that one image takes, from timing the scoring and one tick of each kind of search on `data`."""
    scorer = plan.scorer(len(data))
    scoring = scorer.draws * run_defence.timed(*_scoring(plan, data))[1] / scorer.width
    per_tick = {_kind(stage): run_search.timed(*tick)[1] / len(tick[-1].clean) for stage, tick in _ticks(plan, data)}
    return scoring + sum(per_tick[_kind(stage)] * (stage.search.last_seen + 1) for stage in plan.stages)
