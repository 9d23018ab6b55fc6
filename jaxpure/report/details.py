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


def null_test(tables: Tables, experiment: str, row: pd.Series, **more: Any) -> pd.Series | None:
    """The test of a summary's row against its null control, or None if the control was not run."""
    where = {"coupling": row.coupling, "horizon": row.horizon} | {key: value for key, value in more.items() if value}
    if (tests := tables.get(f"{experiment}_null_test")) is None:
        return None
    return next((test for _, test in tests.iterrows() if all(test[key] == where[key] for key in where)), None)


def has_peak(row: pd.Series, first_t: int) -> bool:
    """Whether a trajectory's mean distance rises and falls again."""
    return row.peak > _RISE * row["first"] and 0 < row.peak_t < first_t


def order_of_steps(row: pd.Series) -> str:
    """The verdict of the sign-flip test of an injection's early gain against its late gain."""
    if row.p < SIGNIFICANCE:
        return "early steps matter more" if row.rho > 1 else "late steps matter more"
    if row.images < FEWEST_IMAGES:
        return "there are too few images to test early steps against late steps"
    return "early and late steps do not differ significantly"


def _control(row: pd.Series | None, what: str, control: str) -> str:
    if row is None:
        return "No null control was run."
    values = f"{number(row.control)} {control}, against {number(row.result)} on the same {count_of(row.images)}"
    values += f", a paired difference of {estimate(row, 'difference')}"
    if row.images < FEWEST_IMAGES:
        return f"A test of {what} against its control needs at least {FEWEST_IMAGES} images: {values}."
    values += f" (p = {row.p:.2g})"
    if not row.distinct:
        return f"{what.capitalize()} is not significantly different from its control: {values}."
    if row.control > row.result / 2:
        values += f". The control alone gives {percent(row.control / row.result)} of the result"
    return f"{what.capitalize()} is significantly different from its control: {values}."


def _describe_course(row: pd.Series, means: pd.Series) -> tuple[str, bool]:
    """Describe the mean distance between its start and end, and say whether it peaks. `means` is indexed by t."""
    first_t = means.index.max()
    rises, peaks = row.peak > _RISE * row["first"], has_peak(row, first_t)
    if peaks:
        course = f"peaks at {estimate(row, 'peak')} at t = {whole(row.peak_t)}"
    else:
        course = "is largest at the last step" if rises else "has no peak"
    if first_t > row.horizon:
        humps = len(scipy.signal.find_peaks(means, prominence=(_RISE - 1) * row.peak)[0])
        on_the_way = f", with {count_of(humps, 'hump')} on the way" if humps else ""
        course += f" (t counts down from {first_t} through all rounds{on_the_way})"
    return course, peaks


def _trajectory(tables: Tables, published: Published) -> Iterator[str]:
    curves = tables["trajectory"].set_index("t").groupby(["coupling", "horizon"])["mean"]
    for _, row in tables["trajectory_summary"].iterrows():
        shape, peaks = _describe_course(row, curves.get_group((row.coupling, row.horizon)))
        stated = published.trajectory.get(row.horizon)
        paper = " The paper has {first}, {peak} at t = {peak_t}, and {final}.".format(**stated) if stated else ""
        test = null_test(tables, "trajectory", row, measure="peak" if peaks else "final")
        control = _control(test, "the peak" if peaks else "the final distance", "with no attack at all")
        yield (
            f"With {row.coupling} noise at horizon {row.horizon}, the distance between clean and attacked chains "
            f"starts at {number(row['first'])}, {shape} and ends at {estimate(row, 'final')} "
            f"({count_of(row.images, 'pair')}).{paper} {control}"
        )


def headline_rows(summary: pd.DataFrame) -> pd.DataFrame:
    """For each coupling and horizon, select the row of the ε measured on most images. Ties go to the largest ε."""
    keys = ["coupling", "horizon"]
    return summary.sort_values(["images", "epsilon"]).groupby(keys).tail(1).sort_values(keys)


def _injection(tables: Tables, published: Published) -> Iterator[str]:
    for coupling, group in headline_rows(tables["injection_summary"]).dropna(subset="rho").groupby("coupling"):
        row = group.iloc[0]
        stated = published.injection.get((row.horizon, row.epsilon))
        paper = f" (the paper: {number(stated['rho'])})" if stated else ""
        others = (
            f" Over the {len(group)} horizons ρ runs from {number(group.rho.min())} to {number(group.rho.max())}."
            * (len(group) > 1)
        )
        control = _control(
            null_test(tables, "injection", row, epsilon=row.epsilon), "the output gap", "with nothing injected"
        )
        yield (
            f"With {coupling} noise at horizon {row.horizon}, a random push ({size_text(row.epsilon)}) reaches the "
            f"output with gain {number(row.early)} from early steps and {number(row.late)} from late ones, "
            f"so ρ = {estimate(row, 'rho')}{paper}: {order_of_steps(row)} ({count_of(row.images)}).{others} {control}"
        )


def _tangent_check(tables: Tables) -> Iterator[str]:
    table = tables["injection_check"]
    row = table.loc[table.excess.abs().idxmax()]
    yield (
        f"Finite differences depart from the tangent by at most {row.excess:+.2%} in mean R, at horizon {row.horizon} "
        f"and {size_text(row.epsilon)}; this bounds their rounding floor."
    )


def _horizon(tables: Tables) -> Iterator[str]:
    for coupling, group in tables["horizon"].groupby("coupling"):
        first = group.iloc[0]
        after = " and ".join(
            f"{estimate(row, 'attacked', percent)} at horizon {row.horizon} (clean: {percent(row.clean)})"
            for _, row in group.iloc[sorted({0, len(group) - 1})].iterrows()
        )
        yield (
            f"With {coupling} noise, purification takes accuracy under an attack on the classifier alone from "
            f"{percent(first.input_attacked)} to {after} ({count_of(first.images, 'pair')})."
        )


def _setting(row: pd.Series) -> str:
    if "previous" in row:
        return f"the step from horizon {row.previous} to {row.horizon}"
    return f"a = {row.alpha:g}, K = {row.steps}"


def _significant_changes(family: pd.DataFrame, changes: list[str], if_none: str, images: str) -> str:
    """The sentence on one family of comparisons, which lists the `changes` that survive the Holm correction."""
    first = family.iloc[0]
    where = "" if "previous" in family else f" at horizon {first.horizon}"
    return (
        f"With {first.coupling} noise{where}, after correcting for {count_of(first.comparisons, 'comparison')}, "
        f"{'; '.join(changes) or if_none} ({images})."
    )


def _horizon_steps(tables: Tables) -> Iterator[str]:
    for _, group in tables["horizon_paired"].query("measure == 'damage'").groupby("coupling"):
        changes = [
            f"{_setting(row)} changes damage by {estimate(row, 'difference', points)} points"
            for _, row in group[group.survives].iterrows()
        ]
        images = f"{count_of(group.images.max())} that the classifier gets right unpurified"
        if_none = "no change of damage with the horizon can be told from chance"
        yield _significant_changes(group, changes, if_none, images)


def _margin_changes(tables: Tables, experiment: str) -> Iterator[str]:
    """Describe the significant changes of the margin, and say so if some or all images have no recorded margin."""
    if f"{experiment}_margins" not in tables:
        yield "These records were made without margins. Images that are added to the run will have them."
    if (paired := tables.get(f"{experiment}_margins_paired")) is None:
        return
    keys = ["coupling", "horizon"] if experiment == "damping" else ["coupling"]
    for _, group in paired.groupby(keys):
        changes = [
            f"{_setting(row)} moves the {row.measure.replace('_', ' ')} by {estimate(row, 'difference', signed)}"
            for _, row in group[group.survives].iterrows()
        ]
        first = group.iloc[0]
        total = tables[experiment].merge(group[keys].head(1)).images.max()
        images = count_of(total, "pair")
        images = images if first.images == total else f"{first.images:,} of {images}; the rest have no margins"
        if_none = "no change of the clean or attacked margin can be told from chance"
        yield _significant_changes(group, changes, if_none, images)


def _images_needed(tables: Tables, experiment: str) -> Iterator[str]:
    needs = tables[f"{experiment}_images_needed"].query("measure == 'damage'")
    if needs.empty:
        return
    row = hardest_comparison(needs)
    source = "the paper's step" if experiment == "horizon" else "the spread of the paper's table"
    source += "" if row.like_paper else " under other settings, and so only a yardstick"
    span = f"{row.needed_low:,.0f} to {row.needed_high:,.0f} within the interval of that share"
    if pd.notna(row.needed):
        verdict = f"would need about {count_of(row.needed)} for 80% power ({span})"
    elif pd.notna(row.needed_high):
        verdict = f"takes a larger share than that, so this run gives no estimate of the images that it needs ({span})"
    else:
        verdict = "takes a larger share than the interval of that one allows, so these images speak against it"
    yield (
        f"For {_setting(row)}, damage differs on {row.discordant:,} of {count_of(row.images)}. "
        f"A difference of {100 * row.paper_difference:.1f} points, {source}, {verdict}."
    )


def _damping(tables: Tables) -> Iterator[str]:
    for _, group in tables["damping_paired"].groupby(["coupling", "horizon"]):
        changes = [
            f"{_setting(row)} changes {row.measure} by {points(row.difference)} points"
            for _, row in group[group.survives].iterrows()
        ]
        if_none = "no damping setting can be told from the undamped chain on any measure"
        yield _significant_changes(group, changes, if_none, count_of(group.images.max(), "pair"))


def _above_one(rows: pd.DataFrame, name: str) -> str:
    """A gain differs from 1 at a level where its interval excludes 1 and the sign-flip test is significant."""
    span = f"from {number(rows[name].min())} to {number(rows[name].max())}"
    if rows.images.max() < FEWEST_IMAGES:
        return f"runs {span}, on too few images for a test against 1"
    significant = rows[f"{name}_p"] < SIGNIFICANCE
    levels = zip(rows.t, significant & (rows[f"{name}_low"] > 1), strict=True)
    runs = [[t for t, _ in run] for above, run in itertools.groupby(levels, lambda level: level[1]) if above]
    if spans := ", ".join(f"{run[0]}" + (f" to {run[-1]}" if len(run) > 1 else "") for run in runs):
        return f"runs {span} and is above 1 at t = {spans}"
    is_below = (significant & (rows[f"{name}_high"] < 1)).all()
    return f"runs {span} and " + ("stays below 1" if is_below else "is nowhere significantly above 1")


def _sensitivity(tables: Tables) -> Iterator[str]:
    for horizon, group in tables["sensitivity"].groupby("horizon"):
        yield (
            f"By differentiation at horizon {horizon} ({count_of(group.images.iloc[0])}), the gain of a random "
            f"direction {_above_one(group, 'rms_gain')}. "
            f"That of the PGD direction {_above_one(group, 'adversarial_gain')}."
        )
        worst = group.dropna(subset="worst_gain")
        if len(worst):
            gains = ", ".join(f"{estimate(row, 'worst_gain')} at t = {whole(row.t)}" for _, row in worst.iterrows())
            yield (
                f"The worst direction at horizon {horizon} has a mean gain of at least {gains}; "
                f"the largest Lanczos residual is {number(worst.worst_residual.max())}."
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
