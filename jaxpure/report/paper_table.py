"""The table that a defence paper prints: a row per defence, and a group of columns for each threat model."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pandas as pd

from jaxpure.attacks.catalogue import OUTSIDE, attack_named
from jaxpure.attacks.gradients import FROM_A_FILE, RACED
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.names import name_in, options_in, without_option
from jaxpure.report.attack_checks import FAILED_NOTE, failure_mark
from jaxpure.report.joining.results import JoinedEvaluations, ThreatResults
from jaxpure.report.joining.rows import OTHER_IMAGES, Row, image_mark
from jaxpure.report.text import (
    COLUMN_WIDTH,
    MISSING,
    Display,
    calls_text,
    count_of,
    counted_range,
    scoring_name,
    seconds_text,
)

_LONGEST_HEADING = 16
NOT_ADAPTIVE = "†"
NOT_ADAPTIVE_NOTE = f"{NOT_ADAPTIVE} No attack had access to the purifier, so this is not a robust accuracy."
WORST_CASE_NOTE = "The worst case takes, for each image, the attack that is strongest against that image."
_SCORED_BY = {
    "mean": "Each image's accuracy is averaged over {}",
    "majority": "Each image is classified by a majority vote over {}",
    "worst": "With all-samples scoring, an image counts only if it is correctly classified on each of {}",
    "ensemble": "Each image is classified by its mean logits over {}",
}
_OPTION_HEADINGS = {"eot": "EOT {}", "iterations": "{} iterations", "max_calls": "{} calls", "last_draw": "last sample"}


class _Column(NamedTuple):
    """A column of accuracies. `results` has a row of `evaluate_paper` for each defence that has a value, by name."""

    group: str
    heading: str
    side: str
    results: pd.DataFrame


def on_commonest_images(results: pd.DataFrame) -> pd.DataFrame:
    """The rows of `evaluate_paper` that can be ranked together, since they are on the images that most of them have."""
    if "image_set" not in results or results.empty:
        return results
    return results[results.image_set == results.image_set.mode().iloc[0]]


def _short_attacks(table: pd.DataFrame) -> dict[str, str]:
    """A heading for each attack whose name is too long for one."""
    names = dict.fromkeys(name for name in table.attack if attack_named(name) is OUTSIDE)
    long_names = (name for name in names if len(name) > _LONGEST_HEADING)
    return {name: f"attack {place}" for place, name in enumerate(long_names, 1)}


def _heading(attack: str, gradient: str, short: Mapping[str, str]) -> str:
    own = attack_named(attack)
    name, options = (short.get(attack, attack), {}) if own is OUTSIDE else (name_in(attack), options_in(attack))
    name += "" if gradient == FROM_A_FILE or own.gradient else f" ({gradient})"
    shown = (_OPTION_HEADINGS.get(key, f"{key} {{}}").format(value) for key, value in options.items())
    return ", ".join([name, *shown])


def _threat_columns(found: ThreatResults, budget: float, short: Mapping[str, str]) -> Iterator[_Column]:
    """A column for each attack, and one for the worst case if there are several. `unseen` means not adaptive."""
    table = found.tables["evaluate_paper"].query("budget == @budget")
    worst = table[table.attack == WORST_CASE].set_index("purifier")
    table = table[table.attack != WORST_CASE].assign(unseen=lambda own: ~own.purifier.map(worst.adaptive))
    by_attack = {key: own.set_index("purifier") for key, own in table.groupby(["attack", "gradient"], sort=False)}
    # A defence without noise has one result for every number of EOT samples.
    without_eot = {key: (without_option(key[0], "eot"), key[1]) for key in by_attack}
    has_variants = {plain for key, plain in without_eot.items() if plain != key}
    attacks = [key for key in by_attack if key not in has_variants]
    for key in attacks:
        results = pd.concat([by_attack[key], by_attack.get(without_eot[key])])
        yield _Column(
            found.kind.title(budget), _heading(key[0], key[1], short), "robust", results[~results.index.duplicated()]
        )
    if len(attacks) > 1:
        yield _Column(found.kind.title(budget), "worst case", "robust", worst.assign(unseen=~worst.adaptive))


def _clean_column(table: pd.DataFrame) -> _Column:
    """Each defence's clean accuracy, from its result on the most images and noise samples."""
    fullest_first = table.sort_values(["images", "seeds", "draws"], ascending=False, kind="stable")
    results = fullest_first.drop_duplicates("purifier").set_index("purifier")
    return _Column("", "clean", "clean", results.assign(unseen=False, failed_checks=""))


def _cell(column: _Column, row: Row) -> str:
    if row.name not in column.results.index:
        return MISSING
    result, side = column.results.loc[row.name], column.side
    text = f"{100 * result[side]:.1f}" + (f"±{100 * result[f'{side}_sd']:.1f}" if result.seeds > 1 else "")
    if pd.notna(result[f"{side}_low"]):
        text += f" [{100 * result[f'{side}_low']:.1f}, {100 * result[f'{side}_high']:.1f}]"
    image_set = result.get("image_set", 0)
    other_images = f" {OTHER_IMAGES}{image_set}" if image_set != row.image_set else ""
    return text + NOT_ADAPTIVE * int(result.unseen) + failure_mark(result) + other_images


def _best(column: _Column) -> list[str]:
    """The rows with the column's highest value, as it is printed. A value that is likely too high does not compete."""
    results = on_commonest_images(column.results)
    values = (100 * results[column.side]).round(1)[~results.unseen & (results.failed_checks == "")]
    return list(values.index[values == values.max()]) if len(results) > 1 else []


def _attack_notes(table: pd.DataFrame, short: Mapping[str, str]) -> Iterator[str]:
    """The iterations and the EOT samples of each built-in attack. A deterministic defence uses one."""
    table = table[(table.attack != WORST_CASE) & table.iterations.notna()]
    for (name, gradient), own in table.groupby([table.attack.map(name_in), "gradient"], sort=False):
        iterations = " or ".join(f"{count:,}" for count in sorted(set(own.iterations)))
        asked = own.groupby(["attack", "norm"]).eot.max()
        eot, bound = " or ".join(map(str, sorted(set(asked)))), "up to " * (gradient == RACED)
        plural = "" if iterations == "1" else "s"
        samples = "without EOT" if eot == "1" else f"with {bound}{eot} EOT samples"
        yield f"The attack {_heading(name, gradient, short)} runs {bound}{iterations} iteration{plural}, {samples}."


def _image_notes(joined: JoinedEvaluations, table: pd.DataFrame) -> Iterator[str]:
    sets = joined.image_sets.numbers if joined.image_sets else {}
    data_of = {row.data: row.purifiers[0].run.settings["data"] for row in joined.rows.values()}
    main_data = next(iter(sets), [None])[0]
    for (data, ids), image_set in sets.items():
        if image_set and (table.image_set == image_set).any():
            source = "" if data == main_data else f" from different data ({data_of[data]})"
            yield (
                f"{OTHER_IMAGES}{image_set} Measured on a different set of {count_of(len(ids))}{source}, and not "
                "compared with results on other images."
            )


def _notes(joined: JoinedEvaluations, table: pd.DataFrame, cells: str) -> Iterator[str]:
    on_main_images = table[table.image_set == 0] if joined.image_sets else table
    random_draws = table.draws[table.draws > 1] if table.draws.max() > 1 else table.draws
    scoring = _SCORED_BY[table.scoring.iloc[0]].format(counted_range(random_draws, "noise sample"))
    images = counted_range((on_main_images if len(on_main_images) else table).images)
    yield f"Accuracy in per cent on {images}, with 95% confidence intervals in brackets."
    yield f"{scoring} (runs of the random defence)." if table.draws.max() > 1 else "Each image is scored on one run."
    if table.draws.min() == 1 < table.draws.max():
        yield "A deterministic defence is scored on one run, and attacked without EOT."
    if len(joined.scorings) > 1:
        scorings = ", ".join(map(scoring_name, joined.scorings))
        yield f"The folders specify different scorings ({scorings}), so the table uses the mean."
    short = _short_attacks(table)
    yield from _attack_notes(table, short)
    yield from (f"{heading.capitalize()} is {name}." for name, heading in short.items())
    devices = " and ".join(dict.fromkeys(run.description["device"]["kind"] for run in joined.runs))
    yield f"The cost is for classifying one image: seconds on {devices}, and calls of the purifier's networks."
    if table.seeds.max() > 1:
        yield "± is the standard deviation over seeds."
    if any(found.kind.target is not None for found in joined.threats):
        yield "An untargeted attack may give a lower accuracy than the targeted attacks shown here."
    if NOT_ADAPTIVE in cells:
        yield NOT_ADAPTIVE_NOTE
    if table.failed_checks.any():
        yield FAILED_NOTE
    yield from _image_notes(joined, table)


def paper_table(joined: JoinedEvaluations) -> Display:
    """Tabulate each defence's accuracies and its cost. Each norm starts at its standard budget."""
    table = pd.concat([found.tables["evaluate_paper"] for found in joined.threats], ignore_index=True)
    columns, short = [_clean_column(table)], _short_attacks(table)
    for found in joined.threats:
        columns += [column for budget in found.budgets for column in _threat_columns(found, budget, short)]
    has_classifiers = len({row.classifier for row in joined.rows.values()}) > 1
    keys, costs, rows = ["classifier"] * has_classifiers + ["purifier"], joined.costs(), []
    for name, row in joined.rows.items():
        names = [row.short_classifier] * has_classifiers + [row.short_purifier + image_mark(row.image_set)]
        seconds, calls = costs.loc[name]
        cost = [seconds_text(seconds), calls_text(calls)]
        rows.append([*names, *(_cell(column, row) for column in columns), *cost])
    places = list(joined.rows)
    bold = {(places.index(name), place) for place, column in enumerate(columns, len(keys)) for name in _best(column)}
    notes = list(_notes(joined, table, "".join(cell for row in rows for cell in row[len(keys) :])))
    notes += [WORST_CASE_NOTE] * any(column.heading == "worst case" for column in columns)
    if bare := dict.fromkeys(row.short_purifier for row in joined.rows.values() if row.is_bare):
        notes.append(f"The row named {' or '.join(bare)} is the classifier without a purifier.")
    threats = list(dict.fromkeys(column.group for column in columns[1:]))
    return Display(
        "evaluate_paper",
        "Clean accuracy, and accuracy under attack" + (f" at {threats[0]}" if len(threats) == 1 else ""),
        [*keys, *(column.heading for column in columns), "seconds", "calls"],
        rows,
        notes,
        keys=len(keys),
        groups=[*[""] * len(keys), *(column.group for column in columns), "cost", "cost"],
        bold=bold,
        has_sections=has_classifiers,
        latex_width=COLUMN_WIDTH,
    )
