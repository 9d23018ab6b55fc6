"""The tables of an evaluation: accuracies, checks, curves and costs."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from jaxpure.attacks.catalogue import OUTSIDE, attack_named
from jaxpure.attacks.gradients import RACED, mode_named
from jaxpure.evaluation.image_scores import COMBINATION, WORST_CASE, Scored, scored_rows
from jaxpure.evaluation.pairs import ImageSet, paired_table
from jaxpure.evaluation.resubmission import resubmission_table
from jaxpure.evaluation.settings import ENSEMBLE, SCORINGS
from jaxpure.evaluation.verdicts import checks_table, with_failed_checks
from jaxpure.intervals import mean_share
from jaxpure.names import name_in, options_in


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


def _over_seeds(all_scored: Sequence[Scored], scoring: str, image_set: ImageSet | None) -> pd.DataFrame:
    """The accuracies from each image's mean over the seeds. Here a single attack is its own worst case."""
    by_row: dict[tuple[Any, ...], dict[int, Scored]] = collections.defaultdict(dict)
    for scored in all_scored:
        settings = scored.settings
        for attack in {(settings["attack"], settings["gradient"]): None, (WORST_CASE, "all"): None}:
            by_row[settings["purifier"], *attack, settings["norm"], settings["budget"]][settings["seed"]] = scored
    rows = []
    for key, by_seed in by_row.items():
        names = dict(zip([*COMBINATION[:3], "norm", "budget"], key, strict=True))
        each_seed, (first, *_) = [scored.scores for scored in by_seed.values()], by_seed.values()
        mean = Scored(names | {"seeds": len(by_seed)}, pd.concat(each_seed).groupby(level=0).mean())
        of_seeds = pd.DataFrame([scores.xs(scoring, axis=1, level=1).mean() for scores in each_seed])
        row = next(_accuracy_rows(mean, [scoring])) | of_seeds.std().add_suffix("_sd").to_dict()
        row |= {
            name: first.settings[name]
            for name in ("iterations", "eot", "draws", "known_noise")
            if name in first.settings
        }
        rows.append(row | ({"image_set": image_set(names["purifier"], mean.scores.index)} if image_set else {}))
    return pd.DataFrame(rows).astype({"iterations": "Int64", "eot": "Int64"})


def _with_adaptive(table: pd.DataFrame, bare: Collection[str]) -> pd.DataFrame:
    """The accuracies with the column `adaptive`: whether the attack, or any in a worst case, is adaptive."""
    is_overall = table.attack == WORST_CASE
    modes = table.gradient[~is_overall].map(lambda name: mode_named(name).adaptive)
    own = modes.reindex(table.index, fill_value=False) | table.purifier.isin(bare)
    return table.assign(adaptive=own.where(~is_overall, own.groupby([table.purifier, table.budget]).transform("any")))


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
    records: Mapping[str, pd.DataFrame],
    scoring: str = "mean",
    *,
    ensemble: bool = False,
    bare: Collection[str] = ("none",),
    image_set: ImageSet | None = None,
) -> dict[str, pd.DataFrame]:
    """Make all of an evaluation's tables from its records.

    `evaluate_paper` uses the given `scoring`. The other tables have every scoring, but the ensemble scoring only if
    `ensemble` or `scoring` asks for it. `bare` names the rows that have no purifier. With `image_set`, two results are
    compared only if they are on the same images.
    """
    scorings = (*SCORINGS, ENSEMBLE) if ensemble or scoring == ENSEMBLE else SCORINGS
    all_scored = list(scored_rows(records["evaluate"], records.get("evaluate_ratings")))
    checks = checks_table(records["evaluate"], records.get("evaluate_checks"))
    paper = _with_adaptive(_over_seeds(all_scored, scoring, image_set), bare)
    tables = {
        "evaluate": with_failed_checks(_with_broken_by(_accuracies(all_scored, scorings), records["evaluate"]), checks),
        "evaluate_paper": with_failed_checks(paper, checks),
        "evaluate_checks": checks,
        "evaluate_curve": _curves(records.get("evaluate_curve")),
        "evaluate_cost": _costs(records["evaluate_cost"]),
    }
    seen = set(paper.loc[paper.adaptive, ["purifier", "budget"]].itertuples(index=False, name=None))
    if len(pairs := paired_table(all_scored, scorings, seen, image_set)):
        tables["evaluate_paired"] = pairs
    if len(resubmission := resubmission_table(all_scored)):
        tables["evaluate_resubmission"] = resubmission
    if "evaluate_adjoint" in records:
        by_purifier = records["evaluate_adjoint"].drop_duplicates(["purifier", "image"]).groupby("purifier", sort=False)
        columns = {"images": ("image", "size"), "error": ("error", "median"), "same_sign": ("same_sign", "mean")}
        tables["evaluate_adjoint"] = by_purifier.agg(**columns).reset_index()
    if "evaluate_gradient" in records:
        cosines = records["evaluate_gradient"].drop_duplicates(["purifier", "gradient", "image"])
        by_mode = cosines.groupby(["purifier", "gradient"], sort=False)
        tables["evaluate_gradient"] = by_mode.agg(images=("image", "size"), cosine=("cosine", "median")).reset_index()
    return tables


def with_attack_options_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Move the attacks' options into columns: pgd:eot=4 becomes pgd, with a column `eot` if the table lacks one."""
    labels = [label for label in table.get("attack", pd.Series()).unique() if attack_named(label) is not OUTSIDE]
    options = pd.DataFrame([options_in(label) for label in labels], labels)
    if options.empty:
        return table
    columns = {key: pd.to_numeric(table.attack.map(options[key])) for key in options if key not in table}
    columns |= {key: columns[key].astype("Int64") for key in columns.keys() - {"step"}}
    return table.assign(**columns, attack=table.attack.replace({label: name_in(label) for label in labels}))
