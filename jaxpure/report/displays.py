"""A study's tables for reading: the measured values beside the paper's, with the two couplings side by side."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from jaxpure.intervals import FEWEST_IMAGES
from jaxpure.report.published import Published
from jaxpure.report.sample_sizes import hardest_comparison
from jaxpure.report.text import MISSING, Display, estimate, estimates, number, percent, points, signed, size_text, whole
from jaxpure.runs.records import Tables
from jaxpure.study.summaries import MARGINS, OUTCOMES

Style = Callable[[float], str]
_NAMES = {
    "first": "at the start",
    "peak": "at the peak",
    "peak_t": "level t of the peak",
    "final": "at the end",
    "early": "early gain",
    "late": "late gain",
    "rho": "ratio ρ",
    "input_clean": "clean accuracy, unpurified",
    "input_attacked": "attacked accuracy, unpurified",
    "clean": "clean accuracy",
    "attacked": "attacked accuracy",
    "both": "both correct",
    "clean_margin": "clean margin",
    "attacked_margin": "attacked margin",
    "coupling": "noise",
    "previous": "shorter horizon",
    "alpha": "factor α",
    "steps": "damped levels K",
    "horizon": "horizon",
    "epsilon": "size ε",
}
_COUPLING_NOTE = (
    "With shared noise, the two chains that are compared use the same noise at every step. With independent noise, "
    "each draws its own. Brackets are 95% confidence intervals."
)
OUTCOMES_NOTE = (
    "Damage is the share of correctly classified clean images that are misclassified after purification. Both correct "
    "is the share of images whose clean and attacked versions are both correctly classified after purification."
)
_TANGENT_NOTE = "ε → 0 is the limit of an infinitesimal perturbation, computed by automatic differentiation."
_RESIDUAL_NOTE = (
    "The gain in the most amplified direction is a lower bound from Lanczos iterations, whose residual is 0 when they "
    "have converged."
)


def key_text(name: str, value: float) -> str:
    """A setting's value as a row or column label. An ε of 0 denotes the tangent."""
    return "→ 0" if name == "epsilon" and not value else f"{value:g}"


def _noted(display: Display, *notes: str) -> Display:
    return dataclasses.replace(display, notes=notes)


def _beside_paper(
    name: str, title: str, table: pd.DataFrame, keys: list[str], measures: Mapping[str, Style], paper: Mapping[Any, Any]
) -> Display:
    couplings, rows = sorted(set(table.coupling)), []
    for key, group in table.groupby(keys):
        ours = {row.coupling: row for _, row in group.iterrows()}
        stated = paper.get(key if len(key) > 1 else key[0], {})
        labels = [key_text(*pair) for pair in zip(keys, key, strict=True)]
        for measure, style in measures.items():
            cells = [estimate(ours[c], measure, style) if c in ours else MISSING for c in couplings]
            rows.append([*labels, _NAMES.get(measure, measure), style(stated.get(measure, float("nan"))), *cells])
            labels = [""] * len(keys)
        rows.append([*labels, "images", "", *(f"{ours[c].images:,}" if c in ours else MISSING for c in couplings)])
    header = [*(_NAMES[key] for key in keys), "measure", "paper", *(f"{each} noise" for each in couplings)]
    if all(row[len(keys) + 1] in (MISSING, "") for row in rows):
        for row in (header, *rows):
            del row[len(keys) + 1]
    return Display(name, title, header, rows)


def _damping(table: pd.DataFrame, paper: Published) -> Display:
    rows = []
    for (horizon, alpha, steps), group in table.groupby(["horizon", "alpha", "steps"]):
        labels = [str(horizon), f"{alpha:g}", str(steps)]
        stated = paper.damping.get((horizon, alpha, steps))
        sources = [("paper", [percent(stated[name]) for name in OUTCOMES])] if stated else []
        sources += [
            (f"{row.coupling} noise", [estimate(row, name, percent) for name in OUTCOMES])
            for _, row in group.iterrows()
        ]
        rows += [[*([""] * 3 if index else labels), source, *cells] for index, (source, cells) in enumerate(sources)]
    header = _headings(["horizon", "alpha", "steps", "source", *OUTCOMES])
    notes = ["The rows with α = 1 and K = 0 are the undamped chain.", OUTCOMES_NOTE]
    return Display("damping", "Accuracy after purification, for each damping setting", header, rows, notes)


def _setting_columns(table: pd.DataFrame) -> list[str]:
    return [key for key in ("coupling", "previous", "horizon", "alpha", "steps") if key in table]


def _headings(names: Iterable[str]) -> list[str]:
    return [_NAMES.get(name, name) for name in names]


def _paired(name: str, title: str, table: pd.DataFrame, measures: Sequence[str], style: Style) -> Display:
    """Tabulate paired differences. A table of margins also counts its images, which may be fewer than the run's."""
    keys, rows, counts = _setting_columns(table), [], measures == MARGINS
    for key, group in table.groupby(keys):
        cells = {row.measure: estimate(row, "difference", style) + " *" * row.survives for _, row in group.iterrows()}
        images = [f"{group.images.max():,}"] * counts
        rows.append([*map(str, key), *(cells.get(measure, MISSING) for measure in measures), *images])
    header = _headings([*keys, *measures, *["images"] * counts])
    return Display(name, title, header, rows, ["* marks a difference that is significant after the Holm correction."])


def _margins(name: str, table: pd.DataFrame) -> Display:
    def cells(row: pd.Series, prefix: str = "") -> list[str]:
        return [*(estimate(row, prefix + measure) for measure in MARGINS), f"{row.images:,}"]

    keys = _setting_columns(table)
    rows = [["unpurified", *[""] * (len(keys) - 1), *cells(table.loc[table.images.idxmax()], "input_")]]
    rows += [[*(str(row[key]) for key in keys), *cells(row)] for _, row in table.iterrows()]
    title = "Mean margin: the logit of the true class minus the largest other logit"
    return Display(name, title, _headings([*keys, *MARGINS, "images"]), rows)


def _needed(row: pd.Series) -> str:
    if pd.notna(row.needed):
        return estimate(row, "needed", "{:,.0f}".format)
    if pd.notna(row.needed_high):
        return f"between {row.needed_low:,.0f} and {row.needed_high:,.0f}"
    return "too few images differ for a difference of that size"


def _images_needed(name: str, table: pd.DataFrame) -> Display:
    """Tabulate the sample sizes. For a grid of dampings, only each measure's hardest comparison is shown."""
    keys, rows = _setting_columns(table), []
    title = "Number of images needed to detect a difference as large as the paper's"
    for _, group in table.groupby([key for key in keys if key not in ("alpha", "steps")]):
        for measure, needs in group.groupby("measure", sort=False):
            row = hardest_comparison(needs)
            size = f"{100 * row.paper_difference:.1f}" + " †" * (not row.like_paper)
            cells = [_NAMES.get(measure, measure), size, f"{row.discordant:,} of {row.images:,}", _needed(row)]
            rows.append([*(str(row[key]) for key in keys), *cells])
    notes = [
        "The number is for 80% power in a single test at the 5% level. It is estimated from the share of this run's "
        "images whose outcome differs between the two settings."
    ]
    if "alpha" in keys:
        notes.append("Each row is for the damping setting that changes the outcome of the most images.")
    if any("†" in row[-3] for row in rows):
        notes.append("† The paper measured this difference under other settings, so it is only a rough guide.")
    header = [*_headings(keys), "measure", "paper's difference (points)", "images that differ", "images needed"]
    return Display(name, title, header, rows, notes)


def _comparisons(tables: Tables, experiment: str, difference: str) -> Iterator[Display]:
    """The tables that follow the accuracies of horizon or damping. `difference` names the subtraction in titles."""
    if (name := f"{experiment}_paired") in tables:
        title = f"Change in accuracy on the same images, in percentage points: {difference}"
        yield _paired(name, title, tables[name], OUTCOMES, points)
    if (name := f"{experiment}_margins") in tables:
        yield _margins(name, tables[name])
    if (name := f"{experiment}_margins_paired") in tables:
        yield _paired(name, f"Change in margin on the same images: {difference}", tables[name], MARGINS, signed)
    if (name := f"{experiment}_images_needed") in tables:
        yield _images_needed(name, tables[name])


def _null_test(name: str, title: str, table: pd.DataFrame) -> Display:
    columns = {
        "noise": table.coupling,
        "horizon": table.horizon,
        "measure": (
            [f"{measure} distance" for measure in table.measure]
            if "measure" in table
            else [f"mean gap, {size_text(epsilon)}" for epsilon in table.epsilon]
        ),
        **{side: estimates(table, side) for side in ("result", "control", "difference")},
        "p": map("{:.2g}".format, table.p),
        "significant": [
            "yes" if row.distinct else "no" if row.images >= FEWEST_IMAGES else "too few images to test"
            for row in table.itertuples()
        ],
        "images": table.images,
    }
    note = "The control shows how much of the result is due to noise alone. The difference is result minus control."
    return _noted(Display.of_columns(name, title, columns), note)


def _tangent_check(table: pd.DataFrame) -> Display:
    columns = {
        "horizon": table.horizon,
        "size ε": map("{:g}".format, table.epsilon),
        "excess of mean gain": estimates(table, "excess", "{:+.2%}".format),
        "largest single difference": map("{:.2%}".format, table.largest),
        "images": table.images,
    }
    title = "Check of rounding error: the gain from finite differences relative to automatic differentiation"
    note = "Both gains use shared noise. At small ε, an excess of the finite differences is due to rounding."
    return _noted(Display.of_columns("injection_check", title, columns), note)


def _sensitivity(table: pd.DataFrame) -> Display:
    rows = []
    for horizon, group in table.groupby("horizon"):
        shown = (group.reset_index().index % max(1, len(group) // 10) == 0) | group.worst_gain.notna()
        for _, row in group[shown].iterrows():
            worst = (
                [estimate(row, "worst_gain"), number(row.worst_residual)] if pd.notna(row.worst_gain) else [MISSING] * 2
            )
            gains = [estimate(row, name) for name in ("rms_gain", "adversarial_gain")]
            rows.append([str(horizon), whole(row.t), *gains, *worst, estimate(row, "margin_gradient")])
    directions = ["random direction", "PGD direction", "most amplified direction"]
    header = ["horizon", "level t", *directions, "largest residual", "margin gradient"]
    notes = [
        "A gain above 1 is amplification.",
        _RESIDUAL_NOTE,
        "The margin gradient is the norm of the gradient of the classifier's margin with respect to the state at level "
        "t. It shows how strongly a perturbation there can affect the decision.",
    ]
    title = "Gain of a perturbation from noise level t to the output, under shared noise"
    return Display("sensitivity", title, header, rows, notes)


def _worst_paired(table: pd.DataFrame) -> Display:
    columns = {
        "horizon": map(whole, table.horizon),
        "early level t": map(whole, table.t_early),
        "late level t": map(whole, table.t_late),
        "ratio": estimates(table, "ratio"),
        "early is larger": estimates(table, "early_larger", percent),
        "largest residual": map(number, table.worst_residual),
        "not converged": map(whole, table.unconverged),
        "images": map(whole, table.images),
    }
    title = "Gain in the most amplified direction: an early step compared with a late step"
    note = (
        "The ratio is the early gain divided by the late gain, as a geometric mean over images. Early is larger gives "
        "the share of images whose ratio is above 1. Not converged counts the images that did not reach --residual."
    )
    return _noted(Display.of_columns("sensitivity_worst_paired", title, columns), note)


def displays(tables: Tables, paper: Published) -> Iterator[Display]:
    """Format every table that the run has results for. Each table's name starts with its experiment's name."""
    if (table := tables.get("trajectory_summary")) is not None:
        measures = {"first": number, "peak": number, "peak_t": whole, "final": number}
        title = "Mean L2 distance between the chains of a clean image and of its attacked version"
        yield _noted(_beside_paper("trajectory", title, table, ["horizon"], measures, paper.trajectory), _COUPLING_NOTE)
    if (name := "trajectory_null_test") in tables:
        yield _null_test(name, "Distance between the chains, compared with a control that has no attack", tables[name])
    if (table := tables.get("injection_summary")) is not None:
        measures = dict.fromkeys(("early", "late", "rho"), number)
        title = "Gain of a random perturbation that is added early or late in the chain"
        note = (
            "The gain is the change in the output divided by the perturbation's size ε. Early is the first 30% of the "
            "chain (q ≤ 0.3), late is the last 30% (q ≥ 0.7), and ρ is the early gain divided by the late gain. With "
            "independent noise, a large gain is not amplification: the two outputs differ even without a perturbation, "
            "and dividing by a small ε inflates that difference."
        )
        display = _beside_paper("injection", title, table, ["horizon", "epsilon"], measures, paper.injection)
        yield _noted(display, note, *[_TANGENT_NOTE] * bool((table.epsilon == 0).any()), _COUPLING_NOTE)
    if (name := "injection_null_test") in tables:
        yield _null_test(name, "Output gap, compared with a control that has no perturbation (ε = 0)", tables[name])
    if "injection_check" in tables:
        yield _tangent_check(tables["injection_check"])
    if (table := tables.get("horizon")) is not None:
        measures = dict.fromkeys(("input_clean", "input_attacked", *OUTCOMES), percent)
        title = "Accuracy after purification, under an attack on the classifier alone"
        yield _noted(_beside_paper("horizon", title, table, ["horizon"], measures, paper.horizon), OUTCOMES_NOTE)
        yield from _comparisons(tables, "horizon", "longer horizon minus shorter horizon")
    if "damping" in tables:
        yield _damping(tables["damping"], paper)
        yield from _comparisons(tables, "damping", "damped minus undamped")
    if "sensitivity" in tables:
        yield _sensitivity(tables["sensitivity"])
    if "sensitivity_worst_paired" in tables:
        yield _worst_paired(tables["sensitivity_worst_paired"])
