"""Which checks apply to a row of an evaluation, and whether it passed them, from the records of `checks.py`."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxpure.attacks.catalogue import OUTSIDE, attack_named
from jaxpure.attacks.gradients import FROM_A_FILE, mode_named
from jaxpure.evaluation.image_scores import WORST_CASE, surviving_share
from jaxpure.threats.norms import NORMS

ROW = ["purifier", "attack", "gradient", "budget"]
NOT_RUN, NO_SURVIVOR, INCONCLUSIVE = "not run", "no survivor", "inconclusive"
_SIGNIFICANT = 2
"""The threshold of significance, in standard errors over the noise samples."""
_MOST_ACCURACY, _MOST_MISSED = 0.05, 0.1
LEAST_SIGNAL = 3.0
"""A gradient step must lower the margin by this many times the change after a random step."""


def _ratio(records: pd.DataFrame) -> float:
    return float(records.found.sum() / records.reference.sum()) if records.reference.sum() > 0 else 0.0


def _signal_to_noise(records: pd.DataFrame) -> float:
    """A gradient step's effect divided by a random step's, or infinity if only the former changes the margin."""
    return math.inf if records.found.sum() > 0 and not records.reference.any() else _ratio(records)


class Check(NamedTuple):
    """A check's rule. `value` summarises `found` and `reference`, and `failure` is a sentence on a failing value."""

    value: Callable[[pd.DataFrame], float]
    passes: Callable[[float], bool]
    failure: str


CHECKS = {
    "unbounded": Check(
        _ratio,
        lambda value: value <= _MOST_ACCURACY,
        "With an unlimited budget the attack should break every image, but the accuracy was still {:.0%}.",
    ),
    "converged": Check(
        _ratio,
        lambda value: value <= _MOST_MISSED,
        "The attack had not converged: it missed {:.0%} of the decrease in margin that more iterations achieve.",
    ),
    "eot": Check(
        _ratio,
        lambda value: value <= _MOST_MISSED,
        "The attack had too few EOT samples: it missed {:.0%} of the decrease in margin that more samples achieve.",
    ),
    "gradient": Check(
        _signal_to_noise,
        lambda value: value >= LEAST_SIGNAL,
        "The gradient is not informative: a step along it lowered the margin only {:.1f} times as much as a random "
        "step changed it.",
    ),
    "black-box": Check(
        _ratio,
        lambda value: value <= _MOST_MISSED,
        "A black-box search did better: the attack missed {:.0%} of the decrease in margin that this search achieves.",
    ),
}


def applicable_checks(attack: str, gradient: str, budget: float, *, norm: str, random: bool) -> list[str]:
    """The names of the checks that apply to an attack. `random` says whether the defence draws noise."""
    if not budget:
        return []
    if gradient == FROM_A_FILE:
        return ["black-box"]
    own = attack_named(attack)
    takes_eot = random and mode_named(gradient).adaptive and own is not OUTSIDE
    applies = {"eot": takes_eot and not own.black_box, "gradient": not own.black_box, "black-box": not own.black_box}
    applies["unbounded"] = NORMS[norm].can_span_all_images and not own.has_fixed_steps
    return [name for name in CHECKS if applies.get(name, True)]


def _verdict(name: str, records: pd.DataFrame | None, *, has_survivor: bool) -> dict[str, Any]:
    if not has_survivor:
        return {"value": np.nan, "passed": True, "images": 0, "result": NO_SURVIVOR}
    if records is None:
        return {"value": np.nan, "passed": None, "images": 0, "result": NOT_RUN}
    # A resumed run, or another host, may have checked later images too.
    first = records[records.seed == records.seed.min()]
    first = first.head(first.affordable.iloc[0])
    value = CHECKS[name].value(first)
    passed = CHECKS[name].passes(value)
    if not passed and first.error.any() and first.found.sum() < _SIGNIFICANT * math.hypot(*first.error):
        return {"value": value, "passed": None, "images": len(first), "result": INCONCLUSIVE}
    return {"value": value, "passed": passed, "images": len(first), "result": "passed" if passed else "failed"}


def _rows(images: pd.DataFrame, measured: dict[Any, pd.DataFrame]) -> Iterator[dict[str, Any]]:
    for key, rows in images.groupby(ROW, sort=False):
        has_survivor = bool((surviving_share(rows) > 0).any())
        for name in applicable_checks(*key[1:], norm=rows.norm.iloc[0], random=bool(rows.random.any())):
            verdict = _verdict(name, measured.get((*key, name)), has_survivor=has_survivor)
            yield dict(zip(ROW, key, strict=True)) | {"check": name} | verdict


def checks_table(images: pd.DataFrame, records: pd.DataFrame | None) -> pd.DataFrame:
    """Make a row for each applicable check, from the records of the images and of the checks. `passed` may be NA."""
    measured = {} if records is None else dict(iter(records.groupby([*ROW, "check"], sort=False)))
    table = pd.DataFrame(_rows(images, measured), columns=[*ROW, "check", "value", "passed", "images", "result"])
    return table.astype({"value": float, "passed": "boolean", "images": int})


def _failed_in_worst_case(checks: pd.DataFrame) -> list[str]:
    """The checks that a worst case failed: none if one of its attacks is sound, as it is at least as strong."""
    for (_, gradient), own in checks.groupby(["attack", "gradient"]):
        results = set(own.result)
        if NO_SURVIVOR in results or (
            "passed" in results and "failed" not in results and mode_named(gradient).adaptive
        ):
            return []
    return [name for name in CHECKS if name in set(checks.check[checks.result == "failed"])]


def with_failed_checks(table: pd.DataFrame, checks: pd.DataFrame) -> pd.DataFrame:
    """A table of accuracies with the column `failed_checks`, which names the checks that each row failed."""
    failed = checks[checks.result == "failed"].groupby(ROW).check.agg(", ".join).to_dict()
    for (purifier, budget), own in checks.groupby(["purifier", "budget"]):
        failed[purifier, WORST_CASE, "all", budget] = ", ".join(_failed_in_worst_case(own))
    return table.assign(failed_checks=[failed.get(key, "") for key in table[ROW].itertuples(index=False, name=None)])
