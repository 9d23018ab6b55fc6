"""A study's findings: one for each experiment. `details.py` has the rest."""

from collections.abc import Callable

import pandas as pd

from jaxpure.intervals import FEWEST_IMAGES
from jaxpure.report.details import has_peak, headline_rows, null_test, order_of_steps
from jaxpure.report.sample_sizes import hardest_comparison
from jaxpure.report.text import count_of, number, percent
from jaxpure.runs.records import Tables


def _caveat(test: pd.Series | None) -> str:
    """On too few images for a test, the caveat only compares the sizes of the result and its control."""
    if test is None:
        return ""
    if not test.distinct and test.images >= FEWEST_IMAGES:
        return ", not significantly different from its control"
    return ", mostly from that noise alone" if test.control > test.result / 2 else ""


def _trajectory(tables: Tables) -> str:
    summary, clauses = tables["trajectory_summary"], []
    horizon = summary.horizon.max()
    first_t = tables["trajectory"].query("horizon == @horizon").t.max()
    for _, row in summary[summary.horizon == horizon].iterrows():
        peaks = has_peak(row, first_t)
        course = f"peaks at {number(row.peak)}" if peaks else f"goes from {number(row['first'])} to {number(row.final)}"
        test = null_test(tables, "trajectory", row, measure="peak" if peaks else "final")
        clauses.append(f"{course} with {row.coupling} noise{_caveat(test)}")
    return f"At horizon {horizon}, the distance between clean and attacked chains {'; it '.join(clauses)}."


def _injection(tables: Tables) -> str | None:
    rows, clauses = headline_rows(tables["injection_summary"]).dropna(subset="rho"), []
    for _, row in rows[rows.horizon == rows.horizon.min()].iterrows():
        caveat = _caveat(null_test(tables, "injection", row, epsilon=row.epsilon))
        if row.images < FEWEST_IMAGES:
            clauses.append(f"the ratio ρ of early to late gain is {number(row.rho)} with {row.coupling} noise{caveat}")
        else:
            clauses.append(f"{order_of_steps(row)} with {row.coupling} noise (ρ = {number(row.rho)}){caveat}")
    return f"For a random push at horizon {rows.horizon.min()}, {'; '.join(clauses)}." if clauses else None


def _horizon(tables: Tables) -> str:
    coupling, rows = next(iter(tables["horizon"].groupby("coupling")))
    ends = rows.iloc[sorted({0, len(rows) - 1})].itertuples()
    after = " and ".join(f"{percent(row.attacked)} at horizon {row.horizon}" for row in ends)
    return f"Under an attack on the classifier alone, purification with {coupling} noise leaves {after}."


def _note_on_missing_margins(margins: pd.DataFrame, outcomes: pd.DataFrame) -> str:
    images = margins.images.max()
    return f" (recorded for {count_of(images, 'pair')})" if images < outcomes.images.max() else ""


def _note_on_sample_size(tables: Tables) -> str:
    needs = tables["damping_images_needed"].query("measure == 'damage' and like_paper")
    needed = hardest_comparison(needs).needed if len(needs) else 0
    is_short = needed > tables["damping"].images.max()
    return f"; the paper's spread in damage would need about {needed:,.0f}" if is_short else ""


def _damping(tables: Tables) -> str:
    paired, margins = tables["damping_paired"], tables.get("damping_margins_paired")
    if surviving := paired.survives.sum():
        sentence = (
            f"Damping changes the outcome in {surviving} of {count_of(len(paired), 'comparison')}, by Holm's test"
        )
    else:
        by, pairs = "" if margins is None else " by right or wrong", count_of(paired.images.max(), "pair")
        sentence = (
            f"No damping setting can be told from the undamped chain{by} on {pairs}{_note_on_sample_size(tables)}"
        )
    if margins is None:
        return f"{sentence}."
    moved = f"{margins.survives.sum() or 'none'} of {count_of(len(margins), 'comparison')}"
    return f"{sentence}. The margin{_note_on_missing_margins(margins, paired)} shows a change in {moved}."


def _sensitivity(tables: Tables) -> str:
    table = tables["sensitivity"]
    worst = table.worst_gain.max()
    of_worst = f", and that of the worst direction at least {number(worst)}" if pd.notna(worst) else ""
    return f"Over the levels, the mean gain of a random direction reaches {number(table.rms_gain.max())}{of_worst}."


def study_findings(tables: Tables) -> list[str]:
    """State one finding for each experiment that has tables."""
    writers: dict[str, Callable[[Tables], str | None]] = {
        "trajectory_summary": _trajectory,
        "injection_summary": _injection,
        "horizon": _horizon,
        "damping_paired": _damping,
        "sensitivity": _sensitivity,
    }
    return [sentence for name, write in writers.items() if name in tables and (sentence := write(tables))]
