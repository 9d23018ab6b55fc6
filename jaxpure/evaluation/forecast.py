"""Estimates of an attack's memory and time, from compiling its programs and timing short runs of them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpure.attacks.catalogue import Stage
from jaxpure.attacks.gradients import View
from jaxpure.attacks.search import run_search
from jaxpure.data.dataset import Dataset
from jaxpure.devices.memory import activation_bytes, device_bytes, total_bytes
from jaxpure.diffusion.noise import image_keys
from jaxpure.evaluation.attack_loop import AttackLoop
from jaxpure.evaluation.cost import forward_calls, iteration_calls
from jaxpure.evaluation.plan import KEPT_SHARE, AttackPlan
from jaxpure.evaluation.scoring import run_defence
from jaxpure.protocols import HasStrided, HasSurrogate, Purify
from jaxpure.purifiers.cost import score_calls

_TIMED_STEPS = 4


class Timing(NamedTuple):
    """The seconds for one image: at most `attack` to attack it, and `scoring` to score it on one noise sample."""

    attack: float
    scoring: float


class _Pace(NamedTuple):
    """The `seconds` of one pass through the defence, and the score calls of the longest purifier that was timed."""

    seconds: float
    timed_calls: float


def _scoring_arguments(plan: AttackPlan, data: Dataset) -> tuple[Any, ...]:
    """The arguments of `run_defence`, after the defence."""
    rows = np.arange(plan.scorer(len(data)).width) % len(data)
    return image_keys(0, rows), data[rows].floats()


def _kind(stage: Stage) -> tuple[type, View | None, int]:
    return type(stage.search), stage.view, stage.search.draws.count


def _search_calls(plan: AttackPlan, stages: list[Stage], data: Dataset) -> Iterator[tuple[Stage, tuple[Any, ...]]]:
    """Yield the first stage of each kind, with the arguments of `run_search` for one iteration."""
    loop = AttackLoop(plan, data)
    for stage in {_kind(stage): stage for stage in reversed(stages)}.values():
        rows = np.arange(plan.widest(stage, len(data))) % len(data)
        yield stage, (plan.as_run(stage, len(data)), stage.search, np.int32(1), loop.first_state(stage, rows))


def _states(plan: AttackPlan, stage: Stage, data: Dataset) -> int:
    return plan.widest(stage, len(data)) * stage.search.draws.group


def has_room_to_keep(plan: AttackPlan, data: Dataset) -> bool:
    """Whether the activations that the gradients keep for a full batch fit in a CPU's memory.

    On a CPU, the system kills a process that runs out of memory, so this is computed beforehand. On an accelerator, the
    batch is fitted to the compiled programs instead, and halved if one of them fails.
    """
    room = KEPT_SHARE * total_bytes()
    if device_bytes() or activation_bytes((plan.batch, *data.image_shape)) <= room:
        return True
    return all(plan.batch * plan.kept_per_state(stage, len(data)) <= room for stage in plan.stages)


def memory_needed(plan: AttackPlan, data: Dataset) -> int:
    """The most bytes that the scoring or any search on `data` needs on a device."""
    keeping = [stage for stage in plan.stages if plan.kept_per_state(stage, len(data))]
    keeping.sort(key=lambda stage: plan.kept_per_state(stage, len(data)) * _states(plan, stage, data))
    stages = [*plan.procedure.largest_stages, *keeping[-1:]]
    searches = [run_search.memory(*call) for _, call in _search_calls(plan, stages, data)]
    return max([run_defence.memory(plan.defence, *_scoring_arguments(plan, data)), *searches])


def _shortened(purify: Purify) -> tuple[Purify, Purify] | None:
    """Shorten a chain to one step a round and to a few steps, if it would run for minutes on a CPU."""
    if jax.default_backend() != "cpu" or not (isinstance(purify, HasStrided) and isinstance(purify, HasSurrogate)):
        return None
    shortest = purify.in_one_step()
    factor = score_calls(purify) // (_TIMED_STEPS * max(score_calls(shortest), 1))
    return (shortest, purify.surrogate(factor)) if factor > 1 else None


def _pace(plan: AttackPlan, data: Dataset) -> _Pace:
    """Time a purification. Two short chains separate a step's time from the classifier's and other fixed costs."""
    keys, x = _scoring_arguments(plan, data)

    def seconds(purify: Purify) -> float:
        return run_defence.timed(dataclasses.replace(plan.defence, purify=purify), keys, x)[1] / len(x)

    whole = plan.defence.purify
    if not (shortened := _shortened(whole)):
        return _Pace(seconds(whole), math.inf)
    shortest, short = shortened
    short_seconds = seconds(short)
    per_call = max(short_seconds - seconds(shortest), 0) / (score_calls(short) - score_calls(shortest))
    return _Pace(short_seconds + per_call * (score_calls(whole) - score_calls(short)), score_calls(short))


def time_per_image(plan: AttackPlan, data: Dataset) -> Timing:
    """Time the scoring and one iteration of each kind of search.

    On a CPU, a long chain is not run for this. The time of an iteration that runs or probes such a chain is estimated
    from its number of calls and the time of a purification.
    """
    pace = _pace(plan, data)

    def seconds(stage: Stage, call: tuple[Any, ...]) -> float:
        view = call[0]
        if score_calls(view.purify) > (0 if view.differences else pace.timed_calls):
            return pace.seconds * iteration_calls(view, stage.search, score_calls) / forward_calls(plan.defence)
        return run_search.timed(*call)[1] / len(call[-1].clean)

    by_kind = {_kind(stage): seconds(stage, call) for stage, call in _search_calls(plan, plan.stages, data)}
    return Timing(plan.procedure.most_per_image(lambda stage: by_kind[_kind(stage)]), pace.seconds)
