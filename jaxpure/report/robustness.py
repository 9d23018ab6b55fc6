"""An evaluation's tables, for reading."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from jaxpure.evaluation.image_scores import COMBINATION, WORST_CASE
from jaxpure.evaluation.verdicts import ROW
from jaxpure.report.attack_checks import FAILED, FAILED_NOTE, failure_mark
from jaxpure.report.paper_table import WORST_CASE_NOTE
from jaxpure.report.text import MISSING, Display, counted_range, estimate, number, percent, points, scoring_name, threat
from jaxpure.runs.records import Tables
from jaxpure.settings import as_text

_SCORING_NOTES = {
    "mean": "Mean scoring averages each image's accuracy over its noise samples.",
    "majority": "Majority scoring classifies each image by a vote of its noise samples.",
    "worst": "All-samples scoring counts an image only if it is correctly classified on every noise sample (--scoring "
    "and the CSV files call this worst).",
    "ensemble": "Ensemble scoring classifies each image by its mean logits.",
}
_SUCCESS_NOTE = "Under all-samples scoring, the attack succeeds if any one noise sample gives the target class."


def _count(value: Any) -> str:
    return MISSING if pd.isna(value) else f"{value:,}"


def _grouped(rows: list[list[str]]) -> list[list[str]]:
    """Blank each purifier's name after its first row."""
    names_above = [None, *(row[0] for row in rows)]
    return [["" if name == above else name, *rest] for (name, *rest), above in zip(rows, names_above, strict=False)]


def _keys(table: pd.DataFrame) -> list[str]:
    """The columns that identify a table's rows. The budget and the seed are among them only if they vary."""
    return [*COMBINATION[:3], *(key for key in COMBINATION[3:] if table[key].nunique() > 1)]


def _by_scoring(name: str, title: str, table: pd.DataFrame, side: str) -> Display:
    rows, keys = [], _keys(table)
    sizes = {"iterations": "iterations", "eot": "EOT", "draws": "noise samples", "images": "images"}
    if table.draws.nunique() == 1:  # The title states the number of noise samples.
        del sizes["draws"]
    for key, group in table.groupby(keys, sort=False):
        settings = [_count(group.iloc[0][size]) for size in sizes]
        cells = (estimate(row, side, percent) + failure_mark(row) for _, row in group.iterrows())
        rows.append([*map(as_text, key), *settings, *cells])
    header = [*keys, *sizes.values(), *map(scoring_name, table.scoring.unique())]
    notes = [_SUCCESS_NOTE] if side == "success" else [_SCORING_NOTES[scoring] for scoring in table.scoring.unique()]
    notes += [WORST_CASE_NOTE] * bool((table.attack == WORST_CASE).any())
    notes += [FAILED_NOTE] * bool(table.failed_checks.any())
    return Display(name, title, header, _grouped(rows), notes, keys=len(keys))


def _broken_by(table: pd.DataFrame) -> Iterator[Display]:
    keys, own = [key for key in _keys(table) if key not in ("attack", "gradient")], table[table.broken_by != ""]
    rows = [[*map(as_text, key), rows.broken_by.iloc[0]] for key, rows in own.groupby(keys, sort=False)]
    if rows:
        title = "Number of images that each gradient mode of the auto attack broke"
        notes = [
            "An image counts here if the majority vote over its noise samples is wrong. A count under clean is of "
            "images that were misclassified without an attack. The one-step gradient approximates a diffusion chain "
            "by a single denoising step, and the strided gradient by a few long steps."
        ]
        yield Display("evaluate_broken_by", title, [*keys, "broken by"], _grouped(rows), notes, keys=len(keys))


def _accuracies(table: pd.DataFrame) -> Iterator[Display]:
    first, scorings = table.iloc[0], list(table.scoring.unique())
    threats = ", ".join(threat(first.norm, budget) for budget in sorted(set(table.budget)))
    noise = "known noise" if "known_noise" in table else f"on {counted_range(table.draws, 'noise sample')} per image"
    title = f"Robust accuracy at {threats}, {noise}, under each scoring"
    yield _by_scoring("evaluate", title, table, "robust")
    yield from _broken_by(table)
    if "success" in table:
        title = (
            f"Targeted success rate: images of other classes that are classified as the target, class {first.target}"
        )
        yield _by_scoring("evaluate_success", title, table, "success")
    keys = [key for key in _keys(table) if key in ("purifier", "seed")]
    clean = []
    for key, rows in table.groupby(keys, sort=False):
        fullest = rows[rows.images == rows.images.max()].head(len(scorings))
        cells = [estimate(row, "clean", percent) for _, row in fullest.iterrows()]
        clean.append([*map(str, key), _count(fullest.images.iloc[0]), *cells])
    header = [*keys, "images", *map(scoring_name, scorings)]
    yield Display("evaluate_clean", "Clean accuracy under each scoring", header, _grouped(clean), keys=len(keys))


def _strongest_resubmissions(tables: Tables) -> pd.DataFrame:
    """The rows of `evaluate_resubmission` for each defence's worst case, or for all its attacks if it has none."""
    table = tables["evaluate_resubmission"]
    is_overall = table.attack == WORST_CASE
    return table[is_overall | ~is_overall.groupby([table.purifier, table.budget, table.seed]).transform("any")]


def _resubmissions(tables: Tables) -> Display:
    table, keys = _strongest_resubmissions(tables), _keys(tables["evaluate"])
    most = table.submissions.max()
    counts = [*[count for count in (1, 2, 5, 10) if count < most], most]
    checked = tables["evaluate"].drop_duplicates(COMBINATION)[[*COMBINATION, "failed_checks"]]
    rows = []
    for key, own in table.merge(checked).groupby(keys, sort=False):
        cells = {row.submissions: estimate(row, "survival", percent) + failure_mark(row) for _, row in own.iterrows()}
        rows.append([*map(as_text, key), *(cells.get(count, MISSING) for count in counts)])
    title = "Robust accuracy if the attacker may submit the same image several times, and needs to succeed once"
    notes = ["Each column is a number of submissions. The defence draws fresh noise for every submission."]
    notes += [FAILED_NOTE] if any(cell.endswith(FAILED) for row in rows for cell in row) else []
    return Display("evaluate_resubmission", title, [*keys, *map(_count, counts)], _grouped(rows), notes, keys=len(keys))


def deciding_pairs(tables: Tables) -> pd.DataFrame:
    """The comparisons under the paper table's scoring. Two purifiers with worst cases are compared on those alone."""
    pairs = tables["evaluate_paired"]
    pairs = pairs[pairs.scoring == tables["evaluate_paper"].scoring.iloc[0]]
    is_overall = pairs.attack == WORST_CASE
    return pairs[is_overall | ~is_overall.groupby([pairs.purifier, pairs.other, pairs.budget]).transform("any")]


def _pairs(pairs: pd.DataFrame, table: pd.DataFrame) -> Display:
    """Tabulate pairs of purifiers. A purifier is marked if `table`, which is `evaluate_paper`, shows a failed check."""
    failed = set(table.loc[table.failed_checks != "", ROW].itertuples(index=False, name=None))

    def named(purifier: str, row: pd.Series) -> str:
        return purifier + FAILED * ((purifier, row.attack, row.gradient, row.budget) in failed)

    rows = [
        [named(row.purifier, row), named(row.other, row), row.attack, row.gradient, as_text(row.budget)]
        + [estimate(row, "difference", points), f"{row.p:.2g}", f"{row.p_holm:.2g}"]
        for _, row in pairs.iterrows()
    ]
    title = f"Differences in robust accuracy between purifiers ({scoring_name(pairs.scoring.iloc[0])} scoring)"
    header = ["purifier", "other", "attack", "gradient", "budget", "difference", "p", "corrected p"]
    notes = [
        "The difference is the first purifier's accuracy minus the other's on the same images, in percentage points. "
        "It is significant if p is below 0.05 after the Holm correction, which covers every comparison of this "
        "scoring in evaluate_paired.csv. That file also compares the purifiers under each single attack."
    ]
    notes += [FAILED_NOTE] if any(name.endswith(FAILED) for row in rows for name in row[:2]) else []
    return Display("evaluate_paired", title, header, _grouped(rows), notes, keys=5)


def displays(tables: Tables) -> Iterator[Display]:
    """Format the tables of accuracy, resubmission, pairs of purifiers, cost, and approximate gradients."""
    yield from _accuracies(tables["evaluate"])
    if "evaluate_resubmission" in tables:
        yield _resubmissions(tables)
    if "evaluate_paired" in tables:
        yield _pairs(deciding_pairs(tables), tables["evaluate_paper"])
    costs, keys = tables["evaluate_cost"], _keys(tables["evaluate_cost"])
    columns = {
        "defence_seconds": "defence (s)",
        "attack_seconds": "attack (s)",
        "time_ratio": "time ratio",
        "modelled_ratio": "modelled ratio",
        "defence_calls": "defence calls",
        "attack_calls": "attack calls",
    } | ({"check_calls": "check calls"} if "check_calls" in costs else {})
    rows = [[*map(as_text, row[keys]), *(number(row[name]) for name in columns)] for _, row in costs.iterrows()]
    note = (
        "The time ratio is the attack's time divided by the defence's. The modelled ratio is the value that the cost "
        "model of Yeh, Yu and Lu 2024 predicts for it. A call is one pass of one image through one of the "
        "purifier's networks, and check calls are those that the checks of the attack made."
    )
    title = "Cost of the defence and of the attack, per image"
    yield Display("evaluate_cost", title, [*keys, *columns.values()], _grouped(rows), [note], keys=len(keys))
    if "evaluate_gradient" in tables:
        rows = [
            [row.purifier, row.gradient, str(row.images), MISSING if pd.isna(row.cosine) else f"{row.cosine:.3f}"]
            for row in tables["evaluate_gradient"].itertuples()
        ]
        title = "Cosine similarity of each approximate gradient to the exact gradient"
        header = ["purifier", "gradient", "images", "median cosine"]
        note = (
            "A cosine of 1 means the same direction. There is no cosine if the exact gradient is zero or unavailable."
        )
        yield Display("evaluate_gradient", title, header, _grouped(rows), [note])
    if "evaluate_adjoint" in tables:
        rows = [
            [row.purifier, str(row.images), percent(row.error), percent(row.same_sign)]
            for row in tables["evaluate_adjoint"].itertuples()
        ]
        header = ["purifier", "images", "median relative error", "pixels of the same sign"]
        yield Display("evaluate_adjoint", "Error of the adjoint gradient relative to the exact gradient", header, rows)
