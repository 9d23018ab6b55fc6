"""Summaries of the per-image largest gains: early against late levels, and the images that did not converge."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxpure.intervals import Interval, student, wilson
from jaxpure.runs.records import Tables
from jaxpure.runs.warnings import TableWarning


def unconverged_warning(horizon: int, t: int, count: int, images: int, residual: float, iterations: int) -> str:
    """The warning that the largest gain at level t did not converge to `residual` for `count` of the `images`."""
    return (
        f"The search for the largest gain at horizon {horizon}, t = {t} did not reach a residual under {residual:g} "
        f"for {count:,} of {images:,} image{'s' * (images > 1)} in {iterations} iteration{'s' * (iterations > 1)}, so "
        "the gain may be greatly underestimated there. Allow more iterations (--lanczos, or iterations in Python), or "
        "use float32 if the residual has stopped decreasing."
    )


def unconverged_warnings(records: Tables, residual: float | None) -> Iterator[TableWarning]:
    """Yield a warning for each level at which an image did not reach `residual`."""
    if residual is None or "sensitivity_worst" not in records:
        return
    for (horizon, t), rows in records["sensitivity_worst"].groupby(["horizon", "t"]):
        if len(short := rows[~rows.converged]):
            text = unconverged_warning(horizon, t, len(short), len(rows), residual, int(short.iterations.max()))
            yield TableWarning(
                f"{text} The column 'converged' of the table sensitivity_images shows which images converged.",
                "sensitivity",
            )


def _early_against_late(early: pd.DataFrame, late: pd.DataFrame) -> dict[str, float]:
    both = early.merge(late, on="image", suffixes=("", "_late"))
    logarithms = np.log(both.worst_gain.to_numpy()) - np.log(both.worst_gain_late.to_numpy())
    row = Interval(*np.exp(student(logarithms))).columns("ratio") | wilson(logarithms > 0).columns("early_larger")
    row |= {"worst_residual": both[["residual", "residual_late"]].to_numpy().max(), "images": len(both)}
    return row | {"unconverged": (~(both.converged & both.converged_late)).sum() if "converged" in both else np.nan}


def worst_paired(worst: pd.DataFrame) -> pd.DataFrame:
    """For each pair of levels of a horizon, the geometric mean over images of the earlier gain over the later one."""
    return pd.DataFrame(
        {"horizon": horizon, "t_early": early, "t_late": late}
        | _early_against_late(rows[rows.t == early], rows[rows.t == late])
        for horizon, rows in worst.groupby("horizon")
        for early, late in itertools.combinations(sorted(set(rows.t), reverse=True), 2)
    )
