"""Settings of the horizon and damping experiments against each other, image by image."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.intervals import SIGNIFICANCE, holm, paired_p, student, tango

Measures = Mapping[str, pd.Series]
"""By name, what one setting gave, indexed by image: right or wrong, or a number."""
_Comparison = tuple[dict[str, Any], Measures, Measures]
"""The key columns of a comparison's rows, the result, and the reference that is subtracted from it."""


def _tested(result: pd.Series, reference: pd.Series) -> dict[str, Any] | None:
    """On the images that both have, if there are any."""
    first, second = (side.to_numpy() for side in result.align(reference, join="inner"))
    if not len(first):
        return None
    differences = first.astype(np.float64) - second
    if first.dtype == bool:
        counts = {"images": len(first), "discordant": np.count_nonzero(differences)}
        return tango(differences).columns("difference") | {"p": paired_p(differences)} | counts
    return student(differences).columns("difference") | {"p": paired_p(differences), "images": len(first)}


def _rows(comparisons: Sequence[_Comparison], names: Sequence[str]) -> list[dict[str, Any]]:
    """The comparisons of one measure are one family for Holm's correction."""
    rows = []
    for name in names:
        tests = [(keys, test) for keys, *sides in comparisons if (test := _tested(*(side[name] for side in sides)))]
        for (keys, test), adjusted in zip(tests, holm(np.array([test["p"] for _, test in tests])), strict=True):
            counts = {key: test.pop(key) for key in ("images", "discordant") if key in test}
            verdict = {"p_holm": adjusted, "survives": adjusted < SIGNIFICANCE, "comparisons": len(tests)}
            rows.append(keys | {"measure": name} | test | verdict | counts)
    return rows


def between_horizons(
    records: pd.DataFrame, measure: Callable[[pd.DataFrame], Measures], names: Sequence[str]
) -> list[dict[str, Any]]:
    """Each horizon less the `previous` one, and then the longest less the shortest, for the records of one coupling."""
    horizons = {horizon: measure(rows) for horizon, rows in records.groupby("horizon")}
    ends = [(min(horizons), max(horizons))] if len(horizons) > 2 else []
    steps = [
        ({"previous": previous, "horizon": horizon}, horizons[horizon], horizons[previous])
        for previous, horizon in [*itertools.pairwise(horizons), *ends]
    ]
    return _rows(steps, names)


def against_undamped(
    records: pd.DataFrame, measure: Callable[[pd.DataFrame], Measures], names: Sequence[str]
) -> list[dict[str, Any]]:
    """Each damping less the undamped chain, for the records of one coupling and horizon."""
    settings = {key: measure(rows) for key, rows in records.groupby(["alpha", "steps"])}
    undamped = settings.pop((1.0, 0))
    return _rows([({"alpha": a, "steps": k}, damped, undamped) for (a, k), damped in settings.items()], names)
