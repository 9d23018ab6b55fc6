"""What each experiment of a study measured, in sentences. Each claim is conditional on a sign-flip test."""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd
import scipy

from jaxpure.intervals import FEWEST_IMAGES, SIGNIFICANCE
from jaxpure.report.published import Published
from jaxpure.report.sample_sizes import hardest_comparison
from jaxpure.report.text import count_of, estimate, number, percent, points, signed, size_text, whole
from jaxpure.runs.records import Tables

_RISE = 1.05
"""A distance has a peak only if it rises above its first value by this factor."""
_OUTCOME_NAMES = {
    "clean": "clean accuracy",
    "attacked": "attacked accuracy",
    "damage": "damage",
    "both": "the share of pairs with both images correctly classified",
}


def null_test(tables: Tables, experiment: str, row: pd.Series, **more: Any) -> pd.Series | None:
    """The test of a summary's row against its null control, or None if the control was not run."""
    where = {"coupling": row.coupling, "horizon": row.horizon} | {key: value for key, value in more.items() if value}
    if (tests := tables.get(f"{experiment}_null_test")) is None:
        return None
    return next((test for _, test in tests.iterrows() if all(test[key] == where[key] for key in where)), None)


def has_peak(row: pd.Series, first_t: int) -> bool:
    """Whether a trajectory's mean distance rises and then decreases again."""
    return row.peak > _RISE * row["first"] and 0 < row.peak_t < first_t


def order_of_steps(row: pd.Series) -> str:
    """The verdict of the sign-flip test of an injection's early gain against its late gain."""
    if row.p < SIGNIFICANCE:
        return (
            f"the gain from early steps is significantly {'larger' if row.rho > 1 else 'smaller'} than from late steps"
        )
    if row.images < FEWEST_IMAGES:
        return "there are too few images to test whether the early and late gains differ"
    return "the gains from early and late steps do not differ significantly"


def _control(row: pd.Series | None, what: str, control: str) -> str:
    if row is None:
        return f"No control {control} was run."
    values = (
        f"On the {count_of(row.images)} with a control, {what} is {number(row.result)}, compared with "
        f"{number(row.control)} {control}: a paired difference of {estimate(row, 'difference')}."
    )
    if row.images < FEWEST_IMAGES:
        return f"{values} A test of that difference needs at least {FEWEST_IMAGES} images."
    result = f"{values} {what.capitalize()} is"
    if not row.distinct:
        return f"{result} not significantly different from its control (p = {row.p:.2g})."
    result += f" significantly different from its control (p = {row.p:.2g})."
    if row.control > row.result / 2:
        result += f" However, the control alone gives {percent(row.control / row.result)} of the result."
    return result


def _describe_course(row: pd.Series, means: pd.Series) -> tuple[str, bool]:
    """Describe the mean distance between its start and end, and say whether it peaks. `means` is indexed by t."""
    first_t = means.index.max()
    rises, peaks = row.peak > _RISE * row["first"], has_peak(row, first_t)
    if peaks:
        course = f"peaks at {estimate(row, 'peak')} at level t = {whole(row.peak_t)}"
    else:
        course = "is largest at the last step" if rises else "has no peak"
    if first_t > row.horizon:
        humps = len(scipy.signal.find_peaks(means, prominence=(_RISE - 1) * row.peak)[0])
        on_the_way = f", with {count_of(humps, 'local peak')}" if humps else ""
        course += f" (t counts down from {first_t} through all rounds{on_the_way})"
    return course, peaks


def _trajectory(tables: Tables, published: Published) -> Iterator[str]:
    curves = tables["trajectory"].set_index("t").groupby(["coupling", "horizon"])["mean"]
    for _, row in tables["trajectory_summary"].iterrows():
        shape, peaks = _describe_course(row, curves.get_group((row.coupling, row.horizon)))
        stated = published.trajectory.get(row.horizon)
        reported = " The paper reports {first} at the start, a peak of {peak} at t = {peak_t}, and {final} at the end."
        paper = reported.format(**stated) if stated else ""
        test = null_test(tables, "trajectory", row, measure="peak" if peaks else "final")
        control = _control(test, "the peak" if peaks else "the final distance", "with no attack")
        yield (
            f"With {row.coupling} noise at horizon {row.horizon}, the distance between clean and attacked chains "
            f"starts at {number(row['first'])}, {shape} and ends at {estimate(row, 'final')} "
            f"({count_of(row.images, 'image pair')}).{paper} {control}"
        )


def headline_rows(summary: pd.DataFrame) -> pd.DataFrame:
    """For each coupling and horizon, select the row of the ε measured on most images. Ties go to the largest ε."""
    keys = ["coupling", "horizon"]
    return summary.sort_values(["images", "epsilon"]).groupby(keys).tail(1).sort_values(keys)


def _injection(tables: Tables, published: Published) -> Iterator[str]:
    for coupling, group in headline_rows(tables["injection_summary"]).dropna(subset="rho").groupby("coupling"):
        row = group.iloc[0]
        stated = published.injection.get((row.horizon, row.epsilon))
        paper = f" (the paper reports {number(stated['rho'])})" if stated else ""
        others = (
            f" Over the {len(group)} horizons, ρ ranges from {number(group.rho.min())} to {number(group.rho.max())}."
            * (len(group) > 1)
        )
        control = _control(
            null_test(tables, "injection", row, epsilon=row.epsilon), "the output gap", "with no perturbation"
        )
        yield (
            f"With {coupling} noise at horizon {row.horizon}, a random perturbation ({size_text(row.epsilon)}) has a "
            f"gain of {number(row.early)} from early steps and {number(row.late)} from late steps, so their ratio is "
            f"ρ = {estimate(row, 'rho')}{paper}. {order_of_steps(row).capitalize()} ({count_of(row.images)})."
            f"{others} {control}"
        )


def _tangent_check(tables: Tables) -> Iterator[str]:
    table = tables["injection_check"]
    row = table.loc[table.excess.abs().idxmax()]
    yield (
        f"The mean gain from finite differences differs from that of automatic differentiation by at most "
        f"{row.excess:+.2%} (at horizon {row.horizon} and {size_text(row.epsilon)}). This bounds the rounding error of "
        "the finite differences."
    )


def _horizon(tables: Tables) -> Iterator[str]:
    for coupling, group in tables["horizon"].groupby("coupling"):
        first = group.iloc[0]
        after = " and ".join(
            f"{estimate(row, 'attacked', percent)} at horizon {row.horizon} (clean accuracy {percent(row.clean)})"
            for _, row in group.iloc[sorted({0, len(group) - 1})].iterrows()
        )
        yield (
            f"With {coupling} noise, purification changes the accuracy under an attack on the classifier alone from "
            f"{percent(first.input_attacked)} to {after}, on {count_of(first.images, 'image pair')}."
        )


def _setting(row: pd.Series) -> str:
    if "previous" in row:
        return f"raising the horizon from {row.previous} to {row.horizon}"
    return f"damping with α = {row.alpha:g} and K = {row.steps}"


def _significant_changes(family: pd.DataFrame, changes: list[str], measured: str, images: str) -> str:
    """The sentence on one family of comparisons, which lists the significant `changes` in what was `measured`."""
    first = family.iloc[0]
    cause, where = ("the horizon", "") if "previous" in family else ("damping", f" at horizon {first.horizon}")
    start = f"With {first.coupling} noise{where},"
    if family.images.max() < FEWEST_IMAGES:
        return f"{start} there are too few images to test whether {cause} changes {measured} ({images})."
    if first.comparisons > 1:
        start += f" after the Holm correction for {first.comparisons:,} comparisons,"
    return f"{start} {'; '.join(changes) or f'{cause} does not significantly change {measured}'} ({images})."


def _horizon_steps(tables: Tables) -> Iterator[str]:
    for _, group in tables["horizon_paired"].query("measure == 'damage'").groupby("coupling"):
        changes = [
            f"{_setting(row)} changes damage by {estimate(row, 'difference', points)} percentage points"
            for _, row in group[group.survives].iterrows()
        ]
        images = f"{count_of(group.images.max())} correctly classified before purification"
        yield _significant_changes(group, changes, "damage", images)


def _margin_changes(tables: Tables, experiment: str) -> Iterator[str]:
    """Describe the significant changes of the margin, and say so if some or all images have no recorded margin."""
    if f"{experiment}_margins" not in tables:
        yield "This run did not record margins. They will be recorded for any images that are added to the run."
    if (paired := tables.get(f"{experiment}_margins_paired")) is None:
        return
    keys = ["coupling", "horizon"] if experiment == "damping" else ["coupling"]
    for _, group in paired.groupby(keys):
        changes = [
            f"{_setting(row)} changes the {row.measure.replace('_', ' ')} by {estimate(row, 'difference', signed)}"
            for _, row in group[group.survives].iterrows()
        ]
        first = group.iloc[0]
        total = tables[experiment].merge(group[keys].head(1)).images.max()
        images = count_of(total, "image pair")
        images = images if first.images == total else f"{first.images:,} of {images}; the rest have no recorded margin"
        yield _significant_changes(group, changes, "the clean or the attacked margin", images)


def _images_needed(tables: Tables, experiment: str) -> Iterator[str]:
    needs = tables[f"{experiment}_images_needed"].query("measure == 'damage'")
    if needs.empty:
        return
    row = hardest_comparison(needs)
    source = "between horizons" if experiment == "horizon" else "between its damping settings"
    source += "" if row.like_paper else " (under other settings, so this is only a rough guide)"
    span = f"{row.needed_low:,.0f} to {row.needed_high:,.0f}"
    if pd.notna(row.needed):
        verdict = (
            f"Detecting that difference with 80% power would need about {count_of(row.needed)} ({span}, given the "
            "uncertainty in the share of images that change)."
        )
    elif pd.notna(row.needed_high):
        verdict = (
            f"Detecting that difference with 80% power would need {span} images. Too few images changed in this run "
            "for a closer estimate."
        )
    else:
        verdict = (
            "Too few images changed to produce that difference, even at the upper limit of the interval of their "
            "share, so this run is evidence against a difference of that size."
        )
    setting = _setting(row)
    yield (
        f"{setting[0].upper()}{setting[1:]} changes whether an image is damaged for {row.discordant:,} of "
        f"{count_of(row.images)}. The paper reports a difference in damage of {100 * row.paper_difference:.1f} "
        f"percentage points {source}. {verdict}"
    )


def _damping(tables: Tables) -> Iterator[str]:
    for _, group in tables["damping_paired"].groupby(["coupling", "horizon"]):
        changes = [
            f"{_setting(row)} changes {_OUTCOME_NAMES[row.measure]} by {points(row.difference)} percentage points"
            for _, row in group[group.survives].iterrows()
        ]
        yield _significant_changes(
            group, changes, "any measure of accuracy", count_of(group.images.max(), "image pair")
        )


def _above_one(rows: pd.DataFrame, name: str) -> str:
    """A gain differs from 1 at a level where its interval excludes 1 and the sign-flip test is significant."""
    span = f"from {number(rows[name].min())} to {number(rows[name].max())}"
    if rows.images.max() < FEWEST_IMAGES:
        return f"ranges {span} (too few images to test whether it differs from 1)"
    significant = rows[f"{name}_p"] < SIGNIFICANCE
    levels = zip(rows.t, significant & (rows[f"{name}_low"] > 1), strict=True)
    runs = [[t for t, _ in run] for above, run in itertools.groupby(levels, lambda level: level[1]) if above]
    if spans := ", ".join(f"{run[0]}" + (f" to {run[-1]}" if len(run) > 1 else "") for run in runs):
        return f"ranges {span} and is significantly above 1 at levels t = {spans}"
    is_below = (significant & (rows[f"{name}_high"] < 1)).all()
    return f"ranges {span} and is " + (
        "significantly below 1 at every level" if is_below else "not significantly above 1 at any level"
    )


def _sensitivity(tables: Tables) -> Iterator[str]:
    for horizon, group in tables["sensitivity"].groupby("horizon"):
        yield (
            f"Over the noise levels of a chain from horizon {horizon} ({count_of(group.images.iloc[0])}), the gain in "
            f"a random direction {_above_one(group, 'rms_gain')}. "
            f"The gain in the direction of the PGD attack {_above_one(group, 'adversarial_gain')}."
        )
        worst = group.dropna(subset="worst_gain")
        if len(worst):
            gains = ", ".join(f"{estimate(row, 'worst_gain')} at t = {whole(row.t)}" for _, row in worst.iterrows())
            yield (
                f"At horizon {horizon}, the most amplified direction has a mean gain of at least {gains}. The largest "
                f"residual of the Lanczos iterations is {number(worst.worst_residual.max())}, where 0 means converged."
            )


def details(tables: Tables, published: Published) -> dict[str, list[str]]:
    """Describe the tables in sentences, keyed by the table's name, which begins with its experiment's name."""
    # These are generators, so only the tables that exist are read.
    about = {
        "trajectory_summary": _trajectory(tables, published),
        "injection_summary": _injection(tables, published),
        "injection_check": _tangent_check(tables),
        "horizon": _horizon(tables),
        "horizon_paired": _horizon_steps(tables),
        "damping_paired": _damping(tables),
        "sensitivity": _sensitivity(tables),
    }
    sentences = {name: list(texts) for name, texts in about.items() if name in tables}
    for experiment in ("horizon", "damping"):
        if experiment in tables:
            sentences[f"{experiment}_margins"] = list(_margin_changes(tables, experiment))
        if f"{experiment}_images_needed" in tables:
            sentences[f"{experiment}_images_needed"] = list(_images_needed(tables, experiment))
    return sentences
