"""Each image's score, from its predicted classes on the noise samples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxpure.evaluation.combinations import Combination
from jaxpure.evaluation.settings import ENSEMBLE

COMBINATION = list(Combination._fields)
WORST_CASE = "worst-case"


class Scored(NamedTuple):
    """A combination or a worst case: its columns of the table, and its `image_scores`."""

    settings: dict[str, Any]
    scores: pd.DataFrame


def scores(
    predictions: Int[np.ndarray, "images draws"], labels: Int[np.ndarray, " images"]
) -> dict[str, Float[np.ndarray, " images"]]:
    """Each image's score under each scoring of predicted classes. A tied vote goes to the lowest class."""
    correct = predictions == labels[:, None]
    votes = np.array([np.bincount(row).argmax() for row in predictions])
    return {"mean": correct.mean(1), "majority": 1.0 * (votes == labels), "worst": 1.0 * correct.all(1)}


def _scores_for_classes(rows: pd.DataFrame, side: str, classes: pd.Series) -> dict[str, np.ndarray]:
    """How often each image is predicted as its entry of `classes`, under each scoring."""
    of_mean = rows[f"{side}_ensemble"]
    ensemble = np.where(of_mean.isna(), np.nan, of_mean == classes)
    return scores(np.stack(rows[side].tolist()), classes.to_numpy()) | {ENSEMBLE: ensemble}


def image_scores(records: pd.DataFrame) -> pd.DataFrame:
    """The records of one combination as scores: a row per image, and a column per (side, scoring).

    The sides are `clean` and `robust`. A targeted attack also has the side `success`, which is NaN for the images of
    the target class. Under all-samples scoring (`worst`), success on a single noise sample is enough.
    """
    rows = records.sort_values("image")
    sides = {side: _scores_for_classes(rows, side, rows.label) for side in ("clean", "robust")}
    if "target" in rows:
        hits = _scores_for_classes(rows, "robust", rows.target)
        hits["worst"] = 1.0 * (hits["mean"] > 0)
        sides["success"] = {name: np.where(rows.label == rows.target, np.nan, hit) for name, hit in hits.items()}
    columns = {(side, name): values for side, by_name in sides.items() for name, values in by_name.items()}
    return pd.DataFrame(columns, rows.image.to_numpy())


def surviving_in(scored: pd.DataFrame) -> pd.Series:
    """Each image's share of scoring samples on which the attack failed. It is NaN for the images of a target class."""
    return 1 - scored["success", "mean"] if "success" in scored else scored["robust", "mean"]


def surviving_share(records: pd.DataFrame) -> pd.Series:
    """Each image's share of scoring samples on which the attack failed, from one combination's records."""
    return surviving_in(image_scores(records))


def _worst_case(attacks: list[pd.DataFrame], ratings: list[pd.DataFrame]) -> pd.DataFrame:
    """Each image's scores under the attack that is strongest on the selection samples, on the common images.

    If an attack was not evaluated on selection samples, the image gets its lowest scores. That is exact for a
    deterministic defence.
    """
    common = attacks[0].index
    for scored in attacks:
        common = common.intersection(scored.index)
    stacked = np.stack([scored.loc[common] for scored in attacks])
    is_success = attacks[0].columns.get_level_values(0) == "success"
    lowest = np.where(is_success, stacked.max(0), stacked.min(0))
    rated = np.stack([own.set_index("image")[["margin", "standing"]].reindex(common).T for own in ratings], 1)
    chosen = stacked[np.lexsort(rated, axis=0)[0], np.arange(len(common))]
    return pd.DataFrame(np.where(np.isnan(rated).any((0, 1))[:, None], lowest, chosen), common, attacks[0].columns)


def _table_columns(rows: pd.DataFrame) -> dict[str, Any]:
    """A combination's columns of the table. `draws` counts the noise samples taken, which is 1 without noise."""
    first = rows.iloc[0]
    columns = [*COMBINATION, "norm", "iterations", "eot", *rows.columns.intersection(["target", "known_noise"])]
    return first[columns].to_dict() | {"draws": len(first.robust)}


def scored_rows(records: pd.DataFrame, ratings: pd.DataFrame | None = None) -> Iterator[Scored]:
    """Yield each attack's scores by purifier, budget and seed, and then their worst case if there are several."""
    unrated = pd.DataFrame({"image": [], "margin": [], "standing": []})
    rated = {} if ratings is None else dict(iter(ratings.drop_duplicates([*COMBINATION, "image"]).groupby(COMBINATION)))
    for _, of_purifier in records.groupby("purifier", sort=False):
        for _, rows in of_purifier.groupby(["budget", "seed"]):
            by_attack = dict(iter(rows.groupby(COMBINATION, sort=False)))
            attacks = {key: Scored(_table_columns(each), image_scores(each)) for key, each in by_attack.items()}
            yield from attacks.values()
            if len(keys := sorted(attacks)) > 1:  # Sorted, so that a tie does not depend on the order of the runs.
                worst = _worst_case([attacks[key].scores for key in keys], [rated.get(key, unrated) for key in keys])
                overall = {"attack": WORST_CASE, "gradient": "all", "iterations": None, "eot": None}
                if len(worst):
                    yield Scored(attacks[keys[0]].settings | overall, worst)
