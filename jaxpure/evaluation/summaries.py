"""Accuracies, curves and costs, from the records of an evaluation."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxpure.evaluation.combinations import Combination
from jaxpure.intervals import Interval, bootstrap, wilson

COMBINATION = list(Combination._fields)
SCORINGS = ("mean", "majority", "worst")
WORST_CASE = "worst-case"
_SIDES = ("clean", "robust")


def scores(
    predictions: Int[np.ndarray, "images draws"], labels: Int[np.ndarray, " images"]
) -> dict[str, Float[np.ndarray, " images"]]:
    """Each image's score under each scoring. A tied vote goes to the lowest class."""
    right = predictions == labels[:, None]
    votes = np.array([np.bincount(row).argmax() for row in predictions])
    return {"mean": right.mean(1), "majority": 1.0 * (votes == labels), "worst": 1.0 * right.all(1)}


def image_scores(records: pd.DataFrame) -> pd.DataFrame:
    """The records of one combination as scores: a row per image, and a column per (side, scoring)."""
    rows = records.sort_values("image")
    sides = {side: scores(np.stack(rows[side].tolist()), rows.label.to_numpy()) for side in _SIDES}
    return pd.DataFrame({(side, name): v for side in _SIDES for name, v in sides[side].items()}, rows.image.to_numpy())


def _interval(values: np.ndarray) -> Interval:
    """Wilson's where each image is right or wrong; the bootstrap's over images for shares of draws."""
    return wilson(values == 1) if np.isin(values, (0, 1)).all() else bootstrap(values)


def _rows(settings: Mapping[str, Any], scored: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for scoring in SCORINGS:
        clean, robust = (_interval(scored[side, scoring].to_numpy()).columns(side) for side in _SIDES)
        yield {**settings, "scoring": scoring, "images": len(scored), **clean, **robust}


def _accuracies(records: pd.DataFrame) -> pd.DataFrame:
    rows: list[dict[str, Any]] = []
    for _, of_purifier in records.groupby("purifier", sort=False):
        scored = []
        for _, of_combination in of_purifier.groupby(COMBINATION, sort=False):
            settings = of_combination.iloc[0][[*COMBINATION, "norm", "budget", "iterations", "eot", "draws"]].to_dict()
            scored.append(image_scores(of_combination))
            rows += _rows(settings, scored[-1])
        if len(scored) > 1:
            least = pd.concat(scored).groupby(level=0).min(min_count=len(scored)).dropna()
            overall = settings | {"attack": WORST_CASE, "gradient": "all", "iterations": None, "eot": None}
            rows += _rows(overall, least) if len(least) else []
    first = [*COMBINATION, "norm", "budget", "iterations", "eot", "scoring", "draws", "images", *_SIDES]
    table = pd.DataFrame(rows).astype({"iterations": "Int64", "eot": "Int64"})
    return table[[*first, *table.columns.difference(first, sort=False)]]


def _costs(records: pd.DataFrame) -> pd.DataFrame:
    totals = records.groupby(COMBINATION, sort=False).sum(min_count=1)
    table = totals.drop(columns="images").div(totals.images, axis=0)
    return table.assign(time_ratio=table.attack_seconds / table.defence_seconds).reset_index()


def summarize_evaluation(records: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """The tables `evaluate`, `evaluate_curve`, `evaluate_cost` (per image) and those that check a gradient mode."""
    curve = records["evaluate_curve"].groupby([*COMBINATION, "iteration"], sort=False).sum()
    tables = {
        "evaluate": _accuracies(records["evaluate"]),
        "evaluate_curve": (curve.right / curve.images).rename("in_loop_accuracy").reset_index(),
        "evaluate_cost": _costs(records["evaluate_cost"]),
    }
    if "evaluate_adjoint" in records:
        by_purifier = records["evaluate_adjoint"].drop_duplicates(["purifier", "image"]).groupby("purifier", sort=False)
        columns = {"images": ("image", "size"), "error": ("error", "median"), "same_sign": ("same_sign", "mean")}
        tables["evaluate_adjoint"] = by_purifier.agg(**columns).reset_index()
    if "evaluate_gradient" in records:
        cosines = records["evaluate_gradient"].drop_duplicates(["purifier", "gradient", "image"])
        by_mode = cosines.groupby(["purifier", "gradient"], sort=False)
        tables["evaluate_gradient"] = by_mode.agg(images=("image", "size"), cosine=("cosine", "median")).reset_index()
    return tables
