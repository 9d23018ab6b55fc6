"""The tables of an evaluation: accuracies, paired comparisons of purifiers, curves and costs."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxpure.attacks.gradients import RACED
from jaxpure.evaluation.image_scores import COMBINATION, WORST_CASE, Scored, scored_rows
from jaxpure.evaluation.settings import ENSEMBLE, SCORINGS
from jaxpure.evaluation.verdicts import checks_table, with_failed_checks
from jaxpure.intervals import holm, mean_share, paired_p, share_difference

_THREAT = ("attack", "gradient", "budget")
_BySeed = dict[int, pd.DataFrame]


def _accuracy_rows(scored: Scored, scorings: Sequence[str]) -> Iterator[dict[str, Any]]:
    for scoring in scorings:
        row = {**scored.settings, "scoring": scoring, "images": len(scored.scores)}
        for side in scored.scores.columns.unique(0):
            row |= mean_share(scored.scores[side, scoring].dropna().to_numpy()).columns(side)
        yield row


def _accuracies(all_scored: Sequence[Scored], scorings: Sequence[str]) -> pd.DataFrame:
    first = [*COMBINATION[:3], "norm", "budget", "iterations", "eot", "scoring", "draws", "images", "clean", "robust"]
    table = pd.DataFrame([row for scored in all_scored for row in _accuracy_rows(scored, scorings)])
    table = table.astype({"iterations": "Int64", "eot": "Int64"})
    return table[[*first, *table.columns.difference(first, sort=False)]]


def _over_seeds(all_scored: Sequence[Scored], scoring: str) -> pd.DataFrame:
    """The accuracies from each image's mean over the seeds. Here a single attack is its own worst case."""
    by_row: dict[tuple[Any, ...], dict[int, pd.DataFrame]] = collections.defaultdict(dict)
    for settings, scores in all_scored:
        for attack in {(settings["attack"], settings["gradient"]): None, (WORST_CASE, "all"): None}:
            by_row[settings["purifier"], *attack, settings["norm"], settings["budget"]][settings["seed"]] = scores
    rows = []
    for key, by_seed in by_row.items():
        names = dict(zip([*COMBINATION[:3], "norm", "budget"], key, strict=True))
        mean = Scored(names | {"seeds": len(by_seed)}, pd.concat(by_seed.values()).groupby(level=0).mean())
        of_seeds = pd.DataFrame([scores.xs(scoring, axis=1, level=1).mean() for scores in by_seed.values()])
        rows.append(next(_accuracy_rows(mean, [scoring])) | of_seeds.std().add_suffix("_sd").to_dict())
    return pd.DataFrame(rows)


def _compared(first: _BySeed, second: _BySeed, scorings: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Compare two purifiers. The image is the unit of sampling, so its difference is averaged over shared seeds."""
    by_seed = [(first[seed] - second[seed]).dropna(how="all") for seed in first if seed in second]
    if not any(map(len, by_seed)):
        return
    differences = pd.concat(by_seed).groupby(level=0).mean()
    for scoring in scorings:
        robust, clean = (differences[side, scoring].to_numpy() for side in ("robust", "clean"))
        yield (
            {"scoring": scoring, "images": len(robust), "seeds": len(by_seed)}
            | share_difference(robust).columns("difference")
            | {"p": paired_p(robust), "p_holm": np.nan}
            | share_difference(clean).columns("clean_difference")
        )


def _paired(all_scored: Sequence[Scored], scorings: Sequence[str]) -> pd.DataFrame:
    """The accuracy of `purifier` minus that of `other`. The Holm correction covers all rows of one scoring."""
    by_threat: dict[tuple[Any, ...], dict[str, _BySeed]] = collections.defaultdict(dict)
    for settings, scores in all_scored:
        threat = tuple(settings[key] for key in _THREAT)
        by_threat[threat].setdefault(settings["purifier"], {})[settings["seed"]] = scores
    table = pd.DataFrame(
        {"purifier": first, "other": second, **dict(zip(_THREAT, threat, strict=True)), **row}
        for threat, purifiers in by_threat.items()
        for first, second in itertools.combinations(purifiers, 2)
        for row in _compared(purifiers[first], purifiers[second], scorings)
    )
    if table.empty:
        return table
    return table.assign(p_holm=table.groupby("scoring").p.transform(lambda p: holm(p.to_numpy())))


def _with_broken_by(table: pd.DataFrame, records: pd.DataFrame) -> pd.DataFrame:
    """The accuracies with the images that each gradient of the auto attack broke, as "bpda 20, exact 4, clean 2"."""
    broken = records[(records.gradient == RACED) & (records.broken_by != "")]
    counts = {
        key: ", ".join(f"{name} {count}" for name, count in rows.broken_by.value_counts().items())
        for key, rows in broken.groupby(COMBINATION)
    }
    return table.assign(
        broken_by=[counts.get(key, "") for key in table[COMBINATION].itertuples(index=False, name=None)]
    )


def _costs(records: pd.DataFrame) -> pd.DataFrame:
    totals = records.groupby(COMBINATION, sort=False).sum(min_count=1)
    table = totals.drop(columns="images").div(totals.images, axis=0)
    return table.assign(time_ratio=table.attack_seconds / table.defence_seconds).reset_index()


def _curves(records: pd.DataFrame | None) -> pd.DataFrame:
    if records is None:
        return pd.DataFrame(columns=[*COMBINATION, "iteration", "in_loop_accuracy"])
    curve = records.groupby([*COMBINATION, "iteration"], sort=False).sum()
    return (curve.right / curve.images).rename("in_loop_accuracy").reset_index()


def summarize_evaluation(
    records: Mapping[str, pd.DataFrame], scoring: str = "mean", *, ensemble: bool = False
) -> dict[str, pd.DataFrame]:
    """Make all tables. `evaluate_paper` has one `scoring`, and the others have the `ensemble` only if asked for."""
    scorings = (*SCORINGS, ENSEMBLE) if ensemble or scoring == ENSEMBLE else SCORINGS
    all_scored = list(scored_rows(records["evaluate"], records.get("evaluate_ratings")))
    checks = checks_table(records["evaluate"], records.get("evaluate_checks"))
    tables = {
        "evaluate": with_failed_checks(_with_broken_by(_accuracies(all_scored, scorings), records["evaluate"]), checks),
        "evaluate_paper": with_failed_checks(_over_seeds(all_scored, scoring), checks),
        "evaluate_checks": checks,
        "evaluate_curve": _curves(records.get("evaluate_curve")),
        "evaluate_cost": _costs(records["evaluate_cost"]),
    }
    if len(pairs := _paired(all_scored, scorings)):
        tables["evaluate_paired"] = pairs
    if "evaluate_adjoint" in records:
        by_purifier = records["evaluate_adjoint"].drop_duplicates(["purifier", "image"]).groupby("purifier", sort=False)
        columns = {"images": ("image", "size"), "error": ("error", "median"), "same_sign": ("same_sign", "mean")}
        tables["evaluate_adjoint"] = by_purifier.agg(**columns).reset_index()
    if "evaluate_gradient" in records:
        cosines = records["evaluate_gradient"].drop_duplicates(["purifier", "gradient", "image"])
        by_mode = cosines.groupby(["purifier", "gradient"], sort=False)
        tables["evaluate_gradient"] = by_mode.agg(images=("image", "size"), cosine=("cosine", "median")).reset_index()
    return tables
