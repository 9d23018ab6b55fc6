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
_MOST_ACCURACY, _MOST_MISSED, _LEAST_SIGNAL = 0.05, 0.1, 3.0


def _ratio(records: pd.DataFrame) -> float:
    return float(records.found.sum() / records.reference.sum()) if records.reference.sum() > 0 else 0.0


def _signal_to_noise(records: pd.DataFrame) -> float:
    """The gradient step's effect over a random step's. It is infinite if only the gradient step changes the margin."""
    return math.inf if records.found.sum() > 0 and not records.reference.any() else _ratio(records)


class Check(NamedTuple):
    """A check's rule. `value` summarises `found` and `reference`, and `failure` describes a failing value."""

    value: Callable[[pd.DataFrame], float]
    passes: Callable[[float], bool]
    failure: str


CHECKS = {
    "unbounded": Check(
        _ratio, lambda value: value <= _MOST_ACCURACY, "without a budget, the attack leaves an accuracy of {:.0%}"
    ),
    "converged": Check(_ratio, lambda value: value <= _MOST_MISSED, "more iterations find {:.0%} of the margin's fall"),
    "eot": Check(_ratio, lambda value: value <= _MOST_MISSED, "more EOT samples find {:.0%} of the margin's fall"),
    "gradient": Check(
        _signal_to_noise,
        lambda value: value >= _LEAST_SIGNAL,
        "a step along the gradient lowers the real margin only {:.1f} times as far as a random step changes it",
    ),
    "black-box": Check(
        _ratio, lambda value: value <= _MOST_MISSED, "a black-box search finds {:.0%} of the margin's fall"
    ),
}


def applicable_checks(attack: str, gradient: str, budget: float, *, norm: str, random: bool) -> list[str]:
    """The checks that make sense for an attack on a defence that is `random` or not."""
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
    """A row for each check that applies, from the per-image records and the checks' own. `passed` may be NA."""
    measured = {} if records is None else dict(iter(records.groupby([*ROW, "check"], sort=False)))
    table = pd.DataFrame(_rows(images, measured), columns=[*ROW, "check", "value", "passed", "images", "result"])
    return table.astype({"value": float, "passed": "boolean", "images": int})


def _failed_in_worst_case(checks: pd.DataFrame) -> list[str]:
    """The checks that a worst case failed. It is no higher than any of its attacks, so one sound attack clears it."""
    for (_, gradient), own in checks.groupby(["attack", "gradient"]):
        results = set(own.result)
        if NO_SURVIVOR in results or (
            "passed" in results and "failed" not in results and mode_named(gradient).adaptive
        ):
            return []
    return [name for name in CHECKS if name in set(checks.check[checks.result == "failed"])]


def with_failed_checks(table: pd.DataFrame, checks: pd.DataFrame) -> pd.DataFrame:
    """A table of accuracies with the column `failed_checks`, which names those that each row failed."""
    failed = checks[checks.result == "failed"].groupby(ROW).check.agg(", ".join).to_dict()
    for (purifier, budget), own in checks.groupby(["purifier", "budget"]):
        failed[purifier, WORST_CASE, "all", budget] = ", ".join(_failed_in_worst_case(own))
    return table.assign(failed_checks=[failed.get(key, "") for key in table[ROW].itertuples(index=False, name=None)])
