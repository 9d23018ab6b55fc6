"""A study's findings: one for each experiment, each of which defines its own terms. `details.py` has the rest."""

from collections.abc import Callable

import pandas as pd

from jaxpure.intervals import FEWEST_IMAGES
from jaxpure.report.details import has_peak, headline_rows, null_test, order_of_steps
from jaxpure.report.sample_sizes import hardest_comparison
from jaxpure.report.text import count_of, number, percent
from jaxpure.runs.records import Tables

_HORIZON = "the noise level at which purification starts"
_WITH_NOISE = {
    "independent": "With independent noise (each chain draws its own in the reverse steps)",
    "shared": "With shared noise (both chains use the same)",
}


def _caveat(test: pd.Series | None, measured: str, control: str) -> str:
    """A sentence on the control, if that explains the result. On too few images for a test, it only compares sizes."""
    if test is None:
        return ""
    if not test.distinct and test.images >= FEWEST_IMAGES:
        return f" That {measured} is not significantly different from a control run with {control}."
    if test.control > test.result / 2:
        share = "Almost all" if test.control > 0.9 * test.result else "Most"
        return f" {share} of the {measured} is due to the noise alone: it also appears in a control with {control}."
    return ""


def _trajectory(tables: Tables) -> str:
    summary = tables["trajectory_summary"]
    horizon = summary.horizon.max()
    first_t = tables["trajectory"].query("horizon == @horizon").t.max()
    sentences = [
        f"A clean image and its attacked version were purified in two chains, from horizon {horizon} ({_HORIZON})."
    ]
    for _, row in summary[summary.horizon == horizon].iterrows():
        peaks = has_peak(row, first_t)
        course = f"goes from {number(row['first'])} at the start to {number(row.final)} at the end"
        course = f"peaks at {number(row.peak)} during purification" if peaks else course
        test = null_test(tables, "trajectory", row, measure="peak" if peaks else "final")
        caveat = _caveat(test, "peak" if peaks else "final distance", "no attack")
        sentences.append(f"{_WITH_NOISE[row.coupling]}, the mean distance between the chains {course}.{caveat}")
    return " ".join(sentences)


def _injection(tables: Tables) -> str | None:
    rows = headline_rows(tables["injection_summary"]).dropna(subset="rho")
    if rows.empty:
        return None
    sentences = [
        f"A small random perturbation was added at one step of a chain from horizon {rows.horizon.min()} ({_HORIZON}), "
        "and the output was compared with that of an unperturbed chain. The gain is the change in the output divided "
        "by the size of the perturbation."
    ]
    for _, row in rows[rows.horizon == rows.horizon.min()].iterrows():
        test = null_test(tables, "injection", row, epsilon=row.epsilon)
        caveat = _caveat(test, "change in the output", "no perturbation")
        if row.images < FEWEST_IMAGES:
            result = f"the gain from early steps is {number(row.rho)} times the gain from late steps"
        else:
            result = f"{order_of_steps(row)} (early divided by late: {number(row.rho)})"
        if max(row.early, row.late) < 1:
            gains = f"its gain is {number(row.early)} if it is added early, and {number(row.late)} if late"
            result = f"the chain shrinks the perturbation ({gains}), and {result}"
        elif caveat:
            caveat += " This gain is therefore no evidence of amplification."
        sentences.append(f"{_WITH_NOISE[row.coupling]}, {result}.{caveat}")
    return " ".join(sentences)


def _horizon(tables: Tables) -> str:
    coupling, rows = next(iter(tables["horizon"].groupby("coupling")))
    ends = rows.iloc[sorted({0, len(rows) - 1})].itertuples()
    after = " and ".join(f"{percent(row.attacked)} at horizon {row.horizon}" for row in ends)
    return (
        f"The accuracy on attacked images is {percent(rows.input_attacked.iloc[0])} without purification. After "
        f"purification with {coupling} noise, it is {after} (the horizon is {_HORIZON}). The attack saw only the "
        "classifier and not the purifier, so this does not measure robust accuracy."
    )


def _note_on_missing_margins(margins: pd.DataFrame, outcomes: pd.DataFrame) -> str:
    images = margins.images.max()
    return f", recorded for {count_of(images, 'image pair')}" if images < outcomes.images.max() else ""


def _note_on_sample_size(tables: Tables) -> str:
    needs = tables["damping_images_needed"].query("measure == 'damage' and like_paper")
    needed = hardest_comparison(needs).needed if len(needs) else 0
    note = (
        f" About {needed:,.0f} images would be needed to detect a difference as large as the paper reports in damage "
        "(correctly classified clean images that purification causes to be misclassified)."
    )
    return note if needed > tables["damping"].images.max() else ""


def _damping(tables: Tables) -> str:
    paired, margins = tables["damping_paired"], tables.get("damping_margins_paired")
    text = "Damping scales down the first updates of the purification chain."
    pairs = f"{count_of(paired.images.max(), 'pair')} of a clean and an attacked image"
    if paired.images.max() < FEWEST_IMAGES:
        return f"{text} A test of its effect needs at least {FEWEST_IMAGES} image pairs, and this run has only {pairs}."
    if significant := paired.survives.sum():
        text += (
            f" Damping changed accuracy significantly in {significant} of {count_of(len(paired), 'comparison')} with "
            "the undamped chain, after the Holm correction."
        )
    else:
        text += f" No damping setting changed accuracy significantly ({pairs})."
        text += _note_on_sample_size(tables)
    if margins is not None:
        text += (
            f" The margin (the logit of the true class minus the largest other logit"
            f"{_note_on_missing_margins(margins, paired)}) changed significantly in "
            f"{margins.survives.sum() or 'none'} of {count_of(len(margins), 'comparison')}."
        )
    return text


def _sensitivity(tables: Tables) -> str:
    table = tables["sensitivity"]
    text = (
        "The gain of a small perturbation is its size at the output of the purifier divided by its size at the step "
        "where it is added, so a gain above 1 is amplification. In a random direction, the highest mean gain of any "
        f"step is {number(table.rms_gain.max())}."
    )
    if pd.notna(largest := table.worst_gain.max()):
        text += f" In the direction that the purifier amplifies most, the gain reaches at least {number(largest)}."
    return text


def _qualifier(images: int, *, preview: bool) -> str:
    """The words before a finding that must not be read as a conclusion."""
    if preview:
        return f"Tentative (a preview on {count_of(images)}): "
    return "Tentative (too few images for a significance test): " if images < FEWEST_IMAGES else ""


def study_findings(tables: Tables, *, preview: bool = False) -> list[str]:
    """State one finding for each experiment that has tables. A preview's findings are marked as tentative."""
    writers: dict[str, Callable[[Tables], str | None]] = {
        "trajectory_summary": _trajectory,
        "injection_summary": _injection,
        "horizon": _horizon,
        "damping_paired": _damping,
        "sensitivity": _sensitivity,
    }
    return [
        _qualifier(tables[name].images.max(), preview=preview) + finding
        for name, write in writers.items()
        if name in tables and (finding := write(tables))
    ]
