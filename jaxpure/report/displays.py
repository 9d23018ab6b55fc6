"""Our values beside the paper's, with the two couplings side by side."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from jaxpure.report.published import Published
from jaxpure.report.sample_sizes import hardest_comparison
from jaxpure.report.text import MISSING, Display, estimate, estimates, number, percent, points, signed, size_text, whole
from jaxpure.runs.records import Tables
from jaxpure.study.summaries import MARGINS, OUTCOMES

Style = Callable[[float], str]
_NAMES = {
    "peak_t": "peak at t",
    "rho": "ρ",
    "input_clean": "clean, unpurified",
    "input_attacked": "attacked, unpurified",
    "clean_margin": "clean",
    "attacked_margin": "attacked",
    "previous": "from H",
    "alpha": "a",
    "steps": "K",
    "horizon": "H",
    "epsilon": "ε",
}


def key_text(name: str, value: float) -> str:
    """A setting's value as a row or column label. An ε of 0 stands for the tangent."""
    return "→ 0" if name == "epsilon" and not value else f"{value:g}"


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
    header = [*(_NAMES[key] for key in keys), "measure", "paper", *couplings]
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
        sources += [(row.coupling, [estimate(row, name, percent) for name in OUTCOMES]) for _, row in group.iterrows()]
        rows += [[*([""] * 3 if index else labels), source, *cells] for index, (source, cells) in enumerate(sources)]
    return Display("damping", "Damping; a = 1, K = 0 is the undamped chain", ["H", "a", "K", "source", *OUTCOMES], rows)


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
    return Display(name, f"{title}; * survives Holm's correction", header, rows)


def _margins(name: str, table: pd.DataFrame) -> Display:
    def cells(row: pd.Series, prefix: str = "") -> list[str]:
        return [*(estimate(row, prefix + measure) for measure in MARGINS), f"{row.images:,}"]

    keys = _setting_columns(table)
    rows = [["unpurified", *[""] * (len(keys) - 1), *cells(table.loc[table.images.idxmax()], "input_")]]
    rows += [[*(str(row[key]) for key in keys), *cells(row)] for _, row in table.iterrows()]
    title = "Mean margin: the label's logit less the largest other one"
    return Display(name, title, _headings([*keys, *MARGINS, "images"]), rows)


def _needed(row: pd.Series) -> str:
    if pd.notna(row.needed):
        return estimate(row, "needed", "{:,.0f}".format)
    return "too few differ" + (f" [{row.needed_low:,.0f}, {row.needed_high:,.0f}]" if pd.notna(row.needed_high) else "")


def _images_needed(name: str, table: pd.DataFrame) -> Display:
    """Tabulate the sample sizes. For a grid of dampings, only each measure's hardest comparison is shown."""
    keys, rows = _setting_columns(table), []
    title = "Images that a difference of the paper's size would need, for 80% power in one test at 5%"
    for _, group in table.groupby([key for key in keys if key not in ("alpha", "steps")]):
        for measure, needs in group.groupby("measure", sort=False):
            row = hardest_comparison(needs)
            size = f"{100 * row.paper_difference:.1f}" + " †" * (not row.like_paper)
            cells = [measure, size, f"{row.discordant:,} of {row.images:,}", _needed(row)]
            rows.append([*(str(row[key]) for key in keys), *cells])
    title += ", at the damping that changes most images" * ("alpha" in keys)
    title += "; † only a yardstick, from other settings than these" * any("†" in row[-3] for row in rows)
    return Display(name, title, [*_headings(keys), "measure", "points", "images that differ", "images needed"], rows)


def _comparisons(tables: Tables, experiment: str, difference: str) -> Iterator[Display]:
    """The tables that follow the accuracies of horizon or damping. `difference` names the subtraction in titles."""
    if (name := f"{experiment}_paired") in tables:
        yield _paired(name, f"{difference} on the same images, in points", tables[name], OUTCOMES, points)
    if (name := f"{experiment}_margins") in tables:
        yield _margins(name, tables[name])
    if (name := f"{experiment}_margins_paired") in tables:
        yield _paired(name, f"{difference} on the same images, in margin", tables[name], MARGINS, signed)
    if (name := f"{experiment}_images_needed") in tables:
        yield _images_needed(name, tables[name])


def _null_test(name: str, title: str, table: pd.DataFrame) -> Display:
    columns = {
        "coupling": table.coupling,
        "H": table.horizon,
        "measure": table.measure if "measure" in table else [f"mean gap, {size_text(e)}" for e in table.epsilon],
        **{side: estimates(table, side) for side in ("result", "control", "difference")},
        "p": map("{:.2g}".format, table.p),
        "significant": ["yes" if distinct else "no" for distinct in table.distinct],
        "images": table.images,
    }
    return Display.of_columns(name, title, columns)


def _tangent_check(table: pd.DataFrame) -> Display:
    columns = {
        "H": table.horizon,
        "ε": map("{:g}".format, table.epsilon),
        "excess of mean R": estimates(table, "excess", "{:+.2%}".format),
        "largest single difference": map("{:.2%}".format, table.largest),
        "images": table.images,
    }
    return Display.of_columns("injection_check", "Finite differences against the tangent, under shared noise", columns)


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
    header = ["H", "t", "random", "PGD direction", "worst", "largest residual", "margin gradient"]
    return Display("sensitivity", "Gain from level t to the output, under shared noise", header, rows)


def _worst_paired(table: pd.DataFrame) -> Display:
    columns = {
        "H": map(whole, table.horizon),
        "early t": map(whole, table.t_early),
        "late t": map(whole, table.t_late),
        "ratio": estimates(table, "ratio"),
        "early is larger": estimates(table, "early_larger", percent),
        "largest residual": map(number, table.worst_residual),
        "not converged": map(whole, table.unconverged),
        "images": map(whole, table.images),
    }
    title = "Worst gain, early over late: geometric mean over images"
    return Display.of_columns("sensitivity_worst_paired", title, columns)


def displays(tables: Tables, paper: Published) -> Iterator[Display]:
    """Format every table that the run has results for. Each table's name starts with its experiment's name."""
    if (table := tables.get("trajectory_summary")) is not None:
        measures = {"first": number, "peak": number, "peak_t": whole, "final": number}
        title = "Mean distance between clean and attacked chains"
        yield _beside_paper("trajectory", title, table, ["horizon"], measures, paper.trajectory)
    if (name := "trajectory_null_test") in tables:
        yield _null_test(name, "The trajectory beside its control, with no attack", tables[name])
    if (table := tables.get("injection_summary")) is not None:
        measures = dict.fromkeys(("early", "late", "rho"), number)
        title = "Gain R of an injected push: early (q ≤ 0.3), late (q ≥ 0.7) and their ratio"
        yield _beside_paper("injection", title, table, ["horizon", "epsilon"], measures, paper.injection)
    if (name := "injection_null_test") in tables:
        yield _null_test(name, "The output gap beside its control, with ε = 0", tables[name])
    if "injection_check" in tables:
        yield _tangent_check(tables["injection_check"])
    if (table := tables.get("horizon")) is not None:
        measures = dict.fromkeys(("input_clean", "input_attacked", *OUTCOMES), percent)
        yield _beside_paper("horizon", "Accuracy after purification", table, ["horizon"], measures, paper.horizon)
        yield from _comparisons(tables, "horizon", "The longer horizon less the shorter")
    if "damping" in tables:
        yield _damping(tables["damping"], paper)
        yield from _comparisons(tables, "damping", "Damped less undamped")
    if "sensitivity" in tables:
        yield _sensitivity(tables["sensitivity"])
    if "sensitivity_worst_paired" in tables:
        yield _worst_paired(tables["sensitivity_worst_paired"])
