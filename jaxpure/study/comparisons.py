"""Paired comparisons between the settings of the horizon experiment, and between those of the damping experiment."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.intervals import SIGNIFICANCE, holm, paired_p, student, tango

Measures = Mapping[str, pd.Series]
"""One setting's measures by name. Each is indexed by image, and holds booleans or numbers."""
_Comparison = tuple[dict[str, Any], Measures, Measures]
"""The key columns of a comparison's rows, the result, and the reference that is subtracted from it."""


def _paired_test(result: pd.Series, reference: pd.Series) -> dict[str, Any] | None:
    """Test a result against its reference on the images that both have. Returns None if they share no image."""
    first, second = (side.to_numpy() for side in result.align(reference, join="inner"))
    if not len(first):
        return None
    differences = first.astype(np.float64) - second
    if first.dtype == bool:
        counts = {"images": len(first), "discordant": np.count_nonzero(differences)}
        return tango(differences).columns("difference") | {"p": paired_p(differences)} | counts
    return student(differences).columns("difference") | {"p": paired_p(differences), "images": len(first)}


def _corrected_rows(comparisons: Sequence[_Comparison], names: Sequence[str]) -> list[dict[str, Any]]:
    """Test every comparison on every measure. The comparisons of one measure are one family for the Holm correction."""
    rows = []
    for name in names:
        attempts = ((keys, _paired_test(result[name], reference[name])) for keys, result, reference in comparisons)
        tests = [(keys, test) for keys, test in attempts if test]
        for (keys, test), adjusted in zip(tests, holm(np.array([test["p"] for _, test in tests])), strict=True):
            counts = {key: test.pop(key) for key in ("images", "discordant") if key in test}
            verdict = {"p_holm": adjusted, "survives": adjusted < SIGNIFICANCE, "comparisons": len(tests)}
            rows.append(keys | {"measure": name} | test | verdict | counts)
    return rows


def between_horizons(
    records: pd.DataFrame, measure: Callable[[pd.DataFrame], Measures], names: Sequence[str]
) -> list[dict[str, Any]]:
    """Compare each horizon with the `previous` one, and the longest with the shortest, within one coupling."""
    horizons = {horizon: measure(rows) for horizon, rows in records.groupby("horizon")}
    ends = [(min(horizons), max(horizons))] if len(horizons) > 2 else []
    steps = [
        ({"previous": previous, "horizon": horizon}, horizons[horizon], horizons[previous])
        for previous, horizon in [*itertools.pairwise(horizons), *ends]
    ]
    return _corrected_rows(steps, names)


def against_undamped(
    records: pd.DataFrame, measure: Callable[[pd.DataFrame], Measures], names: Sequence[str]
) -> list[dict[str, Any]]:
    """Compare each damping with the undamped chain, for the records of one coupling and horizon."""
    settings = {key: measure(rows) for key, rows in records.groupby(["alpha", "steps"])}
    undamped = settings.pop((1.0, 0))
    return _corrected_rows([({"alpha": a, "steps": k}, damped, undamped) for (a, k), damped in settings.items()], names)
