"""An evaluation's figures."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.ticker import FixedLocator, MaxNLocator

from jaxpure.attacks.gradients import mode_named
from jaxpure.evaluation.combinations import attack_label
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.names import Named
from jaxpure.protocols import Sides
from jaxpure.report import drawing
from jaxpure.report.drawing import VERMILION, Drawn, PictureSheet, curve, grid, legend_below, marks, picture, share_axis
from jaxpure.report.robustness_findings import strongest_attack
from jaxpure.report.text import short_names, threat
from jaxpure.runs.records import Tables
from jaxpure.settings import as_text

_COLUMNS, _MOST_PICTURED_PURIFIERS, _PICTURES_IN_A_ROW = 3, 4, 6


def _label(name: str, width: int = 44, lines: int = 2) -> str:
    """Wrap and escape a name, so that matplotlib neither parses it as mathematics nor hides it from the legend."""
    wrapped = textwrap.fill(name.replace(":", " "), width, max_lines=lines, placeholder="…").replace("$", r"\$")
    return f" {wrapped}" if wrapped.startswith("_") else wrapped


def _by_budget(worst_cases: pd.DataFrame) -> Iterator[Drawn]:
    if worst_cases.budget.nunique() < 2:
        return
    figure, axes = grid(1, 1, 2.2 + 0.08 * worst_cases.purifier.nunique())
    axis, budgets = axes[0, 0], sorted({0.0, *worst_cases.budget})
    for (name, rows), style in zip(worst_cases.groupby("purifier", sort=False), marks(), strict=False):
        clean = (
            rows[["clean", "clean_low", "clean_high"]].head(1).rename(columns=lambda c: c.replace("clean", "robust"))
        )
        rows = pd.concat([clean.assign(budget=0.0), rows]).drop_duplicates("budget", keep="last").sort_values("budget")
        curve(axis, rows, "budget", "robust", label=_label(name), **style)
    ticks = budgets[:: -(-len(budgets) // 9)]
    axis.set_xticks(ticks, map(as_text, ticks))
    axis.set_xlabel(f"{threat(worst_cases.norm.iloc[0], 0).split()[0]} budget")
    share_axis(axis, "Accuracy")
    legend_below(figure, 2)
    caption = "The worst case over the attacks against the budget, with 95% intervals. At 0 is the clean accuracy."
    yield Drawn("accuracy_by_budget", caption, figure)


def _by_horizon(worst_cases: pd.DataFrame) -> Iterator[Drawn]:
    rows = worst_cases.assign(purifier=worst_cases.series).dropna(subset="horizon")
    rows = rows[rows.budget == rows.budget.max()]
    swept = [(name, own.sort_values("horizon")) for name, own in rows.groupby("purifier", sort=False) if len(own) > 1]
    if not swept:
        return
    figure, axes = grid(1, 3, 2.0 + 0.08 * len(swept), sharey=True)
    clean, robust, both = axes[0]
    for (name, own), style in zip(swept, marks(), strict=False):
        curve(clean, own, "horizon", "clean", label=_label(name), **style)
        curve(robust, own, "horizon", "robust", **style)
        both.plot(own.clean, own.robust, **style)
        for row in own.iloc[[0, -1]].itertuples():
            place, colour = (row.clean, row.robust), style["color"]
            both.annotate(f"{row.horizon:.0f}", place, (3, 3), textcoords="offset points", fontsize=6, color=colour)
    for axis, title in ((clean, "Clean"), (robust, f"Robust at {threat(rows.norm.iloc[0], rows.budget.max())}")):
        axis.set(title=title, xlabel="Horizon")
        axis.xaxis.set_major_locator(FixedLocator(sorted(set(rows.horizon)), nbins=4))
    both.set(title="Robust against clean", xlabel="Clean accuracy")
    both.margins(x=0.2)
    both.xaxis.set_major_locator(MaxNLocator(4))
    both.xaxis.set_major_formatter(drawing.share_label)
    share_axis(clean, "Accuracy")
    legend_below(figure, 2)
    caption = (
        "Clean accuracy and the worst case over the horizon, with 95% intervals. On the right, ends name their horizon."
    )
    yield Drawn("accuracy_by_horizon", caption, figure)


def _by_iteration(curves: pd.DataFrame, norm: str) -> Iterator[Drawn]:
    if curves.empty:
        return
    has_smaller = curves.budget.nunique() > 1
    curves = curves[curves.budget == curves.groupby("purifier").budget.transform("max")]
    groups, attack = list(curves.groupby("purifier", sort=False)), ["attack", "gradient"]
    styles = {key: style for (key, _), style in zip(curves.groupby(attack, sort=False), marks(), strict=False)}
    columns = min(_COLUMNS, len(groups))
    figure, axes = grid(-(-len(groups) // columns), columns, 2.0 if len(groups) <= columns else 1.7, sharey=True)
    for axis in axes.flat[len(groups) :]:
        axis.set_visible(False)
    for axis, (name, rows) in zip(axes.flat, groups, strict=False):
        for key, of_seeds in rows.groupby(attack, sort=False):
            line = of_seeds.groupby("iteration").in_loop_accuracy.mean()
            dashes = "-" if mode_named(key[1]).adaptive else "--"
            axis.plot(line, dashes, markevery=0.15, label=attack_label(*key), **styles[key])
        at_budget = f"\n{threat(norm, rows.budget.iloc[0])}" if has_smaller else ""
        axis.set(title=_label(name, 72 // columns, 3) + at_budget, xlabel="Attack iteration")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if not rows.iteration.any():  # Around a single point the ticks would be fractions of an iteration.
            axis.set_xlim(-0.05, 1.05)
    for axis in axes[:, 0]:
        share_axis(axis, "In-loop accuracy")
    legend_below(figure, 3)
    caption = (
        "Accuracy as each attack saw it, on its own draws and its own view of the defence: a classifier-only attack "
        "sees no purifier, and auto rates its best images on the real defence. "
        "A curve that is still falling at its end calls for more iterations."
    )
    carried = " Images that a smaller budget broke count as broken from the start." if has_smaller else ""
    yield Drawn("accuracy_by_iteration", caption + carried, figure)


def _examples(table: pd.DataFrame, pictures: pd.DataFrame, sides: Sides | None) -> Iterator[Drawn]:
    shown: list[tuple[pd.Series, pd.DataFrame]] = []
    keys = ["purifier", "attack", "gradient", "budget"]
    at_last_horizon = dict(zip(table.series, table.purifier, strict=True))
    for name in sorted(at_last_horizon.values(), key=lambda name: name == "none"):
        row = strongest_attack(table, name)
        own = pictures[(pictures[keys] == row[keys]).all(axis=1)]
        if len(own) and not (shown and name == "none"):
            shown.append((row, own.drop_duplicates("image")))
    if not (shown := shown[:_MOST_PICTURED_PURIFIERS]):
        return
    clean = max((own for _, own in shown), key=len)
    strips = [("clean", "clean", clean)]
    for row, own in shown:
        strips += [
            ("attacked", f"attacked by\n{_label(row.attack, 16)}", own),
            ("purified", f"purified by\n{_label(row.purifier, 16, 4)}", own),
        ]
    sheet = PictureSheet(len(strips), _PICTURES_IN_A_ROW)
    for place, (stage, heading, own) in enumerate(strips):
        sheet.name_row(place, heading)
        for column, (_, record) in zip(range(_PICTURES_IN_A_ROW), own.iterrows(), strict=False):
            is_correct = record[f"{stage}_class"] == record.clean_class
            style = {"color": "black" if is_correct else VERMILION, "style": "normal" if is_correct else "italic"}
            sheet.add(place, column, picture(record[stage], sides) / 255, record[f"{stage}_name"][:16], **style)
    caption = (
        "The run's first images with their labels, then under a purifier's strongest attack with the bare "
        "classifier's class, and purified by one draw, for up to four purifiers. Wrong classes are in orange italics."
    )
    yield Drawn("examples", caption, sheet.figure)


def robustness_figures(
    tables: Tables, records: Tables, horizons: Mapping[str, Any], sides: Sides | None = None
) -> Iterator[Drawn]:
    """Draw the figures that the run has results for. `horizons` maps each purifier's label to its horizon."""
    short = {"purifier": short_names(tables["evaluate_paper"].purifier)}
    table = tables["evaluate_paper"]
    table = table.assign(horizon=pd.to_numeric(table.purifier.map(horizons), "coerce")).replace(short)
    table["series"] = [Named.parse(label).label_without("horizon") for label in table.purifier]
    yield from _by_budget(table[table.attack == WORST_CASE])
    yield from _by_horizon(table[table.attack == WORST_CASE])
    yield from _by_iteration(tables["evaluate_curve"].replace(short), table.norm.iloc[0])
    if (pictures := records.get("evaluate_pictures")) is not None:
        yield from _examples(table, pictures.assign(purifier=pictures.purifier.map(short["purifier"])), sides)
