"""A study's findings: a few short sentences. `details.py` has the rest."""

from collections.abc import Callable

import pandas as pd

from jaxpure.report.details import has_peak, headline_rows, null_test, order_of_steps
from jaxpure.report.sample_sizes import hardest
from jaxpure.report.text import counted, number, percent
from jaxpure.runs.records import Tables

_NO_ESTIMATE = "has no estimate of the images that it needs, since too few differ here"


def _caveat(test: pd.Series | None) -> str:
    if test is None or (test.distinct and test.control <= test.result / 2):
        return ""
    return ", mostly from that noise alone" if test.distinct else ", which cannot be told from its control"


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
        clauses.append(f"{order_of_steps(row)} with {row.coupling} noise (ρ = {number(row.rho)}){caveat}")
    return f"For a random push at horizon {rows.horizon.min()}, {'; '.join(clauses)}." if clauses else None


def _horizon(tables: Tables) -> str:
    coupling, rows = next(iter(tables["horizon"].groupby("coupling")))
    ends = rows.iloc[sorted({0, len(rows) - 1})].itertuples()
    after = " and ".join(f"{percent(row.attacked)} at horizon {row.horizon}" for row in ends)
    return f"Under an attack on the classifier alone, purification with {coupling} noise leaves {after}."


def _on_fewer(margins: pd.DataFrame, outcomes: pd.DataFrame) -> str:
    images = margins.images.max()
    return f" (recorded for {counted(images, 'pair')})" if images < outcomes.images.max() else ""


def _horizon_steps(tables: Tables) -> str | None:
    """The couplings share their clean chains, so the one with most images speaks for both."""

    def changes(table: pd.DataFrame, measure: str) -> str | None:
        rows = table[table.measure == measure].sort_values("images").drop_duplicates("horizon", keep="last")
        return f"{rows.survives.sum() or 'none'} of {counted(len(rows), 'step')}" if len(rows) else None

    paired, margins = tables["horizon_paired"], tables.get("horizon_margins_paired")
    clauses = [f"damage in {steps}"] if (steps := changes(paired, "damage")) else []
    if margins is not None:
        clauses.append(f"the clean margin{_on_fewer(margins, paired)} in {changes(margins, 'clean_margin')}")
    return (
        f"From one horizon to the next, Holm's test finds a change of {', and of '.join(clauses)}." if clauses else None
    )


def _damping(tables: Tables) -> str:
    paired, margins = tables["damping_paired"], tables.get("damping_margins_paired")
    if surviving := paired.survives.sum():
        sentence = (
            f"Damping changes the outcome in {surviving} of {counted(len(paired), 'comparison')}, by Holm's test."
        )
    else:
        by = "" if margins is None else " by right or wrong"
        sentence = (
            f"No damping setting can be told from the undamped chain{by} on {counted(paired.images.max(), 'pair')}."
        )
    if margins is None:
        return sentence
    moved = f"{margins.survives.sum() or 'none'} of {counted(len(margins), 'comparison')}"
    return f"{sentence} The margin{_on_fewer(margins, paired)} shows a change in {moved}."


def _images_needed(tables: Tables) -> str | None:
    clauses, like_paper = [], True
    for experiment, where in (("horizon", "between horizons"), ("damping", "under damping")):
        needs = tables.get(f"{experiment}_images_needed")
        if needs is not None and len(damage := needs[needs.measure == "damage"]):
            row = hardest(damage)
            like_paper &= row.like_paper
            need = f"would need about {counted(row.needed)}, and perhaps {row.needed_high:,.0f}"
            clauses.append(f"{where} {need if pd.notna(row.needed) else _NO_ESTIMATE}")
    caveat = "" if like_paper else " That size is only a yardstick: this run's settings are not the paper's."
    return f"A change in damage of the paper's size {'; one '.join(clauses)}.{caveat}" if clauses else None


def _sensitivity(tables: Tables) -> str:
    table = tables["sensitivity"]
    worst = table.worst_gain.max()
    of_worst = f", and that of the worst direction at least {number(worst)}" if pd.notna(worst) else ""
    return f"Over the levels, the mean gain of a random direction reaches {number(table.rms_gain.max())}{of_worst}."


def study_findings(tables: Tables) -> list[str]:
    """For whichever experiments have tables."""
    writers: dict[str, Callable[[Tables], str | None]] = {
        "trajectory_summary": _trajectory,
        "injection_summary": _injection,
        "horizon": _horizon,
        "horizon_paired": _horizon_steps,
        "damping_paired": _damping,
        "sensitivity": _sensitivity,
    }
    sentences = [write(tables) for name, write in writers.items() if name in tables]
    return [sentence for sentence in (*sentences, _images_needed(tables)) if sentence]
